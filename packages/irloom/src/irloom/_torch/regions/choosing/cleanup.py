"""Dropping the nodes that do nothing, each of which would cost a trip through the dispatcher."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

import fx_analysis as fa
from fx_analysis._internal import bind
from irloom._torch.aten import definition_of, functional
from irloom._torch.regions.choosing.support import writes
from irloom._torch.regions.examples import example

aten = torch.ops.aten


def _is_off(arguments: dict[str, Any], result: torch.Tensor) -> bool:
    return arguments["train"] is False or arguments["p"] == 0


def _changes_nothing(arguments: dict[str, Any], result: torch.Tensor) -> bool:
    given = example(arguments["self"])
    return (
        not arguments.get("copy")
        and arguments.get("memory_format") in (None, torch.preserve_format)
        and isinstance(given, torch.Tensor)
        and (given.dtype, given.device, given.layout)
        == (result.dtype, result.device, result.layout)
    )


def _is_literal(arguments: dict[str, Any], result: torch.Tensor) -> bool:
    return bool(arguments["self"].target is aten.lift_fresh_copy.default)


# Ops that return their very argument, and when they do.
_IDENTITIES: dict[Any, Callable[[dict[str, Any], torch.Tensor], bool]] = {
    aten.dropout.default: _is_off,
    aten.dropout_.default: _is_off,
    aten.feature_dropout.default: _is_off,
    aten.alpha_dropout.default: _is_off,
    aten.to.dtype: _changes_nothing,
    aten.to.dtype_layout: _changes_nothing,
    aten.to.device: _changes_nothing,
    aten.type_as.default: _changes_nothing,
    aten.detach_.default: _is_literal,
}


def drop_idle_nodes(graph: fx.Graph) -> None:
    """Erase identities, assertions on dtypes and devices, and dead code.

    The result is right only for inputs of the dtypes and devices that the graph was traced with.
    """
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        arguments = bind(node.target, node.args, node.kwargs)
        if arguments["size"] is None and arguments["stride"] is None:
            graph.erase_node(node)
    for op, applies in _IDENTITIES.items():
        for node in graph.find_nodes(op="call_function", target=op):
            result = example(node)
            if result is not None and applies(bind(op, node.args, node.kwargs), result):
                node.replace_all_uses_with(node.args[0])
                graph.erase_node(node)
    _split_updates(graph)
    for node in reversed(fa.dead_nodes(graph)):
        if node.graph is graph and not node.users:
            graph.erase_node(node)


def _split_updates(graph: fx.Graph) -> None:
    """Write a formula's `f_(x)`, which returns nothing, as `x.copy_(f(x))`, which can be fused."""
    for node in list(graph.nodes):
        twin = functional(node.target) if writes(node) else None
        if twin in (None, node.target) or twin.namespace == "aten" or not definition_of(twin):
            continue
        if any(example(x) is None for x in node.all_input_nodes) or node.users:
            continue
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), example)
        with graph.inserting_before(node):
            result = graph.call_function(twin, node.args, node.kwargs)
            update = graph.call_function(aten.copy_.default, (node.args[0], result))
        result.meta, update.meta = (
            node.meta | {"val": twin(*args, **kwargs)},
            node.meta | {"val": args[0]},
        )
        graph.erase_node(node)
