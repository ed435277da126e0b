"""Cutting a launch into tiles. The plan is an array of words that the native launcher follows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

from gpu_vectorize._ir import ArrayType, Kernel
from gpu_vectorize._targets.cpu.jit import Code
from gpu_vectorize._targets.cpu.staging import copier
from gpu_vectorize._targets.cpu.tile import MOST_LANES
from gpu_vectorize._targets.layout import Axis, Layout

# Work is counted as `Op.cost` per element; a core does about 50 units in a nanosecond.
_WORK_PER_TILE = 1 << 17
_WORK_PER_THREAD = 1 << 18
_MOST_TILES = 1024
MOST_THREADS = 256
_SHORT_ROW = 32
_BUFFERED_ELEMENTS = 4096  # buffers this long stay in the first-level cache
_TRANSPOSED_ROW_BYTES, _TRANSPOSED_COLUMNS = 256, 256


class Field(IntEnum):
    """The first words of a plan. The last four say where its arrays begin."""

    TILE = 0  # the tile function
    OPERANDS = 1
    TILES = 2
    THREADS = 3  # the most that are worth using
    POOL = 4  # the function that runs a job on several threads, if THREADS is above 1
    UNLOCK = 5  # whether to release the GIL
    SCRATCH = 6  # bytes per thread
    FLAT = 7  # whether a tile's rows follow each other in memory, and so can run as one
    ROWS = 8
    COLUMNS = 9
    TILE_ROWS = 10
    TILE_COLUMNS = 11
    GRID_AXES = 12
    GRID = 13  # from the innermost, column tiles then row tiles: a count and each operand's step
    ROW_STRIDES = 14  # as the tile function sees them
    STAGES = 15
    CORES = 16


class Stage(NamedTuple):
    """How an operand goes through a buffer. One that does not has neither copy function."""

    copy_in: int = 0
    copy_out: int = 0
    offset: int = 0  # of the buffer, in the scratch memory
    itemsize: int = 0
    row_stride: int = 0
    column_stride: int = 0


class TileFunction(NamedTuple):
    """A tile function for one set of moving operands."""

    code: Code
    scratch_per_column: int


class TilePlan(NamedTuple):
    """The fields of a plan, its arrays, and the code that they point into."""

    fields: dict[Field, int]
    arrays: dict[Field, list[int]]
    code: list[Code]

    def words(self) -> list[int]:
        words = [self.fields.get(field, 0) for field in Field]
        for field, array in self.arrays.items():
            words[field] = len(words)
            words += array
        return words


class Planner:
    """Plans the launches of one kernel."""

    def __init__(self, kernel: Kernel, variant: Callable[[tuple[bool, ...]], TileFunction]) -> None:
        self._variant = variant
        self._sizes = [operand.type.itemsize for operand in kernel.operands]
        self._parameters = len(kernel.arguments)
        arrays = [p.declared for p in kernel.arguments if isinstance(p.declared, ArrayType)]
        # With an array of its own, each element is a row, and runs as scalar code.
        self._scalar = any(not array.shared for array in arrays)
        self._is_array = [isinstance(operand.declared, ArrayType) for operand in kernel.operands]
        self._has_rows = kernel.has_rows
        self._has_loops = any(op.opcode == "while" for op in kernel.walk())
        self._cost = kernel.cost * (2 if max(self._sizes, default=0) >= 8 else 1) + sum(self._sizes)

    def contiguous(self) -> tuple[bool, ...]:
        """Which operands move along the row when all are contiguous."""
        return tuple(not (self._scalar or is_array) for is_array in self._is_array)

    def plan(self, layout: Layout) -> TilePlan:
        outer, rows, columns = self._choose_axes(layout)
        flat = not (self._has_rows or self._scalar) and columns.size < _SHORT_ROW <= rows.size // 2
        moving, staged = self._choose_access(rows, columns, flat)
        variant = self._variant(moving)

        cost = self._cost
        if self._scalar:
            cost *= max(1, *(math.prod(core.shape) for core in layout.cores))
        work = cost * layout.size
        elements = max(_WORK_PER_TILE, work // _MOST_TILES) // cost
        height, width = self._choose_tile(rows, columns, staged, elements)
        grid = [
            Axis(-(-axis.size // step), tuple(stride * step for stride in axis.strides))
            for axis, step in ((columns, width), (rows, height))
        ] + outer[::-1]

        code, stages, row_strides = [variant.code], [Stage()] * len(moving), list(rows.strides)
        scratch = _round_up(width, MOST_LANES) * variant.scratch_per_column
        for i in staged:
            size, reads = self._sizes[i], i < self._parameters
            strides = rows.strides[i], columns.strides[i]
            code.append(copier(size, *strides, width, reads=reads))
            copies = (code[-1]["copy"], 0) if reads else (0, code[-1]["copy"])
            stages[i] = Stage(*copies, scratch, size, *strides)
            # An odd number of cache lines apart, the rows do not compete for one cache set.
            row_strides[i] = width * size if flat else _round_up(width * size, 64) | 64
            scratch += _round_up(height * row_strides[i], 64)

        tiles = math.prod(axis.size for axis in grid)
        fields = {
            Field.TILE: variant.code["tile"],
            Field.OPERANDS: len(moving),
            Field.TILES: tiles,
            Field.THREADS: max(1, min(tiles, work // _WORK_PER_THREAD, MOST_THREADS)),
            Field.UNLOCK: work > _WORK_PER_THREAD or self._has_loops,
            Field.SCRATCH: scratch,
            Field.FLAT: flat,
            Field.ROWS: rows.size,
            Field.COLUMNS: columns.size,
            Field.TILE_ROWS: height,
            Field.TILE_COLUMNS: width,
            Field.GRID_AXES: len(grid),
        }
        arrays = {
            Field.GRID: [word for size, steps in grid for word in (size, *steps)],
            Field.ROW_STRIDES: row_strides,
            Field.STAGES: [word for stage in stages for word in stage],
            Field.CORES: [word for shape, strides in layout.cores for word in (*shape, *strides)],
        }
        return TilePlan(fields, arrays, code)

    def _choose_axes(self, layout: Layout) -> tuple[list[Axis], Axis, Axis]:
        """The outer axes, and the two that a tile spans."""
        unit = Axis(1, (0,) * len(self._sizes))
        axes = layout.axes(rows=self._has_rows)
        columns = unit if self._scalar else axes.pop()
        if not axes:
            return axes, unit, columns

        def merit(index: int) -> tuple[bool, int, int]:
            is_transposed = any(
                down == size and across not in (0, size)
                for down, across, size in zip(
                    axes[index].strides, columns.strides, self._sizes, strict=True
                )
            )
            return is_transposed, min(axes[index].size * columns.size, 256), index

        rows = axes.pop(max(range(len(axes)), key=merit))
        return axes, rows, columns

    def _choose_access(
        self, rows: Axis, columns: Axis, flat: bool
    ) -> tuple[tuple[bool, ...], list[int]]:
        """Which operands move along the row, and which of those need a buffer."""
        if self._scalar or (columns.size == 1 and not flat):
            return self.contiguous(), []
        moving, staged = [], []
        for i, size in enumerate(self._sizes):
            down, across = rows.strides[i], columns.strides[i]
            may_stay = i < self._parameters or self._has_rows
            stays = may_stay and across == 0 and not (flat and down)
            moving.append(not stays)
            if not stays and (across != size or (flat and down != columns.size * size)):
                staged.append(i)
        return tuple(moving), staged

    def _choose_tile(
        self, rows: Axis, columns: Axis, staged: Sequence[int], elements: int
    ) -> tuple[int, int]:
        """The height and width of a tile of about this many elements."""
        transposed = [self._sizes[i] for i in staged if rows.strides[i] == self._sizes[i]]
        if staged:
            elements = min(elements, _BUFFERED_ELEMENTS)
        if self._has_rows:
            width = columns.size
        elif transposed and rows.size > 1:
            width = min(columns.size, _TRANSPOSED_COLUMNS)
            elements = max(elements, width * _TRANSPOSED_ROW_BYTES // min(transposed))
        else:
            width = min(columns.size, _round_up(max(elements, 1), MOST_LANES))
        return min(rows.size, max(1, elements // width)), width


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
