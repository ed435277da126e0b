"""`torch.fx` as a `Graph`, and the questions of order and liveness that follow from it."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache, cached_property
from itertools import chain, pairwise

from torch import fx

import graph_protocol as gp
from fx_analysis._effects import Memory
from fx_analysis._nodes import (
    CALLS,
    ExtraDeps,
    GraphLike,
    bodies,
    graph_of,
    is_item,
    nodes_in,
    unique_flat_args,
)


class FxGraph:
    """An FX graph as a `graph_protocol.Graph`.

    The calls are its nodes, and each is also the value that it defines. Placeholders and attributes
    are its inputs. The bodies of `cond`, `while_loop`, `scan`, `map` and the like, and called
    `GraphModule`s, are nested graphs. Ordering edges keep writes, random draws and unknown calls in
    place. They are worked out once, so make a new adapter after changing the graph.
    """

    def __init__(self, graph: GraphLike) -> None:
        self.graph = graph_of(graph)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FxGraph) and other.graph is self.graph

    def __hash__(self) -> int:
        return id(self.graph)

    def nodes(self) -> Iterable[fx.Node]:
        return (node for node in self.graph.nodes if node.op in CALLS)

    def inputs(self) -> Iterable[fx.Node]:
        return (node for node in self.graph.nodes if node.op in ("placeholder", "get_attr"))

    def outputs(self) -> Iterable[fx.Node]:
        return nodes_in([node.args for node in self.graph.find_nodes(op="output")])

    def reads(self, node: fx.Node, /) -> Iterable[fx.Node]:
        return node.all_input_nodes

    def defines(self, node: fx.Node, /) -> Iterable[fx.Node]:
        return (node,)

    def subgraphs(self, node: fx.Node, /) -> Iterable[FxGraph]:
        return [type(self)(body) for body in bodies(node).values()]

    def after(self, node: fx.Node, /) -> Iterable[fx.Node]:
        return self._ordering_edges.get(node, ())

    @cached_property
    def _ordering_edges(self) -> dict[fx.Node, tuple[fx.Node, ...]]:
        memory = Memory(self.graph)
        # Unpacking a tuple touches no tensor's memory.
        calls = dict.fromkeys(node for node in self.nodes() if not is_item(node))
        edges = memory.ordering_edges(calls)
        if edges and early_uses(self.graph) and find_cycle(self.graph, edges):
            # The program order contradicts the data flow, which wins: each definition moves up to
            # its first use.
            hoisted = chain(*gp.strongly_connected_components(dependency_table(self.graph)))
            return memory.ordering_edges(node for node in hoisted if node in calls)
        return edges


class _Liveness(FxGraph):
    """A read also uses the write before it, so a write is live if a live node can see it."""

    @cached_property
    def _writes(self) -> dict[fx.Node, list[fx.Node]]:
        return dict(Memory(self.graph).last_writes())

    def reads(self, node: fx.Node, /) -> Iterable[fx.Node]:
        return *node.all_input_nodes, *self._writes[node]

    def outputs(self) -> Iterable[fx.Node]:
        return chain(*map(self.reads, self.graph.find_nodes(op="output")))


def dependency_table(
    graph: fx.Graph, extra_deps: ExtraDeps | None = None
) -> gp.DependencyGraph[fx.Node]:
    """Every node of `graph`, placeholders and the output too, with `unique_flat_args` as edges."""
    return gp.DependencyGraph({node: unique_flat_args(node, extra_deps) for node in graph.nodes})


def early_uses(graph: fx.Graph) -> list[tuple[fx.Node, fx.Node]]:
    """Each node that uses a value which no earlier node defines, with that value."""
    defined: set[fx.Node] = set()
    found = []
    for node in graph.nodes:
        found += [(node, operand) for operand in node.all_input_nodes if operand not in defined]
        defined.add(node)
    return found


def find_cycle(graph: GraphLike, extra_deps: ExtraDeps | None = None) -> list[fx.Node] | None:
    """The nodes of one cycle of operands and `extra_deps`, or None.

    Each node is a dependency of the next, and the last of the first.
    """
    return gp.find_cycle(dependency_table(graph_of(graph), extra_deps))


def topological_order(graph: GraphLike, extra_deps: ExtraDeps | None = None) -> list[fx.Node]:
    """All nodes in an order that respects operands, effects and `extra_deps`.

    The sort is stable, so an order that is already valid comes back unchanged. Placeholders keep
    their order and the output comes last. Raises `CycleError` if there is no such order.
    """
    return ordered(FxGraph(graph), extra_deps)


def ordered(adapter: FxGraph, extra_deps: ExtraDeps | None = None) -> list[fx.Node]:
    nodes = sorted(adapter.graph.nodes, key=lambda n: (n.op != "placeholder", n.op == "output"))
    table = {node: [*unique_flat_args(node, extra_deps), *adapter.after(node)] for node in nodes}
    placeholders = adapter.graph.find_nodes(op="placeholder")
    for previous, node in pairwise(placeholders):
        table[node].append(previous)
    for node in adapter.graph.find_nodes(op="output"):
        table[node] += (other for other in nodes if other is not node)
    order = gp.topological_order(gp.DependencyGraph(table))
    return [node for node in order if node in table]


def sort(graph: GraphLike, extra_deps: ExtraDeps | None = None) -> None:
    """Put the nodes in `topological_order`, in place, and recompile the module that owns them."""
    graph = graph_of(graph)
    for previous, node in pairwise(topological_order(graph, extra_deps)):
        if previous.next is not node:
            previous.append(node)
    if isinstance(graph.owning_module, fx.GraphModule):
        graph.owning_module.recompile()


def dead_nodes(graph: GraphLike) -> list[fx.Node]:
    """The calls, here and in nested graphs, that can all be erased with no change in behaviour.

    Random draws, assertions, unknown calls and writes that the caller can see are live. A write to
    an intermediate tensor is live only if something live reads that tensor afterwards.
    """
    memory = cache(Memory)
    return gp.dead_nodes(_Liveness(graph), lambda node: memory(node.graph).escapes(node))
