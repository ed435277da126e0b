"""Pickling a guard, so that it checks the objects of the process that loads it.

Constants become fingerprints. The tables of globals and of classes are found again by name.
"""

from __future__ import annotations

import importlib
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from irloom._torch.capture.state.fingerprints import Fingerprint, Unrecognizable
from irloom._torch.capture.state.guard import StateGuard
from irloom._torch.capture.state.parts import UNSET, members_of
from irloom._torch.capture.state.patterns import Constant, Pattern, Table, Weight

_KEPT = (bool, bytes, str, types.NoneType, Fingerprint)
# transformers copies an attribute of each model's class there, but not when it unpickles a model.
_MODEL_REGISTRY = "_CAN_RECORD_REGISTRY"
# Dynamo wraps these methods of all modules, in any process in which it has run.
_DYNAMOS = ("__init__", "__setstate__")
# The classes that pickle cannot find by their own names.
_TYPE_NAMES = {kind: name for name, kind in vars(types).items() if isinstance(kind, type)}


class _Call:
    """It is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class GuardReducer:
    """`modules` has the names of those whose globals or classes the guards so far have read."""

    def __init__(self) -> None:
        self.modules: set[str] = set()

    def reduce(self, x: Any) -> tuple[Any, ...] | None:
        """What `__reduce__` would give, for the parts of a guard that pickle cannot save."""
        if type(x) is StateGuard:
            roots = [(self._root(*each), each[1]) for each in x.roots if _varies(each[0])]
            return StateGuard, (x.module, x.forward, roots, x.fetched)
        if type(x) is Constant and type(x.value) not in _KEPT:
            return Constant, (x.name, _fingerprint(x))
        if type(x) is Table and x.name == _MODEL_REGISTRY:
            return Table, (x.name, (), frozenset())
        if type(x) is Table and x.owner is nn.Module:
            entries = {key: part for key, part in x.entries.items() if key not in _DYNAMOS}
            return Table, (x.name, x.keys, x.names, entries, x.is_closed, x.owner)
        if type(x) is Weight and x.signature and _is_foreign_subclass(x.signature[0]):
            raise pickle.PicklingError(f"{x.name} is a tensor subclass, whose code is not guarded")
        if isinstance(x, type) and x.__module__ == "builtins" and x in _TYPE_NAMES:
            return _builtin_type, (_TYPE_NAMES[x],)
        if isinstance(x, type) and "<locals>" in x.__qualname__:
            return self._local_class(x)
        return None

    def _root(self, value: Any, pattern: Pattern) -> Any:
        if isinstance(value, types.FunctionType):  # an argument of the call
            return value
        if isinstance(pattern, Table) and pattern.owner is not None:
            self.modules.add(pattern.owner.__module__)
            return _Call(_members, pattern.owner, Fingerprint.of(pattern.owner))
        if isinstance(pattern, Table):
            name = str(value.get("__name__"))
            if getattr(sys.modules.get(name), "__dict__", None) is value:
                self.modules.add(name)
                return _Call(_globals, name)
        # This also keeps the values of `os.environ` out of the file.
        raise pickle.PicklingError(f"forward reads {pattern.name or 'globals of no module'}")

    def _local_class(self, kind: type) -> tuple[Any, ...] | None:
        """A decorator may have made it, and left its only instance in a global."""
        for module in sorted(self.modules):
            for name, value in list(_globals(module).items()):
                if type(value) is kind:
                    return _class_of_global, (module, name)
        return None


def _fingerprint(constant: Constant) -> Fingerprint:
    value, name = constant.value, constant.name
    try:
        if type(value) is object and value is not UNSET and name.startswith("self."):
            raise Unrecognizable("a pickle gives a sentinel another identity")
        return Fingerprint.of(value)
    except Unrecognizable as reason:
        raise pickle.PicklingError(f"{name} cannot be checked: {reason}") from None


def _is_foreign_subclass(kind: type) -> bool:
    return not kind.__module__.startswith(("irloom.", "torch.")) and kind is not torch.Tensor


def _varies(root: Any) -> bool:
    """Each named tuple's `__new__` has globals of its own, which nothing else reaches."""
    return not (isinstance(root, dict) and str(root.get("__name__")).startswith("namedtuple_"))


def _builtin_type(name: str) -> Any:
    return getattr(types, name)


def _class_of_global(module: str, name: str) -> type:
    return type(_globals(module)[name])


def _globals(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


def _members(kind: type, fingerprint: Fingerprint) -> dict[str, Any]:
    if not fingerprint.matches(kind):
        raise pickle.UnpicklingError(f"{kind.__name__} has another name or other bases")
    return members_of(kind)
