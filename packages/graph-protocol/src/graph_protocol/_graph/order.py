"""Topological order, and the cycles that rule one out."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from graph_protocol._graph.edges import Adjacency, Edges, reverse
from graph_protocol._graph.protocol import Graph, N, V
from graph_protocol._support.findings import InputError

_NODES_SHOWN = 8


class CycleError(InputError):
    """A graph has no valid order. `cycle` is what `find_cycle` returns for it."""

    def __init__(self, cycle: Sequence[Hashable]) -> None:
        names = [str(node) for node in cycle[:_NODES_SHOWN]]
        if len(cycle) > _NODES_SHOWN:
            names.append(f"({len(cycle) - _NODES_SHOWN} more)")
        super().__init__(f"the graph has a cycle: {' -> '.join([*names, names[0]])}")
        self.cycle: list[Any] = list(cycle)

    def __reduce__(self) -> tuple[type[CycleError], tuple[list[Any]]]:
        return type(self), (self.cycle,)


def topological_order(graph: Graph[N, V]) -> list[N]:
    """The nodes, each after all that it depends on. Raises `CycleError` if there is no such order.

    The sort is stable: each step takes the earliest node that is ready, so a valid program order
    comes back unchanged.
    """
    edges = Edges(graph)
    return edges.named(sorted_numbers(edges))


def sorted_numbers(edges: Edges[N, V]) -> list[int]:
    if all(source < node for node, before in enumerate(edges.before) for source in before):
        return list(range(len(edges.before)))
    waiting = [len(before) for before in edges.before]
    users = reverse(edges.before)
    ready = [node for node, count in enumerate(waiting) if not count]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for user in users[order[-1]]:
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, user)
    if len(order) < len(waiting):
        raise CycleError(edges.named(_first_cycle(edges.before)))
    return order


def find_cycle(graph: Graph[N, V]) -> list[N] | None:
    """A shortest cycle through the earliest node that lies on any, or None.

    The list starts at that node. Each node is a dependency of the next, and the last of the first.
    """
    edges = Edges(graph)
    return edges.named(_first_cycle(edges.before)) or None


def strongly_connected_components(graph: Graph[N, V]) -> list[list[N]]:
    """The largest groups of nodes that all depend on each other; a node on no cycle stands alone.

    A group follows those that it depends on, and lists its nodes in program order.
    """
    edges = Edges(graph)
    return [edges.named(component) for component in _components(edges.before)]


def _first_cycle(before: Adjacency) -> list[int]:
    cyclic = (c[0] for c in _components(before) if len(c) > 1 or c[0] in before[c[0]])
    start = min(cyclic, default=None)
    if start is None:
        return []
    feeds: dict[int, int] = {}
    queue = deque([start])
    while start not in feeds:
        node = queue.popleft()
        for source in before[node]:
            if source not in feeds:
                feeds[source] = node
                queue.append(source)
    cycle = [start]
    while feeds[cycle[-1]] != start:
        cycle.append(feeds[cycle[-1]])
    return cycle


def _components(edges: Adjacency) -> Iterator[list[int]]:
    """Tarjan's algorithm. A node's place on the stack of unassigned nodes serves as its index."""
    unseen, assigned = -1, len(edges)
    low = [unseen] * len(edges)
    for root in range(len(edges)):
        if low[root] != unseen:
            continue
        low[root] = 0
        unassigned = [root]
        path = [(root, 0, iter(edges[root]))]
        while path:
            node, place, targets = path[-1]
            for target in targets:
                if low[target] == unseen:
                    low[target] = len(unassigned)
                    unassigned.append(target)
                    path.append((target, low[target], iter(edges[target])))
                    break
                low[node] = min(low[node], low[target])
            else:
                path.pop()
                if low[node] < place:
                    parent = path[-1][0]
                    low[parent] = min(low[parent], low[node])
                    continue
                component = sorted(unassigned[place:])
                del unassigned[place:]
                for member in component:
                    low[member] = assigned
                yield component
