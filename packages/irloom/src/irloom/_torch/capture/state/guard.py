"""Checking on each call that a module's state is as an export found it, and fetching its weights.

Matching the patterns takes milliseconds for a large model, so it is done once, and leaves a
binding: flat lists of the dictionaries, lists and objects that were visited. While none of those
has changed, the match still holds. CPython gives each state of a dictionary a version, so that
takes a few comparisons of lists, with no loop in Python. Their cost is that of the cache misses,
since the last call has streamed all the weights through the cache.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from operator import call, getitem
from typing import Any, NamedTuple

import torch

from irloom._torch.capture.state.fingerprints import Fingerprint
from irloom._torch.capture.state.patterns import (
    Composite,
    Constant,
    Getter,
    Number,
    Pattern,
    Table,
    Token,
    Weight,
    attributes_of,
    contents_of,
    is_same,
    signature,
)
from irloom._torch.private import dict_version, is_wrapper
from irloom._torch.regions.calling.frozen import pass_on_writes, write_counts

# A table and a key in it.
_Place = tuple[Any, Any]


class Difference(NamedTuple):
    """Something that is not as it was. `value` is what is there now."""

    pattern: Pattern
    name: str
    value: Any


class _Fields:
    """Lets a field be fetched as an item is, with its getter for a key."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, getter: Getter) -> Any:
        return getter(self._owner)


class _Places(NamedTuple):
    """Where some values are. It keeps none that has been replaced."""

    tables: list[Any]
    keys: list[Any]

    def add(self, place: _Place) -> None:
        self.tables.append(place[0])
        self.keys.append(place[1])

    def values(self) -> list[Any]:
        return list(map(getitem, self.tables, self.keys))


class _Mismatch(Exception):
    pass


class _Visit(NamedTuple):
    """What was found in a dictionary: its keys, and the key, pattern and id of each value read."""

    has_same_keys: Callable[[Any], bool]
    entries: list[tuple[Any, Pattern, int]]


