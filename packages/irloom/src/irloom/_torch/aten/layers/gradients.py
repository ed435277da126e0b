"""The gradients of attention: an op of our own, which needs no result of the forward pass."""

from __future__ import annotations

import math

import torch

from gpu_vectorize._internal import Shape, Tensor, attention, strides
from irloom._torch.aten.dtypes import Unsupported
from irloom._torch.aten.layouts import Arguments
from irloom._torch.aten.table import ALONE_ON_CPU, LIBRARY_IS_BEST, lowers

aten = torch.ops.aten

# Kernels store all scores and their gradients. Beyond so many, torch's way in blocks is better.
MOST_SCORES = 1 << 23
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


@lowers("irloom::attention_backward", layout=_layout, **ALONE_ON_CPU)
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
