"""Launches that begin with a matmul.

Each tile is multiplied into a buffer that stays in the cache. The kernel's ordinary tile function
then takes that buffer as one of its operands, so any pointwise kernel can be the epilogue. For
attention that kernel is the softmax, and a second matmul follows it.

Two more operands than the layout has are positions: the tile's first row and its first column.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir as ll

from gpu_vectorize._targets.cpu.codegen.tile import MOST_LANES
from gpu_vectorize._targets.cpu.gemm import blocked, cached, depthwise, grouped, transforms
from gpu_vectorize._targets.cpu.gemm.formats import FEW_ROWS, WORD_BYTES
from gpu_vectorize._targets.cpu.gemm.masking import emit_needed_keys
from gpu_vectorize._targets.cpu.gemm.microkernel import Operands
from gpu_vectorize._targets.cpu.gemm.multiply import describe, multiplier
from gpu_vectorize._targets.cpu.gemm.operations import (
    AttentionLaunch,
    BlockedLaunch,
    DecodingLaunch,
    DepthwiseLaunch,
    GemmLaunch,
    GroupedLaunch,
    TransformLaunch,
)
from gpu_vectorize._targets.cpu.native.grid import (
    TilePlan,
    Tiling,
    enough_tiles,
    make_grid,
    odd_lines,
)
from gpu_vectorize._targets.cpu.native.jit import Recipe, runtime_code
from gpu_vectorize._targets.cpu.native.records import copied, view
from gpu_vectorize._targets.cpu.native.words import NativeFunction, Word
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.cpu.tiling.element_tiling import Tiler
from gpu_vectorize._targets.cpu.tiling.staging import MatrixView, emit_transpose
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._tensor.ir.layout import Axis, CoreDims, Layout
from gpu_vectorize._tensor.ir.sizes import (
    Size,
    ceildiv,
    is_static,
    maximum,
    minimum,
    round_up,
    same,
    typical,
)

# What one thread can count on finding in its second-level cache, in elements.
_CACHED = 1 << 16
_BYTE_COST = 4  # of one that comes from memory
_FEWEST_TILES, _WIDEST_STREAM = 16, 1024
_SCORES_PER_TILE = 1 << 15
_DEPTHWISE_PIXELS, _DEPTHWISE_CHANNELS = 400, 96
_BLOCKED_SIDE, _NARROWEST_BLOCKED = 192, 64
_GROUPED_PANEL = 16 * grouped.COLUMNS


class _Buffer(NamedTuple):
    start: Size  # in the thread's scratch memory
    stride: Size


class _Gemm(NamedTuple):
    """The parameters of a matmul's tile function."""

    epilogue: int  # the kernel's own tile function
    epilogue_operands: int
    parameter: int  # the one that takes the product
    factors: int  # how many operands follow the kernel's, before the two positions
    multiply: int
    operands: tuple[Any, ...]  # the record that `multiply` reads
    product: _Buffer
    second: _Buffer  # for a transposed product or attention's output, or else `multiply`'s own


class _Attention(NamedTuple):
    scores: _Gemm
    multiply: int
    operands: tuple[Any, ...]
    value_size: Size
    value_width: int
    output_stride: Size
    reach_stride: Size


class _Decoding(NamedTuple):
    scores: _Gemm
    weigh: int
    query_stride: Size
    key_stride: Size
    value_stride: Size
    output_stride: Size
    chunk_keys: Size
    chunk_stride: Size
    keys: Size
    output_bytes: Size  # of all the chunks


def plan_gemm(layout: Layout, tiler: Tiler, threads: int) -> TilePlan:
    gemm, processor = layout.operation, tiler.processor
    assert isinstance(gemm, GemmLaunch)
    *outer, rows, columns = _axes(layout, gemm.row_loops)
    batch = math.prod(layout.shape[: -1 - gemm.row_loops])
    height, width = _choose_tile(gemm, batch, rows.size, columns.size, processor, threads)
    tiling = Tiling(outer, rows, columns, height, width)
    cost = math.prod(gemm.depth.shape) // (1 if gemm.format.kind == "floats" else 2)
    sides = (columns.size, rows.size) if gemm.transposed else (rows.size, columns.size)
    # With few rows, most of the time goes to fetching the panels.
    panel_bytes = sides[1] * math.prod(gemm.depth.shape) * gemm.format.bits // 8
    work = layout.size * (cost + tiler.cost) + panel_bytes * _BYTE_COST
    multiply, scratch = multiplier(gemm, *sides, processor)
    # A transposed product is multiplied into a second buffer, and then transposed into the first.
    line = _line(height, gemm.width) if gemm.transposed else 0
    epilogue = _Epilogue(tiling, tiler, gemm.width, [gemm.parameter], gemm.factors, work)
    tile = _tile_function(_write_transposed if gemm.transposed else _write_gemm, processor)
    parameters = epilogue.parameters(multiply, describe(gemm), line)
    return epilogue.plan(tile, parameters, scratch + width * line)


