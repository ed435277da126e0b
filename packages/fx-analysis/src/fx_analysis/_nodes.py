"""Reading FX nodes: their operands, their metadata and the things that they refer to."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import torch
from torch import fx
from torch.export import ExportedProgram

from fx_analysis._private import HigherOrderOperator, pytree

ExtraDeps: TypeAlias = Mapping[fx.Node, Iterable[fx.Node]]
GraphLike: TypeAlias = fx.Graph | fx.GraphModule | ExportedProgram

CALLS = frozenset({"call_function", "call_method", "call_module"})


def flat_args(node: fx.Node, extra_deps: ExtraDeps | None = None) -> list[fx.Node]:
    """The nodes in `node`'s args and kwargs, at any depth and in slices, then `extra_deps[node]`.

    A node that is used twice is listed twice.
    """
    return [*nodes_in((node.args, node.kwargs)), *(extra_deps or {}).get(node, ())]


def unique_flat_args(node: fx.Node, extra_deps: ExtraDeps | None = None) -> list[fx.Node]:
    """`flat_args` with only the first mention of each node."""
    return list(dict.fromkeys(flat_args(node, extra_deps)))


def nodes_in(argument: Any) -> tuple[fx.Node, ...]:
    found: list[fx.Node] = []
    fx.map_arg(argument, found.append)
    return tuple(found)


def graph_of(program: GraphLike) -> fx.Graph:
    graph = program if isinstance(program, fx.Graph) else getattr(program, "graph", None)
    if not isinstance(graph, fx.Graph):
        kind = type(program).__name__
        raise TypeError(f"expected an fx.Graph, a GraphModule or an ExportedProgram, not {kind}")
    return graph


def attribute(node: fx.Node) -> Any:
    """What a `get_attr` or `call_module` node names, or None if its graph's module lacks it."""
    found: Any = node.graph.owning_module
    for name in str(node.target).split("."):
        found = getattr(found, name, None)
    return found


def holds_graph(node: fx.Node) -> bool:
    return node.op == "get_attr" and isinstance(attribute(node), fx.GraphModule)


def is_item(node: fx.Node) -> bool:
    """Whether a node takes one of a call's several results. That takes the tracer's metadata."""
    if node.target is not operator.getitem or not isinstance(node.args[1], int):
        return False
    whole = node.args[0]
    is_call = isinstance(whole, fx.Node) and whole.op in CALLS
    return is_call and isinstance(example(node.all_input_nodes[0]), tuple | list)


def bodies(node: fx.Node) -> dict[str, fx.Graph]:
    """The graphs that a node runs, by attribute name: an operator's bodies, or a called module."""
    if node.op == "call_module":
        holders = [node]
    elif isinstance(node.target, HigherOrderOperator):
        holders = [operand for operand in node.all_input_nodes if operand.op == "get_attr"]
    else:
        return {}
    modules = {str(holder.target): attribute(holder) for holder in holders}
    return {name: m.graph for name, m in modules.items() if isinstance(m, fx.GraphModule)}


def example(node: fx.Node) -> Any:
    """The node's value as the tracer recorded it, the attribute that it reads, or None."""
    for key in ("val", "example_value"):
        if key in node.meta:
            return node.meta[key]
    return attribute(node) if node.op == "get_attr" else None


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def op_name(node: fx.Node) -> str:
    """What the node calls, without namespace or overload: `add` for `aten.add.Tensor`."""
    if node.op == "call_module":
        return type(attribute(node)).__name__
    target = getattr(node.target, "overloadpacket", node.target)
    return str(getattr(target, "__name__", target))
