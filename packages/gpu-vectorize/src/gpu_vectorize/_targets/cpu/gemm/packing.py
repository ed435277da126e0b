"""Copying a matrix into the panels that a microkernel reads, and writing their schedules."""

from __future__ import annotations

import functools

from llvmlite import ir as ll

from gpu_vectorize._targets.cpu.gemm.formats import WORD_BYTES
from gpu_vectorize._targets.cpu.gemm.microkernels.integers import emit_schedules
from gpu_vectorize._targets.cpu.gemm.operations import PackLaunch, ScheduleLaunch
from gpu_vectorize._targets.cpu.native.grid import TilePlan, Tiling, make_grid
from gpu_vectorize._targets.cpu.native.jit import Recipe, runtime_code
from gpu_vectorize._targets.cpu.native.words import NativeFunction
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.cpu.tiling.staging import MatrixView, emit_copy, emit_transpose
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._tensor.ir.layout import Axis, Layout
from gpu_vectorize._tensor.ir.sizes import maximum, minimum

_TILE_ELEMENTS = 1 << 14
_COST = 16


def plan_packing(layout: Layout, processor: Processor) -> TilePlan:
    """The panels' stride between columns is that between panels, divided by their width."""
    assert isinstance(layout.operation, PackLaunch)
    (width,), (*batch, depth, across) = layout.operation, layout.unmerged_axes()
    # A tile follows the matrix through memory.
    if across.strides[0] == WORD_BYTES:
        height, columns = maximum(16, _TILE_ELEMENTS // across.size), across.size
    else:
        height, columns = depth.size, width * maximum(1, _TILE_ELEMENTS // (width * depth.size))
    tile, work = _tile_function(width, processor), layout.size * _COST
    tiling = Tiling(batch, depth, across, minimum(height, depth.size), columns)
    return TilePlan(make_grid(tile, tiling, work, row_strides=depth.strides), work, 0, [])


@functools.cache
def _tile_function(width: int, processor: Processor) -> int:
    recipe = Recipe(f"pack {width}", functools.partial(_write_tile, width, processor))
    return runtime_code(recipe, processor)["tile"]


def _write_tile(width: int, processor: Processor) -> ll.Module:
    f = NativeFunction(ll.Module(), "tile", 6)
    (addresses, strides, rows, columns, _, _), b = f.arguments, f.builder
    line = ll.VectorType(ll.FloatType(), width)
    source = MatrixView(addresses[0], strides[0], strides[2])
    with f.for_(0, columns, width) as first:
        part, count = source.moved(0, first), f.least(columns - first, width)
        panel = MatrixView(
            addresses[1] + first * strides[3], f.word(width * WORD_BYTES), f.word(WORD_BYTES)
        )
        with b.if_then(count < width), f.for_(0, rows) as row:
            b.store(values.constant(line, 0), panel.at(row, 0).pointer, align=WORD_BYTES)
        has_lines = b.and_(source.column_stride.eq(WORD_BYTES), count.eq(width))
        is_transposed = source.row_stride.eq(WORD_BYTES)
        with b.if_then(has_lines), f.for_(0, rows) as row:
            whole = b.load(part.at(row, 0).pointer, typ=line, align=WORD_BYTES)
            b.store(whole, panel.at(row, 0).pointer, align=WORD_BYTES)
        with b.if_then(b.not_(has_lines)), b.if_else(is_transposed) as (transposing, otherwise):
            with transposing:
                by_column = part._replace(row_stride=f.word(WORD_BYTES))
                emit_transpose(f, WORD_BYTES, panel, by_column, rows, count, processor.float_lanes)
            with otherwise:
                emit_copy(f, WORD_BYTES, panel, part, rows, count)
    f.give()
    return f.function.module


def plan_schedules(layout: Layout, processor: Processor) -> TilePlan:
    """The layout has one loop, over the runs of all panels."""
    assert isinstance(layout.operation, ScheduleLaunch)
    (width, lines), (runs,) = layout.operation, layout.unmerged_axes()
    tiling = Tiling([], runs, Axis(1, (0, 0)), maximum(1, _TILE_ELEMENTS // (width * lines)), 1)
    tile, work = _scheduling_function(width, processor), layout.size * width * lines * _COST
    grid = make_grid(tile, tiling, work, row_strides=runs.strides, parameters=(lines,))
    return TilePlan(grid, work, lines * WORD_BYTES, [])


@functools.cache
def _scheduling_function(width: int, processor: Processor) -> int:
    def write() -> ll.Module:
        f = NativeFunction(ll.Module(), "tile", 6)
        addresses, strides, runs, _, parameters, scratch = f.arguments
        with f.for_(0, runs) as run:
            panel, schedule = (addresses[n] + run * strides[n] for n in (0, 1))
            emit_schedules(f, panel, parameters[0], width, schedule, scratch)
        f.give()
        return f.function.module

    return runtime_code(Recipe(f"schedule {width}", write), processor)["tile"]
