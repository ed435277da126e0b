"""The table of the prelude, and what its modules share."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gpu_vectorize._python.generators import random_name

_F = TypeVar("_F", bound=Callable[..., Any])

# By the `id` of the callable that each function stands in for.
_BY_ID: dict[int, Callable[..., Any]] = {}
# By name in `scipy.special`, which is never imported here.
_SPECIAL: dict[str, Callable[..., Any]] = {}
# By module and name, so that neither `random` nor `numpy.random` need be imported.
_RANDOM: dict[tuple[str, str], Callable[..., Any]] = {}
_IN_BOUNDS: set[int] = set()


def in_bounds(function: _F) -> _F:
    """Compile a function, and all that it calls, without index checks. No input may need one."""
    _IN_BOUNDS.add(id(function))
    return function


def is_in_bounds(function: Any) -> bool:
    return id(function) in _IN_BOUNDS


def implements(*callees: Any) -> Callable[[_F], _F]:
    def enter(function: _F) -> _F:
        _BY_ID.update(dict.fromkeys(map(id, callees), function))
        return function

    return enter


def implements_special(name: str) -> Callable[[_F], _F]:
    def enter(function: _F) -> _F:
        _SPECIAL[name] = function
        return function

    return enter


def implements_random(module: str, *names: str) -> Callable[[_F], _F]:
    def enter(function: _F) -> _F:
        _RANDOM.update({(module, name): function for name in names})
        return function

    return enter


def stand_in(callee: Any) -> Callable[..., Any] | None:
    """The prelude's function for a library's, if it has one."""
    if name := random_name(callee):
        return _RANDOM.get(name)
    special = sys.modules.get("scipy.special")
    matches = (x for key, x in _SPECIAL.items() if special and getattr(special, key) is callee)
    return _BY_ID.get(id(callee)) or next(matches, None)


def drop_last(items: Any) -> None:
    """Shorten a list by one item. The front end translates a call of this itself."""


def random_bits(*seed: Any) -> Any:
    """The `random` op, as a uint64. The front end translates a call of this itself."""


def flat(a: Any) -> Any:
    """The elements in row-major order, to be read. Unlike `ravel`, this never needs the strides."""
    return np.asarray(a).flat


def copy_of(a: Any, dtype: Any = None) -> Any:
    """A copy that is in memory from the start, which spares an attempt at translation."""
    copy = np.empty_like(a, dtype)
    copy[...] = a
    return copy


def require_real(*arrays: Any) -> None:
    if any(np.iscomplexobj(each) for each in arrays):
        raise TypeError("this function takes no complex numbers")


def inexact(a: Any) -> Any:
    """An array of floats or complex numbers. Integers become float64."""
    array = np.asarray(a)
    return np.asarray(array, np.result_type(array, 1.0))


def along(function: Any, a: Any, axis: Any, keepdims: bool, *more: Any, order: str = "K") -> Any:
    """Reduce with `function(vector, *more)`. The front end translates a call of this itself.

    `order` is that of the result in memory.
    """
