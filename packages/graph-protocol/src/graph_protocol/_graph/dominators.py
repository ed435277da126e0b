"""Dominators of the data flow, by the algorithm of Lengauer and Tarjan."""

from __future__ import annotations

from graph_protocol._graph.edges import Adjacency, Edges, reverse
from graph_protocol._graph.protocol import Graph, N, V


def dominators(graph: Graph[N, V]) -> dict[N, N | None]:
    """For each node, the nearest other node that every path from an entry to it passes, or None.

    An entry is a node that depends on no other, or that reads an input or a captured value. A node
    that no entry leads to, which takes a cycle, is left out.
    """
    edges = Edges(graph)
    entries = [
        i
        for i, node in enumerate(edges.nodes)
        if not edges.before[i] or any(v not in edges.producer for v in edges.graph.reads(node))
    ]
    return _tree(edges.nodes, [*reverse(edges.before), entries])


def post_dominators(graph: Graph[N, V]) -> dict[N, N | None]:
    """For each node, the nearest other node that every path from it to an exit passes, or None.

    An exit is a node that no other depends on, or that defines an output. A node that leads to no
    exit, which takes a cycle, is left out.
    """
    edges = Edges(graph)
    unused = [i for i, users in enumerate(reverse(edges.before)) if not users]
    return _tree(edges.nodes, [*edges.before, [*unused, *edges.producers(graph.outputs())]])


def _tree(nodes: list[N], successors: Adjacency) -> dict[N, N | None]:
    """`successors` has one more vertex than `nodes`: a root that leads to every entry."""
    number, parent = _depth_first(successors, root=len(nodes))
    vertices = list(number)
    predecessors = reverse([[number[target] for target in successors[v]] for v in vertices])
    above = _immediate_dominators(parent, predecessors)
    named: list[N | None] = [*nodes, None]
    return {node: named[vertices[above[number[i]]]] for i, node in enumerate(nodes) if i in number}


def _depth_first(successors: Adjacency, root: int) -> tuple[dict[int, int], list[int]]:
    """Each reachable vertex's preorder number, and for each number that of its parent."""
    number: dict[int, int] = {}
    parent: list[int] = []
    stack = [(root, 0)]
    while stack:
        vertex, source = stack.pop()
        if vertex not in number:
            number[vertex] = len(parent)
            parent.append(source)
            stack.extend((target, number[vertex]) for target in successors[vertex])
    return number, parent


def _immediate_dominators(parent: list[int], predecessors: Adjacency) -> list[int]:
    """Vertices are preorder numbers, so the ones linked into the forest are always the highest."""
    count = len(parent)
    semi, best, link = list(range(count)), list(range(count)), parent.copy()
    above = [0] * count
    pending: list[list[int]] = [[] for _ in range(count)]

    def lowest(vertex: int, linked_from: int) -> int:
        """The vertex of least semidominator on the linked path above `vertex`."""
        path, top = [], vertex
        while link[top] >= linked_from:
            path.append(top)
            top = link[top]
        for below in reversed(path):
            if semi[best[link[below]]] < semi[best[below]]:
                best[below] = best[link[below]]
            link[below] = link[top]
        return best[vertex]

    for vertex in range(count - 1, 0, -1):
        semi[vertex] = min(semi[lowest(source, vertex + 1)] for source in predecessors[vertex])
        pending[semi[vertex]].append(vertex)
        while pending[parent[vertex]]:
            waiting = pending[parent[vertex]].pop()
            found = lowest(waiting, vertex)
            above[waiting] = found if semi[found] < semi[waiting] else parent[vertex]
    for vertex in range(1, count):
        if above[vertex] != semi[vertex]:
            above[vertex] = above[above[vertex]]
    return above
