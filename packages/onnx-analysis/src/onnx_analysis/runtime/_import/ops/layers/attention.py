"""Attention. A node that needs more than the fused kernel gives runs as ONNX's definition of it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gpu_vectorize._internal import ShapeError, Size, Tensor, attention, ir, ops
from onnx_analysis.runtime._import.ops.arrays.indexing import gather
from onnx_analysis.runtime._import.ops.layers.products import has_microkernels
from onnx_analysis.runtime._import.ops.table import lowers, require_alike
from onnx_analysis.runtime._import.values import Term, Unsupported


@lowers("Attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
    outputs: Sequence[bool],
    opset: int,
) -> list[Tensor]:
    if any(outputs[3:]) or softmax_precision == 11:
        raise Unsupported("the fused kernel keeps no scores, and works in float32")
    is_packed = query.ndim == 3
    if is_packed:
        query = by_head(query, q_num_heads)
        key, value = by_head(key, kv_num_heads), by_head(value, kv_num_heads)
    if past_key and past_value:
        key, value = ops.concat([past_key, key], 2), ops.concat([past_value, value], 2)
    (_, _, queries, _), (_, _, keys, _) = query.shape, key.shape

    masks, causal_past = [], None
    if mask:
        if opset >= 24 and mask.shape:  # a short mask is padded, where it used to broadcast
            excluded = False if mask.type == ir.boolean else -math.inf
            mask = ops.pad(mask, mask.ndim - 1, 0, max(keys - mask.shape[-1], 0), excluded)
        masks.append(mask)
    past, reach = past_key.shape[2] if past_key else 0, 0 if is_causal else right_window_size
    if key_counts or left_window_size >= 0:
        masks.append(_visible(queries, keys, past, key_counts, left_window_size, reach))
    elif reach >= 0:
        causal_past = past + min(reach, keys)
    result = attend(query, key, value, masks, causal_past, scale=scale, softcap=softcap)
    return [merge_heads(result) if is_packed else result, key, value]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Sequence[Tensor],
    causal_past: Size | None,
    *,
    scale: float | None,
    softcap: float = 0.0,
) -> Tensor:
    """Attention on the axes (batch, head, position, feature). Heads of queries may share keys.

    With a `causal_past`, query `i` sees only the keys up to `i + causal_past`.
    """
    require_alike(query, key)
    if not (has_microkernels(query) and query.size and value.size):
        raise Unsupported("the fused kernel works in float32, on operands that are not empty")
    (batch, heads, queries, depth), (_, groups, keys, _) = query.shape, key.shape
    if heads % groups:
        raise ShapeError(f"{heads} heads of queries do not share {groups} heads of keys")

    def grouped(x: Tensor, width: Size) -> Tensor:
        """The axes (batch, key head, query head in its group, queries, last)."""
        return x.expand((batch, heads, queries, width)).split_axis(1, groups, heads // groups)

    modifiers = [attention.scaled(1 / math.sqrt(depth) if scale is None else scale)]
    if softcap > 0:
        modifiers.append(attention.capped(softcap))
    modifiers += [attention.masked(grouped(mask, keys)) for mask in masks]
    if causal_past is not None:
        modifiers.append(attention.causal(queries, keys, causal_past))
    operands = grouped(query, depth), key.unsqueeze(2), value.unsqueeze(2)
    result = ops.cast(attention.attend(*operands, modifiers), query.type)
    return ops.reshape(result, (batch, heads, queries, value.shape[-1]))


def by_head(x: Tensor, heads: Size) -> Tensor:
    """From (batch, position, feature) to (batch, head, position, feature)."""
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise ShapeError(f"the shape {x.shape} does not fall into {heads} heads")
    return x.split_axis(2, heads, x.shape[2] // heads).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, depth = x.shape
    return ops.reshape(x.transpose(1, 2), (batch, length, heads * depth))


def _visible(
    queries: int, keys: int, past: int, counts: Tensor | None, left: int, right: int
) -> Tensor:
    """Which keys lie in each query's window. With `counts`, the queries are the last real keys."""
    row, column = (ops.index_along(axis, (queries, keys)) for axis in range(2))
    count = ops.reshape(counts, (counts.size, 1, 1, 1)) if counts else ops.scalar(keys, ir.i64)
    first = ops.scalar(-queries if counts else past - keys, ir.i64)
    reaches = (ops.scalar(n if n >= 0 else queries + keys, ir.i64) for n in (left, right))
    return ops.map(
        lambda i, j, n, first, left, right: (
            (j < n) & (n + first + i - j <= left) & (j - (n + first + i) <= right)
        ),
        *(row, column, count, first, *reaches),
    )


@lowers("RotaryEmbedding")
def _rotary_embedding(
    x: Tensor,
    cosines: Tensor,
    sines: Tensor,
    positions: Term | None = None,
    *,
    interleaved: int = 0,
    rotary_embedding_dim: int = 0,
    num_heads: int = 0,
) -> Tensor:
    heads = by_head(x, num_heads) if x.ndim == 3 else x
    cos, sin = (gather(table, positions) if positions else table for table in (cosines, sines))
    heads = rotate(heads, cos, sin, rotary_embedding_dim or heads.shape[3], interleaved)
    return merge_heads(heads) if x.ndim == 3 else heads


def rotate(x: Tensor, cosines: Tensor, sines: Tensor, turned: Size, interleaved: int) -> Tensor:
    """Turn pairs of a head's first features: neighbours if `interleaved`, or one from each half.

    The angles have the axes (batch, position, pair).
    """
    heads = ops.widened(x)
    cos, sin = (ops.widened(table).unsqueeze(1) for table in (cosines, sines))
    axis, sizes = (4, (turned // 2, 2)) if interleaved else (3, (2, turned // 2))
    pairs = heads.slice(3, 0, turned).split_axis(3, *sizes)
    operands = pairs.select(axis, 0), pairs.select(axis, 1), cos, sin
    real = ops.map(lambda a, b, c, s: c * a - s * b, *operands)
    imaginary = ops.map(lambda a, b, c, s: s * a + c * b, *operands)
    pairs = ops.concat([real.unsqueeze(axis), imaginary.unsqueeze(axis)], axis)
    result = ops.concat(
        [ops.reshape(pairs, (*heads.shape[:3], turned)), heads.slice(3, turned, None)], 3
    )
    return ops.cast(result, x.type)
