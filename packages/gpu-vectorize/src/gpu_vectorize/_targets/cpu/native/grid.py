"""The plan of one launch: an array of words that tells the native launcher where its tiles lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from gpu_vectorize._tensor.ir.layout import Axis

MOST_THREADS = 256
# Work is counted as `Op.cost` per element; a core does about 50 units in a nanosecond.
WORK_PER_THREAD = 1 << 18
_SMALL_TILE, _LARGE_TILE = 1 << 18, 1 << 20
_FEWEST_TILES, _MOST_TILES = 32, 1024


class Field(IntEnum):
    """The first words of a plan. The last four say where its arrays begin."""

    TILE = 0  # the tile function
    OPERANDS = 1
    TILES = 2
    THREADS = 3  # the most that are worth using
    FLAT = 4  # whether a tile's rows follow each other in memory, and so can run as one
    ROWS = 5
    COLUMNS = 6
    TILE_ROWS = 7
    TILE_COLUMNS = 8
    GRID_AXES = 9
    STAGED = 10  # the operands up to the last that goes through a buffer
    GRID = 11  # from the innermost, column tiles then row tiles: a count and each operand's step
    STRIDES = 12  # as the tile function sees them
    BUFFERS = 13
    CORES = 14


class StagingBuffer(NamedTuple):
    """How an operand goes through a buffer. Scratch has no copy function, and one with no buffer
    has no `itemsize`."""

    copy_in: int = 0
    copy_out: int = 0
    offset: int = 0  # of the buffer, in the scratch memory
    itemsize: int = 0
    row_stride: int = 0
    column_stride: int = 0
    line: int = 0  # the bytes between the buffer's rows
    height: int = 0  # how many rows to copy, if not the tile's


class Tiling(NamedTuple):
    """The loops of a launch. A tile spans `height` of the rows and `width` of the columns."""

    outer: Sequence[Axis]
    rows: Axis
    columns: Axis
    height: int
    width: int


class TilePlan(NamedTuple):
    """The words, the scratch bytes that each thread needs, and the code that the words point to."""

    words: list[int]
    scratch: int
    is_long: bool  # enough to be worth releasing the GIL
    code: Sequence[object]


def encode(
    function: int,
    tiling: Tiling,
    work: int,
    *,
    row_strides: Sequence[int],
    buffers: Sequence[StagingBuffer],
    cores: Sequence[int],
    flat: bool = False,
) -> list[int]:
    """The words of a plan that calls the tile function at this address."""
    outer, rows, columns, height, width = tiling
    grid = [
        Axis(-(-axis.size // step), tuple(stride * step for stride in axis.strides))
        for axis, step in ((columns, width), (rows, height))
    ] + list(reversed(outer))
    tiles = math.prod(axis.size for axis in grid)
    threads = max(1, min(tiles, work // WORK_PER_THREAD, MOST_THREADS))
    words = [function, len(buffers), tiles, threads, flat, rows.size, columns.size, height, width]
    staged = max((n for n, buffer in enumerate(buffers, 1) if buffer.itemsize), default=0)
    words += (len(grid), staged, 0, 0, 0, 0)
    for field, array in {
        Field.GRID: [word for size, steps in grid for word in (size, *steps)],
        Field.STRIDES: [*row_strides, *columns.strides],
        Field.BUFFERS: [word for buffer in buffers for word in buffer],
        Field.CORES: cores,
    }.items():
        words[field] = len(words)
        words += array
    return words


def tile_work(work: int) -> int:
    """The work to put in one tile. Starting a tile costs about as much as 2 ** 14 of it."""
    return max(min(work // _FEWEST_TILES, _LARGE_TILE), _SMALL_TILE, work // _MOST_TILES)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
