"""The nodes that the CPU's lowering makes, and the launch that each one is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gpu_vectorize._ir import Kernel, i64
from gpu_vectorize._targets.cpu.gemm.operations import AttentionLaunch, GemmLaunch, PackLaunch
from gpu_vectorize._tensor.ir.layout import CoreDims
from gpu_vectorize._tensor.ir.nodes import Element, Iota, TargetLaunch, TargetOp, TiledOp
from gpu_vectorize._tensor.ir.sizes import Shape, Size, typical
from gpu_vectorize._tensor.ir.strides import merged_axes
from gpu_vectorize._tensor.ir.tensor import Tensor

_NOWHERE = Iota(i64, (), (), ())
_MOST_CACHED_WEIGHTS, _FEWEST_TILE_ROWS = 1 << 17, 12


class Pack(TargetOp):
    """The operand's last two axes, (K, N), as (panels, K, width)."""

    is_copy = True

    def launch(self) -> TargetLaunch:
        (x,), (*batch, _, _, _), (depth, width) = self.operands, self.strides, self.shape[-2:]
        elements = [Element(x.node, x.offset, x.strides), Element(self, 0, (*batch, width, depth))]
        return TargetLaunch(x.shape, elements, PackLaunch(width))


@dataclass(eq=False, repr=False)
class Gemm(TiledOp):
    """A matmul whose first operand has batch, M and K axes, and whose second is packed.

    M and N are the node's last two axes, or if `transposed` the other way round.
    """

    depth_axes: int
    transposed: bool

    def with_epilogue(self, loops: Shape, elements: Sequence[Element], own: int) -> TargetLaunch:
        batch, elements = [a for a, size in enumerate(self.shape[:-2]) if size != 1], [*elements]
        for size, at in (self.shape[-1], len(loops)), (self.shape[-2], len(batch)):
            if size == 1:  # a nest has no loop of one step, and a matmul needs both of these
                loops = (*loops[:at], 1, *loops[at:])
                elements = [_with_idle_loop(x, at) for x in elements]
        elements[own] = _in_buffer(len(loops))
        elements += (_by_batch(x, batch, len(loops)) for x in self.operands)

        matrix, panels = self.operands
        first, split = len(self.shape) - 2, matrix.ndim - self.depth_axes
        rows, depth = _axes(matrix, first, split), _axes(matrix, split, matrix.ndim)
        if depth.strides[-1] != matrix.type.itemsize:  # runs of one element
            depth = CoreDims((*depth.shape, 1), (*depth.strides, matrix.type.itemsize))
        row_loops = len(loops) - len(batch) - 1
        operation = GemmLaunch(own, rows, depth, panels.shape[-1], self.transposed, row_loops)
        return TargetLaunch(loops, elements, operation)

    def may_split_rows(self, length: Size) -> bool:
        """A tile then ends with each line of an image, and reads the weights again."""
        has_few_weights = typical(self.operands[1].node.size) <= _MOST_CACHED_WEIGHTS
        return has_few_weights and not self.transposed and typical(length) >= _FEWEST_TILE_ROWS


@dataclass(eq=False, repr=False)
class FusedAttention(TargetOp):
    """`kernel(queries @ keys, ...) @ values`. The kernel's other operands follow those three."""

    kernel: Kernel
    keys: Size

    def launch(self) -> TargetLaunch:
        query, keys, values, *given = self.operands
        loops, batch = (*query.shape[:-1], self.keys), range(query.ndim - 2)
        elements = [
            _in_buffer(len(loops)),
            *(Element(x.node, x.offset, x.strides) for x in given),
            _in_buffer(len(loops)),
            *(_by_batch(x, batch, len(loops)) for x in (query, keys, values)),
            Element(self, 0, (*self.strides[:-1], 0)),
        ]
        rows, depth = (_axes(query, axis, axis + 1) for axis in (query.ndim - 2, query.ndim - 1))
        scores = GemmLaunch(0, rows, depth, keys.shape[-1])
        operation = AttentionLaunch(scores, values.shape[-1], self.shape[-1])
        return TargetLaunch(loops, elements, operation, self.kernel)


def _with_idle_loop(x: Element, at: int) -> Element:
    return x._replace(strides=(*x.strides[:at], 0, *x.strides[at:]))


def _in_buffer(loops: int) -> Element:
    """A stand-in for an operand that the tile function keeps in a buffer of its own."""
    return Element(_NOWHERE, 0, (0,) * loops)


def _by_batch(x: Tensor, batch: Sequence[int], loops: int) -> Element:
    """An operand of a matmul. The launch finds its matrix, and the microkernel does the rest."""
    strides = tuple(x.strides[axis] for axis in batch)
    return Element(x.node, x.offset, strides + (0,) * (loops - len(batch)))


def _axes(x: Tensor, start: int, stop: int) -> CoreDims:
    """Some axes of a tensor, merged into the fewest and at least one."""
    strides = tuple(stride * x.type.itemsize for stride in x.strides[start:stop])
    runs = merged_axes(x.shape[start:stop], [strides])
    if not runs:
        return CoreDims((1,), (x.type.itemsize,))
    return CoreDims(tuple(size for _, size in runs), tuple(strides[axis] for axis, _ in runs))
