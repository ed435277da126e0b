"""numba's signatures, such as `float64(float64, int32[:])`, read without importing numba."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpu_vectorize._ir import Type, type_named

_ALIASES = {"boolean": "bool", "bool_": "bool", "char": "int8", "uchar": "uint8", "byte": "uint8"}
_ALIASES |= {"long_": "long", "float_": "float32", "size_t": "uintp", "ssize_t": "intp"}
_NOTHING = ("void", "none", "None")


class Declared(NamedTuple):
    """A number or an array. `type` is None for anything else, which is taken as it comes."""

    type: Type | None
    ndim: int | None = None  # None for a number

    def __str__(self) -> str:
        name = self.type.dtype.name if self.type else "..."
        return name if self.ndim is None else f"{name}[{', '.join(':' * self.ndim)}]"


class Loop(NamedTuple):
    """One signature. `result` is None if it is left to inference, and a tuple for a tuple."""

    parameters: tuple[Declared, ...]
    result: Any

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.parameters))})"


def parse_loop(signature: Any) -> Loop:
    """A signature that is text, one of numba's own, or a tuple of the parameters' types."""
    if hasattr(signature, "return_type"):
        return Loop(tuple(map(declared_by, signature.args)), _result_of(signature.return_type))
    if isinstance(signature, tuple):
        return Loop(tuple(map(declared_by, signature)), None)
    if not isinstance(signature, str):
        raise TypeError(f"{signature!r} is not a signature such as 'float64(float64)'")
    node = _parse(signature)
    if isinstance(node, ast.Call):
        return Loop(tuple(map(_declared, node.args)), _result(node.func))
    return Loop(tuple(map(_declared, node.elts if isinstance(node, ast.Tuple) else [node])), None)


def declared_by(type_: Any) -> Declared:
    """What one of numba's type objects, or the text of one, declares."""
    if isinstance(type_, str):
        return _declared(_parse(type_))
    if not type(type_).__module__.startswith("numba."):
        raise TypeError(f"{type_!r} is not one of numba's types")
    if hasattr(type_, "ndim") and hasattr(type_, "dtype"):
        return Declared(declared_by(type_.dtype).type, type_.ndim)
    return Declared(type_named(str(type_)))


def _result_of(type_: Any) -> Any:
    if isinstance(items := getattr(type_, "types", None), Sequence):
        return tuple(map(_result_of, items))
    return None if type_ is None else declared_by(type_).type


def _parse(text: str) -> ast.expr:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError):
        raise ValueError(f"{text!r} is not a signature such as 'float64(float64)'") from None


def _result(node: ast.expr) -> Any:
    match node:
        case ast.Call(ast.Name("UniTuple"), [item, ast.Constant(int(count))]):
            return (_result(item),) * count
        case ast.Call(ast.Name("Tuple"), [ast.Tuple(items) | ast.List(items)]):
            return tuple(map(_result, items))
    return None if ast.unparse(node) in _NOTHING else _declared(node).type


def _declared(node: ast.expr) -> Declared:
    match node:
        case ast.Subscript(element, axes):
            ndim = len(axes.elts) if isinstance(axes, ast.Tuple) else 1
            return Declared(_declared(element).type, ndim)
        case ast.Call(ast.Name("Array"), [element, ast.Constant(int(ndim)), *_]):
            return Declared(_declared(element).type, ndim)
        case ast.Call():
            return Declared(None)
        case ast.Name(name) | ast.Attribute(attr=name):
            known = _ALIASES.get(name, name)
            if known in np.sctypeDict or re.fullmatch("b1|[iu][1248]|f[48]|c8|c16", known):
                return Declared(type_named(np.dtype(known).name))
    raise ValueError(f"`{ast.unparse(node)}` in a signature is not one of numba's types")
