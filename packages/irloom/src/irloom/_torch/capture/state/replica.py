"""The copy of a module that is traced in its place, so that tracing leaves the module as it is.

The copy is made as the trace goes. Each object of it has the class of its original, and a
`__dict__` whose keys tell when they are looked up. Only then is the attribute recorded and copied.
So what `forward` never reads, such as a tokenizer or a counter of requests, is never guarded.
"""

from __future__ import annotations

import collections
import contextvars
import functools
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from irloom._torch.capture.state import parts
from irloom._torch.capture.state.authors import Author
from irloom._torch.capture.state.patterns import (
    Composite,
    Constant,
    Number,
    Pattern,
    Table,
    Weight,
    attributes_of,
    builtin_base,
    contents_of,
    is_same,
)
from irloom._torch.capture.state.recorder import Recorder, Unfollowed
from irloom._torch.capture.state.watcher import unwatched
from irloom._torch.private import plain_tensors

# transformers installs hooks in the first call that asks for hidden states. They act only within a
# call that asks, so a graph need not leave them behind.
_LAZY_HOOKS_FLAG = "_output_capturing_hooks_installed"
_UNCOPIED = (
    property, staticmethod, classmethod, threading.local, threading.Event, contextvars.ContextVar,
    weakref.WeakKeyDictionary, weakref.WeakValueDictionary,
)  # fmt: skip


class Assignment(NamedTuple):
    """`forward` has put `value` in the place of a tensor, under `key` of a dictionary."""

    table: Pattern
    key: Any
    old: Weight
    value: torch.Tensor


class _Key(str):
    """A key that calls `on_use` when a dictionary compares it with the name being looked up."""

    on_use: Callable[[_Key], None]
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        is_equal = str.__eq__(self, other)
        if is_equal is True:
            self.on_use(self)
        return is_equal


def _reading_all(method: Callable[..., Any]) -> Callable[..., Any]:
    def read(self: _Attributes, *args: Any) -> Any:
        self.use_all()
        return method(self, *args)

    return read


class _Attributes(dict[str, Any]):
    """The `__dict__` of a copy. `given` has the entries as they were when first used."""

    def __init__(self, replica: Replica, table: Table) -> None:
        self.replica, self.table = replica, table
        self.given: dict[str, Any] = {}
        for name in table.keys:
            key = _Key(name)
            key.on_use = self.use
            self[key] = None

    def use(self, key: _Key) -> None:
        if (name := str(key)) not in self.given:
            self.given[name] = None
            self[key] = self.given[name] = unwatched(self.replica.attribute, self.table, name)

    def use_all(self) -> None:
        if not self.table.is_closed or len(self.given) < len(self.table.keys):
            self.table.is_closed = True
            entries = list(dict.keys(self))
            for key in entries:
                if type(key) is _Key:
                    self.use(key)

    __iter__ = _reading_all(dict.__iter__)
    __eq__ = _reading_all(dict.__eq__)
    __or__ = _reading_all(dict.__or__)
    keys = _reading_all(dict.keys)
    values = _reading_all(dict.values)
    items = _reading_all(dict.items)

    def copy(self) -> dict[str, Any]:
        return {str(key): value for key, value in self.items()}

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (self.copy(),)


