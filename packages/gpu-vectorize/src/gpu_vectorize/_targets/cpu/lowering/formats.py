"""Choosing the format of a matmul whose weights are narrower than float32, and lowering it.

| the weights            | the other operand                        | format |
|------------------------|------------------------------------------|--------|
| 8 bits, one block      | 8 bits, one block                        | exact  |
| 8 or 4 bits, scaled    | int8 in short blocks, with no zero point | blocks |
| any other narrow ones  | anything, as float32                     | floats |
"""

from __future__ import annotations

import math

from gpu_vectorize._ir import Type, bf16, f16, f32, i8, i32
from gpu_vectorize._targets.cpu.gemm.formats import Format
from gpu_vectorize._targets.cpu.gemm.microkernels.blocks import LONGEST_BLOCK
from gpu_vectorize._targets.cpu.gemm.microkernels.dots import (
    first_operand_type,
    has_saturating_pairs,
)
from gpu_vectorize._targets.cpu.lowering.factors import Factor
from gpu_vectorize._targets.cpu.lowering.nodes import gemm, in_runs
from gpu_vectorize._targets.cpu.lowering.panels import headers, packed, schedules
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.sizes import Shape, Size, is_static
from gpu_vectorize._tensor.ir.strides import row_major
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library.arrays import statistics

_DEEPEST_SUM = 2**31 // 255**2  # of 8-bit products, that int32 is sure to hold


def are_exact(left: Factor, weights: Factor, depth: Size) -> bool:
    """Whether floats that these stand for can be multiplied as integers."""
    zeros = [x.zero for x in (left, weights) if isinstance(x.zero, Tensor)]
    return (
        all(x.scale and x.values.type.is_integer for x in (left, weights))
        and weights.bits == 8
        and left.blocks(-1) == weights.blocks(-2) == 1
        and all(x.type.is_integer for x in zeros)
        and depth <= _DEEPEST_SUM
    )


def are_blocks(left: Factor, weights: Factor) -> bool:
    depth, blocks = left.values.shape[-1], left.blocks(-1)
    return (
        bool(left.scale and weights.scale)
        and (left.values.type, left.zero) == (i8, 0)
        and weights.values.ndim == 2
        and is_static(depth)
        and depth // blocks in range(8, LONGEST_BLOCK + 1, 8)
        and blocks % weights.blocks(0) == 0
    )


def exact_product(
    shape: Shape, left: Factor, depth_axes: int, weights: Factor, processor: Processor
) -> Tensor:
    """As int32, or as float32 if there are scales. `left` has the `first_operand_type`.

    sum((a - y) * (w - z)) = sum(a * w) - y * sum(w) - z * sum(a - y)
    """
    weights, form = weights.in_type(i8), Format("exact", i8, 8)
    matrix, depth_axes = in_runs(left.values, depth_axes)
    factors = [panels := packed(weights.values, processor, form)]
    if has_saturating_pairs(processor):
        factors.append(schedules(panels, matrix.shape[-1] // form.per_word))
    total = gemm(shape, matrix, depth_axes, factors, form)

    if left.zero != 0:
        columns = _sums(weights.values, [weights.values.ndim - 2])
        total = _less(total, ops.multiply(left.zero_in(i32), columns))
    if weights.zero != 0:
        rows = _sums(matrix, range(matrix.ndim - depth_axes, matrix.ndim))
        offset = ops.multiply(left.zero_in(i32), ops.scalar(weights.values.shape[-2], i32))
        rows = _less(ops.reshape(rows, (*shape[:-1], 1)), offset)
        total = ops.map(lambda a, z, rows: a - z * rows, total, weights.zero_in(i32), rows)
    return rescaled(total, left, weights)


def rescaled(total: Tensor, left: Factor, weights: Factor) -> Tensor:
    if not (left.scale and weights.scale):
        return ops.cast(total, i32)
    scales = (ops.widened(ops.distinct(x)) for x in (left.scale, weights.scale))
    return ops.multiply(ops.cast(total, f32), ops.multiply(*scales))


def _sums(x: Tensor, axes: range | list[int]) -> Tensor:
    return statistics.reduce("add", ops.cast(x, i32), axes)


def _less(a: Tensor, b: Tensor) -> Tensor:
    return ops.map(lambda a, b: a - b, a, b)


def block_product(shape: Shape, left: Factor, weights: Factor, processor: Processor) -> Tensor:
    assert left.scale is not None
    if weights.bits == 8 or weights.values.type == i8:
        weights = weights.in_type(first_operand_type(processor))
    (rows, depth), blocks = left.values.shape, left.blocks(1)
    form = _format("blocks", weights, processor)._replace(block=depth // blocks)
    values = ops.along_last_axis(left.values)
    sums = _sums(values.split_axis(1, blocks, form.block), [2]).squeeze(2)
    zero = ops.scalar(1 if form.zero is None else form.zero, f32)
    scale = ops.widened(left.scale)
    offsets = ops.map(lambda total, s, z: -total.cast(f32) * z * s, sums, scale, zero)
    row_headers = ops.concat([scale, offsets], 1, row_major((rows, 2 * blocks)))
    matrix = values.split_axis(1, weights.blocks(0), depth // weights.blocks(0))
    factors = _panels_and_headers(weights, weights.blocks(0), form, processor)
    # The zero point is in the offsets, so the microkernels are the same for any.
    return gemm(shape, matrix, 2, [*factors, row_headers], form._replace(zero=form.zero and 0))


def float_product(
    shape: Shape, left: Tensor, depth_axes: int, weights: Factor, processor: Processor
) -> Tensor:
    matrix, depth_axes = in_runs(left, depth_axes)
    if (blocks := weights.blocks(-2)) > 1:
        block = weights.values.shape[-2] // blocks
        matrix = matrix.split_axis(matrix.ndim - 1, matrix.shape[-1] // block, block)
        depth_axes += 1
    form, runs = _format("floats", weights, processor), math.prod(matrix.shape[-depth_axes:-1])
    return gemm(
        shape, matrix, depth_axes, _panels_and_headers(weights, runs, form, processor), form
    )


def _format(kind: str, weights: Factor, processor: Processor) -> Format:
    zero = None if isinstance(weights.zero, Tensor) else weights.zero
    scale = weights.scale and _header_type(weights.scale.type, weights.zero, processor)
    return Format(kind, weights.values.type, weights.bits, scale, zero)  # type: ignore[arg-type]


def _header_type(scale: Type, zero: Tensor | int, processor: Processor) -> Type:
    """The scale's own, if that holds a zero point too."""
    fits = not isinstance(zero, Tensor) or zero.type == scale or zero.type.bits == 8
    return scale if fits and (scale == bf16 or (scale == f16 and processor.has_f16_casts)) else f32


def _panels_and_headers(
    weights: Factor, runs: Size, form: Format, processor: Processor
) -> list[Tensor]:
    panels = packed(weights.values, processor, form)
    if not form.scale:
        return [panels]
    lines = [x for x in (weights.scale, weights.zero) if isinstance(x, Tensor)]
    return [panels, headers(lines, runs, panels.shape[-1], form.scale)]
