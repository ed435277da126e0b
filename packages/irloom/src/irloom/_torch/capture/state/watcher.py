"""Following the bytecode of a call that is being traced, to see what it does beyond the replica.

The code runs as usual, under `sys.settrace`. Just before an instruction reads a global, a free
variable or an attribute, the recorder is told. An instruction that writes to one of the user's live
objects ends the trace, and its write is undone.
"""

from __future__ import annotations

import builtins
import contextlib
import ctypes
import datetime
import functools
import gc
import os
import random
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from irloom._torch import private
from irloom._torch.capture.state.authors import Author, author_of_globals
from irloom._torch.capture.state.bytecode import Action, Step, steps_of
from irloom._torch.capture.state.patterns import Pattern, Table, builtin_base, contents_of
from irloom._torch.capture.state.recorder import Recorder, Unfollowed

_SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_REFLECTION = frozenset({"__dict__", "asdict", "astuple", "attrgetter", "deepcopy", "vars"})
# Python would call these once, in the trace, and the graph never.
_IMPURE = (
    input, open, print, datetime.date, datetime.datetime, np.random.default_rng, os.urandom,
    time.monotonic, time.monotonic_ns, time.perf_counter, time.perf_counter_ns, time.process_time,
    time.time, time.time_ns, torch.load, torch.save, torch.seed,
)  # fmt: skip
_SEEDING = ("manual_seed", "set_rng_state")
_GENERATORS = (random.Random, np.random.RandomState)
_isinstance, _len = isinstance, len

# Unlike `sys.settrace(None)`, these do not make Python instrument all its code again.
_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_suspend, _resume = (
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((f"PyThreadState_{verb}Tracing", ctypes.pythonapi))
    for verb in ("Enter", "Leave")
)