class Binding:
    """A match of patterns against live objects.

    With `is_thorough` it goes on past a difference, to list them all.
    """

    def __init__(self, roots: Iterable[tuple[Any, Pattern]], is_thorough: bool = False) -> None:
        self.differences: list[Difference] = []
        self.places: dict[Pattern, _Place] = {}  # of the weights and the numbers
        self.dictionaries: dict[Pattern, dict[Any, Any]] = {}
        self._is_thorough = is_thorough
        self._met: dict[Pattern, int] = {}
        self._pattern_of: dict[int, Pattern] = {}
        self._tied: set[Pattern] = set()
        self._kept: list[Any] = []  # so that nothing else can take an id that is compared
        self._empties: list[Any] = []
        self._tables: list[dict[Any, Any]] = []
        self._versions: list[object] = []
        self._visits: list[_Visit] = []
        self._sequences: list[Any] = []
        self._lengths: list[int] = []
        self._item_ids: list[int] = []
        self._probes: list[Callable[[], Any]] = []
        self._probe_ids: list[int] = []
        self._readers: list[Callable[[], Any]] = []
        self._readings: list[Any] = []
        self._attributed, self._attribute_ids = _Places([], []), list[int]()
        self._wrappers, self._write_counts = _Places([], []), list[int]()
        self.objects: list[weakref.ref[Any]] = []
        self._kinds: list[type] = []
        for value, pattern in roots:
            self._match(pattern, value, ((value,), 0))

    def holds(self) -> bool:
        for visited in self._tables, self._versions, self._empties, self.objects:
            visited.copy()  # a tight loop, in which the misses overlap
        versions = list(map(dict_version, self._tables))
        return (
            (versions == self._versions or self._tolerates(versions))
            and not any(self._empties)
            and list(map(type, map(call, self.objects))) == self._kinds
            and list(map(len, self._sequences)) == self._lengths
            and list(map(id, chain.from_iterable(self._sequences))) == self._item_ids
            and list(map(id, map(call, self._probes))) == self._probe_ids
            and list(map(call, self._readers)) == self._readings
            and list(map(id, map(vars, self._attributed.values()))) == self._attribute_ids
            and write_counts(self._wrappers.values()) == self._write_counts
        )

    def varying_numbers(self) -> dict[str, int | float]:
        """The present values of the attributes that are inputs of the graph, or have changed."""
        changed = {each.pattern for each in self.differences}
        numbers = {}
        for pattern, (table, key) in self.places.items():
            if not (isinstance(pattern, Number) and pattern.is_copied):
                continue
            if (pattern.is_input or pattern in changed) and type(table[key]) in (int, float):
                numbers[pattern.name] = table[key]
        return numbers

    def _tolerates(self, versions: list[object]) -> bool:
        """Whether the dictionaries have changed only in what was not read, or is an input."""
        changed = [n for n, old in enumerate(self._versions) if old != versions[n]]
        for n in changed:
            table, visit = self._tables[n], self._visits[n]
            if not visit.has_same_keys(table):
                return False
            for key, pattern, old in visit.entries:
                value = dict.get(table, key)
                if id(value) != old and not self._may_replace(pattern, value):
                    return False
        self._versions = versions
        return True

    def _may_replace(self, pattern: Pattern, value: Any) -> bool:
        if isinstance(pattern, Weight):  # whose signature is checked on each call
            is_alone = pattern not in self._tied and pattern.attributes is None
            return is_alone and isinstance(value, torch.Tensor)
        return isinstance(pattern, Constant) and _fits(pattern, value)

    def _differ(self, pattern: Pattern, value: Any, name: str | None = None) -> None:
        self.differences.append(Difference(pattern, name or pattern.name, value))
        if not self._is_thorough:
            raise _Mismatch

    def _match(self, pattern: Pattern, value: Any, place: _Place) -> None:
        if isinstance(pattern, Constant):
            self._kept.append(value)
            if isinstance(pattern, Number):
                self.places[pattern] = place
            if not _fits(pattern, value):
                self._differ(pattern, value)
        elif isinstance(pattern, Table):
            self._match_table(pattern, value)
        elif isinstance(pattern, Token):
            self._meet(pattern, -1 - value, value)
        elif isinstance(pattern, Weight):
            self._match_weight(pattern, value, place)
        elif isinstance(pattern, Composite):
            if type(value) is not pattern.kind:
                self._differ(pattern, value)
            elif not pattern.is_mutable or self._meet(pattern, id(value), value):
                self._match_composite(pattern, value)

    def _meet(self, pattern: Pattern, identity: int, value: Any) -> bool:
        """Whether this is the first meeting. Objects must be one, or two, as they were."""
        if pattern in self._met:
            self._tied.add(pattern)
            if self._met[pattern] != identity:
                self._differ(pattern, value)
            return False
        self._met[pattern] = identity
        if self._pattern_of.setdefault(identity, pattern) is not pattern:
            self._differ(pattern, value)
        return True

    def _match_weight(self, pattern: Weight, value: Any, place: _Place) -> None:
        if not isinstance(value, torch.Tensor):
            self._differ(pattern, value)
        elif pattern.signature is not None and self._meet(pattern, id(value), value):
            self.places[pattern] = place
            if signature(value) != pattern.signature:
                self._differ(pattern, value)
            elif pattern.values is not None and value.tolist() != pattern.values:
                self._differ(pattern, repr(value.tolist()))
            elif pattern.attributes is not None:
                self._match_table(pattern.attributes, vars(value))
                # `swap_tensors`, with which a module converts its weights, replaces the dictionary.
                self._attributed.add(place)
                self._attribute_ids.append(id(vars(value)))
            if is_wrapper(value):
                self._wrappers.add(place)
                self._write_counts.append(pass_on_writes(value))
            if pattern.values is not None:
                self._readers.append(lambda: place[0][place[1]].tolist())
                self._readings.append(pattern.values)

    def _match_table(self, pattern: Table, table: dict[Any, Any]) -> None:
        if self.dictionaries.get(pattern) is table:
            return
        self.dictionaries[pattern] = table
        version = dict_version(table)  # before the entries, in case another thread writes
        if (key := pattern.key_that_differs(table)) is not None:
            self._differ(pattern, dict.get(table, key), f"{pattern.name}.{key}".lstrip("."))
            return
        entries = [(key, part, dict.get(table, key)) for key, part in pattern.entries.items()]
        self._visit(table, version, lambda now: pattern.key_that_differs(now) is None, entries)

    def _visit(
        self,
        table: dict[Any, Any],
        version: object,
        has_same_keys: Callable[[Any], bool],
        entries: Sequence[tuple[Any, Pattern, Any]],
    ) -> None:
        self._tables.append(table)
        self._versions.append(version)
        self._visits.append(_Visit(has_same_keys, [(k, x, id(value)) for k, x, value in entries]))
        for key, part, value in entries:
            self._match(part, value, (table, key))

    def _match_composite(self, pattern: Composite, value: Any) -> None:
        if pattern.attributes is not None and pattern.kind.__weakrefoffset__:
            self.objects.append(weakref.ref(value))
            self._kinds.append(pattern.kind)
        else:
            self._kept.append(value)
        if pattern.items is not None:
            self._match_items(pattern, pattern.items, value)
        if pattern.registry is not None:
            self._match_table(pattern.registry, value)
        if pattern.attributes is not None:
            self._match_table(pattern.attributes, attributes_of(value))
        for getter, part in pattern.fields.items():
            found = getter(value)
            if type(found) is bytes:  # an array's contents, which are new each time
                self._readers.append(functools.partial(getter, value))
                self._readings.append(found)
            elif pattern.is_mutable and pattern.fields_may_change:
                self._probes.append(functools.partial(getter, value))
                self._probe_ids.append(id(found))
            self._match(part, found, (_Fields(value), getter))

    def _match_items(self, pattern: Composite, parts: list[Pattern], container: Any) -> None:
        version = dict_version(container) if pattern.keys else 0
        keys, items = contents_of(container)
        if len(items) != len(parts):
            self._differ(pattern, len(items))
        elif not items:
            self._empties.append(container)
        elif pattern.keys:
            self.dictionaries[pattern] = container
            for n, part in enumerate(pattern.keys):
                self._match(part, keys[n], (keys, n))
            if isinstance(container, collections.OrderedDict) and len(keys) > 1:
                self._watch_sequence(container, keys)  # `move_to_end` makes no new version
            entries = list(zip(keys, parts, items, strict=True))
            self._visit(container, version, functools.partial(_has_keys, keys), entries)
        else:
            if pattern.is_mutable:
                self._watch_sequence(container, items)
            is_indexed = not isinstance(container, set | frozenset)
            for n, part in enumerate(parts):
                self._match(part, items[n], (container if is_indexed else items, n))

    def _watch_sequence(self, container: Any, items: list[Any]) -> None:
        self._sequences.append(container)
        self._lengths.append(len(items))
        self._item_ids += map(id, items)


