"""Appending to an input in place, as a decoder does to its cache of keys and values.

An output that is `concat([past, new])` is laid out with room to spare along that axis. Its caller
sees to it that the past is there already, mostly by passing the same memory as in the last step.
The plan then stores only what is new, and reads the past from the output.

    step 1   | past . . . . | new |         room          |
    step 2   | past . . . . . . . | new |      room       |
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gpu_vectorize._tensor.ir.graph import TensorGraph, Translate, rewrite
from gpu_vectorize._tensor.ir.nodes import Append, Concat, Input, Node
from gpu_vectorize._tensor.ir.sizes import Shape, Size, round_up
from gpu_vectorize._tensor.ir.strides import row_major
from gpu_vectorize._tensor.ir.tensor import Tensor, replaced

# The room is a formula of the length, so it costs no symbol. The past is copied when it runs out.
_LEAST_ROOM, _STEP_OF_ROOM = 32, 64


class Growth(NamedTuple):
    """An output that begins with the input `past` along an axis. Its memory has shape `roomy`."""

    past: Node
    axis: int
    roomy: Shape

    @property
    def strides(self) -> Shape:
        return row_major(self.roomy)


def growth_of(x: Tensor) -> Growth | None:
    """Along the last axis, room would leave a gap after each short row."""
    node = x.node
    if not (isinstance(node, Concat) and x.is_whole and node.axis < x.ndim - 1):
        return None
    past = node.operands[0]
    if type(past.node) is not Input or past.node.is_frozen or not past.is_whole:
        return None
    capacity: Size = round_up(x.shape[node.axis] + _LEAST_ROOM, _STEP_OF_ROOM)
    return Growth(past.node, node.axis, replaced(x.shape, node.axis, capacity))


def append_in_place(
    graph: TensorGraph, layouts: Sequence[Shape], prefilled: Collection[int]
) -> TensorGraph:
    """The results at the positions `prefilled` begin with their past, and have these layouts."""
    positions = {graph.results[n].node: n for n in prefilled}
    results: dict[int, Tensor] = {}

    def rule(node: Node, translate: Translate) -> Tensor | None:
        if (position := positions.get(node)) is None:
            return None
        assert isinstance(node, Concat)
        operands = tuple(map(translate, node.operands))
        results[position] = Append(
            node.type, node.shape, layouts[position], operands, node.axis
        ).whole
        return results[position]

    if not positions:
        return graph
    graph = rewrite(graph, rule)
    order = [*graph.inputs(), *graph.nodes()]
    return TensorGraph([results.get(n, x) for n, x in enumerate(graph.results)], order)
