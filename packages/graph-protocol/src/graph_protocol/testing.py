"""Random graphs for Hypothesis, and the check that every adapter must pass.

This module needs Hypothesis: install the `testing` extra.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count

from hypothesis import strategies as st

from graph_protocol._graph.nesting import captures, walk
from graph_protocol._graph.protocol import Graph, N, V

__all__ = ["PlainGraph", "PlainNode", "check_conformance", "graphs"]


@dataclass(eq=False)
class PlainNode:
    """A node of a `PlainGraph`."""

    name: str
    reads: Sequence[str] = ()
    defines: Sequence[str] = ()
    subgraphs: Sequence[PlainGraph] = ()
    after: Sequence[PlainNode] = field(default=(), repr=False)

    def __str__(self) -> str:
        return self.name


@dataclass(eq=False)
class PlainGraph:
    """The simplest `Graph`. Its values are strings."""

    arguments: Sequence[str] = ()
    body: Sequence[PlainNode] = ()
    results: Sequence[str] = ()

    def nodes(self) -> Sequence[PlainNode]:
        return self.body

    def inputs(self) -> Sequence[str]:
        return self.arguments

    def outputs(self) -> Sequence[str]:
        return self.results

    def reads(self, node: PlainNode, /) -> Sequence[str]:
        return node.reads

    def defines(self, node: PlainNode, /) -> Sequence[str]:
        return node.defines

    def subgraphs(self, node: PlainNode, /) -> Sequence[PlainGraph]:
        return node.subgraphs

    def after(self, node: PlainNode, /) -> Sequence[PlainNode]:
        return node.after


@st.composite
def graphs(
    draw: st.DrawFn,
    *,
    max_nodes: int = 12,
    max_depth: int = 2,
    ordering_edges: bool = True,
    shuffled: bool = False,
    cycles: bool = False,
) -> PlainGraph:
    """Graphs in which every value is defined once, with nested graphs that capture values.

    `max_nodes` bounds the outermost graph and `max_depth` the nesting. The program order is valid
    unless `shuffled`. With `cycles`, a node may also depend on itself and on later nodes.
    """
    serial = count()

    def fresh(least: int, most: int) -> list[str]:
        return [f"v{next(serial)}" for _ in range(draw(st.integers(least, most)))]

    def some(items: Sequence[N], most: int) -> list[N]:
        return draw(st.lists(st.sampled_from(items), max_size=most)) if items else []

    def rarely() -> bool:
        return draw(st.integers(0, 4)) == 4

    def build(outer: list[str], size: int, depth: int) -> PlainGraph:
        inputs = fresh(0, 2)
        body = [
            PlainNode(f"n{next(serial)}", defines=fresh(0, 2) if rarely() else fresh(1, 1))
            for _ in range(draw(st.integers(0, size)))
        ]

        def visible(nodes: list[PlainNode]) -> list[str]:
            return [*outer, *inputs, *(value for node in nodes for value in node.defines)]

        for position, node in enumerate(body):
            earlier = body if cycles and rarely() else body[:position]
            node.reads = some(visible(earlier), 3)
            if ordering_edges and rarely():
                node.after = some(earlier, 2)
            if depth and rarely():
                held = range(draw(st.integers(1, 2)))
                node.subgraphs = [build(visible(earlier), size // 3, depth - 1) for _ in held]
        outputs = some(visible(body), 3)
        return PlainGraph(inputs, draw(st.permutations(body)) if shuffled else body, outputs)

    return build([], max_nodes, max_depth)


def check_conformance(adapt: Callable[[], Graph[N, V]]) -> None:
    """Raise `AssertionError` if an adapter breaks the contract of `Graph`.

    Each call of `adapt` must wrap the same foreign graph anew. That graph must define every value
    that it uses; it may have cycles.
    """
    graph, twin = adapt(), adapt()
    _require(isinstance(graph, Graph), f"{type(graph).__name__} lacks a method of Graph")
    _require(isinstance(graph, Hashable), "an adapter must be hashable")
    _require(graph == twin, "two adapters of one graph must be equal")
    _require(hash(graph) == hash(twin), "two adapters of one graph must hash alike")
    scopes = walk(graph)
    _require(scopes == walk(twin), "two adapters of one nested graph must be equal")

    nodes: list[N] = []
    values: list[V] = []
    for scope, other in zip(scopes, walk(twin), strict=True):
        _check_repeatable(scope, other)
        own = set(scope.nodes())
        nodes.extend(scope.nodes())
        values.extend(scope.inputs())
        for node in scope.nodes():
            values.extend(scope.defines(node))
            _require(own.issuperset(scope.after(node)), f"after({node}) leaves the node's graph")
    _require_unique(nodes, "the node {} is listed twice")
    _require_unique(values, "the value {} is defined twice")
    for value in captures(graph)[graph]:
        raise AssertionError(f"the value {value} is used where no graph around it defines it")


def _check_repeatable(graph: Graph[N, V], twin: Graph[N, V]) -> None:
    calls: list[tuple[str, tuple[N, ...]]] = [("nodes", ()), ("inputs", ()), ("outputs", ())]
    methods = ("reads", "defines", "subgraphs", "after")
    calls += [(method, (node,)) for node in graph.nodes() for method in methods]
    for method, arguments in calls:
        first, *rest = (list(getattr(g, method)(*arguments)) for g in (graph, graph, twin))
        call = f"{method}({', '.join(map(str, arguments))})"
        _require(rest == [first, first], f"{call} must give the same items on each call")


def _require_unique(items: Iterable[Hashable], message: str) -> None:
    seen = set()
    for item in items:
        if item in seen:
            raise AssertionError(message.format(item))
        seen.add(item)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)
