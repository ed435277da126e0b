"""Planning the launch of a kernel whose elements each have arrays of their own, as rows do.

Where it pays, each lane takes one row, and the kernel's loops run for all lanes at once. Element
`i` of neighbouring rows must then lie side by side. Rows that do not are transposed, a tile at a
time, in a buffer of the thread's:

    memory   a0 a1 a2 a3 | b0 b1 b2 b3 | c0 ...      buffer   a0 b0 c0 ... | a1 b1 c1 ... | ...

Otherwise each row runs as scalar code, whose own loops are optimized if it is large.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from gpu_vectorize._ir import ArrayType, Kernel, Op, PointerType, Value
from gpu_vectorize._passes.dataflow import varying
from gpu_vectorize._passes.extents import Effort, estimate
from gpu_vectorize._targets.cpu.codegen.tile import StrideClass, Variant
from gpu_vectorize._targets.cpu.native.grid import (
    StagingBuffer,
    TilePlan,
    Tiling,
    make_grid,
    odd_lines,
    tile_work,
)
from gpu_vectorize._targets.cpu.native.words import CACHE_LINE
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.cpu.tiling import scalar_tiling
from gpu_vectorize._targets.cpu.tiling.element_tiling import TableSizer, TileFunction
from gpu_vectorize._targets.cpu.tiling.staging import copier
from gpu_vectorize._tensor.ir.layout import Axis, CoreDims, Layout
from gpu_vectorize._tensor.ir.sizes import (
    Ints,
    is_static,
    maximum,
    minimum,
    round_up,
    typical,
)
from gpu_vectorize._tensor.ir.strides import merged_axes

# With fewer rows the lanes stand idle, and less work is not worth a second tile function.
FEWEST_ROWS, LEAST_WORK = 8, 1 << 14
# A tile's buffers should fit the first-level cache, unless they serve many of its rows.
_BUFFER_BYTES, _REUSED_BUFFER_BYTES = 1 << 14, 1 << 17
# The bytes of buffer for one vector that call for a narrower one, and that are too many.
_WIDE_VECTOR_BYTES, _MOST_BYTES = 1 << 18, 1 << 22
# A row is not worth copying for a kernel that touches less than this part of it.
_LEAST_SHARE = 1 / 4
_FEWEST_VECTORS = 2
_NUMBER = CoreDims((), ())


def has_own_arrays(kernel: Kernel) -> bool:
    return any(
        isinstance(x.declared, ArrayType) and not x.declared.shared for x in kernel.arguments
    )


def has_pointers(kernel: Kernel) -> bool:
    return any(isinstance(x.declared, PointerType) for x in kernel.arguments)


class _NoLanes(Exception):
    """Why rows are better run one at a time."""


class RowTiler:
    """Plans the launches of a kernel with `has_own_arrays`, or of one element that loops for long.

    `threads` gives the pool's function and the most threads, for a row that has them to itself.
    """

    def __init__(
        self,
        kernel: Kernel,
        function: Callable[[Variant], TileFunction],
        processor: Processor,
        threads: Callable[[], Ints],
        has_large_matmul: Callable[[Layout], bool],
    ) -> None:
        self._threads, self._has_large_matmul = threads, has_large_matmul
        self._has_long_loops = scalar_tiling.has_loops_over_arguments(kernel)
        self._kernel, self._function, self._processor = kernel, function, processor
        self._sizes = [operand.type.itemsize for operand in kernel.operands]
        self._arrays = [i for i, x in enumerate(kernel.arguments) if x.has_core]
        self._stores = [op for op in kernel.walk() if op.opcode == "store"]
        written = {op.operands[0] for op in self._stores}
        self._written = {i for i in self._arrays if kernel.arguments[i] in written}
        self._written.update(range(len(kernel.arguments), len(self._sizes)))
        self._tables = TableSizer(kernel, processor)
        self._varying = functools.cache(self._find_varying)

    def contiguous(self) -> Variant:
        """The variant for many rows that are each contiguous."""

        def stride_class(x: Value) -> StrideClass:
            if isinstance(x.declared, ArrayType):
                return StrideClass.FIXED if x.declared.shared else StrideClass.BUFFERED
            return StrideClass.CONTIGUOUS

        stride_classes = tuple(map(stride_class, self._kernel.operands))
        return Variant(
            stride_classes
            if self._suits_lanes(stride_classes)
            else (StrideClass.FIXED,) * len(stride_classes)
        )

    def plan(self, layout: Layout, threads: int) -> TilePlan:
        cores = self._cores(layout)
        try:
            return self._in_lanes(layout, cores, threads)
        except _NoLanes:
            return self._one_by_one(layout, cores, threads)

    def choose(self, layout: Layout) -> tuple[Variant, str]:
        """The variant that `plan` takes, and why if that is not one with a row in each lane."""
        try:
            return self._lanes_variant(layout, self._cores(layout))[0], ""
        except _NoLanes as reason:
            return self._scalar_variant(layout), str(reason)

    def _cores(self, layout: Layout) -> list[CoreDims]:
        cores = [_NUMBER] * len(self._sizes)
        for position, core in zip(self._arrays, layout.cores, strict=True):
            cores[position] = core
        return cores

    def _one_by_one(self, layout: Layout, cores: Sequence[CoreDims], threads: int) -> TilePlan:
        axes = layout.axes()
        rows = axes.pop(max(range(len(axes)), key=lambda n: (min(typical(axes[n].size), 256), n)))
        cost = self._effort(cores, ()).cost + 1
        height = minimum(rows.size, maximum(1, tile_work(cost * layout.size, threads) // cost))
        tiling = Tiling(axes, rows, Axis(1, (0,) * len(cores)), height, 1)
        return self._encode(layout, cores, self._scalar_variant(layout), tiling, cost)

    def _scalar_variant(self, layout: Layout) -> Variant:
        is_optimized = self.is_worth_optimizing(layout)
        scalar = scalar_tiling.scalar_variant(self._kernel, layout) if is_optimized else None
        return Variant((StrideClass.FIXED,) * len(self._sizes), scalar=scalar)

    def is_worth_optimizing(self, layout: Layout) -> bool:
        """Whether rows that run one at a time get LLVM's loop passes."""
        if self._has_long_loops and _is_static(layout):
            work = self._effort(self._cores(layout), ()).cost * layout.size
            if layout.size < FEWEST_ROWS or work >= scalar_tiling.LEAST_GUESSED_WORK:
                return True
        return scalar_tiling.is_much_work(self._kernel, layout)

    def _lanes_variant(
        self, layout: Layout, cores: Sequence[CoreDims]
    ) -> tuple[Variant, Tiling, int, int]:
        """The variant, the axes, a row's cost, and the bytes of buffer that a row needs."""
        if not _is_static(layout):
            raise _NoLanes("the sizes are symbolic")
        axes = layout.axes()

        def merit(n: int) -> tuple[int, int, int]:
            """Long enough to fill vectors, and then with the most operands side by side."""
            adjacent = sum(a == b for a, b in zip(axes[n].strides, self._sizes, strict=True))
            return min(axes[n].size, 4 * FEWEST_ROWS), adjacent, n

        columns = axes.pop(max(range(len(axes)), key=merit))
        rows = axes.pop() if axes else Axis(1, (0,) * len(cores))
        stride_classes = tuple(self._stride_class(i, columns, layout) for i in range(len(cores)))
        if columns.size < FEWEST_ROWS:
            raise _NoLanes(f"there are fewer than {FEWEST_ROWS} rows")
        if not self._suits_lanes(stride_classes):
            raise _NoLanes("the place of a store depends on the data, or a row is complex")
        if self._has_large_matmul(layout):
            raise _NoLanes("its matmuls are large enough for the microkernel")
        effort = self._effort(cores, stride_classes)
        if effort.cost * layout.size < LEAST_WORK:
            raise _NoLanes("the call is small")
        for i in (i for i in self._arrays if stride_classes[i] is StrideClass.BUFFERED):
            if not (_as_line(cores[i]) and self._is_mostly_used(i, cores[i], effort)):
                raise _NoLanes("a row has gaps, or little of it is read")

        def bytes_per_row(kind: StrideClass) -> int:
            held = (i for i in self._arrays if stride_classes[i] is kind)
            return sum(math.prod(cores[i].shape) * self._sizes[i] for i in held)

        buffered, private = bytes_per_row(StrideClass.BUFFERED), bytes_per_row(StrideClass.PRIVATE)
        register = self._processor.vector_bits // 8 // max(self._sizes)
        if (buffered + private) * register > _MOST_BYTES:
            raise _NoLanes("the rows are too long to transpose in the cache")
        is_narrow = (buffered + private) * register * 4 > _WIDE_VECTOR_BYTES
        is_narrow |= columns.size < register * 4 or layout.size < register * 4 * _FEWEST_VECTORS
        variant = Variant(stride_classes, None, is_narrow, self._tables.index_ranges(layout.cores))

        return variant, Tiling(axes, rows, columns, 1, 1), effort.cost + 1, buffered

    def _in_lanes(self, layout: Layout, cores: Sequence[CoreDims], threads: int) -> TilePlan:
        variant, (axes, rows, columns, _, _), cost, buffered = self._lanes_variant(layout, cores)
        lanes, stride_classes = self._function(variant).lanes, variant.stride_classes
        elements = max(1, tile_work(cost * layout.size, threads) // cost)
        # A buffer holds one row of the tile, so a taller one must not move down.
        is_flat = rows.size == 1 or any(
            rows.strides[i] for i in self._staged(stride_classes, columns)
        )
        room = _BUFFER_BYTES if is_flat else _REUSED_BUFFER_BYTES
        width = min(elements, room // buffered) if buffered else elements
        width = min(columns.size, round_up(max(width, 1), lanes))
        height = 1 if is_flat else min(rows.size, max(1, elements // width))
        return self._encode(
            layout, cores, variant, Tiling(axes, rows, columns, height, width), cost
        )

    def _stride_class(self, i: int, columns: Axis, layout: Layout) -> StrideClass:
        if i in layout.scratch:
            return StrideClass.PRIVATE
        if columns.strides[i] == 0 and i not in self._written:
            return StrideClass.FIXED
        size = self._sizes[i]
        in_place = columns.strides[i] == size and self._processor.has_masked_moves(size)
        return StrideClass.CONTIGUOUS if in_place or i not in self._arrays else StrideClass.BUFFERED

    def _staged(self, stride_classes: Sequence[StrideClass], columns: Axis) -> list[int]:
        staged = []
        for i, operand in enumerate(self._kernel.operands):
            is_spread = columns.strides[i] != self._sizes[i] and not operand.is_position
            if stride_classes[i] is StrideClass.BUFFERED or (
                stride_classes[i] is StrideClass.CONTIGUOUS and is_spread
            ):
                staged.append(i)
        return staged

    def _find_varying(self, stride_classes: tuple[StrideClass, ...]) -> set[Op | Value]:
        pairs = zip(self._kernel.arguments, stride_classes, strict=False)
        return varying(
            self._kernel, (parameter for parameter, stride_class in pairs if stride_class)
        )

    def _suits_lanes(self, stride_classes: tuple[StrideClass, ...]) -> bool:
        """Scalar code is better at stores whose place depends on the data, as in a sort."""
        kernel, varies = self._kernel, self._varying(stride_classes)
        return not (
            any(index in varies for op in self._stores for index in op.operands[1:-1])
            or has_pointers(kernel)
            or any(kernel.arguments[i].type.kind == "complex" for i in self._arrays)
        )

    def _effort(self, cores: Sequence[CoreDims], stride_classes: tuple[StrideClass, ...]) -> Effort:
        shapes = {
            self._kernel.arguments[i]: [abs(typical(n)) for n in cores[i].shape]
            for i in self._arrays
        }
        return estimate(self._kernel, shapes, self._varying(stride_classes))

    def _is_mostly_used(self, i: int, core: CoreDims, effort: Effort) -> bool:
        size = math.prod(core.shape)
        used = effort.accesses[self._kernel.arguments[i]]
        return size * self._sizes[i] <= CACHE_LINE or used >= size * _LEAST_SHARE

    def _encode(
        self, layout: Layout, cores: Sequence[CoreDims], variant: Variant, tiling: Tiling, cost: int
    ) -> TilePlan:
        """Give each buffer its place in a thread's memory, after that of the tile function."""
        function, (_, rows, columns, _, width) = self._function(variant), tiling
        cores, row_strides = list(cores), list(rows.strides)
        code, buffers = [function.code], [StagingBuffer()] * len(cores)
        lanes = function.lanes if any(variant.stride_classes) else 1
        scratch = round_up(width, CACHE_LINE) * function.scratch_per_column
        for i in [*self._staged(variant.stride_classes, columns), *layout.scratch]:
            size, (count, stride) = self._sizes[i], _as_line(cores[i]) or (0, 1)
            line = odd_lines(round_up(width, lanes) * size)
            line = lanes * size if i in layout.scratch else line
            memory, buffer = (stride, columns.strides[i]), (line, size)
            is_copied = count > 0 and i not in layout.scratch
            copy_in = copy_out = 0
            if is_copied and i < len(self._kernel.arguments) and i not in layout.undefined:
                code.append(copier(size, buffer, memory, count, width))
                copy_in = code[-1]["copy"]
            if is_copied and i in self._written:
                code.append(copier(size, memory, buffer, count, width))
                copy_out = code[-1]["copy"]
            buffers[i] = StagingBuffer(copy_in, copy_out, scratch, size, *memory, line, count)
            cores[i] = CoreDims(cores[i].shape, tuple(s // stride * line for s in cores[i].strides))
            row_strides[i] = 0
            scratch += round_up(max(count, 1) * line, CACHE_LINE)
        work = cost * layout.size
        parameters = [n for i in self._arrays for n in (*cores[i].shape, *cores[i].strides)]
        if variant.scalar:
            parameters += self._threads() if variant.scalar.is_alone else (0, 1)
        grid = make_grid(
            function.code["tile"],
            tiling,
            work,
            row_strides=row_strides,
            buffers=buffers,
            parameters=tuple(parameters),
        )
        return TilePlan(grid, work, scratch, code, may_loop=True)


def _is_static(layout: Layout) -> bool:
    return is_static(
        *layout.shape, *(n for core in layout.cores for n in (*core.shape, *core.strides))
    )


def _as_line(core: CoreDims) -> tuple[int, int] | None:
    """The count and the stride of an array's distinct elements, if one stride reaches them all."""
    if 0 in core.shape:
        return 0, 1
    axes = sorted(zip(*core, strict=True), key=lambda axis: abs(axis[1]))
    moving = [(size, stride) for size, stride in reversed(axes) if stride]
    strides = tuple(stride for _, stride in moving)
    runs = merged_axes(tuple(size for size, _ in moving), [strides])
    if len(runs) > 1:
        return None
    return (runs[0][1], strides[runs[0][0]]) if runs else (1, 1)
