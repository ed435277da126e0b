"""Moving regions of a graph into submodules."""

from __future__ import annotations

import copy
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

from torch import fx, nn
from torch.export import ExportedProgram

import graph_protocol as gp
from fx_analysis._graph import FxGraph, ordered
from fx_analysis._nodes import CALLS, GraphLike, example, graph_of, holds_graph
from fx_analysis._regions import call_label
from graph_protocol._internal import region_structure


class _Call(NamedTuple):
    """What stands for a region. `layers` name the modules that its submodule takes last."""

    target: str
    inputs: Sequence[fx.Node]
    layers: Sequence[str]
    outputs: Sequence[fx.Node]


def outline(
    graph_module: GraphLike, regions: Iterable[Iterable[fx.Node]], *, share: bool = False
) -> fx.GraphModule:
    """A new module that calls one submodule for each region, and shares the weights.

    The submodules are `region_0`, `region_1` and so on, skipping names that are taken. Each takes
    the values that its region reads, in order of first use, and returns a tuple of those used
    elsewhere. With `share`, regions that list matching calls in the same order all call the first
    one's submodule, and pass it their own weights and layers. Nodes keep their names and metadata,
    and `graph_module` is left as it was. An exported program is outlined as its `module()`. Raises
    `InputError` for regions that overlap, or that no order of calls can run.
    """
    source = graph_of(graph_module)
    holder = graph_module if isinstance(graph_module, nn.Module) else source.owning_module
    owner = nn.Module() if holder is None else holder
    members = _named_regions(source, owner, regions)
    if isinstance(graph_module, ExportedProgram):
        owner = unlifted = graph_module.module()
        source = unlifted.graph
        by_name = {node.name: node for node in source.nodes}
        members = {name: [by_name[node.name] for node in nodes] for name, nodes in members.items()}

    adapter = FxGraph(source)
    position = {node: step for step, node in enumerate(ordered(adapter))}
    groups: defaultdict[Hashable, dict[str, list[fx.Node]]] = defaultdict(dict)
    for name, nodes in members.items():
        groups[region_structure(adapter, nodes, call_label) if share else name][name] = nodes
    calls: dict[str, _Call] = {}
    submodules: dict[str, fx.GraphModule] = {}
    for group in groups.values():
        body, own_calls = _extract(group, position)
        submodules[next(iter(group))] = fx.GraphModule(owner, body)
        calls |= own_calls

    graph = fx.Graph()
    graph.set_codegen(copy.copy(source._codegen))
    copies: dict[fx.Node, fx.Node] = {}
    for step in _schedule(adapter, position, members):
        if isinstance(step, fx.Node):
            copies[step] = graph.node_copy(step, copies.__getitem__)
        else:
            _emit(calls[step], graph, copies)
    return _assemble(owner, graph, submodules)


def _named_regions(
    graph: fx.Graph, owner: nn.Module, regions: Iterable[Iterable[fx.Node]]
) -> dict[str, list[fx.Node]]:
    free: Iterator[str] = (f"region_{n}" for n in count())
    free = (name for name in free if not hasattr(owner, name))
    calls = {node for node in graph.nodes if node.op in CALLS}
    names: dict[fx.Node, str] = {}
    members: defaultdict[str, list[fx.Node]] = defaultdict(list)
    for region, name in zip(regions, free, strict=False):
        for node in dict.fromkeys(region):
            if not (isinstance(node, fx.Node) and node in calls):
                raise gp.InputError(f"{name}: {node} is not a call in this module's graph")
            if names.setdefault(node, name) != name:
                raise gp.InputError(f"{node} is in both {names[node]} and {name}")
            members[name].append(node)
    return members


def _schedule(
    adapter: FxGraph, order: Iterable[fx.Node], members: Mapping[str, Iterable[fx.Node]]
) -> list[fx.Node | str]:
    """Each region and each other node, in an order that can run."""
    names = {node: name for name, nodes in members.items() for node in nodes}
    needs: dict[fx.Node | str, list[fx.Node | str]] = {}
    for node in order:
        step = names.get(node, node)
        earlier = (names.get(n, n) for n in (*node.all_input_nodes, *adapter.after(node)))
        needs.setdefault(step, []).extend(other for other in earlier if other != step)
    return gp.topological_order(gp.DependencyGraph(needs))


