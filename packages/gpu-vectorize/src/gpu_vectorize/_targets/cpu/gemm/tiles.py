"""Cutting each kind of matmul and convolution into tiles."""

from __future__ import annotations

import math

from gpu_vectorize._targets.cpu.gemm import blocked
from gpu_vectorize._targets.cpu.gemm.epilogues import (
    BYTE_COST,
    FEWEST_TILES,
    Epilogue,
    GemmParameters,
    TileWriter,
    axes_of,
    buffer_stride,
    even_parts,
    tile_function,
)
from gpu_vectorize._targets.cpu.gemm.formats import FEW_ROWS, WORD_BYTES
from gpu_vectorize._targets.cpu.gemm.microkernels import depthwise, grouped, transforms
from gpu_vectorize._targets.cpu.gemm.multiply import describe, multiplier
from gpu_vectorize._targets.cpu.gemm.operations import (
    BlockedLaunch,
    DepthwiseLaunch,
    GemmLaunch,
    GroupedLaunch,
    TransformLaunch,
)
from gpu_vectorize._targets.cpu.native.grid import (
    TilePlan,
    Tiling,
    enough_tiles,
)
from gpu_vectorize._targets.cpu.native.records import view
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.cpu.tiling.element_tiling import Tiler
from gpu_vectorize._targets.cpu.tiling.staging import MatrixView, emit_transpose
from gpu_vectorize._tensor.ir.layout import Layout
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
_WIDEST_STREAM = 1024
_DEPTHWISE_PIXELS, _DEPTHWISE_CHANNELS = 400, 96
_BLOCKED_SIDE, _NARROWEST_BLOCKED = 192, 64
_GROUPED_PANEL = 16 * grouped.COLUMNS


def plan_gemm(layout: Layout, tiler: Tiler, threads: int) -> TilePlan:
    gemm, processor = layout.operation, tiler.processor
    assert isinstance(gemm, GemmLaunch)
    *outer, rows, columns = axes_of(layout, gemm.row_loops)
    batch = math.prod(layout.shape[: -1 - gemm.row_loops])
    height, width = _choose_tile(gemm, batch, rows.size, columns.size, processor, threads)
    tiling = Tiling(outer, rows, columns, height, width)
    cost = math.prod(gemm.depth.shape) // (1 if gemm.format.kind == "floats" else 2)
    sides = (columns.size, rows.size) if gemm.transposed else (rows.size, columns.size)
    # With few rows, most of the time goes to fetching the panels.
    panel_bytes = sides[1] * math.prod(gemm.depth.shape) * gemm.format.bits // 8
    work = layout.size * (cost + tiler.cost) + panel_bytes * BYTE_COST
    multiply, scratch = multiplier(gemm, *sides, processor)
    # A transposed product is multiplied into a second buffer, and then transposed into the first.
    line = buffer_stride(height, gemm.width) if gemm.transposed else 0
    epilogue = Epilogue(tiling, tiler, gemm.width, [gemm.parameter], gemm.factors, work)
    tile = tile_function(_write_transposed if gemm.transposed else _write_gemm, processor)
    parameters = epilogue.parameters(multiply, describe(gemm), line)
    return epilogue.plan(tile, parameters, scratch + width * line)


