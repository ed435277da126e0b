"""Choosing regions of a graph: those that a backend supports, and those that repeat."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import fx

import graph_protocol as gp
from fx_analysis._graph import FxGraph
from fx_analysis._nodes import GraphLike, attribute, example, holds_graph, is_item, tensors_in


class _WithItems(FxGraph):
    """A call that returns a tuple defines its items too, so that nothing can part them."""

    def nodes(self) -> Iterable[fx.Node]:
        return (node for node in super().nodes() if not is_item(node))

    def defines(self, node: fx.Node, /) -> Iterable[fx.Node]:
        yield node
        for item in filter(is_item, node.users):
            yield from self.defines(item)

    def subgraphs(self, node: fx.Node, /) -> Iterable[FxGraph]:
        return ()  # They capture nothing.

    def unfolded(self, region: Iterable[fx.Node]) -> list[fx.Node]:
        return [each for node in region for each in self.defines(node)]


def partition(
    graph: GraphLike,
    supported: Callable[[fx.Node], bool],
    *,
    key: Callable[[fx.Node], Hashable] | None = None,
    max_size: int | None = None,
) -> list[list[fx.Node]]:
    """Group the supported calls into connected regions that `outline` can each make one call.

    No read crosses a write to its memory, and random draws keep their order. Only nodes of equal
    `key` share a region, and at most `max_size` of them. The `getitem`s that unpack a tuple go with
    its producer, and are not counted. Nested graphs are not entered.
    """
    adapter = _WithItems(graph)
    return list(map(adapter.unfolded, gp.partition(adapter, supported, key=key, max_size=max_size)))


def repeated_regions(graph: GraphLike, *, min_size: int = 2) -> list[list[list[fx.Node]]]:
    """Groups of regions that compute the same function of their inputs, as a model's layers do.

    Regions match in their calls, literal arguments and recorded shapes, whatever their weights
    are. `outline` can take them all at once, and share a submodule within each group.
    """
    adapter = _WithItems(graph)
    groups = gp.repeated_regions(
        adapter, lambda node: tuple(map(call_label, adapter.defines(node))), min_size=min_size
    )
    return [list(map(adapter.unfolded, group)) for group in groups]


def call_label(node: fx.Node) -> tuple[Any, ...]:
    """All about a call apart from which values it reads, and which of equal layers it calls."""
    ports = {operand: port for port, operand in enumerate(node.all_input_nodes)}

    def describe(argument: Any) -> object:
        match argument:
            case fx.Node() if holds_graph(argument):
                return fx.Graph, ports[argument], _graph_label(attribute(argument).graph)
            case fx.Node():
                return fx.Node, ports[argument], _types(argument)
            case tuple() | list():
                return type(argument), *map(describe, argument)
            case dict():
                return dict, *map(describe, argument.items())
            case slice():
                return slice, *map(describe, (argument.start, argument.stop, argument.step))
            case float() | complex():
                return repr(argument)  # Since 0.0 == -0.0, and NaN equals nothing.
        is_comparable = isinstance(argument, Hashable) and not isinstance(argument, torch.Tensor)
        return type(argument), argument if is_comparable else id(argument)

    layer = attribute(node) if node.op == "call_module" else None
    callee = node.target if layer is None else (type(layer), repr(layer))
    return node.op, callee, describe(node.args), describe(node.kwargs), _types(node)


def _types(node: fx.Node) -> Hashable:
    return tuple((x.dtype, x.device, str(tuple(x.shape))) for x in tensors_in(example(node)))


def _graph_label(graph: fx.Graph) -> Hashable:
    """A body is shared whole, so the weights and layers in it must be the very same."""
    positions = {node: position for position, node in enumerate(graph.nodes)}
    return tuple(
        (
            node.op if node.op in ("placeholder", "get_attr") else call_label(node),
            tuple(map(positions.get, node.all_input_nodes)),
            node.op in ("get_attr", "call_module")
            and not holds_graph(node)
            and id(attribute(node)),
        )
        for node in graph.nodes
    )
