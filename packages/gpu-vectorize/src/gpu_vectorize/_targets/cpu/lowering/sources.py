"""Following a tensor back through the copies and exact casts that made it.

A reshape of a transposed (4, 6) matrix to 24 elements is a copy. No view of the matrix has that
shape, but one of (6, 4) has the same elements in the same order. So axes are split on the way back.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gpu_vectorize._ir import f32
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.accesses import Split, operand_views
from gpu_vectorize._tensor.ir.nodes import Map, Node, is_copy
from gpu_vectorize._tensor.ir.sizes import Shape, same
from gpu_vectorize._tensor.ir.tensor import Tensor


class Source(NamedTuple):
    """A `view` that stands for some tensor. `origins` say which axis of that each came from."""

    view: Tensor
    origins: Sequence[int]

    def parts_of(self, origin: int) -> list[int]:
        """The axes that one was split into."""
        return [axis for axis, each in enumerate(self.origins) if each == origin]

    def operands(self) -> list[Source] | None:
        """Those of the map that this is a view of, if any strides reach them."""
        view, origins = self
        while isinstance(found := operand_views(view), Split):
            view = view.split_axis(found.loop, view.shape[found.loop] // found.factor, found.factor)
            origins = [*origins[: found.loop + 1], *origins[found.loop :]]
        return None if found is None else [Source(each, origins) for each in found]

    def joined(self, shape: Shape) -> Tensor:
        """With the split axes joined again, to this shape. One that is broadcast stays so."""
        view, origins = self
        varying = {
            n for n, stride in zip(origins, view.strides, strict=True) if not same(stride, 0)
        }
        view = ops.distinct(view, [axis for axis, n in enumerate(origins) if n not in varying])
        own = tuple(size if n in varying else 1 for n, size in enumerate(shape))
        return ops.reshape(view, own).expand(shape)


def source_of(x: Tensor) -> Source:
    """The same numbers, as they were before they were widened and rearranged."""
    source = Source(x, range(x.ndim))
    while _keeps_numbers(source.view.node) and (operands := source.operands()):
        (source,) = operands
    return source


def _keeps_numbers(node: Node) -> bool:
    if not isinstance(node, Map) or len(node.operands) != 1 or node.type.kind != "float":
        return False
    if is_copy(node):
        return node.type == f32
    is_cast = [op.opcode for op in node.kernel.ops] == ["cast"]
    is_wider = node.operands[0].type.bits < node.type.bits
    return is_cast and is_wider and not node.kernel.arguments[0].is_position