def _fits(pattern: Constant, value: Any) -> bool:
    if isinstance(pattern, Number) and pattern.is_input:
        return type(value) is type(pattern.value)
    if type(pattern.value) is Fingerprint and pattern.value.matches(value):
        pattern.value = value
    return is_same(value, pattern.value)


def _has_keys(keys: list[Any], table: dict[Any, Any]) -> bool:
    now = contents_of(table)[0]
    return len(now) == len(keys) and all(map(is_same, now, keys))


class Bound(NamedTuple):
    """The binding for a module and its `forward`, with the places of what a graph takes."""

    forward: int
    binding: Binding
    fetched: _Places
    watches: list[weakref.ref[Any]]


class StateGuard:
    """The state that one trace read.

    `module` and `forward` are the patterns of the module and of what replaces its `forward`.
    `roots` are globals, classes and such. `fetched` are the weights and numbers that a call needs.
    """

    def __init__(
        self,
        module: Pattern,
        forward: Pattern,
        roots: Sequence[tuple[Any, Pattern]],
        fetched: Sequence[Pattern] = (),
    ) -> None:
        self.module, self.forward, self.roots, self.fetched = module, forward, roots, fetched
        self._bound: Bound | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> StateGuard:
        return StateGuard(self.module, self.forward, self.roots, self.fetched)

    def check(self, module: Any, forward: Any) -> Bound | None:
        """Where a call finds what it needs, or None if the state is not as it was."""
        bound = self._bound
        if bound is None or bound.forward != id(forward) or not bound.binding.holds():
            self.release()
            bound = self._bound = self._bind(module, forward)
        return bound

    def release(self, *_: Any) -> None:
        """Let go of the live objects. The next check matches them afresh."""
        self._bound = None

    def compare(self, module: Any, forward: Any) -> Binding:
        """A binding that lists all the differences."""
        return Binding(self._all_roots(module, forward), is_thorough=True)

    def _all_roots(self, module: Any, forward: Any) -> list[tuple[Any, Pattern]]:
        return [(module, self.module), (forward, self.forward), *self.roots]

    def _bind(self, module: Any, forward: Any) -> Bound | None:
        try:
            binding = Binding(self._all_roots(module, forward))
        except _Mismatch:
            return None
        fetched = _Places([], [])
        for pattern in self.fetched:
            fetched.add(binding.places[pattern])
        # The binding holds the tables of submodules, and so their weights. It ends when one dies.
        release = functools.partial(_release, weakref.ref(self))
        watches = [weakref.ref(each(), release) for each in binding.objects]
        return Bound(id(forward), binding, fetched, watches)


def _release(reference: weakref.ref[StateGuard], _: Any) -> None:
    if (guard := reference()) is not None:
        guard.release()
