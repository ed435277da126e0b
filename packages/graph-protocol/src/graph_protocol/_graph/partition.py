"""Grouping nodes into regions that can each run as one step.

Nodes join a contracted graph in topological order, and each merges with the regions of its
operands unless a second path connects them. That path is sought from both ends at once, so the
cheaper end sets the cost, and only among regions whose rank lies between the two.

    a = neg(x)      With `sort` unsupported, `a` and `b` merge. `d` merges with neither, since the
    b = exp(a)      region would both feed `c` and wait for it: b -> c -> d is the second path.
    c = sort(b)
    d = add(b, c)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from itertools import cycle

from graph_protocol._graph.edges import Edges
from graph_protocol._graph.order import sorted_numbers
from graph_protocol._graph.protocol import Graph, N, V

# Searches draw on one budget of steps, which each attempt to merge tops up. That keeps the time
# linear, and a search that runs out merely leaves two regions apart.
_INITIAL_STEPS = 200_000
_STEPS_PER_ATTEMPT = 48

# Dictionaries of numbers serve as sets, because the garbage collector need not track them.
_Neighbours = dict[int, dict[int, None]]


def partition(
    graph: Graph[N, V],
    supported: Callable[[N], bool],
    *,
    key: Callable[[N], Hashable] | None = None,
    max_size: int | None = None,
) -> list[list[N]]:
    """Split the supported nodes into regions, so that contracting them all leaves no cycle.

    Each region is connected by data flow, has at most `max_size` nodes, all of equal `key`, and
    lists them in topological order. Regions come in the order of their first nodes. Neighbouring
    regions are merged wherever that is legal, short of a search budget that is linear in the
    graph's size. Raises `CycleError` if `graph` has a cycle.
    """
    if max_size is not None and max_size < 1:
        raise ValueError(f"max_size must be at least 1, not {max_size}")
    edges = Edges(graph)
    order = sorted_numbers(edges)
    keys = {i: key(node) if key else None for i, node in enumerate(edges.nodes) if supported(node)}
    position = sorted(range(len(order)), key=order.__getitem__)
    regions = _Contraction(len(order), max_size or len(order))
    for step, node in enumerate(order):
        regions.add(node, step, edges.before[node])
        if node in keys:
            alike = [i for i in edges.data[node] if i in keys and keys[i] == keys[node]]
            # Latest first: a path from an earlier operand may run through a later one.
            for operand in sorted(alike, key=position.__getitem__, reverse=True):
                regions.try_merge(operand, node)

    members: defaultdict[int, list[N]] = defaultdict(list)
    for node in order:
        if node in keys:
            members[regions.find(node)].append(edges.nodes[node])
    return list(members.values())


class _Contraction:
    """A union-find whose sets form an acyclic graph. Ranks never fall along an edge."""

    def __init__(self, count: int, max_size: int) -> None:
        self._leader = list(range(count))
        self._size = [1] * count
        self._rank = [0] * count
        self._sources: _Neighbours = {}
        self._targets: _Neighbours = {}
        self._max_size = max_size
        self._budget = _INITIAL_STEPS

    def find(self, node: int) -> int:
        leader = self._leader
        while leader[node] != node:
            leader[node] = leader[leader[node]]
            node = leader[node]
        return node

    def add(self, node: int, rank: int, before: tuple[int, ...]) -> None:
        self._rank[node] = rank
        self._sources[node] = dict.fromkeys(map(self.find, before))
        self._targets[node] = {}
        for source in self._sources[node]:
            self._targets[source][node] = None

    def try_merge(self, producer: int, consumer: int) -> None:
        source, target = self.find(producer), self.find(consumer)
        if source == target or self._size[source] + self._size[target] > self._max_size:
            return
        if self._align(source, target):
            self._merge(source, target)

    def _align(self, source: int, target: int) -> bool:
        """Give both ends of an edge one rank, if the edge is the only path between them."""
        self._budget += _STEPS_PER_ATTEMPT
        if len(self._sources[target]) == 1:
            self._rank[target] = self._rank[source]
            return True
        ahead, behind = {source}, {target}
        sides = [
            (self._search(source, target, self._targets, ahead, behind), ahead, target),
            (self._search(target, source, self._sources, behind, ahead), behind, source),
        ]
        if len(self._sources[target]) < len(self._targets[source]):
            sides.reverse()
        alternating = cycle(sides)
        while self._budget:
            self._budget -= 1
            search, seen, goal = next(alternating)
            met = next(search, None)
            if met:
                break
            if met is None:
                for region in seen:
                    self._rank[region] = self._rank[goal]
                return True
        return False

    def _search(
        self, start: int, goal: int, edges: _Neighbours, seen: set[int], other: set[int]
    ) -> Iterator[bool]:
        """Follow one edge a step, and tell whether it met what the `other` search has seen."""
        low, high = sorted((self._rank[start], self._rank[goal]))
        queue = [start]
        for region in queue:
            for neighbour in edges[region]:
                if region == start and neighbour == goal:
                    continue
                if neighbour not in seen and low <= self._rank[neighbour] <= high:
                    seen.add(neighbour)
                    queue.append(neighbour)
                yield neighbour in other

    def _merge(self, source: int, target: int) -> None:
        sources, targets = self._sources, self._targets
        del targets[source][target], sources[target][source]
        gone, kept = sorted((source, target), key=lambda r: len(sources[r]) + len(targets[r]))
        for outward, inward in ((sources, targets), (targets, sources)):
            for neighbour in outward.pop(gone):
                del inward[neighbour][gone]
                inward[neighbour][kept] = outward[kept][neighbour] = None
        self._leader[gone] = kept
        self._size[kept] += self._size[gone]
