"""Keeping the channels last between the convolutions of a training step.

Kernels want that layout, but a region stores each result as eager would. So every tensor that is
saved for the backward pass would be transposed there and back. Here each convolution's result is
given the layout, which later ops then keep by eager's own rules. The traced strides return wherever
they could be noticed: in results, in gradients, and in front of an op that depends on them.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from irloom._torch.aten import definition_of, op_name, rule_for
from irloom._torch.private import OpOverload, has_unbacked_sizes
from irloom._torch.regions.choosing.support import base_of
from irloom._torch.regions.examples import call_with_example, example, hint

aten = torch.ops.aten
# These read strides, or torch's kernels for them take the layout for granted.
_NEED_STRIDES = re.compile(
    r"as_strided\w*|sym_stride|sym_storage_offset|view_as_complex|_reshape_alias"
    r"|native_group_norm\w*|_scaled_dot_product\w+"
)
_PLAIN_NAMESPACES = ("aten", "prims")  # another library's op may want any strides


def keep_channels_last(forward: fx.Graph, backward: fx.Graph, own_results: int) -> None:
    nodes = [*forward.nodes, *backward.nodes]
    if any(map(_is_image, nodes)) and not any(has_unbacked_sizes(example(x)) for x in nodes):
        changed = _rewrite(forward, (), _results(forward)[:own_results])
        saved = {node.name for node in changed}
        inputs = [x for x in backward.find_nodes(op="placeholder") if x.name in saved]
        _rewrite(backward, inputs, _results(backward))


def _results(graph: fx.Graph) -> Sequence[Any]:
    results: Any = graph.output_node().args[0]
    return list(results)


def _is_image(node: fx.Node) -> bool:
    """Whether it is the result of a 1-D or 2-D convolution of ours, or its input's gradient."""
    is_wanted = node.target is aten.convolution.default
    if node.target is operator.getitem and node.args[1] == 0:
        is_wanted = node.all_input_nodes[0].target is aten.convolution_backward.default
    x = example(node)
    return (
        is_wanted and x is not None and bool(x.is_cpu and x.dtype == torch.float32 and x.ndim <= 4)
    )


def _rewrite(graph: fx.Graph, inputs: Collection[fx.Node], results: Sequence[Any]) -> set[fx.Node]:
    """Give the nodes whose strides may now be others. Those of the `inputs` are."""
    changed, noticed = set(inputs), [x for x in results if isinstance(x, fx.Node)]
    for node in graph.nodes:
        if _is_image(node) or not changed.isdisjoint(node.all_input_nodes):
            changed.add(node)
            if node.op == "call_function" and _depends_on_strides(node):
                noticed += node.all_input_nodes
            elif node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default
    restored = changed.intersection(map(base_of, noticed))
    for node in list(graph.nodes):
        x = example(node)
        if node in restored and isinstance(x, torch.Tensor) and x.ndim > 1:
            changed.add(_lay_out(node, sorted(range(x.ndim), key=lambda n: -hint(x.stride(n)))))
        elif _is_image(node):
            changed.add(_lay_out(node, [0, *range(2, x.ndim), 1]))
    return changed


def _depends_on_strides(node: fx.Node) -> bool:
    """A random op does, since it draws its numbers in the order of memory."""
    op = node.target
    if not isinstance(op, OpOverload):
        return op is not operator.getitem
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    is_listed = op is aten.view.dtype or _NEED_STRIDES.fullmatch(op_name(op)) is not None
    return is_random or is_listed or op.namespace not in _PLAIN_NAMESPACES or not _is_known(op)


def _is_known(op: OpOverload) -> bool:
    """Whether the fuser has a way to lower it. The kernel of any other may assume anything."""
    return op is aten.sym_size.int or rule_for(op) is not None or definition_of(op) is not None


def _lay_out(node: fx.Node, order: list[int]) -> fx.Node:
    """Let a node's users read it with its axes in this order in memory, from the slowest."""
    users, graph = list(node.users), node.graph
    first = next(x for x in graph.nodes if x.op != "placeholder")
    with graph.inserting_before(first if node.op == "placeholder" else node.next):
        if order == sorted(order):
            result = call_with_example(graph, aten.contiguous.default, node)
        else:
            result = call_with_example(graph, aten.permute.default, node, order)
            result = call_with_example(graph, aten.contiguous.default, result)
            back = [order.index(axis) for axis in range(len(order))]
            result = call_with_example(graph, aten.permute.default, result, back)
    for user in users:
        user.replace_input_with(node, result)
    return result
