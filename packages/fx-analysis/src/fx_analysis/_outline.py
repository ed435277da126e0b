"""Moving regions of a graph into submodules."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterable, Iterator
from itertools import count

from torch import fx, nn

import graph_protocol as gp
from fx_analysis._graph import FxGraph, ordered
from fx_analysis._nodes import CALLS, example, holds_graph


def outline(graph_module: fx.GraphModule, regions: Iterable[Iterable[fx.Node]]) -> fx.GraphModule:
    """A new module that calls one submodule for each region, and shares the weights.

    The submodules are `region_0`, `region_1` and so on, skipping names that are taken. Each takes
    the values that its region reads, in order of first use, and returns a tuple of those used
    elsewhere. Nodes keep their names and metadata, and `graph_module` is left as it was. Raises
    `InputError` for regions that overlap, or that no order of calls can run.
    """
    if not isinstance(graph_module, fx.GraphModule):
        raise TypeError(f"expected a GraphModule, not {type(graph_module).__name__}")
    source = graph_module.graph
    names = _region_names(graph_module, regions)
    graph = fx.Graph()
    graph.set_codegen(copy.copy(source._codegen))
    copies: dict[fx.Node, fx.Node] = {}
    submodules: dict[str, fx.GraphModule] = {}
    for step, nodes in _schedule(source, names).items():
        if isinstance(step, fx.Node):
            copies[step] = graph.node_copy(step, copies.__getitem__)
            continue
        inputs, outputs = _boundary(nodes)
        submodules[step] = fx.GraphModule(graph_module, _extract(nodes, inputs, outputs))
        call = graph.call_module(step, tuple(copies[node] for node in inputs))
        if outputs and all("val" in node.meta for node in outputs):
            call.meta["val"] = tuple(map(example, outputs))
        for index, node in enumerate(outputs):
            item = graph.create_node(
                "call_function", operator.getitem, (call, index), {}, node.name
            )
            item.meta = copy.copy(node.meta)
            copies[node] = item

    # GraphModule takes its attributes from one root, and the argument must not gain any.
    root = nn.Module()
    vars(root).update(vars(graph_module), _modules={**graph_module._modules, **submodules})
    result = fx.GraphModule(root, graph, type(graph_module).__name__)
    result.meta.update(graph_module.meta)
    return result


def _region_names(
    graph_module: fx.GraphModule, regions: Iterable[Iterable[fx.Node]]
) -> dict[fx.Node, str]:
    free: Iterator[str] = (f"region_{n}" for n in count())
    free = (name for name in free if not hasattr(graph_module, name))
    calls = {node for node in graph_module.graph.nodes if node.op in CALLS}
    names: dict[fx.Node, str] = {}
    for region, name in zip(regions, free, strict=False):
        for node in region:
            if node not in calls:
                raise gp.InputError(f"{name}: {node} is not a call in this module's graph")
            if names.setdefault(node, name) != name:
                raise gp.InputError(f"{node} is in both {names[node]} and {name}")
    return names


def _schedule(graph: fx.Graph, names: dict[fx.Node, str]) -> dict[fx.Node | str, list[fx.Node]]:
    """Each region and each other node, in an order that can run, with the nodes that it covers."""
    adapter = FxGraph(graph)
    members: dict[fx.Node | str, list[fx.Node]] = {}
    needs: dict[fx.Node | str, list[fx.Node | str]] = {}
    for node in ordered(adapter):
        step = names.get(node, node)
        members.setdefault(step, []).append(node)
        earlier = (names.get(n, n) for n in (*node.all_input_nodes, *adapter.after(node)))
        needs.setdefault(step, []).extend(other for other in earlier if other != step)
    return {step: members[step] for step in gp.topological_order(gp.DependencyGraph(needs))}


def _boundary(nodes: list[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
    inside = set(nodes)
    read = dict.fromkeys(operand for node in nodes for operand in node.all_input_nodes)
    inputs = [operand for operand in read if operand not in inside and not holds_graph(operand)]
    return inputs, [node for node in nodes if not inside.issuperset(node.users)]


def _extract(nodes: list[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node]) -> fx.Graph:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = copy.copy(node.meta)
    for node in nodes:
        # An operator's body stays an attribute, where the analyses of the new graph can find it.
        for body in filter(holds_graph, node.all_input_nodes):
            copies[body] = graph.node_copy(body)
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return graph
