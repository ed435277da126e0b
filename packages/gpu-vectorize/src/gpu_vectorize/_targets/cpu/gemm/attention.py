"""Launches of attention. The softmax is the epilogue of one matmul, and another follows it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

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
from gpu_vectorize._targets.cpu.gemm.formats import WORD_BYTES
from gpu_vectorize._targets.cpu.gemm.masking import emit_needed_keys
from gpu_vectorize._targets.cpu.gemm.microkernels import cached
from gpu_vectorize._targets.cpu.gemm.microkernels.microkernel import Operands
from gpu_vectorize._targets.cpu.gemm.multiply import describe, multiplier
from gpu_vectorize._targets.cpu.gemm.operations import (
    AttentionLaunch,
    DecodingLaunch,
    GemmLaunch,
)
from gpu_vectorize._targets.cpu.native.grid import (
    TilePlan,
    Tiling,
    enough_tiles,
)
from gpu_vectorize._targets.cpu.native.records import copied, view
from gpu_vectorize._targets.cpu.tiling.element_tiling import Tiler
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._tensor.ir.layout import CoreDims, Layout
from gpu_vectorize._tensor.ir.sizes import (
    Size,
    ceildiv,
    maximum,
    minimum,
)

_SCORES_PER_TILE = 1 << 15


class _Factors(NamedTuple):
    """The operands that follow the kernel's: their addresses, or their strides along one axis."""

    query: int
    keys: int
    values: int
    output: int
    reach: int = 0  # decoding has none


class _Attention(NamedTuple):
    scores: GemmParameters
    multiply: int
    operands: tuple[Any, ...]
    value_size: Size
    value_width: int
    output_stride: Size
    reach_stride: Size


class _Decoding(NamedTuple):
    scores: GemmParameters
    weigh: int
    query_stride: Size
    key_stride: Size
    value_stride: Size
    output_stride: Size
    chunk_keys: Size
    chunk_stride: Size
    keys: Size
    output_bytes: Size  # of all the chunks


