"""Nested graphs and the values that they capture."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic

from graph_protocol._graph.protocol import Graph, N, V


def walk(graph: Graph[N, V]) -> list[Graph[N, V]]:
    """`graph` and every graph nested in it, each once, as a printer would meet them."""
    return [scope for scope, entering in _tour(graph) if entering]


def captures(graph: Graph[N, V]) -> dict[Graph[N, V], tuple[V, ...]]:
    """The values that each graph of `walk(graph)` uses and does not define, in order of first use.

    A graph uses what it returns and what its nested graphs capture. If `graph` is a whole program,
    its own entry lists the values that nothing defines.
    """
    found: dict[Graph[N, V], tuple[V, ...]] = {}
    for scope, entering in _tour(graph):
        if entering:
            found[scope] = ()
            continue
        flat = _Flat(scope, found)
        defined = set(scope.inputs())
        used: list[V] = []
        for node in scope.nodes():
            defined.update(scope.defines(node))
            used.extend(flat.reads(node))
        used.extend(scope.outputs())
        found[scope] = tuple(dict.fromkeys(value for value in used if value not in defined))
    return found


def flatten(graph: Graph[N, V]) -> dict[Graph[N, V], Graph[N, V]]:
    """A view of each graph of `walk(graph)` that has no nesting: nodes read what they capture.

    Each algorithm finds the captures below the graph that it is given. To run one on every scope of
    a deeply nested program in linear time, run it on these views.
    """
    captured = captures(graph)
    return {scope: _Flat(scope, captured) for scope in captured}


def flat_view(graph: Graph[N, V]) -> Graph[N, V]:
    """`flatten(graph)[graph]`, without the work if `graph` holds no graphs."""
    if next(_children(graph), None) is None:
        return graph
    return _Flat(graph, captures(graph))


@dataclass(frozen=True)
class _Flat(Generic[N, V]):
    graph: Graph[N, V]
    captured: Mapping[Graph[N, V], tuple[V, ...]] = field(compare=False, repr=False)

    def nodes(self) -> Iterable[N]:
        return self.graph.nodes()

    def inputs(self) -> Iterable[V]:
        return self.graph.inputs()

    def outputs(self) -> Iterable[V]:
        return self.graph.outputs()

    def reads(self, node: N, /) -> Iterable[V]:
        yield from self.graph.reads(node)
        for child in self.graph.subgraphs(node):
            yield from self.captured[child]

    def defines(self, node: N, /) -> Iterable[V]:
        return self.graph.defines(node)

    def subgraphs(self, node: N, /) -> Iterable[Graph[N, V]]:
        return ()

    def after(self, node: N, /) -> Iterable[N]:
        return self.graph.after(node)


def _children(graph: Graph[N, V]) -> Iterator[Graph[N, V]]:
    return (child for node in graph.nodes() for child in graph.subgraphs(node))


def _tour(graph: Graph[N, V]) -> Iterator[tuple[Graph[N, V], bool]]:
    """Each graph twice, depth first: with True on the way in and False on the way out."""
    seen = {graph}
    stack = [(graph, _children(graph))]
    yield graph, True
    while stack:
        child = next(stack[-1][1], None)
        if child is None:
            yield stack.pop()[0], False
        elif child not in seen:
            seen.add(child)
            stack.append((child, _children(child)))
            yield child, True
