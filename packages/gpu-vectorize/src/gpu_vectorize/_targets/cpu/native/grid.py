"""The grid of one launch: the record that tells the native launcher where its tiles lie.

Any of its sizes may be symbolic. So nothing here branches on one, and a tile's size is a formula.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpu_vectorize._targets.cpu.native.words import CACHE_LINE
from gpu_vectorize._tensor.ir.layout import Axis
from gpu_vectorize._tensor.ir.sizes import Size, ceildiv, maximum, minimum, round_up

MOST_THREADS = 256
# Work is counted as `Op.cost` per element; a core does about 50 units in a nanosecond.
WORK_PER_THREAD = 1 << 18
_SMALL_TILE, _LARGE_TILE = 1 << 18, 1 << 20
_FEWEST_TILES, _MOST_TILES = 32, 1024
_TILES_PER_THREAD = 4  # so that a thread which is late, or has the longer tiles, costs little


class StagingBuffer(NamedTuple):
    """How an operand goes through a buffer.

    Scratch memory has no copy function, and an operand without a buffer has no `itemsize`.
    """

    copy_in: int = 0
    copy_out: int = 0
    offset: Size = 0  # of the buffer, in the thread's scratch memory
    itemsize: int = 0
    row_stride: Size = 0
    column_stride: Size = 0
    line: Size = 0  # the bytes between the buffer's rows
    height: Size = 0  # how many rows to copy, if not the tile's


class GridAxis(NamedTuple):
    tiles: Size
    steps: Sequence[Size]  # the bytes from tile to tile, for each operand


class Grid(NamedTuple):
    function: int  # the tile function
    operands: int
    tiles: Size
    threads: Size  # the most that are worth using
    is_flat: int  # whether a tile's rows follow each other in memory, and so can run as one
    rows: Size
    columns: Size
    tile_rows: Size
    tile_columns: Size
    axis_count: int
    axes: Sequence[GridAxis]  # from the innermost: across the columns, down the rows, and so on
    strides: Sequence[Size]  # as the tile function sees them: between rows, then between columns
    buffer_count: int  # the operands up to the last that has a buffer
    buffers: Sequence[StagingBuffer]
    parameters: tuple[Any, ...]  # words or a record, which only the tile function reads


class Tiling(NamedTuple):
    """The loops of a launch. A tile spans `height` of the rows and `width` of the columns."""

    outer: Sequence[Axis]
    rows: Axis
    columns: Axis
    height: Size
    width: Size


class TilePlan(NamedTuple):
    """A grid, the scratch bytes that each thread needs, and the code that the grid points to.

    With `may_loop`, a tile can take any time, whatever its `work` is estimated at.
    """

    grid: Grid
    work: Size
    scratch: Size
    code: Sequence[object]
    may_loop: bool = False


def make_grid(
    function: int,
    tiling: Tiling,
    work: Size,
    *,
    row_strides: Sequence[Size],
    buffers: Sequence[StagingBuffer] = (),
    parameters: tuple[Any, ...] = (),
    is_flat: bool = False,
) -> Grid:
    outer, rows, columns, height, width = tiling
    axes = [
        GridAxis(ceildiv(axis.size, step), [stride * step for stride in axis.strides])
        for axis, step in ((columns, width), (rows, height))
    ]
    axes += (GridAxis(*axis) for axis in reversed(outer))
    tiles = math.prod(axis.tiles for axis in axes)
    staged = max((n for n, buffer in enumerate(buffers, 1) if buffer.itemsize), default=0)
    return Grid(
        function=function,
        operands=len(rows.strides),
        tiles=tiles,
        threads=maximum(1, minimum(tiles, work // WORK_PER_THREAD, MOST_THREADS)),
        is_flat=is_flat,
        rows=rows.size,
        columns=columns.size,
        tile_rows=height,
        tile_columns=width,
        axis_count=len(axes),
        axes=axes,
        strides=[*row_strides, *columns.strides],
        buffer_count=staged,
        buffers=buffers[:staged],
        parameters=parameters,
    )


def enough_tiles(threads: int, least: int) -> int:
    """How many tiles to cut a large launch into. No result depends on where tiles end."""
    return max(least, _TILES_PER_THREAD * threads)


def tile_work(work: Size, threads: int) -> Size:
    """The work to put in one tile. Starting a tile costs about as much as 2 ** 14 of it."""
    share = minimum(work // enough_tiles(threads, _FEWEST_TILES), _LARGE_TILE)
    return maximum(share, _SMALL_TILE, work // enough_tiles(threads, _MOST_TILES))


def odd_lines(nbytes: Size) -> Size:
    """An odd number of cache lines. Rows that lie so far apart do not compete for one cache set."""
    return round_up(nbytes + CACHE_LINE, 2 * CACHE_LINE) - CACHE_LINE