def plan_depthwise(layout: Layout, tiler: Tiler, threads: int) -> TilePlan:
    """A tile is some whole lines of the result. Only an image of one line is cut along it."""
    launch, processor = layout.operation, tiler.processor
    assert isinstance(launch, DepthwiseLaunch)
    (*batch, rows, columns), (down, across) = axes_of(layout, 1), launch.windows
    width = even_parts(columns.size, _DEPTHWISE_CHANNELS, 32)
    if same(down.count, 1):
        lines, pixels = 1, even_parts(across.count, _DEPTHWISE_PIXELS, depthwise.NEIGHBOURS)
    else:
        # A lower tile stages more of the image twice.
        images = math.prod(layout.shape[:-2]) * ceildiv(columns.size, width)
        shared = down.count * images // enough_tiles(threads, 0)
        most = maximum(minimum(_DEPTHWISE_PIXELS // across.count, shared), down.size)
        lines, pixels = even_parts(down.count, most, 1), across.count
    tiling = Tiling(batch, rows, columns, lines * pixels, width)
    work = layout.size * (2 * down.size * across.size + tiler.cost)
    multiply, image, scratch = depthwise.prepare(launch, lines, pixels, processor)
    lanes, spare = processor.float_lanes, depthwise.NEIGHBOURS
    epilogue = Epilogue(tiling, tiler, lanes, [launch.parameter], 3, work, spare)
    parameters = epilogue.parameters(multiply, image, 0)
    return epilogue.plan(tile_function(_write_gemm, processor), parameters, scratch)


def plan_blocked(layout: Layout, tiler: Tiler, threads: int) -> TilePlan:
    """A tile copies its part of both operands, so it is as large as cache and threads allow."""
    launch, processor = layout.operation, tiler.processor
    assert isinstance(launch, BlockedLaunch)
    (*batch, rows, columns), (down, across) = axes_of(layout, 1), blocked.register_tile(processor)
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
    width = even_parts(columns.size, widest, across)
    height = even_parts(rows.size, tall, down)
    work = layout.size * (ceildiv(math.prod(launch.left.shape), launch.parts) + tiler.cost)
    multiply, depth, scratch = blocked.prepare(launch, height, width, processor)
    tiling = Tiling(batch, rows, columns, height, width)
    epilogue = Epilogue(tiling, tiler, across, [launch.parameter], 3, work)
    parameters = epilogue.parameters(multiply, depth, 0)
    return epilogue.plan(tile_function(_write_gemm, processor), parameters, scratch)


def plan_grouped(layout: Layout, tiler: Tiler, threads: int) -> TilePlan:
    """A tile's rows stay in the cache while the weights go by."""
    launch, (rows, columns) = layout.operation, axes_of(layout, 1)
    assert isinstance(launch, GroupedLaunch)
    height = even_parts(rows.size, maximum(_CACHED // launch.depth, 32), grouped.ROWS)
    share = columns.size // enough_tiles(threads, 0)
    width = even_parts(
        columns.size, minimum(maximum(share, _GROUPED_PANEL), 4 * _GROUPED_PANEL), _GROUPED_PANEL
    )
    work = (layout.size + columns.size * BYTE_COST * WORD_BYTES) * (launch.depth + tiler.cost)
    tiling = Tiling([], rows, columns, height, width)
    epilogue = Epilogue(tiling, tiler, _GROUPED_PANEL, [launch.parameter], 3, work)
    parameters = epilogue.parameters(*grouped.prepare(launch, tiler.processor), 0)
    return epilogue.plan(tile_function(_write_gemm, tiler.processor), parameters, 0)


def plan_transform(layout: Layout, tiler: Tiler, threads: int) -> TilePlan:
    """A tile is one line of patches, and as many channels as the cache then holds."""
    launch, processor = layout.operation, tiler.processor
    assert isinstance(launch, TransformLaunch)
    (*batch, rows, columns), height = axes_of(layout, 1), launch.patches.down.result_step
    widest = minimum(maximum(_CACHED // 2 // height // 32 * 32, 32), transforms.MOST_COLUMNS)
    tiling = Tiling(batch, rows, columns, height, even_parts(columns.size, widest, 32))
    work = layout.size * (4 * len(launch.matrix[0]) + tiler.cost)
    epilogue = Epilogue(tiling, tiler, processor.float_lanes, [launch.parameter], 1, work)
    multiply = transforms.multiplier(launch.matrix, processor)
    parameters = epilogue.parameters(multiply, launch.patches, 0)
    tile = tile_function(_write_gemm, processor)
    return epilogue.plan(tile, parameters, transforms.SCRATCH_BYTES)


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
        height, width = even_parts(rows, 48, down), even_parts(columns, 256, across)
    else:
        height = even_parts(rows, min(max(_CACHED // max(typical(depth), 1), 256), 384), down)
        width = 64 if typical(rows) > 32 else 128

    wanted = enough_tiles(threads, FEWEST_TILES)
    narrow = columns * batch * ceildiv(rows, height) // wanted // across * across
    width = minimum(width, maximum(narrow, across), columns)
    parts = ceildiv(wanted // 2, batch * ceildiv(columns, width))
    lowest = down * (4 if threads <= FEWEST_TILES and not gemm.transposed else 2)
    return minimum(height, maximum(round_up(ceildiv(rows, parts), down), lowest)), width


def _write_gemm(t: TileWriter) -> None:
    gemm = view(GemmParameters, t.parameters)
    (row, column), (scratch, _) = t.corner(gemm), t.buffer(gemm.second)
    operands = t.factors(gemm), gemm.operands
    gemm.multiply(*t.buffer(gemm.product), *operands, row, t.rows, column, t.columns, scratch)
    t.f.give(t.run_epilogue(gemm))


def _write_transposed(t: TileWriter) -> None:
    gemm, size = view(GemmParameters, t.parameters), t.f.word(WORD_BYTES)
    (row, column), (start, stride) = t.corner(gemm), t.buffer(gemm.second)
    gemm.multiply(start, stride, t.factors(gemm), gemm.operands, column, t.columns, row, t.rows, 0)
    target, source = MatrixView(*t.buffer(gemm.product), size), MatrixView(start, size, stride)
    emit_transpose(t.f, WORD_BYTES, target, source, t.rows, t.columns, t.processor.float_lanes)
    t.f.give(t.run_epilogue(gemm))
