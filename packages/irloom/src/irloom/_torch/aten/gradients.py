"""The gradients of a classifier's loss and of attention.

Attention's are an op of our own, which needs none of the results of the forward pass.
"""

from __future__ import annotations

import math

import torch

from gpu_vectorize._internal import Shape, Tensor, Value, attention, indexing, ir, ops, strides
from irloom._torch.aten.dtypes import Unsupported
from irloom._torch.aten.layouts import Arguments
from irloom._torch.aten.products import LIBRARY_IS_BEST, OPTIONS
from irloom._torch.aten.table import lowers

aten = torch.ops.aten

# Kernels store all scores and their gradients. Beyond so many, torch's way in blocks is better.
MOST_SCORES = 1 << 23
_MEAN = 1  # of the reductions of a loss
_HEADS_INSIDE = 0, 2, 1, 3  # the order of a gradient's axes in memory


@torch.library.custom_op("irloom::attention_backward", mutates_args=())
def _by_torch(
    gradient: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    operands, options = (query, key, value), {"attn_mask": mask, "scale": scale}
    saved = aten._scaled_dot_product_flash_attention_for_cpu(*operands, 0.0, is_causal, **options)
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(  # type: ignore[no-any-return]
        gradient, *operands, *saved, 0.0, is_causal, **options
    )


@_by_torch.register_fake
def _(gradient: torch.Tensor, *arguments: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(
        torch.empty_permuted(x.shape, _HEADS_INSIDE, dtype=x.dtype, device=x.device)
        for x in arguments[:3]
    )


attention_backward = torch.ops.irloom.attention_backward.default


def _layout(shape: Shape, arguments: Arguments) -> Shape:
    return strides.dense_strides(shape, _HEADS_INSIDE)


@lowers("irloom::attention_backward", layout=_layout, **OPTIONS)
def _attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> list[Tensor]:
    if math.prod(query.shape[:-1]) * key.shape[-2] > 4 * MOST_SCORES:  # sizes grew since the trace
        raise Unsupported(LIBRARY_IS_BEST)
    masks = [attention.masked(mask)] if mask else []
    if is_causal:
        masks.append(attention.causal(query.shape[-2], key.shape[-2]))
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    return attention.gradients(gradient, query, key, value, scale, masks)


@lowers("nll_loss_backward")
def _nll_loss_backward(
    grad_output: Tensor,
    self: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    """torch's definition scatters into zeros, which would store a tensor as large as the logits."""
    target, classes = ops.cast(target, ir.i64), self.shape[-1]
    counts = ops.map(Value.ne, target, ops.scalar(ignore_index, ir.i64))
    labels = ops.map(lambda ok, label: ok.select(label, 0), counts, target)
    labels = indexing.checked(labels, classes, ir.Failure(IndexError, "Target is out of bounds"))
    slope = ops.widened(grad_output)
    if reduction == _MEAN:
        slope = ops.map(Value.__truediv__, slope, ops.widened(total_weight))
    if weight:
        slope = ops.multiply(slope, ops.widened(indexing.gather_along(weight, 0, labels)))
    slope = ops.map(lambda ok, x: ok.select(-x, 0), counts, slope)
    rows = (ops.reshape(x, (*self.shape[:-1], 1)) for x in (ops.cast(labels, ir.i32), slope))
    result = ops.map(
        lambda at, label, x: at.eq(label).select(x, 0), ops.iota(classes, ir.i32), *rows
    )
    return ops.cast(result, self.type)
