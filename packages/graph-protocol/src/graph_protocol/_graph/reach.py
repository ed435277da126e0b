"""What a node needs, what it affects, and what nothing needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic

from graph_protocol._graph.edges import Edges, reverse
from graph_protocol._graph.nesting import walk
from graph_protocol._graph.protocol import Graph, N, V


@dataclass(frozen=True)
class Slice(Generic[N, V]):
    """Nodes in program order, and the values that they need from elsewhere, by first use."""

    nodes: tuple[N, ...]
    inputs: tuple[V, ...]


def ancestors(graph: Graph[N, V], nodes: Iterable[N]) -> list[N]:
    """`nodes` and all that they depend on, directly or not, in program order."""
    edges = Edges(graph)
    return edges.named(sorted(_closure(edges.numbers(nodes), edges.before.__getitem__)))


def descendants(graph: Graph[N, V], nodes: Iterable[N]) -> list[N]:
    """`nodes` and all that depend on them, directly or not, in program order."""
    edges = Edges(graph)
    return edges.named(sorted(_closure(edges.numbers(nodes), reverse(edges.before).__getitem__)))


def backward_slice(graph: Graph[N, V], outputs: Iterable[V], stop: Iterable[V] = ()) -> Slice[N, V]:
    """The part of `graph` that computes `outputs` when the values in `stop` are given.

    It follows captures and ordering edges. Its `inputs` are the values of `stop` that it reaches,
    and any that no node of `graph` defines.
    """
    edges = Edges(graph)
    flat, outputs, given = edges.graph, list(outputs), set(stop)

    def producers(values: Iterable[V]) -> tuple[int, ...]:
        return edges.producers(value for value in values if value not in given)

    def needs(number: int) -> Iterable[int]:
        node = edges.nodes[number]
        return *producers(flat.reads(node)), *edges.numbers(flat.after(node))

    nodes = edges.named(sorted(_closure(producers(outputs), needs)))
    used = dict.fromkeys([*(value for node in nodes for value in flat.reads(node)), *outputs])
    return Slice(tuple(nodes), tuple(v for v in used if v in given or v not in edges.producer))


def dead_nodes(graph: Graph[N, V], has_effect: Callable[[N], bool] | None = None) -> list[N]:
    """The nodes that can all be removed, from `graph` and from the graphs that its live nodes hold.

    A node is live if it has an effect, holds a node that has one, or defines a value that an output
    or a live node needs. An ordering edge keeps nothing alive. The list is in program order, graph
    by graph, outer graphs first.
    """
    home = {node: scope for scope in walk(graph) for node in scope.nodes()}
    producer = {value: node for node, scope in home.items() for value in scope.defines(node)}
    owners: defaultdict[Graph[N, V], list[N]] = defaultdict(list)
    for node, scope in home.items():
        for child in scope.subgraphs(node):
            owners[child].append(node)
    entered = {graph}

    def producers(values: Iterable[V]) -> Iterable[N]:
        return (producer[value] for value in values if value in producer)

    def needs(node: N) -> Iterable[N]:
        yield from producers(home[node].reads(node))
        for child in home[node].subgraphs(node):
            if child not in entered:
                entered.add(child)
                yield from producers(child.outputs())

    effects = filter(has_effect, home) if has_effect else ()
    effectful = _closure(effects, lambda node: owners.pop(home[node], ()))
    live = _closure([*effectful, *producers(graph.outputs())], needs)
    return [node for node, scope in home.items() if node not in live and scope in entered]


def _closure(roots: Iterable[N], neighbours: Callable[[N], Iterable[N]]) -> set[N]:
    seen = set(roots)
    stack = list(seen)
    while stack:
        for neighbour in neighbours(stack.pop()):
            if neighbour not in seen:
                seen.add(neighbour)
                stack.append(neighbour)
    return seen
