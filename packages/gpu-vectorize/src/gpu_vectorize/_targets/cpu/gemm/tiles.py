"""Launches that begin with a matrix product.

Each tile is multiplied into a buffer that stays in the cache. The kernel's ordinary tile function
then takes that buffer as one of its operands, so any pointwise kernel can be the epilogue. For
attention that kernel is the softmax, and a second product follows it.

Two more operands than the layout has are positions: the tile's first row and its first column.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from enum import IntEnum

from llvmlite import ir as ll

from gpu_vectorize._targets.cpu.codegen.tile import MOST_LANES
from gpu_vectorize._targets.cpu.gemm.microkernel import FLOAT_BYTES, describe, multiplier
from gpu_vectorize._targets.cpu.native.grid import (
    WORK_PER_THREAD,
    StagingBuffer,
    TilePlan,
    Tiling,
    encode,
    round_up,
)
from gpu_vectorize._targets.cpu.native.jit import Recipe, runtime_code
from gpu_vectorize._targets.cpu.native.words import CACHE_LINE, NativeFunction, Word
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.cpu.tiling.element_tiling import Tiler
from gpu_vectorize._targets.cpu.tiling.staging import MatrixView, emit_transpose
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._tensor.ir.layout import Attention, Axis, CoreDims, Layout, Product

# What one thread can count on finding in its second-level cache, in elements.
_CACHED = 1 << 16
_ENOUGH_TILES = 16
_SCORES_PER_TILE = 1 << 15


class _Field(IntEnum):
    """The words that the tile function takes as its `cores`. The products' own words follow."""

    KERNEL = 0  # its tile function
    OPERANDS = 1  # of the kernel
    PARAMETER = 2  # the one that takes the product
    BUFFER = 3  # where it begins in the scratch memory
    SECOND_BUFFER = 4
    SECOND_STRIDE = 5
    MULTIPLY = 6
    SECOND_MULTIPLY = 7  # from here on, only attention's
    SECOND_WORDS = 8  # where the words of its second product begin
    VALUE_SIZE = 9
    OUTPUT_STRIDE = 10


def plan_product(layout: Layout, tiler: Tiler, processor: Processor) -> TilePlan:
    product = layout.contraction
    assert isinstance(product, Product)
    *batch, rows, columns = _axes(layout, product.row_loops)
    depth = math.prod(product.depth.shape)
    height, width = _choose_tile(
        product, math.prod(layout.shape[:-2]), rows.size, columns.size, processor
    )
    tile = _tile_function(_write_transposed if product.transposed else _write_product, processor)
    # A transposed product is multiplied into a second buffer, and then turned over.
    second = (width, _line(height, product.width)) if product.transposed else (0, 0)
    tiling = Tiling(batch, rows, columns, height, width)
    fields = [multiplier(product.width, processor), 0, 0, 0, 0]
    work = layout.size * (depth + tiler.cost)
    return _plan(tile, tiling, tiler, product, 2, second, work, fields)


