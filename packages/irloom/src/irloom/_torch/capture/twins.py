"""A module's twin: an object of its class that shares its `__dict__`, and whose `forward` is fused.

The two have one state, so whatever is set on either is set on both. A twin gives out twins of its
submodules. So a method that calls them, as `generate` and `decode` do, runs them fused, though
nothing in the module has been replaced.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from irloom import _pickles
from irloom._torch.capture import saving
from irloom._torch.capture.cache import ExportCache
from irloom._torch.capture.record import Record
from irloom._torch.capture.state.parts import slots_of
from irloom._torch.capture.tracing import isolation
from irloom._torch.capture.tracing.trace import run_forward
from irloom._torch.private import pytree

# Classes that are made for one module, or whose instances are no Python objects at heart.
_UNSUBCLASSED = (fx.GraphModule, torch.jit.ScriptModule)
# These show `self` or a submodule to other code, which may ask for its type or keep it.
_UNFUSED_METHODS = (
    "_register_load_state_dict_pre_hook", "apply", "get_submodule", "named_modules",
)  # fmt: skip
# Their methods are plumbing, or call `forward`.
_FRAMEWORKS = ("torch.", "transformers.", "peft.", "huggingface_hub.", "irloom.")


class Family:
    """The exports and the twins of the modules in one fused model. It keeps none of them alive."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.caches = WeakIdKeyDictionary()
        self._twins: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def twin(self, module: nn.Module, bases: tuple[type, ...] = ()) -> Any:
        kind: type = type(module)
        twin = self._twins.get(id(module))
        if twin is None or twin._irloom_kind is not kind:
            twin = self._twins[id(module)] = object.__new__(_twin_class(kind, bases))
            cache = self.caches.setdefault(module, ExportCache(self.record))
            object.__setattr__(twin, "__dict__", vars(module))
            object.__setattr__(twin, "_irloom", (module, cache, self))
        return twin

    def save(self, root: nn.Module) -> bytes | None:
        """The programs of a module and of those inside it."""
        modules = {name: x for name, x in root.named_modules() if x in self.caches}
        programs = {name: self.caches[x].programs() for name, x in modules.items()}
        return saving.save((programs, self.record.fuser, self.record.latest))

    def restore(self, root: nn.Module, saved: bytes | None) -> None:
        if loaded := saving.load(saved):
            programs, self.record.fuser, self.record.latest = loaded
            for name, own in programs.items():
                # A module that refers to its own twin is still empty while that is unpickled.
                with contextlib.suppress(AttributeError):
                    module = root.get_submodule(name)
                    self.caches.setdefault(module, ExportCache(self.record)).restore(own)


class _Calls(threading.local):
    """Whether this thread is in a method of a twin, and has since then called a fused `forward`."""

    is_in_method = False
    has_called_forward = False


_calls = _Calls()


def _call(twin: Any, override: Any, /, *args: Any, **kwargs: Any) -> Any:
    module, cache, _ = twin._irloom
    if torch.compiler.is_dynamo_compiling() or isolation.thread.is_exporting:
        return run_forward(module, override, args, kwargs)
    _calls.has_called_forward = True
    return cache.call(module, override, args, kwargs)


class _BoundForward(functools.partial[Any]):
    """It keeps to the `forward` that the module had, so it can be wrapped and put in its place."""

    def __reduce__(self) -> tuple[Any, ...]:
        twin, override = self.args
        return (
            (getattr, (twin, "forward")) if override is None else (functools.partial, (override,))
        )


class _Forward:
    """It comes before any `forward` in the shared `__dict__`, which is then what gets fused."""

    def __get__(self, twin: Any, owner: Any) -> Any:
        if twin is None:
            return owner._irloom_kind.forward
        module = twin._irloom[0]
        override = module.__dict__.get("forward")
        if torch.compiler.is_dynamo_compiling() or type(override) is _BoundForward:
            return module.forward
        forward: Any = _BoundForward(_call, twin, override)
        forward.__wrapped__ = module.forward  # for its signature, which transformers reads
        return forward

    def __set__(self, twin: Any, value: Any) -> None:
        vars(twin)["forward"] = value

    def __delete__(self, twin: Any) -> None:
        del twin._irloom[0].forward


