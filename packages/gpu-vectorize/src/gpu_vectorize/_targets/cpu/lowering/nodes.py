"""The nodes that the CPU's lowering makes, and the launch that each one is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gpu_vectorize._ir import Kernel, f32, i32, i64
from gpu_vectorize._targets.cpu.gemm.formats import FLOAT32, Format
from gpu_vectorize._targets.cpu.gemm.microkernels.integers import BOUNDS, SCHEDULE_PREFIX
from gpu_vectorize._targets.cpu.gemm.operations import (
    AttentionLaunch,
    CachedRows,
    DecodingLaunch,
    DepthwiseLaunch,
    GemmLaunch,
    PackLaunch,
    ScheduleLaunch,
)
from gpu_vectorize._tensor.ir.layout import CoreDims
from gpu_vectorize._tensor.ir.nodes import Element, Iota, TargetLaunch, TargetOp, TiledOp, Window
from gpu_vectorize._tensor.ir.sizes import Shape, Size, same, typical
from gpu_vectorize._tensor.ir.strides import merged_axes, row_major
from gpu_vectorize._tensor.ir.tensor import Tensor

_NOWHERE = Iota(i64, (), (), ())
_MOST_CACHED_WEIGHTS, _FEWEST_TILE_ROWS = 1 << 17, 12


class Pack(TargetOp):
    """The operand's last two axes, (K, N), as (panels, K, width). It copies 32-bit words."""

    is_copy = True

    def launch(self) -> TargetLaunch:
        (x,), (*batch, _, _, _), (depth, width) = self.operands, self.strides, self.shape[-2:]
        elements = [Element(x.node, x.offset, x.strides), Element(self, 0, (*batch, width, depth))]
        return TargetLaunch(x.shape, elements, PackLaunch(width))


class Schedule(TargetOp):
    """For each run in the operand's panels, the orders in which to multiply its lines."""

    is_copy = True

    def launch(self) -> TargetLaunch:
        (panels,), lines = self.operands, self.shape[-1] // len(BOUNDS) - SCHEDULE_PREFIX
        width, runs = panels.shape[-1], self.size // self.shape[-1]
        elements = [Element(panels.node, 0, (lines * width,)), Element(self, 0, self.shape[-1:])]
        return TargetLaunch((runs,), elements, ScheduleLaunch(width, lines))


@dataclass(eq=False, repr=False)
class Gemm(TiledOp):
    """A matmul whose first operand has batch, M and K axes, and whose second is packed.

    The last of the K axes is one run. Any other operands are headers. M and N are the node's last
    two axes, or if `transposed` the other way round.
    """

    depth_axes: int
    format: Format
    transposed: bool

    def with_epilogue(self, loops: Shape, elements: Sequence[Element], own: int) -> TargetLaunch:
        loops, elements, batch = with_factors(self, loops, elements, own)
        matrix, panels, *_ = self.operands
        split = matrix.ndim - self.depth_axes
        rows, depth = _axes(matrix, len(self.shape) - 2, split), _core(matrix, split, matrix.ndim)
        operation = GemmLaunch(own, rows, depth, panels.shape[-1], self.format, len(self.operands))
        row_loops = len(loops) - batch - 1
        return TargetLaunch(
            loops, elements, operation._replace(transposed=self.transposed, row_loops=row_loops)
        )

    def may_split_rows(self, length: Size) -> bool:
        """A tile then ends with each line of an image, and reads the weights again."""
        has_few_weights = typical(self.operands[1].node.size) <= _MOST_CACHED_WEIGHTS
        return has_few_weights and not self.transposed and typical(length) >= _FEWEST_TILE_ROWS


def gemm(
    shape: Shape,
    matrix: Tensor,
    depth_axes: int,
    factors: Sequence[Tensor],
    form: Format = FLOAT32,
    *,
    transposed: bool = False,
) -> Tensor:
    """The operands' leading axes broadcast to the batch. `factors` are the panels and headers."""
    batch = shape[:-2]
    lacking = len(batch) + 3 - factors[0].ndim
    operands = (
        [matrix.expand((*batch, *matrix.shape[-2:]))] if matrix.ndim <= len(shape) else [matrix]
    )
    operands += (x.expand((*batch, *x.shape[len(batch) - lacking :])) for x in factors)
    type_ = i32 if form.kind == "exact" else f32
    return Gemm(type_, shape, row_major(shape), tuple(operands), depth_axes, form, transposed).whole


def in_runs(matrix: Tensor, depth_axes: int) -> tuple[Tensor, int]:
    """With K in the fewest axes of which the last is contiguous, and the number of those."""
    split = matrix.ndim - depth_axes
    shape, strides = matrix.shape[split:], matrix.strides[split:]
    axes = [(size, strides[axis]) for axis, size in merged_axes(shape, [strides])]
    if not (axes and same(axes[-1][1], 1)):
        axes.append((1, 1))
    shape, strides = zip(*axes, strict=True)
    shape, strides = matrix.shape[:split] + shape, matrix.strides[:split] + strides
    return Tensor(matrix.node, shape, strides, matrix.offset), len(axes)


