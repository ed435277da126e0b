"""Proposing which tensors of two models stand for the same thing.

Names prove little: one more node renumbers all that follow, and each exporter has its own. So there
are four sources of candidates, and the values then decide between them.

    boundaries   what leaves a module, against what leaves the module of the same path
    structure    inside a module, the longest common runs of operators and shapes
    names        the same name in the same module
    contents     the tensor of the same shape that is nearest in a few sampled elements
"""

from __future__ import annotations

import difflib
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = "np.ndarray[Any, Any]"
ModulePath: TypeAlias = tuple[str, ...]
Pair: TypeAlias = tuple[str, str]

_SAMPLES = 16


class Recorded(NamedTuple):
    """A value that a model computes, from the values named in `sources`.

    A tensor may have a second reading: its value after an activation that a rewrite may have merged
    into it. Anything else has none. `op` is in lower case, and ATen's where that is known.
    """

    readings: list[Array]
    node: str
    op: str
    module: ModulePath
    sources: tuple[str, ...]


Trace: TypeAlias = Mapping[str, Recorded]  # by name, in running order


def boundary_pairs(first: Trace, second: Trace) -> Iterator[Pair]:
    leaving = _leaving(second)
    for module, ours in _leaving(first).items():
        yield from _aligned(_shapes(first, ours), _shapes(second, leaving.get(module, [])))


def inner_pairs(first: Trace, second: Trace) -> Iterator[Pair]:
    """By structure and by name."""
    shared = _modules(first) & _modules(second)
    members = _members(second, shared)
    for module, ours in _members(first, shared).items():
        theirs = members.get(module, [])
        forms = [
            {name: (trace[name].op, trace[name].readings[0].shape) for name in names}
            for trace, names in ((first, ours), (second, theirs))
        ]
        yield from ((name, name) for name in ours if name in forms[1])
        yield from (pairs := list(_aligned(*forms)))
        yield from _replaced(_shapes(first, ours), _shapes(second, theirs), pairs)


def similar_pairs(first: Trace, second: Trace) -> Iterator[Pair]:
    """For each float tensor of the first model, the most similar of the second."""
    others = _sampled(second)
    for shape, ours in _sampled(first).items():
        if theirs := others.get(shape):
            names, samples = list(theirs), np.stack(list(theirs.values()))
            for name, own in ours.items():
                yield name, names[int(abs(samples - own).sum(axis=1).argmin())]


def _sampled(trace: Trace) -> dict[Hashable, dict[str, Array]]:
    found: defaultdict[Hashable, dict[str, Array]] = defaultdict(dict)
    for name, value in trace.items():
        for array in value.readings[:1]:
            if array.size and array.dtype.kind in "fV":
                places = np.random.default_rng(0).integers(array.size, size=_SAMPLES)
                samples = np.nan_to_num(array.flat[places].astype(float), posinf=0, neginf=0)
                found[array.shape][name] = samples / _SAMPLES  # so that no sum overflows
    return found


def _enclosing(module: ModulePath) -> Iterator[ModulePath]:
    """The module and those around it, out to the model itself."""
    return (module[:depth] for depth in range(len(module), -1, -1))


def _modules(trace: Trace) -> set[ModulePath]:
    return {(), *(outer for value in trace.values() for outer in _enclosing(value.module))}


def without_wrappers(first: Trace, second: Trace) -> tuple[Trace, Trace]:
    """The traces without any module around a whole model that keeps their paths apart."""

    def unwrapped(trace: Trace) -> Iterator[Trace]:
        yield trace
        while len({value.module[0] for value in trace.values() if value.module}) == 1:
            trace = {name: x._replace(module=x.module[1:]) for name, x in trace.items()}
            yield trace

    options = itertools.product(unwrapped(first), unwrapped(second))
    return max(options, key=lambda both: len(_modules(both[0]) & _modules(both[1])))


def _leaving(trace: Trace) -> dict[ModulePath, list[str]]:
    """For each module, the tensors that it computes and something outside it reads."""
    readers: defaultdict[str, set[ModulePath]] = defaultdict(set)
    for value in trace.values():
        for source in value.sources:
            readers[source].add(value.module)
    found: defaultdict[ModulePath, list[str]] = defaultdict(list)
    for name, value in trace.items():
        for module in _enclosing(value.module) if value.readings else ():
            if any(reader[: len(module)] != module for reader in readers[name]):
                found[module].append(name)
    return found


def _members(trace: Trace, shared: set[ModulePath]) -> dict[ModulePath, list[str]]:
    """The tensors, each under the innermost of its modules that both models have."""
    found: defaultdict[ModulePath, list[str]] = defaultdict(list)
    for name, value in trace.items():
        if value.readings:
            found[next(x for x in _enclosing(value.module) if x in shared)].append(name)
    return found


def _shapes(trace: Trace, names: Sequence[str]) -> dict[str, Hashable]:
    return {name: trace[name].readings[0].shape for name in names}


def _aligned(first: Mapping[str, Hashable], second: Mapping[str, Hashable]) -> Iterator[Pair]:
    """The names whose keys lie in the runs that two sequences have in common."""
    ours, theirs = list(first), list(second)
    keys = list(first.values()), list(second.values())
    for a, b, size in difflib.SequenceMatcher(None, *keys, autojunk=False).get_matching_blocks():
        yield from zip(ours[a : a + size], theirs[b : b + size], strict=True)


def _replaced(
    first: Mapping[str, Hashable], second: Mapping[str, Hashable], pairs: Sequence[Pair]
) -> Iterator[Pair]:
    """What comes just before two aligned tensors, as where one activation replaces another."""
    before = [dict(zip(list(names)[1:], names, strict=False)) for names in (first, second)]
    for ours, theirs in pairs:
        a, b = before[0].get(ours), before[1].get(theirs)
        if a is not None and b is not None and first[a] == second[b]:
            yield a, b