def unwatched(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function at full speed. Tracing one op runs thousands of lines of torch's own."""
    state = _thread_state()
    try:
        _suspend(state)
        return function(*args, **kwargs)
    finally:
        _resume(state)


class Watcher:
    """`checks` maps the code of a function to what must be asked of its frame when it is called.

    `on_control_flow` is called before `torch.cond` or the like runs. `has_asked_class` tells
    whether the user's code may have seen that a symbolic number is no int or float.
    """

    def __init__(
        self,
        recorder: Recorder,
        checks: dict[types.CodeType, Callable[[types.FrameType], None]],
        on_control_flow: Callable[[], None],
    ) -> None:
        self._recorder, self._checks, self._on_control_flow = recorder, checks, on_control_flow
        self.has_asked_class = False
        self._thread = threading.get_ident()
        self._foreign: types.FrameType | None = None  # all that this frame calls is ignored
        self._after: Callable[[], None] | None = None  # runs once the current instruction has
        self._snapshots: dict[Pattern, tuple[object, list[Any], list[Any]]] = {}
        self._followers: dict[int, tuple[types.CodeType, Callable[..., Any]]] = {}
        self._stand_ins = {
            "getattr": functools.partial(self._look_up, getattr),
            "hasattr": functools.partial(self._look_up, hasattr),
            "isinstance": _isinstance_as_in_eager,
            "len": _symbolic_len,
        }

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        previous, collects = sys.gettrace(), gc.isenabled()
        # Python 3.12 reports instructions only if a frame has asked for them beforehand.
        sys._getframe().f_trace_opcodes = True
        try:
            gc.disable()  # its callbacks and finalizers would be taken for part of the call
            sys.settrace(self._on_call)
            yield
            if sys.gettrace() != self._on_call:
                raise RuntimeError("a debugger or an interruption stopped it from being watched")
        finally:
            sys.settrace(previous)
            self._followers.clear()
            if collects:
                gc.enable()
            self._finish_instruction()

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if self._foreign is not None:
            return None
        if self._after is not None:
            self._finish_instruction()
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if module in ("importlib._bootstrap", "_frozen_importlib"):
            return self._ignore(frame)
        if code in self._checks:
            self._checks[code](frame)
        if author_of_globals(frame.f_globals) is not Author.RUNTIME:
            with private.plain_tensors():
                self._recorder.mention(code.co_name)
                if code.co_name in ("__getattr__", "__getattribute__") and code.co_argcount == 2:
                    self._recorder.mention(frame.f_locals[code.co_varnames[1]])
            frame.f_trace, frame.f_trace_lines = self._follower(code), False
            frame.f_trace_opcodes = True
            return frame.f_trace
        if private.is_control_flow(str(module)):
            self._on_control_flow()
            with private.plain_tensors():
                self._read_branches(frame)
            return self._ignore(frame)
        return None

    def _ignore(self, frame: types.FrameType) -> Any:
        self._foreign, frame.f_trace_lines = frame, False
        return self._on_foreign_event

    def _on_foreign_event(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if event == "return":
            self._foreign = None
        return self._on_foreign_event

    def _read_branches(self, frame: types.FrameType) -> None:
        """Dynamo interprets the branches of `torch.cond`, so all that they name counts as read."""
        for value in list(frame.f_locals.values()):
            function = value.__func__ if isinstance(value, types.MethodType) else value
            if isinstance(function, types.FunctionType):
                for step in steps_of(function.__code__).values():
                    if step.action is Action.READ_GLOBAL:
                        self._recorder.read_global(function.__globals__, step.name)
                    elif step.action is Action.MENTION:
                        self._recorder.mention(step.name)

    def _follower(self, code: types.CodeType) -> Callable[..., Any]:
        """What is told of each instruction of some code. Layers run the same code many times."""
        if id(code) in self._followers:
            return self._followers[id(code)][1]
        steps = dict(steps_of(code))

        def on_instruction(frame: types.FrameType, event: str, argument: Any) -> Any:
            if self._after is not None:
                self._finish_instruction()
            if frame.f_lasti in steps and event == "opcode":
                step = steps[frame.f_lasti]
                with private.plain_tensors():
                    self._take(step, frame)
                if step.action is Action.MENTION:  # which holds from now on
                    del steps[frame.f_lasti]
            return on_instruction

        self._followers[id(code)] = code, on_instruction
        return on_instruction

    def _finish_instruction(self) -> None:
        after, self._after = self._after, None
        if after is not None:
            after()

    def _take(self, step: Step, frame: types.FrameType) -> None:
        recorder, (action, name, _) = self._recorder, step
        is_users = author_of_globals(frame.f_globals) is Author.USER
        if name and action is not Action.ASK_TYPE:
            recorder.mention(name)
        if name in _SEEDING:
            raise Unfollowed(f"forward calls {name}")
        if is_users and name in _REFLECTION:
            recorder.reflect()
        if action is Action.READ_GLOBAL:
            self._read_global(step, frame, is_users)
        elif action is Action.IMPORT:
            self._read_module(name, frame)
        elif action is Action.WRITE_GLOBAL and is_users:
            raise Unfollowed(f"forward changes the global {name}")
        elif action is Action.WRITE_FREE_VARIABLE and frame.f_code in recorder.live_code:
            raise Unfollowed(f"forward changes {name}")
        elif action in (Action.WRITE_ATTRIBUTE, Action.WRITE_ITEMS):
            self._protect(step)
        elif action is Action.ASK_TYPE:
            self._show_real_type(frame, name)
        elif action is Action.ASK_CLASS and is_users:
            self.has_asked_class = True

    def _read_global(self, step: Step, frame: types.FrameType, is_users: bool) -> None:
        name = step.name
        self._recorder.read_global(frame.f_globals, name)
        value: Any = frame.f_globals.get(name, frame.f_builtins.get(name))
        for attribute in step.attributes:
            if not isinstance(value, types.ModuleType) or attribute not in vars(value):
                break
            name, value = f"{name}.{attribute}", vars(value)[attribute]
        is_impure = is_users and any(value is function for function in _IMPURE)
        is_method = isinstance(value, types.MethodType | types.BuiltinMethodType)
        if is_impure or (is_method and isinstance(value.__self__, _GENERATORS)):
            raise Unfollowed(f"forward calls {name}")
        if is_users and (value is os.environ or value is os.getenv):
            self._recorder.read_root(vars(os.environ)["_data"], "os.environ")
        if name in self._stand_ins and not frame.f_globals.get("__name__", "").startswith("torch."):
            # The stand-in is there for this one instruction, and acts as the builtin for others.
            self._after = functools.partial(setattr, builtins, name, getattr(builtins, name))
            setattr(builtins, name, self._stand_ins[name])

    def _read_module(self, name: str, frame: types.FrameType) -> None:
        for candidate in (
            name,
            name.partition(".")[0],
            f"{frame.f_globals.get('__package__')}.{name}",
        ):
            if module := sys.modules.get(candidate):
                self._recorder.read_root(module, candidate)

    def _look_up(self, builtin: Callable[..., Any], x: Any, name: str, *default: Any) -> Any:
        if threading.get_ident() == self._thread and type(name) is str:
            with private.plain_tensors():
                self._recorder.mention(name)
        return builtin(x, name, *default)

    def _show_real_type(self, frame: types.FrameType, name: str) -> None:
        """Let `type(x)` give what it gives in eager, by lending `x` another value for a moment."""
        value = frame.f_locals.get(name)
        if type(value) in _SYMBOLIC:
            frame.f_locals[name] = _SYMBOLIC[type(value)]()
        elif private.is_fake(value):
            frame.f_locals[name] = _PARAMETER if isinstance(value, torch.nn.Parameter) else _TENSOR
        else:
            return
        self._after = lambda: frame.f_locals.__setitem__(name, value)

    def _protect(self, step: Step) -> None:
        """Compare the objects that an instruction could write to, before it and after it.

        Looking at so little, for so short a time, keeps other threads' writes from being undone.
        """
        values, wants_tables = self._recorder.values, step.action is Action.WRITE_ATTRIBUTE
        targets = [x for x in self._recorder.protected if isinstance(x, Table) == wants_tables]
        if step.name:
            before = [dict.get(values[x], step.name, _ABSENT) for x in targets]
            self._after = functools.partial(self._undo_attribute, targets, step.name, before)
        elif targets:
            for pattern in targets:
                if self._has_changed(pattern):
                    live = values[pattern]
                    self._snapshots[pattern] = _version(live), *contents_of(live)
            self._after = functools.partial(self._undo_contents, targets)

    def _has_changed(self, pattern: Pattern) -> bool:
        if pattern not in self._snapshots:
            return True
        live, (version, _, items) = self._recorder.values[pattern], self._snapshots[pattern]
        if isinstance(live, dict):
            return _version(live) != version
        return list(map(id, contents_of(live)[1])) != list(map(id, items))

    def _undo_attribute(self, tables: list[Pattern], name: str, before: list[Any]) -> None:
        for table, old in zip(tables, before, strict=True):
            if dict.get(self._recorder.values[table], name, _ABSENT) is not old:
                self._restore_attribute(table, name, old)
                raise Unfollowed(f"forward changes {table.name}.{name}")

    def _restore_attribute(self, table: Pattern, name: str, old: Any) -> None:
        # A class caches its attributes, so its dictionary must not be written directly.
        if isinstance(table, Table) and (kind := table.owner):
            if old is _ABSENT:
                type.__delattr__(kind, name)
            else:
                type.__setattr__(kind, name, old)
        elif old is _ABSENT:
            dict.__delitem__(self._recorder.values[table], name)
        else:
            dict.__setitem__(self._recorder.values[table], name, old)

    def _undo_contents(self, targets: list[Pattern]) -> None:
        for pattern in filter(self._has_changed, targets):
            live, (_, keys, items) = self._recorder.values[pattern], self._snapshots[pattern]
            base = builtin_base(type(live))
            if isinstance(pattern, Table):
                old = dict(zip(keys, items, strict=True))
                for name in old.keys() | live.keys():
                    if live.get(name, _ABSENT) is not old.get(name, _ABSENT):
                        self._restore_attribute(pattern, name, old.get(name, _ABSENT))
            elif isinstance(live, dict):
                for key in set(contents_of(live)[0]).difference(keys):
                    base.__delitem__(live, key)
                for key, item in zip(keys, items, strict=True):
                    base.__setitem__(live, key, item)
            else:
                base.clear(live)
                (base.update if isinstance(live, set) else base.extend)(live, items)
            raise Unfollowed(f"forward changes {pattern.name}")


_ABSENT = object()
_TENSOR = torch.empty(0)
_PARAMETER = torch.nn.Parameter(_TENSOR)


def _version(container: Any) -> object:
    return private.dict_version(container) if isinstance(container, dict) else 0


def _symbolic_len(value: Any, /) -> Any:
    """The builtin must give an int, which would tie the graph to one batch size."""
    return value.shape[0] if private.is_fake(value) and value.ndim else _len(value)


def _isinstance_as_in_eager(value: Any, kinds: Any) -> bool:
    """A symbolic number is also of the class of the number that it stands for."""
    plain = _SYMBOLIC.get(type(value))
    return _isinstance(value, kinds) or (plain is not None and _isinstance(plain(), kinds))
