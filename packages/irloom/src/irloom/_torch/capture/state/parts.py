"""What parts each kind of Python object has, besides its items and its attributes."""

from __future__ import annotations

import collections
import contextvars
import enum
import functools
import gc
import logging
import threading
import types
import weakref
from collections.abc import Iterator
from operator import attrgetter, call
from typing import Any

import numpy as np
import torch
from torch import nn

from irloom._torch.capture.state.authors import Author, author_of_class
from irloom._torch.capture.state.patterns import Getter, builtin_base, has_value, once_per_class

CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
IMMUTABLE = (
    tuple, frozenset, types.MethodType, types.BuiltinMethodType, functools.partial, property,
    staticmethod, classmethod,
)  # fmt: skip
# What a getter gives for an empty slot or cell.
UNSET = object()
_SINGLETONS = (object, types.NoneType, types.EllipsisType, types.NotImplementedType)
# An array is compared byte by byte on each call.
_MOST_ARRAY_BYTES = 16 << 20


def cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNSET


def _context_value(variable: contextvars.ContextVar[Any]) -> Any:
    return variable.get(None)


def _array_contents(array: np.ndarray[Any, Any]) -> bytes:
    return f"{array.dtype}{array.shape}".encode() + array.tobytes()


def _named(*names: str) -> dict[str, Getter]:
    return {name: attrgetter(name) for name in names}


_FIELDS: dict[type, dict[str, Getter]] = {
    types.FunctionType: _named("__code__", "__closure__", "__defaults__", "__kwdefaults__"),
    types.CellType: {"": cell_contents},
    types.MethodType: _named("__func__", "__self__"),
    types.BuiltinMethodType: _named("__name__", "__self__"),
    functools.partial: _named("func", "args", "keywords"),
    property: _named("fget"),
    staticmethod: _named("__func__"),
    classmethod: _named("__func__"),
    collections.defaultdict: _named("default_factory"),
    weakref.ref: {"": call},
    threading.local: {"": vars},
    threading.Event: {"": threading.Event.is_set},
    contextvars.ContextVar: {"": _context_value},
    np.ndarray: {"": _array_contents},
}
CLOSURE = _FIELDS[types.FunctionType]["__closure__"]
# Of the classes of Python and of torch, these hold a user's data.
_RECORD_MODULES = ("argparse", "collections", "types", "torch.distributions", "weakref")
# Objects of these have state, but none that a result depends on.
_INERT_MODULES = ("_thread", "functools", "irloom", "sympy", "threading", "torch", "typing")


def fields_of(x: Any) -> dict[str, Getter]:
    """Getters by name. The one without a name gives what the object stands for."""
    fields: dict[str, Getter] = {}
    for base in type(x).__mro__:
        fields.update(_FIELDS.get(base, {}))
    for name, slot in slots_of(type(x)).items():
        fields[name] = functools.partial(slot_contents, slot)
    return fields


@once_per_class
def slots_of(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def members_of(kind: type) -> dict[str, Any]:
    """The dictionary behind the proxy that `vars` gives."""
    members: dict[str, Any] = gc.get_referents(vars(kind))[0]
    return members


def slot_contents(slot: Any, x: Any) -> Any:
    try:
        return slot.__get__(x)
    except AttributeError:
        return UNSET


def has_attributes(x: Any) -> bool:
    """Whether an object keeps state in its `__dict__`. A function's has only annotations."""
    kind = type(x)
    if kind is types.SimpleNamespace:
        return True
    is_special = isinstance(x, threading.Event | threading.local | functools.partial)
    return bool(kind.__dictoffset__) and builtin_base(kind) is not kind and not is_special


def has_parts(x: Any) -> bool:
    """Whether all of an object's state is in its items, attributes and fields."""
    kind = type(x)
    if isinstance(x, enum.Enum | torch.Size | torch.jit.ScriptModule):
        return False
    if kind is types.BuiltinMethodType:
        return not isinstance(x.__self__, types.ModuleType | type | None) and not _is_torchs(x)
    if isinstance(x, np.ndarray):
        return x.nbytes <= _MOST_ARRAY_BYTES
    if isinstance(x, (*CONTAINERS, *_FIELDS, types.SimpleNamespace)):
        return True
    is_record = isinstance(x, nn.Module) or kind.__module__.startswith(_RECORD_MODULES)
    if author_of_class(kind) is Author.RUNTIME and not is_record:
        return False
    return builtin_base(kind) is object and _is_written_in_python(kind)


def is_inert(x: Any) -> bool:
    """Whether an object without parts acts the same in every call."""
    if isinstance(x, Iterator | torch.ScriptObject | torch.jit.ScriptModule):
        return False
    if type(x) in _SINGLETONS or has_value(x) or callable(x) or hasattr(x, "__get__"):
        return True
    if isinstance(x, logging.Logger | logging.LoggerAdapter | slice | types.ModuleType):
        return True
    return type(x).__module__.partition(".")[0] in _INERT_MODULES


def _is_torchs(method: Any) -> bool:
    """Functions that are bound with pybind11 look like methods of a capsule."""
    return type(method.__self__).__name__.startswith(("PyCapsule", "pybind11"))


def _is_written_in_python(kind: type) -> bool:
    """A class from an extension module has a `__new__` of its own, in C."""
    constructors = (vars(base).get("__new__") for base in kind.__mro__[:-1])
    return not any(isinstance(each, types.BuiltinFunctionType) for each in constructors)
