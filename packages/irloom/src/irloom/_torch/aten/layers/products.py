"""Matrix products and attention on the CPU.

torch writes `matmul`, `einsum`, `linear` and the like in terms of these.
"""

from __future__ import annotations

import math

import torch

from gpu_vectorize._internal import (
    Shape,
    ShapeError,
    Tensor,
    attention,
    functions,
    grouped_matmul,
    host,
    ir,
    matmul,
    ops,
    statistics,
)
from irloom._torch.aten import layouts
from irloom._torch.aten.dtypes import Unsupported
from irloom._torch.aten.layouts import Arguments
from irloom._torch.aten.table import ALONE_ON_CPU, LIBRARY_IS_BEST, lowers


def require_kernels(*operands: Tensor) -> None:
    """The microkernels sum in float32. Where the processor multiplies bfloat16, torch is faster."""
    if len({x.type for x in operands}) > 1:
        raise ShapeError("its operands have different dtypes")
    type_ = operands[0].type
    if not (type_ in (ir.f32, ir.f16) or (type_ == ir.bf16 and not host().has_bf16_products)):
        raise Unsupported(LIBRARY_IS_BEST)


def biased(x: Tensor, bias: Tensor | None, type_: ir.Type) -> Tensor:
    if bias:
        x = ops.map(lambda a, b: a + b.cast(a.type), x, bias.expand(x.shape))
    return ops.cast(x, type_)


def _product(left: Tensor, right: Tensor) -> Tensor:
    require_kernels(left, right)
    return matmul(left, right)


@lowers("mm bmm", **ALONE_ON_CPU)
def _mm(x: Tensor, mat2: Tensor) -> Tensor:
    return ops.cast(_product(x, mat2), x.type)


@lowers("addmm baddbmm", **ALONE_ON_CPU)
def _addmm(
    x: Tensor,
    beta: float,
    alpha: float,
    mat1: Tensor | None = None,
    mat2: Tensor | None = None,
    batch1: Tensor | None = None,
    batch2: Tensor | None = None,
) -> Tensor:
    product = _product(*filter(None, (mat1, mat2, batch1, batch2)))
    if alpha == 0:  # even a NaN in the product is ignored
        product = ops.full(product.shape, 0, ir.f32)
    elif alpha != 1:
        product = ops.map(lambda a, n: a * n, product, ops.scalar(alpha, ir.f32))
    if beta in (0, 1):  # with 0, even a NaN is ignored
        return biased(product, x if beta else None, x.type)
    operands = x.expand(product.shape), ops.scalar(beta, ir.f32), product
    return ops.cast(
        ops.map(lambda a, n, p: functions.op("fma", a.cast(n.type), n, p), *operands), x.type
    )


@lowers("addbmm", **ALONE_ON_CPU)
def _addbmm(x: Tensor, batch1: Tensor, batch2: Tensor, beta: float, alpha: float) -> Tensor:
    """The batch is more of K."""
    batch, rows, depth = batch1.shape
    left = ops.reshape(batch1.transpose(0, 1), (rows, batch * depth))
    return _addmm(x, beta, alpha, left, ops.reshape(batch2, (batch * depth, batch2.shape[2])))


@lowers("bilinear", **ALONE_ON_CPU)
def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    features, first, second = weight.shape
    partial = _linear(input2, ops.reshape(weight, (features * first, second)), None)
    partial = ops.widened(partial).split_axis(input2.ndim - 1, features, first)
    terms = ops.multiply(partial, ops.widened(input1).unsqueeze(-2))
    return biased(
        statistics.reduce("add", terms, [input1.ndim]).squeeze(input1.ndim), bias, input1.type
    )


@lowers("_grouped_mm", **ALONE_ON_CPU)
def _grouped_mm(
    x: Tensor,
    offs: Tensor | None,
    mat2: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The experts of a mixture, on tokens that are sorted by expert."""
    experts = mat2 or weight
    assert experts is not None
    require_kernels(x, experts)
    is_usual = offs and (x.ndim, experts.ndim) == (2, 3) and not (bias or out_dtype)
    if not (offs and is_usual) or x.type == ir.f16 or experts.strides[1] != 1:
        raise Unsupported(LIBRARY_IS_BEST)
    if mat2 and experts.shape[2] * x.type.itemsize % 16:
        raise Unsupported("torch pads the rows of its result")
    return ops.cast(grouped_matmul(x, experts, offs), x.type)


@lowers("linear", **ALONE_ON_CPU)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    matrix = weight if weight.ndim == 2 else weight.unsqueeze(0)
    rows = _product(ops.reshape(x, (x.size // x.shape[-1], x.shape[-1])), matrix.transpose(0, 1))
    return biased(ops.reshape(rows, (*x.shape[:-1], *weight.shape[:-1])), bias, x.type)


def _attention_layout(shape: Shape, arguments: Arguments) -> Shape:
    """torch's fused kernel lays its result out like the queries. It takes only the usual case."""
    query, key, value = (arguments[name] for name in ("query", "key", "value"))
    is_usual = (
        query.ndim == key.ndim == value.ndim == 4
        and query.shape[0] == key.shape[0] == value.shape[0]
        and (query.shape[1] == key.shape[1] or arguments.get("enable_gqa", True))
        and query.shape[-1] == value.shape[-1]
        and query.strides[-1] == key.strides[-1] == value.strides[-1] == 1
        and (not arguments["attn_mask"] or arguments["attn_mask"].ndim in (2, 4))
    )
    return layouts.preserved(shape, {"self": query}) if is_usual else layouts.contiguous(shape, {})


@lowers("scaled_dot_product_attention", layout=_attention_layout, **ALONE_ON_CPU)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    require_kernels(query, key, value)
    if dropout_p:
        raise Unsupported("it draws from torch's random stream")
    shape, scale = query.shape, 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    is_grouped = query.ndim == key.ndim > 2 and 1 < key.shape[-3] < shape[-3]
    if is_grouped:
        axis, heads = query.ndim - 3, key.shape[-3]
        groups = axis, heads, shape[-3] // heads
        attn_mask = attn_mask and attn_mask.expand((*shape[:-1], key.shape[-2])).split_axis(*groups)
        query = query.split_axis(*groups)
        key, value = key.unsqueeze(axis + 1), value.unsqueeze(axis + 1)
    modifiers = [attention.scaled(scale)]
    if attn_mask:
        modifiers.append(attention.masked(attn_mask))
    if is_causal:
        modifiers.append(attention.causal(query.shape[-2], key.shape[-2]))
    result = attention.attend(query, key, value, modifiers)
    return ops.cast(
        ops.reshape(result, (*shape[:-1], value.shape[-1])) if is_grouped else result, query.type
    )


@lowers("_scaled_dot_product_flash_attention_for_cpu", layout=_attention_layout, **ALONE_ON_CPU)
def _flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, None]:
    """Its second result is for torch's own backward kernel."""
    return _attention(query, key, value, attn_mask, dropout_p, is_causal, scale), None
