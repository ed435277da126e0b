"""The attributes and methods of each kind of value, and its class."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_vectorize._ir import bf16
from gpu_vectorize._python.arrays.array import Array, size_of
from gpu_vectorize._python.arrays.constructors import shape_of, type_of
from gpu_vectorize._python.arrays.lists import is_list
from gpu_vectorize._python.control.context import Context
from gpu_vectorize._python.control.guards import ABSENT
from gpu_vectorize._python.control.values import Composite, noun
from gpu_vectorize._python.library.operations import is_constant
from gpu_vectorize._python.library.table import LIBRARY, adopt, dtype_for
from gpu_vectorize._python.library.views import flat, transpose
from gpu_vectorize._python.ufuncs import Unsupported, is_numeric
from graph_protocol._support import did_you_mean


@dataclass(frozen=True, eq=False)
class Method(Composite):
    """A function with its first argument given."""

    noun = "a method"

    function: Any
    owner: Any


_PROPERTIES: dict[str, Callable[..., Any]] = {
    "real": LIBRARY[np.real],
    "imag": LIBRARY[np.imag],
    "shape": shape_of,
    "size": size_of,
    "ndim": LIBRARY[np.ndim],
    "T": transpose,
    "flat": flat,
    "dtype": lambda context, x: dtype_for(type_of(x)),
    "itemsize": lambda context, x: type_of(x).itemsize,
}

# A method that does what NumPy's function of its name does is translated as that function.
_FUNCTIONS = """
    sum prod mean var std min max argmin argmax any all cumsum cumprod dot searchsorted
    clip round ravel reshape transpose swapaxes nonzero argsort take repeat diagonal trace ptp
"""
_ARRAY_METHODS: dict[str, Any] = {
    **{name: getattr(np, name) for name in _FUNCTIONS.split()},
    **{
        name: getattr(np.ndarray, name)
        for name in ["sort", "fill", "flatten", "item", "tolist", "view", "copy", "astype"]
    },
    **dict.fromkeys(("conj", "conjugate"), np.ndarray.conjugate),
    "bit_length": int.bit_length,
    "bit_count": int.bit_count,
    "is_integer": float.is_integer,
}
_LIST_METHODS = {name: getattr(list, name) for name in dir(list) if name[0] != "_"} | {"copy": list}


def attribute(context: Context, owner: Any, name: str) -> Any:
    if isinstance(owner, Array) or (is_numeric(owner) and not isinstance(owner, enum.Enum)):
        if name in _PROPERTIES:
            return _PROPERTIES[name](context, owner)
        if name in _ARRAY_METHODS:
            return Method(_ARRAY_METHODS[name], owner)
        hint = did_you_mean(name, [*_PROPERTIES, *_ARRAY_METHODS])
        raise Unsupported(f"{noun(owner)} has no `{name}` in a kernel{hint}")
    if is_list(owner) and name in _LIST_METHODS:
        return Method(_LIST_METHODS[name], owner)
    if isinstance(owner, tuple) and (member := _member(context, owner, name)) is not ABSENT:
        return member
    if owner is bf16:
        found = {"type": bf16, "kind": "f", "itemsize": 2}.get(name, ABSENT)
    elif isinstance(owner, np.dtype):
        found = getattr(owner, name, ABSENT)
    else:
        found = context.guards.attribute(owner, name) if is_constant(owner) else ABSENT
    if found is ABSENT:
        what = f"`{owner.__name__}`" if inspect.ismodule(owner) else noun(owner)
        raise Unsupported(f"{what} has no attribute `{name}`{did_you_mean(name, dir(owner))}")
    return adopt(context, found)


def _member(context: Context, owner: tuple[Any, ...], name: str) -> Any:
    """A field or a method of a tuple, or else `ABSENT`."""
    if name in (fields := getattr(owner, "_fields", ())):
        return owner[fields.index(name)]
    if name == "_replace" and fields:
        return Method(replace_fields, owner)
    member = context.guards.attribute(type(owner), name)
    is_method = inspect.isroutine(inspect.getattr_static(owner, name, None))
    if is_method and (inspect.isfunction(member) or name in ("index", "count")):
        is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        return member if is_static else Method(member, owner)
    return ABSENT


def replace_fields(owner: Any, /, **changes: Any) -> Any:
    return named_tuple(type(owner), [], dict(zip(owner._fields, owner, strict=True)) | changes)


def is_named_tuple_class(x: Any) -> bool:
    """Whether calling this only gathers its arguments, with no `__new__` of the user's."""
    if not (isinstance(x, type) and issubclass(x, tuple)):
        return False
    return "_fields" in vars(next(each for each in x.__mro__ if "__new__" in vars(each)))


def named_tuple(cls: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    try:
        return cls(*args, **kwargs)
    except TypeError as error:
        raise Unsupported(str(error).replace(".__new__", "")) from None