def _extract(
    group: Mapping[str, Sequence[fx.Node]], position: Mapping[fx.Node, int]
) -> tuple[fx.Graph, dict[str, _Call]]:
    """The graph that serves all the regions of a group, and the call of it for each.

    A role has the corresponding nodes of all regions. The graph returns what any region must.
    """
    roles = sorted(zip(*group.values(), strict=True), key=lambda role: position[role[0]])
    inside = list(map(set, group.values()))
    returned = [x for x in roles if not all(map(set.issuperset, inside, (n.users for n in x)))]
    passed = [x for x in roles if x[0].op == "call_module" and len({n.target for n in x}) > 1]
    target = next(iter(group))
    calls = {
        name: _Call(
            target,
            _inputs([role[number] for role in roles]),
            [str(role[number].target) for role in passed],
            [role[number] for role in returned],
        )
        for number, name in enumerate(group)
    }

    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in calls[target].inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = copy.copy(node.meta)
    layers = {node: graph.placeholder(f"{node.name}_layer") for node, *_ in passed}
    for node, *_ in roles:
        # An operator's body stays an attribute, where the analyses of the new graph can find it.
        for body in filter(holds_graph, node.all_input_nodes):
            copies[body] = graph.node_copy(body)
        made = copies[node] = graph.node_copy(node, copies.__getitem__)
        if node in layers:
            made.op, made.target, made.args = "call_method", "__call__", (layers[node], *made.args)
    graph.output(tuple(copies[node] for node in calls[target].outputs))
    return graph, calls


def _inputs(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    inside = set(nodes)
    read = dict.fromkeys(operand for node in nodes for operand in node.all_input_nodes)
    return [operand for operand in read if operand not in inside and not holds_graph(operand)]


def _emit(call: _Call, graph: fx.Graph, copies: dict[fx.Node, fx.Node]) -> None:
    arguments = (*(copies[node] for node in call.inputs), *map(graph.get_attr, call.layers))
    result = graph.call_module(call.target, arguments)
    if call.outputs and all("val" in node.meta for node in call.outputs):
        result.meta["val"] = tuple(map(example, call.outputs))
    for index, node in enumerate(call.outputs):
        item = graph.create_node("call_function", operator.getitem, (result, index), {}, node.name)
        item.meta = copy.copy(node.meta)
        copies[node] = item


def _assemble(
    owner: nn.Module, graph: fx.Graph, submodules: Mapping[str, fx.GraphModule]
) -> fx.GraphModule:
    """The module of `graph`, with the state dictionary of `owner`."""
    # GraphModule takes its attributes from one root, and the argument must not gain any.
    root = nn.Module()
    vars(root).update(vars(owner), _modules={**owner._modules, **submodules})
    result = fx.GraphModule(root, graph, type(owner).__name__)
    result.meta.update(getattr(owner, "meta", {}))

    # It also drops the weights that the graph does not name, and makes every buffer persistent.
    for name, child in owner._modules.items():
        if name in result._modules or (child is not None and child.state_dict()):
            result._modules[name] = child
    constants = result._buffers.keys() - owner._buffers.keys()
    result._non_persistent_buffers_set = owner._non_persistent_buffers_set | constants
    result._parameters.update(owner._parameters)
    result._buffers.update(owner._buffers)
    for submodule in submodules.values():
        if submodule.state_dict():
            submodule.register_state_dict_post_hook(_leave_out_state)
            submodule.register_load_state_dict_pre_hook(_keep_state)
    return result


def _leave_out_state(_: nn.Module, state: dict[str, Any], prefix: str, *details: Any) -> None:
    """A region's layers are saved under their old names, unless the region is saved by itself."""
    for key in [key for key in state if prefix and key.startswith(prefix)]:
        del state[key]


def _keep_state(region: nn.Module, state: dict[str, Any], prefix: str, *details: Any) -> None:
    for key, value in region.state_dict(keep_vars=True).items() if prefix else ():
        state.setdefault(prefix + key, value)
