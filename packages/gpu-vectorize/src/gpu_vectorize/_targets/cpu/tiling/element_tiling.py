"""Cutting the launch of a kernel into tiles, and choosing the tile function for them.

Only one choice can change a result: whether a reduction runs along the lanes or down them. It reads
the real sizes, and never the number of threads. The others read typical sizes, and record no guard.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

from gpu_vectorize._ir import ArrayType, IndexType, Kernel, Value
from gpu_vectorize._passes.dataflow import varying
from gpu_vectorize._targets.cpu.codegen.tables import IndexRange, index_range_of
from gpu_vectorize._targets.cpu.codegen.tile import MOST_LANES, StrideClass, Variant
from gpu_vectorize._targets.cpu.native.grid import (
    StagingBuffer,
    TilePlan,
    Tiling,
    enough_tiles,
    make_grid,
    odd_lines,
    tile_work,
)
from gpu_vectorize._targets.cpu.native.jit import Code
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.cpu.tiling.staging import copier
from gpu_vectorize._tensor.ir.layout import Axis, CoreDims, Layout
from gpu_vectorize._tensor.ir.sizes import (
    Size,
    ceildiv,
    is_static,
    judged,
    maximum,
    minimum,
    round_up,
    same,
    typical,
)

_SHORT_ROW = 32
_BUFFERED_ELEMENTS = 4096  # buffers this long stay in the first-level cache
_TRANSPOSED_ROW_BYTES, _TRANSPOSED_COLUMNS = 256, 256
# A vertical tile is wide enough to stream from memory, and its states stay in the cache.
_VERTICAL_WIDTHS = 256, 2048
_FEWEST_TILES = 16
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
        self.processor = processor
        self._tables, self._lanes = TableSizer(kernel, processor), processor.float_lanes
        self._function, self._operands = function, kernel.operands
        self._sizes = [operand.type.itemsize for operand in kernel.operands]
        self._parameters = len(kernel.arguments)
        self._cores = [isinstance(p.declared, ArrayType) for p in kernel.arguments if p.has_core]
        self._in_memory = [i for i, x in enumerate(kernel.operands) if not x.is_position]
        self._has_rows = kernel.has_rows
        states = (x for op in kernel.ops if op.opcode in ("reduce", "scan") for x in op.results)
        self._rounds = any(x.type.kind in ("float", "complex") for x in states)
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

    def plan(self, layout: Layout, threads: int) -> TilePlan:
        axes = layout.axes(rows=self._has_rows)
        lanes = self._vertical_lanes(axes, layout.size) if self._has_rows else None
        if vertical := lanes is not None:
            rows, columns = axes.pop(), axes.pop(lanes)
        else:
            rows, columns = self._take_horizontal_axes(axes)
        flat = self._may_flatten and typical(columns.size) < _SHORT_ROW <= typical(rows.size) // 2
        variant, staged = self._choose_access(rows, columns, flat=flat, vertical=vertical)
        work = self.cost * layout.size
        is_narrow = not flat and self._suits_one_register(columns.size, work)
        index_ranges = self._tables.index_ranges(layout.cores)
        function = self._function(variant._replace(is_narrow=is_narrow, index_ranges=index_ranges))

        elements = tile_work(work, threads) // self.cost
        if staged:
            elements = minimum(elements, _BUFFERED_ELEMENTS)
        if vertical:
            share = layout.size // rows.size // enough_tiles(threads, _FEWEST_TILES)
            width = _vertical_width(columns.size, elements // rows.size, share, bool(staged))
            height = rows.size
        else:
            height, width = self._horizontal_tile(rows, columns, staged, elements, flat=flat)

        code, buffers = [function.code], [StagingBuffer()] * len(self._sizes)
        row_strides = list(rows.strides)
        per_column = function.scratch_per_column + height * function.scratch_per_element
        scratch = round_up(width, MOST_LANES) * per_column
        for i in staged:
            size, reads = self._sizes[i], i < self._parameters
            line = width * size if flat else odd_lines(width * size)
            row_strides[i] = 0 if vertical and not rows.strides[i] else line
            memory, buffer = (rows.strides[i], columns.strides[i]), (row_strides[i], size)
            code.append(
                copier(size, *((buffer, memory) if reads else (memory, buffer)), height, width)
            )
            copies = (code[-1]["copy"], 0) if reads else (0, code[-1]["copy"])
            buffers[i] = StagingBuffer(*copies, scratch, size, *memory, row_strides[i])
            scratch += round_up(height * line, 64)

        arrays = compress(layout.cores, self._cores)
        grid = make_grid(
            function.code["tile"],
            Tiling(axes, rows, columns, height, width),
            work,
            row_strides=row_strides,
            buffers=buffers,
            parameters=tuple(word for shape, strides in arrays for word in (*shape, *strides)),
            is_flat=flat,
        )
        return TilePlan(grid, work, scratch, code, self._has_loops)

    def direct(self, rows: Axis, columns: Axis, work: Size) -> TileFunction:
        """The horizontal tile function for these axes, along which no operand needs a buffer."""
        variant, staged = self._choose_access(rows, columns, flat=False, vertical=False)
        assert not staged
        is_narrow = self._suits_one_register(columns.size, work)
        return self._function(variant._replace(is_narrow=is_narrow))

    def _suits_one_register(self, columns: Size, work: Size) -> bool:
        """Whether rows are short and end on a register's edge, as an image's channels often do."""
        if self._has_rows or not is_static(columns):
            return False
        ends_on_register = not columns % self._lanes and columns % (4 * self._lanes) != 0
        return ends_on_register and columns < _NARROW_ROW and typical(work) >= _NARROW_WORK

    def _strided(self, axis: Axis) -> int:
        """How many operands would need a buffer, if the lanes went along this axis."""
        return sum(axis.strides[i] not in (0, self._sizes[i]) for i in self._in_memory)

    def _vertical_lanes(self, axes: Sequence[Axis], size: Size) -> int | None:
        """The axis to put in the lanes, if that is better than putting the row there."""
        *outer, row = axes
        if not outer:
            return None
        best = min(reversed(range(len(outer))), key=lambda n: self._strided(outer[n]))
        judge = judged if self._rounds else typical  # integers have the same bits either way
        columns, strided = judge(outer[best].size), self._strided(outer[best])
        length = judge(row.size)
        is_better = strided < self._strided(row)
        is_better = is_better and (not strided or length * MOST_LANES <= _BUFFERED_ELEMENTS)
        # In a large launch, too short a side to fill the lanes gives way to a longer one.
        chosen, other = (columns, length) if is_better else (length, columns)
        if chosen < _FEW_LANES and judge(size) >= _FEW_ELEMENTS and other > chosen:
            is_better = not is_better
        return best if is_better else None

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
            return is_transposed, min(typical(axes[index].size * columns.size), 256), index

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
            is_contiguous = across == size and not (flat and not same(down, columns.size * size))
            if may_stay and across == 0 and not (flat and down):
                stride_classes.append(StrideClass.FIXED)
            elif is_contiguous or isinstance(operand.declared, IndexType):
                stride_classes.append(StrideClass.CONTIGUOUS)
            elif operand.is_position:
                stride_classes.append(StrideClass.STRIDED)
            else:
                stride_classes.append(StrideClass.CONTIGUOUS)
                staged.append(i)
        moves_along_rows = tuple(
            vertical and (bool(down) or rows.size == 1) for down in rows.strides
        )
        return Variant(tuple(stride_classes), moves_along_rows if vertical else None), staged

    def _horizontal_tile(
        self, rows: Axis, columns: Axis, staged: Sequence[int], elements: Size, *, flat: bool
    ) -> tuple[Size, Size]:
        """The height and width of a tile of about this many elements."""
        transposed = [self._sizes[i] for i in staged if rows.strides[i] == self._sizes[i]]
        if self._has_rows or flat:
            width = columns.size
        elif transposed and rows.size > 1:
            width = minimum(columns.size, _TRANSPOSED_COLUMNS)
            elements = maximum(elements, width * (_TRANSPOSED_ROW_BYTES // min(transposed)))
        else:
            width = minimum(columns.size, round_up(maximum(elements, 1), MOST_LANES))
        height = maximum(1, elements // width)
        if flat:  # whole vectors, unless that is more than the tile should have
            height = maximum(height // MOST_LANES * MOST_LANES, minimum(height, MOST_LANES))
        return minimum(rows.size, height), width


def _vertical_width(columns: Size, enough: Size, share: Size, is_staged: bool) -> Size:
    """`enough` columns are worth a tile, and up to `share` still leave the threads enough tiles.

    All are made equally wide, so that none is left narrow.
    """
    least, most = _VERTICAL_WIDTHS
    widest = minimum(
        maximum(enough, MOST_LANES) if is_staged else maximum(enough, least, share), most
    )
    tiles = maximum(1, (2 * columns + widest) // (2 * widest))
    return minimum(columns, round_up(ceildiv(columns, tiles), MOST_LANES))