def plan_attention(layout: Layout, tiler: Tiler, processor: Processor) -> TilePlan:
    assert isinstance(layout.contraction, Attention)
    (scores, value_width, value_size), (*batch, rows, keys) = layout.contraction, _axes(layout, 1)
    group, heads = processor.register_tiles[scores.width], math.prod(layout.shape[:-2])
    most = min(max(_SCORES_PER_TILE // keys.size, 4 * group), 16 * group)
    most = min(most, max(rows.size * heads // _ENOUGH_TILES, 2 * group))
    height = _even_parts(rows.size, most, group)
    weights = (
        CoreDims((height,), (_line(keys.size, scores.width),)),
        CoreDims((keys.size,), (FLOAT_BYTES,)),
    )
    work = layout.size * (math.prod(scores.depth.shape) + value_size + tiler.cost)
    fields = [multiplier(scores.width, processor), multiplier(value_width, processor)]
    fields += [len(_Field) + len(describe(scores)), value_size, rows.strides[-3]]
    second, tiling = (
        (height, _line(value_size, value_width)),
        Tiling(batch, rows, keys, height, keys.size),
    )
    tile = _tile_function(_write_attention, processor)
    plan = _plan(tile, tiling, tiler, scores, 4, second, work, fields)
    plan.words.extend(describe(Product(0, *weights, value_width)))
    return plan


def _axes(layout: Layout, row_loops: int) -> list[Axis]:
    """The layout's axes, with the strides of the two positions."""
    batch, rows = layout.shape[: -1 - row_loops], layout.shape[-1 - row_loops : -1]
    down = [(math.prod(rows[loop + 1 :]), 0) for loop in range(row_loops)]
    pairs = zip(layout.unmerged_axes(), [*[(0, 0)] * len(batch), *down, (0, 1)], strict=True)
    return [Axis(size, strides + step) for (size, strides), step in pairs]


def _line(elements: int, panel: int) -> int:
    """The stride of a buffer: whole panels, in an odd number of cache lines."""
    return round_up(round_up(elements, panel) * FLOAT_BYTES, CACHE_LINE) | CACHE_LINE


def _even_parts(size: int, most: int, multiple: int) -> int:
    return min(size, round_up(-(-size // -(-size // most)), multiple))


def _choose_tile(
    product: Product, batch: int, rows: int, columns: int, processor: Processor
) -> tuple[int, int]:
    """Weights that do not fit the cache are read once for each tile down, so those are few."""
    depth, panel = math.prod(product.depth.shape), product.width
    down, across = (
        (panel, 32) if product.transposed else (processor.register_tiles[panel], max(panel, 32))
    )
    if columns * depth <= _CACHED:
        height, width = _even_parts(rows, 48, down), _even_parts(columns, 256, across)
    else:
        height = _even_parts(rows, min(max(_CACHED // depth, 256), 384), down)
        width = min(columns, 64 if rows > 32 else 128)

    def tiles() -> int:
        return batch * -(-rows // height) * -(-columns // width)

    while tiles() < _ENOUGH_TILES and width > across:
        width = max(width // 2 // across, 1) * across
    while tiles() < _ENOUGH_TILES // 2 and height > 8 * down:
        height = round_up(height // 2, down)
    return height, width


def _plan(
    tile: int,
    tiling: Tiling,
    tiler: Tiler,
    product: Product,
    factors: int,
    second: tuple[int, int],
    work: int,
    fields: list[int],
) -> TilePlan:
    """`factors` counts the operands after the kernel's. `second` is a height and a stride."""
    _, rows, columns, height, width = tiling
    count = len(rows.strides) - factors - 2
    row_strides, column_strides = (list(axis.strides[:count]) for axis in (rows, columns))
    line = _line(width, product.width)
    buffered = [product.parameter, *[count - 1] * any(fields[1:])]
    for operand in buffered:
        row_strides[operand], column_strides[operand] = line, FLOAT_BYTES
    kernel = tiler.direct(
        Axis(height, tuple(row_strides)), Axis(width, tuple(column_strides)), columns.size, work
    )
    buffer = round_up(width, MOST_LANES) * kernel.scratch_per_column
    second_buffer = buffer + height * line
    head = [kernel.code["tile"], count, product.parameter, buffer, second_buffer, second[1]]
    words = encode(
        tile,
        tiling,
        work,
        row_strides=[*row_strides, *column_strides],
        buffers=[StagingBuffer()] * len(rows.strides),
        cores=[*head, *fields, *describe(product)],
    )
    return TilePlan(words, second_buffer + math.prod(second), work > WORK_PER_THREAD, [kernel.code])


class _TileWriter:
    """What the tile functions of products and of attention have in common."""

    def __init__(self, processor: Processor) -> None:
        self.f, self.processor = NativeFunction(ll.Module(), "tile", 6), processor
        self.places, self.strides, self.rows, self.columns, self.words, self.scratch = (
            self.f.arguments
        )
        self.extra = self.places.at(self.words[_Field.OPERANDS])
        self.buffer = self.scratch + self.words[_Field.BUFFER]
        self.stride = self.strides[self.words[_Field.PARAMETER]]
        self.second = self.scratch + self.words[_Field.SECOND_BUFFER]
        self.second_stride = self.words[_Field.SECOND_STRIDE]
        self.multiply = self.words[_Field.MULTIPLY]
        self.product = self.extra[0], self.extra[1], self.words.at(len(_Field))

    def run_kernel(self) -> Word:
        self.places[self.words[_Field.PARAMETER]] = self.buffer
        kernel = self.words[_Field.KERNEL]
        return kernel(self.places, self.strides, self.rows, self.columns, 0, self.scratch)


@functools.cache
def _tile_function(write: Callable[[_TileWriter], None], processor: Processor) -> int:
    def module() -> ll.Module:
        write(writer := _TileWriter(processor))
        return writer.f.function.module

    return runtime_code(Recipe(write.__name__, module), processor)["tile"]


def _write_product(t: _TileWriter) -> None:
    t.multiply(t.buffer, t.stride, *t.product, t.extra[2], t.rows, t.extra[3], t.columns)
    t.f.give(t.run_kernel())


def _write_transposed(t: _TileWriter) -> None:
    t.multiply(t.second, t.second_stride, *t.product, t.extra[3], t.columns, t.extra[2], t.rows)
    size = t.f.word(FLOAT_BYTES)
    target = MatrixView(t.buffer, t.stride, size)
    source = MatrixView(t.second, size, t.second_stride)
    emit_transpose(t.f, FLOAT_BYTES, target, source, t.rows, t.columns, t.processor.float_lanes)
    t.f.give(t.run_kernel())


def _write_attention(t: _TileWriter) -> None:
    f, words, size = t.f, t.words, t.words[_Field.VALUE_SIZE]
    t.multiply(t.buffer, t.stride, *t.product, t.extra[4], t.rows, 0, t.columns)
    t.places[words[_Field.OPERANDS] - 1] = t.buffer
    t.run_kernel()
    weighted = t.buffer, t.extra[2], words.at(words[_Field.SECOND_WORDS])
    words[_Field.SECOND_MULTIPLY](t.second, t.second_stride, *weighted, 0, t.rows, 0, size)
    with f.for_(0, t.rows) as row:
        target, source = (
            t.extra[3] + row * words[_Field.OUTPUT_STRIDE],
            t.second + row * t.second_stride,
        )
        values.call(
            f.builder, "memcpy", values.I64, target.value, source.value, (size * FLOAT_BYTES).value
        )
    f.give()
