"""Copying a matrix into the panels that a microkernel reads."""

from __future__ import annotations

import functools

from llvmlite import ir as ll

from gpu_vectorize._targets.cpu.gemm.microkernel import FLOAT_BYTES
from gpu_vectorize._targets.cpu.gemm.operations import PackLaunch
from gpu_vectorize._targets.cpu.native.grid import TilePlan, Tiling, make_grid
from gpu_vectorize._targets.cpu.native.jit import Recipe, runtime_code
from gpu_vectorize._targets.cpu.native.words import NativeFunction
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.cpu.tiling.staging import MatrixView, emit_copy, emit_transpose
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._tensor.ir.layout import Layout
from gpu_vectorize._tensor.ir.sizes import maximum, minimum

_TILE_ELEMENTS = 1 << 14
_COST = 16


def plan_packing(layout: Layout, processor: Processor) -> TilePlan:
    """The panels' stride between columns is that between panels, divided by their width."""
    assert isinstance(layout.operation, PackLaunch)
    (width,), (*batch, depth, across) = layout.operation, layout.unmerged_axes()
    # A tile follows the matrix through memory.
    if across.strides[0] == FLOAT_BYTES:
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
            addresses[1] + first * strides[3], f.word(width * FLOAT_BYTES), f.word(FLOAT_BYTES)
        )
        with b.if_then(count < width), f.for_(0, rows) as row:
            b.store(values.constant(line, 0), panel.at(row, 0).pointer, align=FLOAT_BYTES)
        has_lines = b.and_(source.column_stride.eq(FLOAT_BYTES), count.eq(width))
        is_transposed = source.row_stride.eq(FLOAT_BYTES)
        with b.if_then(has_lines), f.for_(0, rows) as row:
            whole = b.load(part.at(row, 0).pointer, typ=line, align=FLOAT_BYTES)
            b.store(whole, panel.at(row, 0).pointer, align=FLOAT_BYTES)
        with b.if_then(b.not_(has_lines)), b.if_else(is_transposed) as (transposing, otherwise):
            with transposing:
                by_column = part._replace(row_stride=f.word(FLOAT_BYTES))
                emit_transpose(f, FLOAT_BYTES, panel, by_column, rows, count, processor.float_lanes)
            with otherwise:
                emit_copy(f, FLOAT_BYTES, panel, part, rows, count)
    f.give()
    return f.function.module