class Replica:
    """Copies objects by their patterns.

    `tensors` has the traced tensor for the id of each real one that has one. `numbers` has the
    symbolic number for the name of each attribute that is to be an input. `forward_for` gives what
    is to run in place of a copy's `forward`, or None.
    """

    def __init__(
        self,
        recorder: Recorder,
        tensors: Mapping[int, torch.Tensor],
        numbers: Mapping[str, Any],
        forward_for: Callable[[Any], Any],
    ) -> None:
        self._forward_for = forward_for
        self._recorder, self._tensors, self._numbers = recorder, tensors, numbers
        self.inputs: dict[str, Number] = {}
        self._added: set[tuple[Table, str]] = set()
        self._copies: dict[Pattern, Any] = {}
        self._tables: dict[Table, tuple[dict[str, Any], dict[str, Any]]] = {}  # now, and at first
        self._contents: dict[Composite, tuple[list[Any], list[Any]]] = {}
        self._fields: list[tuple[Composite, Callable[[], Any], Any]] = []

    def attribute(self, table: Table, name: str) -> Any:
        if name == "_compiled_call_impl":  # what `Module.compile` leaves calls the original
            return None
        if name in ("_backward_hooks", "_backward_pre_hooks"):  # a graph records no gradients
            return {}
        with plain_tensors():
            pattern = self._recorder.read(table, name)
            if pattern is None:
                raise Unfollowed(f"{table.name}.{name} was deleted during the export")
            return self.copy(pattern)

    def copy(self, pattern: Pattern) -> Any:
        if isinstance(pattern, Number):
            return self._number(pattern)
        if isinstance(pattern, Constant):
            self._recorder.require_inert(pattern)
            return pattern.value
        if pattern not in self._copies:
            original = self._recorder.values[pattern]
            if isinstance(pattern, Composite):
                self._copies[pattern] = self._composite(pattern, original)
            else:
                self._copies[pattern] = self._tensor(original)
        return self._copies[pattern]

    def assignments(self) -> list[Assignment]:
        """What the trace has done to the copy. Raises `Unfollowed` if a graph cannot do it too."""
        found: list[Assignment] = []
        for table, (now, given) in self._tables.items():
            entries = {str(key): value for key, value in dict.items(now)}
            for key in entries.keys() ^ set(table.keys):
                if key != _LAZY_HOOKS_FLAG and (table, key) not in self._added:
                    raise Unfollowed(f"forward changes {table.name}.{key}")
            for key, old in given.items():
                if key != _LAZY_HOOKS_FLAG and key in table.entries:
                    found += _assigned(table, key, table.entries[key], old, entries[key])
        for pattern, (old_keys, old_items) in self._contents.items():
            keys, items = contents_of(self._copies[pattern])
            if pattern.name.endswith("._forward_hooks"):
                while len(items) > len(old_items) and _is_lazy_hook(items[-1]):
                    del keys[-1], items[-1]
            if len(items) != len(old_items) or not all(map(is_same, keys, old_keys)):
                raise Unfollowed(f"forward changes {pattern.name}")
            for n, part in enumerate(pattern.items or ()):
                key = keys[n] if keys else None
                found += _assigned(pattern, key, part, old_items[n], items[n])
        for pattern, get, old in self._fields:
            if not is_same(get(), old):
                raise Unfollowed(f"forward changes {pattern.name}")
        return found

    def _number(self, pattern: Number) -> Any:
        pattern.is_copied = True
        if self.inputs.get(pattern.name, pattern) is pattern and pattern.name in self._numbers:
            pattern.is_input = True
            self.inputs[pattern.name] = pattern
            return self._numbers[pattern.name]
        return pattern.value

    def _tensor(self, original: torch.Tensor) -> torch.Tensor:
        traced = self._tensors.get(id(original), original)
        for name, value in list(vars(original).items()):
            vars(traced).setdefault(name, value)
        return traced

    def _composite(self, pattern: Composite, original: Any) -> Any:
        recorder = self._recorder
        if self._stays_live(pattern, original):
            recorder.expose(pattern, Author.USER)
            return original
        if not pattern.is_mutable:
            return self._immutable(pattern, original)
        if isinstance(original, weakref.ref):
            (target,) = map(self.copy, pattern.fields.values())
            return original if target is None else weakref.ref(target)
        recorder.copied.add(pattern)
        if isinstance(original, types.FunctionType):
            return self._function(pattern, original)
        copy: Any
        if isinstance(original, np.ndarray):
            copy = original.copy("K")
        else:
            copy = self._copies[pattern] = builtin_base(pattern.kind).__new__(pattern.kind)
            self._fill(pattern, original, copy)
        for getter in pattern.fields:
            self._fields.append((pattern, functools.partial(getter, copy), getter(copy)))
        return copy

    def _fill(self, pattern: Composite, original: Any, copy: Any) -> None:
        base = builtin_base(pattern.kind)
        if pattern.attributes is not None:
            self._give_attributes(copy, pattern.attributes)
        slots = parts.slots_of(pattern.kind)
        for name, part in zip(parts.fields_of(original), pattern.fields.values(), strict=True):
            if (value := self.copy(part)) is parts.UNSET:
                continue
            if name in slots:
                slots[name].__set__(copy, value)
            else:
                object.__setattr__(copy, name, value)
        if pattern.items is None:
            return
        items = list(map(self.copy, pattern.items))
        if pattern.keys is not None:
            for key, real, item in zip(pattern.keys, contents_of(original)[0], items, strict=True):
                is_object = isinstance(key, Composite | Weight)
                base.__setitem__(copy, self.copy(key) if is_object else real, item)
        elif base is collections.deque:
            base.__init__(copy, items, original.maxlen)
        else:
            base.__init__(copy, items)
        self._contents[pattern] = contents_of(copy)

    def _give_attributes(self, copy: Any, table: Table) -> None:
        if isinstance(copy, types.SimpleNamespace):  # whose `__dict__` cannot be replaced
            table.is_closed = True
            given = {name: self.attribute(table, name) for name in table.keys}
            attributes_of(copy).update(given)
            self._tables[table] = attributes_of(copy), given
            return
        if table not in self._tables:
            attributes = _Attributes(self, table)
            self._tables[table] = attributes, attributes.given
            if "forward" not in table.keys and (forward := self._forward_for(copy)):
                attributes["forward"] = forward
                self._added.add((table, "forward"))
        object.__setattr__(copy, "__dict__", self._tables[table][0])

    def _immutable(self, pattern: Composite, original: Any) -> Any:
        if pattern.items is not None:
            items = list(map(self.copy, pattern.items))
            if all(a is b for a, b in zip(items, contents_of(original)[1], strict=True)):
                return original
            base = builtin_base(pattern.kind)
            return base.__new__(pattern.kind, items)
        first, second, *others = map(self.copy, pattern.fields.values())
        if isinstance(original, types.MethodType):
            return types.MethodType(first, second)
        if isinstance(original, types.BuiltinMethodType):
            return getattr(second, first)
        return type(original)(first, *second, **others[0])

    def _function(self, pattern: Composite, original: types.FunctionType) -> Any:
        # A function may be in its own closure, so it gets its cells before they get contents.
        closure: Any = pattern.fields.get(parts.CLOSURE)
        cells = closure.items if closure else []
        new_cells = [cell for cell in cells if cell not in self._copies]
        self._recorder.copied.update(new_cells)
        self._copies.update((cell, types.CellType()) for cell in new_cells)
        copy = self._copies[pattern] = types.FunctionType(
            original.__code__, original.__globals__, closure=tuple(map(self.copy, cells))
        )
        functools.update_wrapper(copy, original)
        copy.__dict__ = dict(vars(original))
        _, copy.__defaults__, copy.__kwdefaults__ = (
            self.copy(part) for part in pattern.fields.values() if part is not closure
        )
        for cell in new_cells:
            contents = self.copy(self._recorder.read_cell(cell))
            if contents is not parts.UNSET:
                self._copies[cell].cell_contents = contents
            get = functools.partial(parts.cell_contents, self._copies[cell])
            self._fields.append((cell, get, contents))
        return copy

    def _stays_live(self, pattern: Composite, original: Any) -> bool:
        recorder = self._recorder
        if pattern in recorder.live or id(original) in recorder.uncopied:
            return True
        if isinstance(original, types.FunctionType):
            if original.__code__.co_freevars in ((), ("__class__",)):
                return not (original.__defaults__ or original.__kwdefaults__)
            closure: Any = pattern.fields[parts.CLOSURE]
            return any(self._stays_live(cell, recorder.values[cell]) for cell in closure.items)
        # A copy with a finalizer would release the original's resources when it dies.
        return isinstance(original, _UNCOPIED) or hasattr(pattern.kind, "__del__")


def _assigned(table: Pattern, key: Any, part: Pattern, old: Any, new: Any) -> Iterator[Assignment]:
    if is_same(new, old):
        return
    is_plain = isinstance(new, torch.Tensor) and not isinstance(new, torch.nn.Parameter)
    if type(key) is not str or not isinstance(part, Weight) or not is_plain:
        raise Unfollowed(f"forward changes {part.name}")
    yield Assignment(table, key, part, new)


def _is_lazy_hook(hook: Any) -> bool:
    return getattr(hook, "__module__", "").startswith("transformers.")
