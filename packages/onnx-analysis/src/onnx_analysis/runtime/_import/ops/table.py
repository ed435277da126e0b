"""Entering a function as the rule for an operator. Its signature says what it takes.

    @lowers("Tile")
    def _tile(x: Tensor, repeats: Ints, *, some_attribute: int = 0) -> Tensor: ...

Positional parameters are the operands, or the attributes that older opsets have in their place. One
annotated `Array`, `Ints`, `Floats`, `int` or `float` must be known while tracing. So must a
`Shape`, a `Size` or a `KnownTerm`, which may be symbolic. A `Term` need not be, and any other is a
`Tensor`. Keyword parameters are attributes; a node with any other is not compiled. A rule may also
take `opset`, `outputs` (which results are named), `has_fallback`, and `run`, which is a `Run`.

ONNX has no schema for the operators of ONNX Runtime's own domain, so there the signature is one.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from gpu_vectorize._internal import ShapeError, Size, Tensor
from onnx_analysis.runtime._import.values import Array, Call, SubByte, Term

Floats: TypeAlias = tuple[float, ...]
Strings: TypeAlias = tuple[str, ...]
KnownTerm: TypeAlias = Term
Lowering = TypeVar("Lowering", bound=Callable[..., Any])

# The last opset whose operators the rules were written against.
NEWEST_OPSET = 29
LIBRARY_IS_BEST = "ONNX Runtime's library does it best"

_ATTRIBUTE_TYPES: dict[str, type] = {"int": int, "float": float, "str": str}
_ATTRIBUTE_TYPES |= dict.fromkeys(("Ints", "Floats", "Strings"), tuple)
_CONTEXT = ("opset", "outputs", "has_fallback", "run")


class Run(Protocol):
    """What only a run of the plan can give."""

    def wait_for(self, size: Tensor, *kept: Tensor) -> tuple[Size, list[Tensor]]:
        """A size that the data decides, and some tensors that are stored together with it.

        The plan ends here. In the next one the rule is called again, and this then returns.
        """

    def seed(self, fixed: float | None) -> Tensor:
        """An int64 that each call draws anew: from a stream of that seed, or from NumPy's."""


def attribute_name(name: str) -> str:
    """That of the parameter which takes an attribute."""
    return f"{name}_" if name in _CONTEXT else name


def _numbers(array: Array) -> Array:
    return array.astype(np.int64) if array.dtype == object else array


_READERS: dict[str, Callable[[Array], Any]] = {
    "Array": _numbers,
    **dict.fromkeys(("Ints", "Floats"), lambda array: tuple(_numbers(array).ravel().tolist())),
    **dict.fromkeys(("int", "float"), lambda array: _numbers(array).item()),
    "Shape": lambda array: tuple(array.ravel().tolist()),
    "Size": lambda array: array.item(),
}


class Rule:
    """`since` is the first opset in which the operator means what `function` computes."""

    def __init__(self, function: Callable[..., Any], since: int, attributes: Iterable[str]) -> None:
        self.function, self.since = function, since
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        self.attributes = {*attributes, *(p.name for p in parameters)} - {*_CONTEXT}
        self._context = [p.name for p in parameters if p.name in _CONTEXT]
        self._operands = [p for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        self._kinds = [str(p.annotation).removesuffix(" | None") for p in self._operands]

    def require_fitting(self, call: Call) -> None:
        """Raise `ValueError` unless the signature takes these operands and attributes."""
        try:
            self._signature.bind(*call.operands, **call.attributes, **dict.fromkeys(self._context))
        except TypeError as error:
            raise ValueError(error) from None
        for name, value in call.attributes.items():
            kind = str(self._signature.parameters[name].annotation).removesuffix(" | None")
            if not isinstance(value, _ATTRIBUTE_TYPES.get(kind, ())):
                raise ValueError(f"its attribute {name!r} has the wrong type")

    def needs(self, call: Call) -> list[int]:
        """The positions of the operands that must be known, and are not."""
        return [
            position
            for position, (kind, term) in enumerate(zip(self._kinds, call.operands, strict=False))
            if (kind in _READERS or kind == "KnownTerm") and term and term.array is None
        ]

    def __call__(
        self, call: Call, run: Run, *, has_fallback: bool
    ) -> Sequence[Tensor | Term | SubByte]:
        attributes, operands = dict(call.attributes), []
        for position, term in enumerate(call.operands):
            if position >= len(self._operands):
                operands.append(term and term.tensor)
            elif term is None:
                name, default = self._operands[position].name, self._operands[position].default
                if default is inspect.Parameter.empty and name not in attributes:
                    raise ShapeError(f"its operand {position} is missing")
                operands.append(attributes.pop(name, default))
            else:
                operands.append(_read(term, self._kinds[position]))
        context: dict[str, Any] = {
            "opset": call.opset,
            "outputs": call.outputs,
            "has_fallback": has_fallback,
        }
        context["run"] = run
        results = self.function(*operands, **attributes, **{k: context[k] for k in self._context})
        return results if type(results) in (list, tuple) else [results]


def _read(term: Term, kind: str) -> Any:
    if kind in _READERS:
        assert term.array is not None
        return _READERS[kind](term.array)
    return term if kind.endswith("Term") else term.tensor


RULES: dict[str, Rule] = {}


def lowers(names: str, *, since: int = 1, takes: str = "") -> Callable[[Lowering], Lowering]:
    """Enter the rule for some operators. `takes` names the attributes that its `**` collects."""

    def enter(function: Lowering) -> Lowering:
        RULES.update(dict.fromkeys(names.split(), Rule(function, since, takes.split())))
        return function

    return enter


def with_keywords_of(function: Callable[..., Any], other: Callable[..., Any]) -> inspect.Signature:
    """The signature of a rule that passes its attributes on to another function."""
    operands, attributes = (inspect.signature(x).parameters.values() for x in (function, other))
    return inspect.Signature(
        [
            *(p for p in operands if p.kind == p.POSITIONAL_OR_KEYWORD),
            *(p for p in attributes if p.kind == p.KEYWORD_ONLY),
        ]
    )


def axes_of(x: Tensor, axes: Iterable[int], extra: int = 0) -> list[int]:
    """Distinct axes counted from the front, in a tensor with `extra` more than `x`."""
    found = [x.axis(axis, extra) for axis in axes]
    if len(set(found)) < len(found) or (found and not x.ndim + extra):
        raise ShapeError(f"the axes {found} do not fit the shape {x.shape}")
    return found


def require_alike(*operands: Tensor | None) -> None:
    if len(types := {x.type for x in operands if x}) > 1:
        raise ShapeError(f"it mixes the types {' and '.join(sorted(map(str, types)))}")