@dataclass(eq=False, repr=False)
class Depthwise(TiledOp):
    """From an image of (batch, rows, columns, channels) to (batch, pixels, channels).

    The other operands are the filters and the image's zero point.
    """

    windows: tuple[Window, Window]

    def with_epilogue(self, loops: Shape, elements: Sequence[Element], own: int) -> TargetLaunch:
        loops, elements, _ = with_factors(self, loops, elements, own)
        image = self.operands[0]
        operation = DepthwiseLaunch(own, image.type, _core(image, 1, 3), self.windows)
        return TargetLaunch(loops, elements, operation)

    def may_split_rows(self, length: Size) -> bool:
        return False


@dataclass(eq=False, repr=False)
class FusedAttention(TargetOp):
    """`kernel(queries @ keys, ...) @ values`.

    After those three come each query's reach, beyond which its keys are masked, and then the
    kernel's other operands.
    """

    kernel: Kernel
    keys: Size

    def launch(self) -> TargetLaunch:
        query, keys, values, reach, *given = self.operands
        loops, batch = (*query.shape[:-1], self.keys), range(query.ndim - 2)
        elements = [
            _in_buffer(len(loops)),
            *(Element(x.node, x.offset, x.strides) for x in given),
            _in_buffer(len(loops)),
            *(_by_batch(x, batch, len(loops)) for x in (query, keys, values)),
            Element(self, 0, (*self.strides[:-1], 0)),
            Element(reach.node, reach.offset, (*reach.strides[:-1], 0)),
        ]
        rows, depth = (_axes(query, axis, axis + 1) for axis in (query.ndim - 2, query.ndim - 1))
        scores = GemmLaunch(0, rows, depth, keys.shape[-1])
        operation = AttentionLaunch(scores, values.shape[-1], self.shape[-1])
        return TargetLaunch(loops, elements, operation, self.kernel)


@dataclass(eq=False, repr=False)
class ChunkedAttention(TargetOp):
    """`FusedAttention` for a few queries, on keys and values that are not packed.

    Its last axes are (chunk of the keys, query, feature). Two more features than the values have
    are the kernel's other results: the peak of the chunk's logits, and the total of its weights.
    """

    kernel: Kernel

    def launch(self) -> TargetLaunch:
        query, keys, values, *given = self.operands
        loops, size = (*query.shape[:-1], keys.shape[-2]), values.shape[-1]
        *batch, chunk, row, _ = self.strides
        elements = [
            _in_buffer(len(loops)),
            *(Element(x.node, x.offset, x.strides) for x in given),
            _in_buffer(len(loops)),
            *(Element(self, size + n, (*batch, row, 0)) for n in range(2)),
            _by_batch(query, range(len(batch)), len(loops)),
            *(
                Element(x.node, x.offset, (*x.strides[:-2], 0, x.strides[-2]))
                for x in (keys, values)
            ),
            Element(self, 0, (*batch, row, 0)),
        ]
        operation = DecodingLaunch(
            *(_cached_rows(keys), _cached_rows(values)),
            query_stride=query.strides[-2] * f32.itemsize,
            chunks=self.shape[-3],
            chunk_stride=chunk * f32.itemsize,
        )
        return TargetLaunch(loops, elements, operation, self.kernel)


def _cached_rows(x: Tensor) -> CachedRows:
    return CachedRows(x.type, x.shape[-1], x.strides[-2] * x.type.itemsize)


def with_factors(
    node: TiledOp, loops: Shape, elements: Sequence[Element], own: int
) -> tuple[Shape, list[Element], int]:
    """An epilogue's loops and operands with the node's own, and how many loops are the batch."""
    batch, elements = [a for a, size in enumerate(node.shape[:-2]) if size != 1], [*elements]
    for size, at in (node.shape[-1], len(loops)), (node.shape[-2], len(batch)):
        if size == 1:  # a nest has no loop of one step, and a tile needs both of these
            loops = (*loops[:at], 1, *loops[at:])
            elements = [_with_idle_loop(x, at) for x in elements]
    elements[own] = _in_buffer(len(loops))
    return loops, elements + [_by_batch(x, batch, len(loops)) for x in node.operands], len(batch)


def _with_idle_loop(x: Element, at: int) -> Element:
    return x._replace(strides=(*x.strides[:at], 0, *x.strides[at:]))


def _in_buffer(loops: int) -> Element:
    """A stand-in for an operand that the tile function keeps in a buffer of its own."""
    return Element(_NOWHERE, 0, (0,) * loops)


def _by_batch(x: Tensor, batch: Sequence[int], loops: int) -> Element:
    """An operand of a matmul. The launch finds its matrix, and the microkernel does the rest."""
    strides = tuple(x.strides[axis] for axis in batch)
    return Element(x.node, x.offset, strides + (0,) * (loops - len(batch)))


def _core(x: Tensor, start: int, stop: int) -> CoreDims:
    return CoreDims(x.shape[start:stop], tuple(n * x.type.itemsize for n in x.strides[start:stop]))


def _axes(x: Tensor, start: int, stop: int) -> CoreDims:
    """Some axes of a tensor, merged into the fewest and at least one."""
    shape, strides = _core(x, start, stop)
    runs = merged_axes(shape, [strides])
    if not runs:
        return CoreDims((1,), (x.type.itemsize,))
    return CoreDims(tuple(size for _, size in runs), tuple(strides[axis] for axis, _ in runs))
