"""Cutting the launch of a kernel into tiles, and choosing the tile function for them.

The choices depend on the layout alone, and never on the number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpu_vectorize._ir import ArrayType, IndexType, Kernel, Value
from gpu_vectorize._passes.dataflow import varying
from gpu_vectorize._targets.cpu.codegen.tables import IndexRange, index_range_of
from gpu_vectorize._targets.cpu.codegen.tile import MOST_LANES, StrideClass, Variant
from gpu_vectorize._targets.cpu.native.grid import (
    WORK_PER_THREAD,
    StagingBuffer,
    TilePlan,
    Tiling,
    encode,
    round_up,
    tile_work,
)
from gpu_vectorize._targets.cpu.native.jit import Code
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.cpu.tiling.staging import copier
from gpu_vectorize._tensor.ir.layout import Axis, CoreDims, Layout

_SHORT_ROW = 32
_BUFFERED_ELEMENTS = 4096  # buffers this long stay in the first-level cache
_TRANSPOSED_ROW_BYTES, _TRANSPOSED_COLUMNS = 256, 256
# A vertical tile is wide enough to stream from memory, and its states stay in the cache.
_VERTICAL_WIDTHS = 256, 2048
_ENOUGH_TILES = 16
# Below this, no layout is slow enough to be worth a tile function of its own.
_FEW_ELEMENTS = 1 << 14
_FEW_LANES = 12
_NARROW_ROW, _NARROW_WORK = 512, 1 << 20


class TileFunction(NamedTuple):
    code: Code
    scratch_per_column: int
    scratch_per_element: int
    lanes: int


class TableSizer:
    """Finds the `IndexRange` of the arrays that a kernel indexes by its data."""

    def __init__(self, kernel: Kernel, processor: Processor) -> None:
        self._processor = processor
        self._parameters = [x for x in kernel.arguments if x.has_core]
        self._looked_up: set[Value] = set()
        if loads := [op for op in kernel.walk() if op.opcode == "load"]:
            own = (x for x in kernel.arguments if not getattr(x.declared, "shared", False))
            varies = varying(kernel, own)
            self._looked_up = {x.operands[0] for x in loads if varies.intersection(x.operands[1:])}

    def index_ranges(self, cores: Sequence[CoreDims]) -> tuple[IndexRange, ...]:
        return tuple(
            index_range_of(core, x.type.itemsize, self._processor)
            if x in self._looked_up
            else IndexRange.ANY
            for x, core in zip(self._parameters, cores, strict=True)
        )


class Tiler:
    """Plans the launches of one kernel."""

    def __init__(
        self, kernel: Kernel, function: Callable[[Variant], TileFunction], processor: Processor
    ) -> None:
        self._tables, self._lanes = TableSizer(kernel, processor), processor.float_lanes
        self._function, self._operands = function, kernel.operands
        self._sizes = [operand.type.itemsize for operand in kernel.operands]
        self._parameters = len(kernel.arguments)
        self._cores = [isinstance(p.declared, ArrayType) for p in kernel.arguments if p.has_core]
        self._in_memory = [i for i, x in enumerate(kernel.operands) if not x.is_position]
        self._has_rows = kernel.has_rows
        self._may_flatten = not self._has_rows and not any(
            parameter.is_position for parameter in kernel.arguments
        )
        self._has_loops = any(op.opcode == "while" for op in kernel.walk())
        self.cost = kernel.cost * (2 if max(self._sizes, default=0) >= 8 else 1) + sum(self._sizes)

    def contiguous(self) -> Variant:
        """The variant for operands that are all contiguous."""
        fixed = (isinstance(x.declared, ArrayType) for x in self._operands)
        return Variant(
            tuple(StrideClass.FIXED if stays else StrideClass.CONTIGUOUS for stays in fixed)
        )

    def plan(self, layout: Layout) -> TilePlan:
        axes = layout.axes(rows=self._has_rows)
        lanes = self._vertical_lanes(axes, layout.size) if self._has_rows else None
        if vertical := lanes is not None:
            rows, columns = axes.pop(), axes.pop(lanes)
        else:
            rows, columns = self._take_horizontal_axes(axes)
        flat = self._may_flatten and columns.size < _SHORT_ROW <= rows.size // 2
        variant, staged = self._choose_access(rows, columns, flat=flat, vertical=vertical)
        work = self.cost * layout.size
        is_narrow = not flat and self._suits_one_register(columns.size, work)
        index_ranges = self._tables.index_ranges(layout.cores)
        function = self._function(variant._replace(is_narrow=is_narrow, index_ranges=index_ranges))

        elements = tile_work(work) // self.cost
        if staged:
            elements = min(elements, _BUFFERED_ELEMENTS)
        if vertical:
            others = math.prod(axis.size for axis in axes)
            height, width = (
                rows.size,
                _vertical_width(columns.size, elements // rows.size, others, bool(staged)),
            )
        else:
            height, width = self._horizontal_tile(rows, columns, staged, elements)
            if flat and MOST_LANES < height < rows.size:
                height &= -MOST_LANES  # so that a tile is whole vectors

        code, buffers = [function.code], [StagingBuffer()] * len(self._sizes)
        row_strides = list(rows.strides)
        per_column = function.scratch_per_column + height * function.scratch_per_element
        scratch = round_up(width, MOST_LANES) * per_column
        for i in staged:
            size, reads = self._sizes[i], i < self._parameters
            # An odd number of cache lines apart, the rows do not compete for one cache set.
            line = width * size if flat else round_up(width * size, 64) | 64
            row_strides[i] = 0 if vertical and not rows.strides[i] else line
            memory, buffer = (rows.strides[i], columns.strides[i]), (row_strides[i], size)
            code.append(
                copier(size, *((buffer, memory) if reads else (memory, buffer)), height, width)
            )
            copies = (code[-1]["copy"], 0) if reads else (0, code[-1]["copy"])
            buffers[i] = StagingBuffer(*copies, scratch, size, *memory, row_strides[i])
            scratch += round_up(height * line, 64)

        arrays = [
            core for core, is_array in zip(layout.cores, self._cores, strict=True) if is_array
        ]
        words = encode(
            function.code["tile"],
            Tiling(axes, rows, columns, height, width),
            work,
            row_strides=row_strides,
            buffers=buffers,
            cores=[word for shape, strides in arrays for word in (*shape, *strides)],
            flat=flat,
        )
        return TilePlan(words, scratch, work > WORK_PER_THREAD or self._has_loops, code)

    def direct(self, rows: Axis, columns: Axis, length: int, work: int) -> TileFunction:
        """The horizontal tile function for these axes, along which no operand needs a buffer.

        The tiles are cut from rows of this `length`, in a launch of this much `work`.
        """
        variant, staged = self._choose_access(rows, columns, flat=False, vertical=False)
        assert not staged
        return self._function(variant._replace(is_narrow=self._suits_one_register(length, work)))

    def _suits_one_register(self, columns: int, work: int) -> bool:
        """Whether rows are short and end on a register's edge, as an image's channels often do."""
        ends_on_register = not columns % self._lanes and columns % (4 * self._lanes) != 0
        is_short = columns < _NARROW_ROW and work >= _NARROW_WORK
        return ends_on_register and is_short and not self._has_rows

    def _strided(self, axis: Axis) -> int:
        """How many operands would need a buffer, if the lanes went along this axis."""
        return sum(axis.strides[i] not in (0, self._sizes[i]) for i in self._in_memory)

    def _vertical_lanes(self, axes: Sequence[Axis], size: int) -> int | None:
        """The axis to put in the lanes, if that is better than putting the row there."""
        *outer, row = axes
        if not outer:
            return None
        best = min(reversed(range(len(outer))), key=lambda n: self._strided(outer[n]))
        is_large = size >= _FEW_ELEMENTS
        if is_large and min(outer[best].size, row.size) < _FEW_LANES:
            return best if outer[best].size > row.size else None
        strided = self._strided(outer[best])
        fits_buffers = row.size * MOST_LANES <= _BUFFERED_ELEMENTS
        return best if strided < self._strided(row) and (fits_buffers or not strided) else None

    def _take_horizontal_axes(self, axes: list[Axis]) -> tuple[Axis, Axis]:
        """Remove and return the two axes that a tile spans."""
        unit = Axis(1, (0,) * len(self._sizes))
        columns = axes.pop()

        def merit(index: int) -> tuple[bool, int, int]:
            is_transposed = any(
                axes[index].strides[i] == self._sizes[i]
                and columns.strides[i] not in (0, self._sizes[i])
                for i in self._in_memory
            )
            return is_transposed, min(axes[index].size * columns.size, 256), index

        return axes.pop(max(range(len(axes)), key=merit)) if axes else unit, columns

    def _choose_access(
        self, rows: Axis, columns: Axis, *, flat: bool, vertical: bool
    ) -> tuple[Variant, list[int]]:
        """How each operand moves between columns, and which ones need a buffer for that."""
        if columns.size == 1 and not (flat or vertical):
            return self.contiguous(), []
        stride_classes, staged = [], []
        for i, (operand, size) in enumerate(zip(self._operands, self._sizes, strict=True)):
            down, across = rows.strides[i], columns.strides[i]
            may_stay = i < self._parameters or (self._has_rows and not vertical)
            is_contiguous = across == size and not (flat and down != columns.size * size)
            if may_stay and across == 0 and not (flat and down):
                stride_classes.append(StrideClass.FIXED)
            elif is_contiguous or isinstance(operand.declared, IndexType):
                stride_classes.append(StrideClass.CONTIGUOUS)
            elif operand.is_position:
                stride_classes.append(StrideClass.STRIDED)
            else:
                stride_classes.append(StrideClass.CONTIGUOUS)
                staged.append(i)
        moves_along_rows = tuple(bool(down) or rows.size == 1 for down in rows.strides)
        return Variant(tuple(stride_classes), moves_along_rows if vertical else None), staged

    def _horizontal_tile(
        self, rows: Axis, columns: Axis, staged: Sequence[int], elements: int
    ) -> tuple[int, int]:
        """The height and width of a tile of about this many elements."""
        transposed = [self._sizes[i] for i in staged if rows.strides[i] == self._sizes[i]]
        if self._has_rows:
            width = columns.size
        elif transposed and rows.size > 1:
            width = min(columns.size, _TRANSPOSED_COLUMNS)
            elements = max(elements, width * _TRANSPOSED_ROW_BYTES // min(transposed))
        else:
            width = min(columns.size, round_up(max(elements, 1), MOST_LANES))
        return min(rows.size, max(1, elements // width)), width


def _vertical_width(columns: int, enough: int, others: int, is_staged: bool) -> int:
    """The widest tile that leaves the threads enough tiles, given that many `others` outside.

    `enough` columns are worth a tile. All are made equally wide, so that none is left narrow.
    """
    least, most = _VERTICAL_WIDTHS
    shared = max(enough, least, columns * others // _ENOUGH_TILES)
    tiles = max(1, round(columns / min(max(enough, MOST_LANES) if is_staged else shared, most)))
    return min(columns, round_up(-(-columns // tiles), MOST_LANES))
