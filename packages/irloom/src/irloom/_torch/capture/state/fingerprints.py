"""Recognising a constant, such as a function or a class, in another process.

A name would not do, since the other process may have patched or edited what it names.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import logging
import types
from typing import Any

from irloom._torch.capture.state.authors import Author, author_of_globals

_CODE_PARTS = (
    "co_argcount", "co_cellvars", "co_code", "co_consts", "co_exceptiontable", "co_flags",
    "co_freevars", "co_kwonlyargcount", "co_names", "co_posonlyargcount", "co_qualname",
    "co_varnames",
)  # fmt: skip
# Python's and torch's own functions and descriptors, which their names determine.
_NATIVE = (
    types.BuiltinFunctionType, types.ClassMethodDescriptorType, types.GetSetDescriptorType,
    types.MemberDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType,
)  # fmt: skip
_MOST_DEPTH = 16


class Unrecognizable(Exception):
    """Nothing that can be saved tells this value from others."""


@dataclasses.dataclass(frozen=True, slots=True)
class Fingerprint:
    """It stands in a loaded pattern for the constant, until that has been met."""

    digest: bytes

    @classmethod
    def of(cls, value: Any) -> Fingerprint:
        return cls(hashlib.sha256(ascii(_description(value, 0)).encode()).digest())

    def matches(self, value: Any) -> bool:
        try:
            return Fingerprint.of(value) == self
        except Unrecognizable:
            return False


def _description(x: Any, depth: int) -> Any:
    """Nested lists of strings."""

    def describe(*parts: Any) -> list[Any]:
        return [
            type(x).__module__,
            type(x).__qualname__,
            *(_description(y, depth + 1) for y in parts),
        ]

    if depth > _MOST_DEPTH:
        raise Unrecognizable(f"a {type(x).__name__} is nested too deeply")
    if type(x) in (bool, bytes, float, int, str, types.NoneType):
        return repr(x)
    if isinstance(x, type):
        return [f"{base.__module__} {base.__qualname__}" for base in x.__mro__]
    if isinstance(x, types.ModuleType):
        return describe(x.__name__)
    if isinstance(x, logging.Logger | dataclasses.Field):
        return describe(x.name)
    if isinstance(x, types.CodeType):
        return describe(*(getattr(x, name) for name in _CODE_PARTS))
    if isinstance(x, types.FunctionType) and x.__code__.co_freevars in ((), ("__class__",)):
        return describe(x.__globals__.get("__name__"), x.__code__, x.__defaults__, x.__kwdefaults__)
    if isinstance(x, functools._lru_cache_wrapper):
        # What it has remembered was computed outside the trace, from state that is not guarded.
        if author_of_globals(getattr(x.__wrapped__, "__globals__", {})) is Author.USER:
            raise Unrecognizable(f"{x.__wrapped__.__name__} remembers its results")
        return describe(x.__module__, x.__qualname__)
    if isinstance(x, _NATIVE):
        return describe(getattr(x, "__module__", None), x.__qualname__)
    if isinstance(x, tuple | list):
        return describe(*x)
    if isinstance(x, dict):
        return describe(*x.items())
    if isinstance(x, set | frozenset):
        return sorted(map(ascii, describe(*x)))
    if " at 0x" not in (text := repr(x)):
        return describe(text)
    if type(x) is object:  # a sentinel
        return describe()
    if hasattr(x, "__dict__") and type(x).__module__.startswith("torch."):  # as `no_grad()` is
        return describe(vars(x))
    raise Unrecognizable(f"it uses a {type(x).__name__}")