def plan_attention(layout: Layout, tiler: Tiler, threads: int) -> TilePlan:
    assert isinstance(layout.operation, AttentionLaunch)
    (scores, value_width, value_size), processor = layout.operation, tiler.processor
    *batch, rows, keys = axes_of(layout, 1)
    group = scores.format.register_tiles(processor)[scores.width]
    heads = math.prod(layout.shape[:-2])
    cached = minimum(maximum(_SCORES_PER_TILE // keys.size, 4 * group), 16 * group)
    shared = maximum(rows.size * heads // enough_tiles(threads, FEWEST_TILES), 2 * group)
    height = even_parts(rows.size, minimum(cached, shared), group)
    tiling = Tiling(batch, rows, keys, height, keys.size)
    work = layout.size * (math.prod(scores.depth.shape) + value_size + tiler.cost)
    # The softmax's one result takes the place of its scores.
    factors = len(_Factors._fields)
    own = len(layout.strides) - factors  # the kernel's operands
    epilogue = Epilogue(tiling, tiler, scores.width, [scores.parameter, own - 1], factors, work)
    row_strides = _Factors(*rows.strides[own : own + factors])
    weights = CoreDims((height,), (epilogue.line,)), CoreDims((keys.size,), (WORD_BYTES,))
    second, line = GemmLaunch(0, *weights, value_width), buffer_stride(value_size, value_width)
    multiply, _ = multiplier(scores, rows.size, keys.size, processor)
    parameters = _Attention(
        scores=epilogue.parameters(multiply, describe(scores), line),
        multiply=multiplier(second, rows.size, value_size, processor)[0],
        operands=describe(second),
        value_size=value_size,
        value_width=value_width,
        output_stride=row_strides.output,
        reach_stride=row_strides.reach,
    )
    return epilogue.plan(tile_function(_write_attention, processor), parameters, height * line)


def plan_decoding(layout: Layout, tiler: Tiler, threads: int) -> TilePlan:
    """A tile is one chunk, so that the sums do not depend on the threads."""
    launch, processor = layout.operation, tiler.processor
    assert isinstance(launch, DecodingLaunch)
    *batch, rows, columns = axes_of(layout, 1)
    keys, values, width = launch.keys, launch.values, ceildiv(columns.size, launch.chunks)
    cache_bytes = layout.size // rows.size * sum(x.size * x.type.itemsize for x in (keys, values))
    work = layout.size * (keys.size + values.size + tiler.cost) + cache_bytes * BYTE_COST
    tiling, factors = Tiling(batch, rows, columns, rows.size, width), len(_Factors._fields) - 1
    own = len(layout.strides) - factors  # the kernel's, which end in its three results
    weights, _, _ = range(own - 3, own)
    epilogue = Epilogue(tiling, tiler, processor.float_lanes, [0, weights], factors, work)
    parameters = _Decoding(
        scores=epilogue.parameters(cached.score_address(keys.type, keys.size, processor), (), 0),
        weigh=cached.weigh_address(values.type, values.size, processor),
        query_stride=launch.query_stride,
        key_stride=keys.stride,
        value_stride=values.stride,
        output_stride=_Factors(*rows.strides[own : own + factors]).output,
        chunk_keys=width,
        chunk_stride=launch.chunk_stride,
        keys=columns.size,
        output_bytes=launch.chunks * launch.chunk_stride,
    )
    return epilogue.plan(tile_function(_write_decoding, processor), parameters, 0)


def _write_attention(t: TileWriter) -> None:
    f, attention = t.f, view(_Attention, t.parameters)
    gemm, size = attention.scores, attention.value_size
    factors, (row, _) = view(_Factors, t.factors(gemm)), t.corner(gemm)
    (weights, stride), (result, result_stride) = t.buffer(gemm.product), t.buffer(gemm.second)
    lanes, operands = t.processor.float_lanes, copied(f, view(Operands, attention.operands))
    t.columns = emit_needed_keys(
        f, factors.reach, t.rows, t.columns, factors.values, attention, lanes
    )
    operands.run_bytes = t.columns * WORD_BYTES
    gemm.multiply(weights, stride, factors.address, gemm.operands, row, t.rows, 0, t.columns, 0)
    t.places[gemm.epilogue_operands - 1] = weights
    t.run_epilogue(gemm)
    # The second matmul takes two neighbouring addresses: those of the weights and the values.
    factors.keys, output = weights, factors.output
    attention.multiply(
        result, result_stride, factors.at("keys"), operands.address, 0, t.rows, 0, size, 0
    )
    with f.for_(0, t.rows) as each:
        ends = output + each * attention.output_stride, result + each * result_stride
        values.call(f.builder, "memcpy", values.I64, *(x.value for x in (*ends, size * WORD_BYTES)))
    f.give()


def _write_decoding(t: TileWriter) -> None:
    f, decoding = t.f, view(_Decoding, t.parameters)
    gemm = decoding.scores
    factors = view(_Factors, t.factors(gemm))
    query, keys, values_, first_chunk = factors.query, factors.keys, factors.values, factors.output
    (_, column), (weights, stride) = t.corner(gemm), t.buffer(gemm.product)
    shift, count = column // decoding.chunk_keys * decoding.chunk_stride, gemm.epilogue_operands
    cached.start_fetching(f, keys)
    cached.start_fetching(f, values_)
    gemm.multiply(
        weights, stride, query, decoding.query_stride, t.rows, keys, decoding.key_stride, t.columns
    )
    results = t.places.at(count - 3)  # the weights, and the chunk's peak and total
    results[0] = weights
    results[1] += shift
    results[2] += shift
    t.run_epilogue(gemm)
    output = first_chunk + shift, decoding.output_stride
    decoding.weigh(*output, weights, stride, t.rows, values_, decoding.value_stride, t.columns)
    # Few keys may leave the last chunks without a tile. Those get a total of zero.
    with f.builder.if_then((column + t.columns).eq(decoding.keys)):
        end = shift + decoding.chunk_stride
        f.extern("memset")(first_chunk + end, 0, decoding.output_bytes - end)
    f.give()
