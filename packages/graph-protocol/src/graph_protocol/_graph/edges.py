"""One graph's dependencies as numbered edges, the form that the algorithms work on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Generic

from graph_protocol._graph.nesting import flat_view
from graph_protocol._graph.protocol import Graph, N, V

Adjacency = Sequence[Sequence[int]]


class Edges(Generic[N, V]):
    """Nodes are numbered in program order.

    `data[i]` are the nodes whose values node `i` reads or captures. `before[i]` adds those that it
    is ordered after. Neither repeats a node.
    """

    def __init__(self, graph: Graph[N, V]) -> None:
        self.graph = flat = flat_view(graph)
        self.nodes = list(flat.nodes())
        self.number = {node: i for i, node in enumerate(self.nodes)}
        self.producer = {v: i for i, node in enumerate(self.nodes) for v in flat.defines(node)}
        self.data = [self.producers(flat.reads(node)) for node in self.nodes]
        self.before = self.data.copy()
        for i, node in enumerate(self.nodes):
            if earlier := self.numbers(flat.after(node)):
                self.before[i] = tuple(dict.fromkeys((*self.data[i], *earlier)))

    def producers(self, values: Iterable[V]) -> tuple[int, ...]:
        """The nodes of this graph that define any of `values`."""
        producer = self.producer
        return tuple({producer[value]: None for value in values if value in producer})

    def numbers(self, nodes: Iterable[N]) -> list[int]:
        try:
            return [self.number[node] for node in nodes]
        except KeyError as error:
            raise ValueError(f"{error.args[0]!r} is not a node of this graph") from None

    def named(self, numbers: Iterable[int]) -> list[N]:
        return [self.nodes[i] for i in numbers]


def reverse(edges: Adjacency) -> list[list[int]]:
    """The same edges, pointing the other way."""
    result: list[list[int]] = [[] for _ in edges]
    for source, targets in enumerate(edges):
        for target in targets:
            result[target].append(source)
    return result


def dependencies(graph: Graph[N, V]) -> dict[N, list[N]]:
    """The nodes that each node directly depends on: by operands, captures, then ordering edges."""
    edges = Edges(graph)
    return dict(zip(edges.nodes, map(edges.named, edges.before), strict=True))