class Twin:
    """`_irloom` has the module, its exports and its family. It is a slot, and so not shared."""

    __slots__ = ("_irloom",)
    _irloom: tuple[Any, ExportCache, Family]
    _irloom_kind: type
    _irloom_bases: tuple[type, ...]

    forward: Any = _Forward()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._irloom[0](*args, **kwargs)
        return super().__call__(*args, **kwargs)  # type: ignore[misc]

    def __init_subclass__(cls) -> None:
        """The module's class is not told of this subclass, which it might register."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A method that makes another of its class gets a plain one."""
        return cls._irloom_kind(*args, **kwargs)

    @property
    def __class__(self) -> type:
        return type(self._irloom[0])

    @__class__.setter
    def __class__(self, kind: type) -> None:
        self._irloom[0].__class__ = kind  # as a parametrization does
        vars(object)["__class__"].__set__(self, _twin_class(kind, self._irloom_bases))

    def __getattr__(self, name: str) -> Any:
        if name == "_irloom":  # it is being copied or unpickled
            raise AttributeError(name)
        try:
            value = super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            value = getattr(self._irloom[0], name)  # the module may have a new class
        return _twin_if_module(self, value)

    def __setattr__(self, name: str, value: Any) -> None:
        """The module gets no twin, and no method of one, in its state."""
        if name == "__class__":
            object.__setattr__(self, name, value)
            return
        module, _, family = self._irloom
        if isinstance(value, Twin) and value._irloom[2] is family:
            value = value._irloom[0]
        elif type(value) is types.MethodType and isinstance(value.__self__, Twin):
            function = getattr(value.__func__, "_irloom_method", value.__func__)
            value = types.MethodType(function, value.__self__._irloom[0])
        setattr(module, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._irloom[0], name)

    def __eq__(self, other: object) -> bool:
        return bool(self._irloom[0] == (other._irloom[0] if isinstance(other, Twin) else other))

    def __hash__(self) -> int:
        return hash(self._irloom[0])

    def __copy__(self) -> Any:
        return self._copied(copy.copy(self._irloom[0]), {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        module = copy.deepcopy(self._irloom[0], memo)
        return memo.get(id(self)) or self._copied(module, memo)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        module, _, family = self._irloom
        saved = module, family.record.freeze, family.save(module)
        return _pickles.load_fused_model, (_pickles.VERSION, *saved)

    def _copied(self, module: nn.Module, memo: dict[int, Any]) -> Any:
        cache = copy.deepcopy(self._irloom[1], memo)
        family = Family(cache.record)
        family.caches[module] = cache
        return family.twin(module, self._irloom_bases)


def _twin_if_module(twin: Twin, value: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() or isolation.thread.is_exporting:
        return value
    if isinstance(value, nn.Module) and not isinstance(value, (Twin, *_UNSUBCLASSED)):
        return twin._irloom[2].twin(value)
    return value


@functools.lru_cache(1024)
def _twin_class(kind: type, bases: tuple[type, ...]) -> type:
    """It has the name of the module's class, which libraries read."""
    base = nn.Module if issubclass(kind, (*_UNSUBCLASSED, *bases)) or slots_of(kind) else kind
    members: dict[str, Any] = {"__module__": kind.__module__}
    members.update(_irloom_kind=kind, _irloom_bases=bases, __doc__=kind.__doc__)
    for owner in reversed(base.__mro__):
        for name, member in vars(owner).items():
            if name in ("__getitem__", "__iter__", "values", "items") and _holds_modules(owner):
                members[name] = _giving_twins(name)
            elif name in _UNFUSED_METHODS:
                members[name] = _on_the_module(name)
            elif _is_own_method(owner, name, member) and not any(hasattr(x, name) for x in bases):
                members[name] = _telling(name, member)
            elif not name.startswith("_"):
                members.pop(name, None)
    return type(kind.__name__, (Twin, *bases, base), members)


def _on_the_module(name: str) -> Callable[..., Any]:
    def method(twin: Any, /, *args: Any, **kwargs: Any) -> Any:
        module = twin._irloom[0]
        result = getattr(module, name)(*args, **kwargs)
        return twin if result is module else result

    return method


def _holds_modules(kind: type) -> bool:
    return kind in (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def _giving_twins(name: str) -> Callable[..., Any]:
    """A method of a container of modules, with twins for the modules that it gives."""

    def method(twin: Any, *args: Any) -> Any:
        found = getattr(super(Twin, twin), name)(*args)
        if name == "__getitem__":
            return found if isinstance(args[0], slice) else _twin_if_module(twin, found)
        if name == "items":
            return {key: _twin_if_module(twin, x) for key, x in found}.items()
        twins = [_twin_if_module(twin, x) for x in found]
        return iter(twins) if name == "__iter__" else twins

    return method


def _is_own_method(owner: type, name: str, member: Any) -> bool:
    """Whether a member is a method that a model adds to those of every module, such as `decode`."""
    is_public = not name.startswith("_") and name != "forward" and not hasattr(nn.Module, name)
    is_own = not f"{owner.__module__}.".startswith(_FRAMEWORKS)
    return is_public and is_own and inspect.isfunction(member)


def _telling(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A method that says so if it computes tensors from tensors without any fused call."""

    @functools.wraps(function)
    def method(twin: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = getattr(super(Twin, twin), name)
        if (
            torch.compiler.is_dynamo_compiling()
            or isolation.thread.is_exporting
            or _calls.is_in_method
        ):
            return run(*args, **kwargs)
        _calls.is_in_method, _calls.has_called_forward = True, False
        try:
            result = run(*args, **kwargs)
        finally:
            _calls.is_in_method = False
        if not _calls.has_called_forward and _has_tensors((args, kwargs)) and _has_tensors(result):
            reason = f"{type(twin).__name__}.{name} calls neither forward nor a submodule"
            twin._irloom[2].record.note(reason)
        return result

    method._irloom_method = function  # type: ignore[attr-defined]
    return method


def _has_tensors(value: Any) -> bool:
    return any(isinstance(x, torch.Tensor) for x in pytree.tree_leaves(value))
