"""Finding the regions that a graph repeats, such as the layers of a network.

Nodes that look alike are seeds, and a region grows from each of them in lockstep: a step adds one
node to every copy, or none. In

    embed -> norm -> mix -> add -> norm -> mix -> add -> pool

the seeds might be the two `mix`. Both read a `norm`, so those join. The next step back fails, with
`embed` in one copy and `add` in the other. Going forward, the two `add` join, and the step after
that fails too. That leaves two copies of `norm -> mix -> add`.

Each set of seeds gives a candidate, and those that save most nodes are taken first. A node joins a
bounded number of candidates, which keeps the time near-linear.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from graph_protocol._graph.edges import Edges
from graph_protocol._graph.order import sorted_numbers
from graph_protocol._graph.partition import partition
from graph_protocol._graph.protocol import Graph, N, V

# Seeds agree in their own labels, or also in their ancestors' up to this many steps back.
_SEED_DEPTH = 3
_MOST_CANDIDATES_PER_NODE = 32
# The producer of a graph's input.
_OUTSIDE = -1

# The nodes that play one part in a region, one for each copy.
_Role: TypeAlias = tuple[int, ...]


def repeated_regions(
    graph: Graph[N, V], label: Callable[[N], Hashable], *, min_size: int = 2
) -> list[list[list[N]]]:
    """Groups of two or more regions with one structure, those that save most nodes first.

    `label` describes a node, nested graphs included, apart from which values it reads. The regions
    of a group list corresponding nodes at equal positions, in topological order. All regions are
    connected, disjoint and of `min_size` nodes or more, and contracting them leaves no cycle. The
    search is greedy. Raises `CycleError` if `graph` has a cycle.
    """
    if min_size < 1:
        raise ValueError(f"min_size must be at least 1, not {min_size}")
    edges = Edges(graph)
    position = {node: step for step, node in enumerate(sorted_numbers(edges))}
    search = _Search(edges, label)
    places = {
        edges.nodes[node]: (candidate, copy, role)
        for candidate, roles in enumerate(search.choose(min_size))
        for role, nodes in enumerate(roles)
        for copy, node in enumerate(nodes)
    }

    # A path may leave a copy and return, which splits it. Only pieces that still match are kept.
    groups: defaultdict[Hashable, list[list[N]]] = defaultdict(list)
    for piece in partition(edges.graph, places.__contains__, key=lambda node: places[node][:2]):
        piece.sort(key=places.__getitem__)
        key = region_structure(edges.graph, piece, lambda node: search.labels[edges.number[node]])
        groups[key].append(piece)
    found = []
    for first, *others in groups.values():
        if others and len(first) >= min_size:
            order = sorted(range(len(first)), key=lambda at: position[edges.number[first[at]]])
            found.append([[piece[at] for at in order] for piece in (first, *others)])
    return sorted(found, key=lambda group: -(len(group) - 1) * len(group[0]))


def region_structure(
    graph: Graph[N, V], nodes: Sequence[N], label: Callable[[N], Hashable]
) -> Hashable:
    """Equal for lists of nodes that compute the same function of the values that they read."""
    positions = {node: at for at, node in enumerate(nodes)}
    values: dict[V, Hashable] = {
        value: (at, result)
        for at, node in enumerate(nodes)
        for result, value in enumerate(graph.defines(node))
    }
    return tuple(
        (
            label(node),
            tuple([values.setdefault(value, len(values)) for value in graph.reads(node)]),
            frozenset(positions[other] for other in graph.after(node) if other in positions),
        )
        for node in nodes
    )


class _Search:
    """Nodes are numbers. An operand is a producer and which of its results it is."""

    def __init__(self, edges: Edges[Any, Any], label: Callable[[Any], Hashable]) -> None:
        graph = edges.graph
        results = {
            value: (number, result)
            for number, node in enumerate(edges.nodes)
            for result, value in enumerate(graph.defines(node))
        }
        self._operands = [
            [results.get(value, (_OUTSIDE, 0)) for value in graph.reads(node)]
            for node in edges.nodes
        ]
        self._users: list[list[tuple[int, int]]] = [[] for _ in edges.nodes]
        for user, operands in enumerate(self._operands):
            for port, (producer, _) in enumerate(operands):
                if producer != _OUTSIDE:
                    self._users[producer].append((user, port))
        self.labels = _numbered(zip(map(label, edges.nodes), map(len, self._operands), strict=True))
        self._candidates = Counter[int]()
        self._taken: set[int] = set()

    def choose(self, min_size: int) -> Iterator[list[_Role]]:
        """Disjoint candidates, best first. One that overlaps a better one is grown again."""
        queue: list[tuple[int, list[_Role]]] = []

        def propose(seeds: Iterable[int]) -> list[_Role]:
            free = tuple(filter(self._is_free, seeds))
            roles = self._grow(free) if len(free) > 1 else []
            if len(roles) >= min_size:
                heapq.heappush(queue, (-(len(free) - 1) * len(roles), roles))
            return roles

        tried: set[frozenset[int]] = set()
        for seeds in self._seeds():
            if frozenset(seeds) not in tried:
                tried.update(map(frozenset, propose(seeds)))
        while queue:
            _, roles = heapq.heappop(queue)
            if all(map(self._taken.isdisjoint, roles)):
                self._taken.update(*roles)
                yield roles
            else:
                propose(max(roles, key=lambda role: sum(map(self._is_free, role))))

    def _is_free(self, node: int) -> bool:
        has_room = self._candidates[node] < _MOST_CANDIDATES_PER_NODE
        return node != _OUTSIDE and has_room and node not in self._taken

    def _seeds(self) -> Iterator[list[int]]:
        """The classes of nodes that colour refinement gives in each round, rarest first."""
        colours = self.labels
        for _ in range(_SEED_DEPTH + 1):
            classes: defaultdict[int, list[int]] = defaultdict(list)
            for node, colour in enumerate(colours):
                classes[colour].append(node)
            yield from sorted((nodes for nodes in classes.values() if len(nodes) > 1), key=len)
            colours = _numbered(
                (colour, *(None if x == _OUTSIDE else colours[x] for x, _ in operands))
                for colour, operands in zip(colours, self._operands, strict=True)
            )

    def _grow(self, seeds: _Role) -> list[_Role]:
        """Operands go first: their order tells which correspond, while users may look alike."""
        roles: list[_Role] = []
        places: dict[int, tuple[int, int]] = {}
        pending, seen = deque([seeds]), set()
        while pending:
            if (role := pending.popleft()) in seen:
                continue
            seen.add(role)
            if self._fits(role, places):
                places |= {node: (copy, len(roles)) for copy, node in enumerate(role)}
                roles.append(role)
                producers = ([x for x, _ in self._operands[node]] for node in role)
                pending.extendleft(zip(*producers, strict=True))
                pending.extend(self._user_roles(role))
        self._candidates.update(places.keys())
        return roles

    def _fits(self, role: _Role, places: dict[int, tuple[int, int]]) -> bool:
        """Whether each node is free, and would be joined to its copy as the others are."""
        if len(set(role)) < len(role) or not all(
            self._is_free(x) and x not in places for x in role
        ):
            return False

        def joints(copy: int, node: int) -> Hashable:
            def part(other: int) -> int | None:
                return places[other][1] if other in places and places[other][0] == copy else None

            operands = [(part(x), result) for x, result in self._operands[node]]
            users = [(part(x), port) for x, port in self._users[node]]
            return (
                self.labels[node],
                tuple(None if x[0] is None else x for x in operands),
                frozenset(x for x in users if x[0] is not None),
            )

        return len(set(map(joints, range(len(role)), role))) == 1

    def _user_roles(self, role: _Role) -> Iterator[_Role]:
        """Users correspond if they have one label and port. Several such pair up in order."""
        by_kind: list[defaultdict[Hashable, list[int]]] = [defaultdict(list) for _ in role]
        for kinds, node in zip(by_kind, role, strict=True):
            for user, port in self._users[node]:
                kinds[self.labels[user], port].append(user)
        for kind in min(by_kind, key=len):
            yield from zip(*(kinds.get(kind, ()) for kinds in by_kind), strict=False)


def _numbered(keys: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]