def plan_depthwise(layout: Layout, tiler: Tiler, threads: int) -> TilePlan:
    """A tile is some whole lines of the result. Only an image of one line is cut along it."""
    launch, processor = layout.operation, tiler.processor
    assert isinstance(launch, DepthwiseLaunch)
    (*batch, rows, columns), (down, across) = _axes(layout, 1), launch.windows
    width = _even_parts(columns.size, _DEPTHWISE_CHANNELS, 32)
    if same(down.count, 1):
        lines, pixels = 1, _even_parts(across.count, _DEPTHWISE_PIXELS, depthwise.NEIGHBOURS)
    else:
        # A lower tile stages more of the image twice.
        images = math.prod(layout.shape[:-2]) * ceildiv(columns.size, width)
        shared = down.count * images // enough_tiles(threads, 0)
        most = maximum(minimum(_DEPTHWISE_PIXELS // across.count, shared), down.size)
        lines, pixels = _even_parts(down.count, most, 1), across.count
    tiling = Tiling(batch, rows, columns, lines * pixels, width)
    work = layout.size * (2 * down.size * across.size + tiler.cost)
    multiply, image, scratch = depthwise.prepare(launch, lines, pixels, processor)
    lanes, spare = processor.float_lanes, depthwise.NEIGHBOURS
    epilogue = _Epilogue(tiling, tiler, lanes, [launch.parameter], 3, work, spare)
    parameters = epilogue.parameters(multiply, image, 0)
    return epilogue.plan(_tile_function(_write_gemm, processor), parameters, scratch)


def plan_blocked(layout: Layout, tiler: Tiler, threads: int) -> TilePlan:
    """A tile copies its part of both operands, so it is as large as cache and threads allow."""
    launch, processor = layout.operation, tiler.processor
    assert isinstance(launch, BlockedLaunch)
    (*batch, rows, columns), (down, across) = _axes(layout, 1), blocked.register_tile(processor)
    tall, wide = _BLOCKED_SIDE, 2 * _BLOCKED_SIDE
    if launch.row_stride is not None:  # weights come from memory, once for each tile down
        tall, wide = wide, tall
    count = typical(math.prod(layout.shape[:-2]))
    while wide > _NARROWEST_BLOCKED:
        if count * typical(ceildiv(rows.size, tall) * ceildiv(columns.size, wide)) >= threads:
            break
        tall, wide = tall // 2, wide // 2
    # Tiles are few and long, so each thread should get equally many.
    parts = round_up(ceildiv(columns.size, wide), min(ceildiv(threads, count), 2))
    widest = maximum(ceildiv(columns.size, parts), _NARROWEST_BLOCKED)
    width = _even_parts(columns.size, widest, across)
    height = _even_parts(rows.size, tall, down)
    work = layout.size * (ceildiv(math.prod(launch.left.shape), launch.parts) + tiler.cost)
    multiply, depth, scratch = blocked.prepare(launch, height, width, processor)
    tiling = Tiling(batch, rows, columns, height, width)
    epilogue = _Epilogue(tiling, tiler, across, [launch.parameter], 3, work)
    parameters = epilogue.parameters(multiply, depth, 0)
    return epilogue.plan(_tile_function(_write_gemm, processor), parameters, scratch)


def plan_grouped(layout: Layout, tiler: Tiler, threads: int) -> TilePlan:
    """A tile's rows stay in the cache while the weights go by."""
    launch, (rows, columns) = layout.operation, _axes(layout, 1)
    assert isinstance(launch, GroupedLaunch)
    height = _even_parts(rows.size, maximum(_CACHED // launch.depth, 32), grouped.ROWS)
    share = columns.size // enough_tiles(threads, 0)
    width = _even_parts(
        columns.size, minimum(maximum(share, _GROUPED_PANEL), 4 * _GROUPED_PANEL), _GROUPED_PANEL
    )
    work = (layout.size + columns.size * _BYTE_COST * WORD_BYTES) * (launch.depth + tiler.cost)
    tiling = Tiling([], rows, columns, height, width)
    epilogue = _Epilogue(tiling, tiler, _GROUPED_PANEL, [launch.parameter], 3, work)
    parameters = epilogue.parameters(*grouped.prepare(launch, tiler.processor), 0)
    return epilogue.plan(_tile_function(_write_gemm, tiler.processor), parameters, 0)


def plan_transform(layout: Layout, tiler: Tiler, threads: int) -> TilePlan:
    """A tile is one line of patches, and as many channels as the cache then holds."""
    launch, processor = layout.operation, tiler.processor
    assert isinstance(launch, TransformLaunch)
    (*batch, rows, columns), height = _axes(layout, 1), launch.patches.down.result_step
    widest = minimum(maximum(_CACHED // 2 // height // 32 * 32, 32), transforms.MOST_COLUMNS)
    tiling = Tiling(batch, rows, columns, height, _even_parts(columns.size, widest, 32))
    work = layout.size * (4 * len(launch.matrix[0]) + tiler.cost)
    epilogue = _Epilogue(tiling, tiler, processor.float_lanes, [launch.parameter], 1, work)
    multiply = transforms.multiplier(launch.matrix, processor)
    parameters = epilogue.parameters(multiply, launch.patches, 0)
    tile = _tile_function(_write_gemm, processor)
    return epilogue.plan(tile, parameters, transforms.SCRATCH_BYTES)


def plan_attention(layout: Layout, tiler: Tiler, threads: int) -> TilePlan:
    assert isinstance(layout.operation, AttentionLaunch)
    (scores, value_width, value_size), processor = layout.operation, tiler.processor
    *batch, rows, keys = _axes(layout, 1)
    group = scores.format.register_tiles(processor)[scores.width]
    heads = math.prod(layout.shape[:-2])
    cached = minimum(maximum(_SCORES_PER_TILE // keys.size, 4 * group), 16 * group)
    shared = maximum(rows.size * heads // enough_tiles(threads, _FEWEST_TILES), 2 * group)
    height = _even_parts(rows.size, minimum(cached, shared), group)
    tiling = Tiling(batch, rows, keys, height, keys.size)
    work = layout.size * (math.prod(scores.depth.shape) + value_size + tiler.cost)
    # The softmax's one result takes the place of its scores.
    result = len(layout.strides) - 6
    epilogue = _Epilogue(tiling, tiler, scores.width, [scores.parameter, result], 5, work)
    weights = CoreDims((height,), (epilogue.line,)), CoreDims((keys.size,), (WORD_BYTES,))
    second, line = GemmLaunch(0, *weights, value_width), _line(value_size, value_width)
    multiply, _ = multiplier(scores, rows.size, keys.size, processor)
    parameters = _Attention(
        scores=epilogue.parameters(multiply, describe(scores), line),
        multiply=multiplier(second, rows.size, value_size, processor)[0],
        operands=describe(second),
        value_size=value_size,
        value_width=value_width,
        output_stride=rows.strides[-4],
        reach_stride=rows.strides[-3],
    )
    return epilogue.plan(_tile_function(_write_attention, processor), parameters, height * line)


def plan_decoding(layout: Layout, tiler: Tiler, threads: int) -> TilePlan:
    """A tile is one chunk, so that the sums do not depend on the threads."""
    launch, processor = layout.operation, tiler.processor
    assert isinstance(launch, DecodingLaunch)
    *batch, rows, columns = _axes(layout, 1)
    keys, values, width = launch.keys, launch.values, ceildiv(columns.size, launch.chunks)
    cache_bytes = layout.size // rows.size * sum(x.size * x.type.itemsize for x in (keys, values))
    work = layout.size * (keys.size + values.size + tiler.cost) + cache_bytes * _BYTE_COST
    tiling, weights = Tiling(batch, rows, columns, rows.size, width), len(layout.strides) - 7
    epilogue = _Epilogue(tiling, tiler, processor.float_lanes, [0, weights], 4, work)
    parameters = _Decoding(
        scores=epilogue.parameters(cached.score_address(keys.type, keys.size, processor), (), 0),
        weigh=cached.weigh_address(values.type, values.size, processor),
        query_stride=launch.query_stride,
        key_stride=keys.stride,
        value_stride=values.stride,
        output_stride=rows.strides[-3],
        chunk_keys=width,
        chunk_stride=launch.chunk_stride,
        keys=columns.size,
        output_bytes=launch.chunks * launch.chunk_stride,
    )
    return epilogue.plan(_tile_function(_write_decoding, processor), parameters, 0)


def _axes(layout: Layout, row_loops: int) -> list[Axis]:
    """The layout's axes, with the strides of the two positions."""
    batch, rows = layout.shape[: -1 - row_loops], layout.shape[-1 - row_loops : -1]
    down = [(math.prod(rows[loop + 1 :]), 0) for loop in range(row_loops)]
    pairs = zip(layout.unmerged_axes(), [*[(0, 0)] * len(batch), *down, (0, 1)], strict=True)
    return [Axis(size, strides + step) for (size, strides), step in pairs]


def _line(elements: Size, panel: int) -> Size:
    """The stride of a buffer, which holds whole panels."""
    return odd_lines(round_up(elements, panel) * WORD_BYTES)


def _even_parts(size: Size, most: Size, multiple: int) -> Size:
    return minimum(size, round_up(ceildiv(size, ceildiv(size, most)), multiple))


def _choose_tile(
    gemm: GemmLaunch, batch: Size, rows: Size, columns: Size, processor: Processor, threads: int
) -> tuple[Size, Size]:
    """Weights that do not fit the cache are read once for each tile down, so those are few.

    Where that leaves the threads too few tiles, they are made narrower, and then lower.
    """
    form, panel = gemm.format, gemm.width
    depth = math.prod(gemm.depth.shape) * form.element_bytes // WORD_BYTES  # in words
    down = panel if gemm.transposed else form.register_tiles(processor)[panel]
    across = 32 if gemm.transposed else max(panel, 32)
    if is_static(rows) and rows <= FEW_ROWS and not gemm.transposed:
        # Each tile is one stream from memory, which takes a while to start.
        share = ceildiv(columns * batch, 2 * threads)
        return rows, minimum(round_up(share, across), _WIDEST_STREAM, columns)
    is_decoded = form.kind == "floats" and form.bits < 32  # once for each tile down
    if typical(columns * depth) <= _CACHED and not is_decoded:
        height, width = _even_parts(rows, 48, down), _even_parts(columns, 256, across)
    else:
        height = _even_parts(rows, min(max(_CACHED // max(typical(depth), 1), 256), 384), down)
        width = 64 if typical(rows) > 32 else 128

    wanted = enough_tiles(threads, _FEWEST_TILES)
    narrow = columns * batch * ceildiv(rows, height) // wanted // across * across
    width = minimum(width, maximum(narrow, across), columns)
    parts = ceildiv(wanted // 2, batch * ceildiv(columns, width))
    lowest = down * (4 if threads <= _FEWEST_TILES and not gemm.transposed else 2)
    return minimum(height, maximum(round_up(ceildiv(rows, parts), down), lowest)), width


class _Epilogue:
    """The kernel that takes each tile. Its operands at the positions `buffered` are that tile.

    `factors` counts the launch's operands that follow the kernel's. The buffer has room for whole
    panels, and for some `spare` rows.
    """

    def __init__(
        self,
        tiling: Tiling,
        tiler: Tiler,
        panel: int,
        buffered: Sequence[int],
        factors: int,
        work: Size,
        spare: int = 0,
    ) -> None:
        _, rows, columns, height, width = tiling
        self._tiling, self._work = tiling, work
        self._parameter, self._factors = buffered[0], factors
        self._count = len(rows.strides) - factors - 2
        self.line = _line(width, panel)
        down, across = (list(axis.strides[: self._count]) for axis in (rows, columns))
        for operand in buffered:
            down[operand], across[operand] = self.line, WORD_BYTES
        self._strides = [*down, *across]
        axes = Axis(height, tuple(down)), Axis(columns.size, tuple(across))
        self._function = tiler.direct(*axes, work)
        self._start = round_up(width, MOST_LANES) * self._function.scratch_per_column
        self._end = self._start + (height + spare) * self.line

    def parameters(self, multiply: int, operands: tuple[Any, ...], second_stride: Size) -> _Gemm:
        return _Gemm(
            epilogue=self._function.code["tile"],
            epilogue_operands=self._count,
            parameter=self._parameter,
            factors=self._factors,
            multiply=multiply,
            operands=operands,
            product=_Buffer(self._start, self.line),
            second=_Buffer(self._end, second_stride),
        )

    def plan(self, tile: int, parameters: tuple[Any, ...], second_bytes: Size) -> TilePlan:
        grid = make_grid(
            tile, self._tiling, self._work, row_strides=self._strides, parameters=parameters
        )
        return TilePlan(grid, self._work, self._end + second_bytes, [self._function.code])


class _TileWriter:
    """What the tile functions of matmuls and of attention have in common."""

    def __init__(self, processor: Processor) -> None:
        self.f, self.processor = NativeFunction(ll.Module(), "tile", 6), processor
        self.places, self.strides, self.rows, self.columns, self.parameters, self.scratch = (
            self.f.arguments
        )

    def buffer(self, record: Any) -> tuple[Word, Word]:
        return self.scratch + record.start, record.stride

    def factors(self, gemm: Any) -> Word:
        """The address of the operands that follow the kernel's."""
        return self.places.at(gemm.epilogue_operands)

    def corner(self, gemm: Any) -> tuple[Word, Word]:
        """The tile's first row and its first column."""
        return self.factors(gemm)[gemm.factors], self.factors(gemm)[gemm.factors + 1]

    def run_epilogue(self, gemm: Any) -> Word:
        self.places[gemm.parameter], _ = self.buffer(gemm.product)
        result: Word = gemm.epilogue(
            self.places, self.strides, self.rows, self.columns, 0, self.scratch
        )
        return result


@functools.cache
def _tile_function(write: Callable[[_TileWriter], None], processor: Processor) -> int:
    def module() -> ll.Module:
        write(writer := _TileWriter(processor))
        return writer.f.function.module

    return runtime_code(Recipe(write.__name__, module), processor)["tile"]


def _write_gemm(t: _TileWriter) -> None:
    gemm = view(_Gemm, t.parameters)
    (row, column), (scratch, _) = t.corner(gemm), t.buffer(gemm.second)
    operands = t.factors(gemm), gemm.operands
    gemm.multiply(*t.buffer(gemm.product), *operands, row, t.rows, column, t.columns, scratch)
    t.f.give(t.run_epilogue(gemm))


def _write_transposed(t: _TileWriter) -> None:
    gemm, size = view(_Gemm, t.parameters), t.f.word(WORD_BYTES)
    (row, column), (start, stride) = t.corner(gemm), t.buffer(gemm.second)
    gemm.multiply(start, stride, t.factors(gemm), gemm.operands, column, t.columns, row, t.rows, 0)
    target, source = MatrixView(*t.buffer(gemm.product), size), MatrixView(start, size, stride)
    emit_transpose(t.f, WORD_BYTES, target, source, t.rows, t.columns, t.processor.float_lanes)
    t.f.give(t.run_epilogue(gemm))


def _write_attention(t: _TileWriter) -> None:
    f, attention = t.f, view(_Attention, t.parameters)
    gemm, size = attention.scores, attention.value_size
    factors, (row, _) = t.factors(gemm), t.corner(gemm)
    (weights, stride), (result, result_stride) = t.buffer(gemm.product), t.buffer(gemm.second)
    lanes, operands = t.processor.float_lanes, copied(f, view(Operands, attention.operands))
    t.columns = emit_needed_keys(f, factors[4], t.rows, t.columns, factors[2], attention, lanes)
    operands.run_bytes = t.columns * WORD_BYTES
    gemm.multiply(weights, stride, factors, gemm.operands, row, t.rows, 0, t.columns, 0)
    t.places[gemm.epilogue_operands - 1] = weights
    t.run_epilogue(gemm)
    factors[1], output = weights, factors[3]  # in the place of the keys, and so before the values
    attention.multiply(
        result, result_stride, factors.at(1), operands.address, 0, t.rows, 0, size, 0
    )
    with f.for_(0, t.rows) as each:
        ends = output + each * attention.output_stride, result + each * result_stride
        values.call(f.builder, "memcpy", values.I64, *(x.value for x in (*ends, size * WORD_BYTES)))
    f.give()


def _write_decoding(t: _TileWriter) -> None:
    f, decoding = t.f, view(_Decoding, t.parameters)
    gemm = decoding.scores
    query, keys, values_, first_chunk = (t.factors(gemm)[n] for n in range(4))
    (_, column), (weights, stride) = t.corner(gemm), t.buffer(gemm.product)
    shift, count = column // decoding.chunk_keys * decoding.chunk_stride, gemm.epilogue_operands
    cached.start_fetching(f, keys)
    cached.start_fetching(f, values_)
    gemm.multiply(
        weights, stride, query, decoding.query_stride, t.rows, keys, decoding.key_stride, t.columns
    )
    t.places[count - 3] = weights
    t.places[count - 2] += shift
    t.places[count - 1] += shift
    t.run_epilogue(gemm)
    output = first_chunk + shift, decoding.output_stride
    decoding.weigh(*output, weights, stride, t.rows, values_, decoding.value_stride, t.columns)
    # Few keys may leave the last chunks without a tile. Those get a total of zero.
    with f.builder.if_then((column + t.columns).eq(decoding.keys)):
        end = shift + decoding.chunk_stride
        f.extern("memset")(first_chunk + end, 0, decoding.output_bytes - end)
    f.give()
