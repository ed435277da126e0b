"""Ops on integer weights: torch's `_int_mm`, and irloom's own two, which `quantize=` writes.

A row of a weight is cut into blocks, and each block has a scale. `codes` are int8, or uint8 that
hold two numbers of 4 bits each: the low half first, and both with 8 added.
"""

from __future__ import annotations

import torch

from gpu_vectorize._internal import ShapeError, Tensor, ir, matmul, ops, quantization
from irloom._torch.aten.dtypes import type_of
from irloom._torch.aten.layers.products import biased
from irloom._torch.aten.table import ALONE_ON_CPU, lowers

BLOCK = 32
FOUR_BIT_ZERO = 8

_library = torch.library.Library("irloom", "DEF")


@torch.library.impl(
    _library,
    _library.define(
        "dequantize(Tensor codes, Tensor scales, int size, ScalarType dtype) -> Tensor"
    ),
    "CompositeImplicitAutograd",
)
def _eager_dequantize(
    codes: torch.Tensor, scales: torch.Tensor, size: int, dtype: torch.dtype
) -> torch.Tensor:
    if codes.dtype == torch.uint8:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).char() - FOUR_BIT_ZERO
    blocks = torch.unflatten(codes, -1, (-1, BLOCK)) * scales.float().unsqueeze(-1)
    return blocks.flatten(-2)[..., :size].to(dtype).contiguous()


@torch.library.impl(
    _library,
    _library.define("linear(Tensor input, Tensor codes, Tensor scales, Tensor? bias) -> Tensor"),
    "CompositeImplicitAutograd",
)
def _eager_linear(
    x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    weight = _eager_dequantize(codes, scales, x.shape[-1], x.dtype)
    return torch.nn.functional.linear(x, weight, bias)


dequantize, linear = torch.ops.irloom.dequantize.default, torch.ops.irloom.linear.default


def _values(codes: Tensor, scales: Tensor) -> Tensor:
    """In float32, with the zeros that fill the last block."""
    bits, zero = (4, FOUR_BIT_ZERO) if codes.type == ir.u8 else (8, 0)
    q = quantization.unpack(codes, bits)
    if q.shape != (*scales.shape[:-1], scales.shape[-1] * BLOCK):
        raise ShapeError("its codes and its scales do not fit")
    blocks = q.split_axis(q.ndim - 1, scales.shape[-1], BLOCK)
    values = quantization.dequantize(blocks, ops.scalar(zero, q.type), scales.unsqueeze(-1), bits)
    return ops.reshape(values, q.shape)


@lowers("irloom::dequantize", alone=True)
def _dequantize(codes: Tensor, scales: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    return ops.cast(_values(codes, scales).slice(codes.ndim - 1, 0, size), type_of(dtype))


@lowers("irloom::linear", **ALONE_ON_CPU)
def _linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """The activations are rounded to int8 in the same blocks, so that integers are multiplied."""
    matrix, depth = _values(codes, scales).transpose(0, 1), x.shape[-1]
    rows = ops.reshape(ops.cast(x, ir.f32), (x.size // depth, depth))
    rows = quantization.rounded_in_blocks(ops.pad(rows, 1, 0, -depth % BLOCK), BLOCK)
    return biased(ops.reshape(matmul(rows, matrix), (*x.shape[:-1], codes.shape[0])), bias, x.type)


@lowers("_int_mm", **ALONE_ON_CPU)
def _integer_matmul(x: Tensor, mat2: Tensor) -> Tensor:
    if x.type not in (ir.i8, ir.u8) or mat2.type != ir.i8:
        raise ShapeError("its operands are not 8-bit integers")
    return matmul(*(quantization.centre(each, ops.scalar(0, each.type)) for each in (x, mat2)))
