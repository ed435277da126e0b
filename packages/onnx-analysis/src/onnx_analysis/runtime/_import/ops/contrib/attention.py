"""ONNX Runtime's own operators of attention, as its optimiser and onnxruntime-genai write them.

Heads have the axes (batch, head, position, feature).
"""

from __future__ import annotations

from collections.abc import Sequence

from gpu_vectorize._internal import Ints, ShapeError, Size, Tensor, indexing, ir, op, ops, sizes
from onnx_analysis.runtime._import.ops.contrib.fused import look_up, summed
from onnx_analysis.runtime._import.ops.layers.attention import attend, by_head, merge_heads, rotate
from onnx_analysis.runtime._import.ops.layers.products import product
from onnx_analysis.runtime._import.ops.table import RULES, lowers, require_alike
from onnx_analysis.runtime._import.values import Term, Unsupported

_FILTER = -10_000.0  # what is added to the score of a key that is masked


@lowers("com.microsoft.MultiHeadAttention")
def _multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *shared_cache: Tensor | None,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _FILTER,
    outputs: Sequence[bool] = (),
) -> list[Tensor]:
    """Keys and values that come by head are a cache, and have their bias already."""
    if any(shared_cache) or any(outputs[3:]) or not (key and value):
        raise Unsupported("there is no kernel for packed operands, a shared cache or the scores")
    if bias and key.ndim == 3:
        biases = _split(bias, [x.shape[2] for x in (query, key, value)])
        query, key, value = map(_biased, (query, key, value), biases)
    elif bias:
        query = _biased(query, bias.slice(0, 0, query.shape[2]))
    query = by_head(query, num_heads)
    if key.ndim == 3:
        key, value = by_head(key, num_heads), by_head(value, num_heads)
    past = 0
    if past_key and past_value:
        past = past_key.shape[2]
        key, value = ops.concat([past_key, key], 2), ops.concat([past_value, value], 2)
    masks = [_padding(mask, query.shape[0], key.shape[2], mask_filter_value)] if mask else []
    masks += [score_bias] if score_bias else []
    causal_past = past if unidirectional and query.shape[2] > 1 else None
    if causal_past is not None and key.shape[2] != past + query.shape[2]:
        raise Unsupported("there is no kernel for causal attention to another sequence")
    result = attend(query, key, value, masks, causal_past, scale=scale or None)
    return [merge_heads(result), key, value]


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return ops.cast(summed(x, bias), x.type)


def _split(x: Tensor, widths: Sequence[Size]) -> list[Tensor]:
    """The queries, keys and values that lie side by side in the last axis."""
    if len(widths) != 3 or sum(widths) != x.shape[-1]:
        raise ShapeError(f"{x.shape[-1]} features are not queries, keys and values of {widths}")
    starts = 0, widths[0], widths[0] + widths[1]
    return [x.slice(x.ndim - 1, at, at + n) for at, n in zip(starts, widths, strict=True)]


def _padding(mask: Tensor, batch: Size, keys: Size, filler: float) -> Tensor:
    """What a mask adds to the scores. A vector has the end of each text, and then its start."""
    if mask.ndim == 1:
        if mask.shape[0] not in (batch, 2 * batch):
            raise Unsupported("there is no kernel for a mask of cumulative lengths")
        ends = mask.slice(0, 0, batch).unsqueeze(1)
        starts = ops.scalar(0, mask.type)
        if mask.shape[0] > batch:
            starts = mask.slice(0, batch, None).unsqueeze(1)
        places = ops.iota(keys, mask.type)
        is_seen = ops.map(lambda j, start, end: (j >= start) & (j < end), places, starts, ends)
    elif mask.ndim in (2, 3):
        is_seen = ops.map(lambda m: m > 0, mask)
    else:
        raise Unsupported(f"there is no kernel for a mask of {mask.ndim} axes")
    added = ops.map(
        lambda seen, filler: seen.select(0, filler), is_seen, ops.scalar(filler, ir.f32)
    )
    return (added if added.ndim == 3 else added.unsqueeze(1)).unsqueeze(1)


@lowers("com.microsoft.Attention")
def _projecting_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints = (),
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _FILTER,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    outputs: Sequence[bool],
    has_fallback: bool,
) -> list[Tensor]:
    """The three projections are one matmul. The cache holds the keys, and then the values."""
    if do_rotary or past_present_share_buffer:
        raise Unsupported("there is no kernel for its rotation, or for a shared cache")
    projected = _biased(ops.cast(product(x, weight, has_fallback), x.type), bias)
    result, key, value = _multi_head_attention(
        *_split(projected, qkv_hidden_sizes or [weight.shape[1] // 3] * 3),
        *(None, mask, score_bias, past and past.select(0, 0), past and past.select(0, 1)),
        num_heads=num_heads,
        scale=scale,
        unidirectional=unidirectional,
        mask_filter_value=mask_filter_value,
    )
    return [result, _stacked(key, value)] if any(outputs[1:]) else [result]


@lowers("com.microsoft.QAttention")
def _quantized_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _FILTER,
) -> list[Tensor]:
    """Only the projections are quantised."""
    project = RULES["com.microsoft.MatMulIntegerToFloat"].function
    projected = project(x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    result, key, value = _multi_head_attention(
        *_split(projected, [weight.shape[1] // 3] * 3),
        *(None, mask, None, past and past.select(0, 0), past and past.select(0, 1)),
        num_heads=num_heads,
        scale=scale,
        unidirectional=unidirectional,
        mask_filter_value=mask_filter_value,
    )
    return [result, _stacked(key, value)]


def _stacked(key: Tensor, value: Tensor) -> Tensor:
    return ops.concat([key.unsqueeze(0), value.unsqueeze(0)], 0)


@lowers("com.microsoft.RotaryEmbedding")
def _rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    rotary_embedding_dim: int = 0,
    num_heads: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A lone position is that of the first token."""
    if is_packed_batching or scale != 1:
        raise Unsupported("there is no kernel for a packed batch, or for a scale")
    if rotary_embedding_dim not in (0, turned := 2 * cosines.shape[1]):
        raise Unsupported("its tables are wider than what it turns")
    heads = by_head(x, num_heads or x.shape[2] // turned) if x.ndim == 3 else x
    if positions.ndim < 2:
        positions = _counting_from(ops.reshape(positions, (1,)), heads.shape[2])
    heads = _rotate_at(heads, positions, cosines, sines, interleaved)
    return merge_heads(heads) if x.ndim == 3 else heads


def _counting_from(starts: Tensor, length: Size) -> Tensor:
    """The positions of some tokens, with the axes (batch, token)."""
    return ops.map(lambda start, i: start.cast(ir.i64) + i, starts.unsqueeze(1), ops.iota(length))


def _rotate_at(
    heads: Tensor, positions: Tensor, cosines: Tensor, sines: Tensor, interleaved: int
) -> Tensor:
    cos, sin = (look_up(table, positions, "a position") for table in (cosines, sines))
    return rotate(heads, cos, sin, 2 * cosines.shape[1], interleaved)


@lowers("com.microsoft.GroupQueryAttention")
def _group_query_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    past_keys: Term | None = None,
    past_values: Term | None = None,
    last_places: Tensor | None = None,
    longest: Size | None = None,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    positions: Tensor | None = None,
    score_bias: Tensor | None = None,
    *extras: Tensor | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    causal: int = 1,
    smooth_softmax: int = -1,
    sliding_window_cache: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> list[Tensor]:
    """Causal attention over a cache, in which each text of the batch has a length of its own.

    After this step a text's last token is at `last_places`, and the longest has `longest` tokens.
    Texts are padded on the right. The cache may be allocated longer than they are, and then
    it can be updated in place.
    """
    is_plain_cache = k_quant_type == v_quant_type == "NONE" and not sliding_window_cache
    if any(extras) or smooth_softmax == 1 or qk_output or not (causal and is_plain_cache):
        raise Unsupported("there is a kernel only for plain causal attention over a whole cache")
    if last_places is None or longest is None or (do_rotary and not (cosines and sines)):
        raise ShapeError("its lengths or its tables of rotations are missing")
    if not (key and value):
        depth = query.shape[2] // (num_heads + 2 * kv_num_heads)
        query, key, value = _split(query, [n * depth for n in (num_heads, *[kv_num_heads] * 2)])
    past_key, past_value = (x.tensor if x else None for x in (past_keys, past_values))
    require_alike(query, key, value, past_key, past_value)
    query = by_head(query, num_heads)
    key, value = by_head(key, kv_num_heads), by_head(value, kv_num_heads)
    batch, _, length, _ = query.shape
    if key.shape[2] != length:
        raise Unsupported("there is no kernel for queries and new keys of different lengths")

    capacity = past_key.shape[2] if past_key else 0
    last_places = ops.cast(ops.reshape(last_places, (batch,)), ir.i64)
    starts = _starts(last_places, length, longest, capacity)
    places = _counting_from(starts, length)
    if do_rotary and cosines and sines:
        at = positions or places
        if positions and length == longest:  # of a first prompt's, only the first is read
            at = _counting_from(positions.select(0, 0).slice(0, 0, 1), length)
        query, key = (_rotate_at(x, at, cosines, sines, rotary_interleaved) for x in (query, key))
    key, value = (
        indexing.scatter(past.tensor, 2, ops.reshape(places, (batch, 1, length, 1)), new)
        if past and past.is_overwritten and longest <= capacity
        else _appended(past.tensor if past else None, new, starts, sizes.maximum(capacity, longest))
        for past, new in ((past_keys, key), (past_values, value))
    )

    masks = [score_bias.slice(3, 0, longest)] if score_bias else []
    masks.append(_visible(places, last_places, longest, local_window_size))
    live = key.slice(2, 0, longest), value.slice(2, 0, longest)
    causal_past = 0 if length == longest else None  # which lets the kernel skip half the scores
    result = attend(query, *live, masks, causal_past, scale=scale or None, softcap=softcap)
    return [merge_heads(result), key, value]


def _starts(last_places: Tensor, length: Size, longest: Size, capacity: Size) -> Tensor:
    """Where in the cache each text's new tokens go. A first prompt begins every text."""
    if length > longest:
        raise ShapeError(f"{length} new tokens are more than the total of {longest}")
    if length == longest:
        return ops.full(last_places.shape, 0, ir.i64)
    starts = ops.map(lambda last, n: last + 1 - n, last_places, ops.scalar(length, ir.i64))
    failure = ir.Failure(IndexError, "a length in seqlens_k does not fit the cache")
    return indexing.checked(starts, sizes.minimum(capacity, longest - length) + 1, failure)


def _appended(past: Tensor | None, new: Tensor, starts: Tensor, capacity: Size) -> Tensor:
    """A cache that has each text's past up to its start, then its new tokens, and then zeros."""
    length = new.shape[2]
    if length == capacity:
        return new
    last = ops.scalar(length - 1, ir.i64)

    def part(first: Size, count: Size, old: Tensor) -> Tensor:
        places, begin = ops.iota(count).unsqueeze(1), ops.scalar(first, ir.i64)
        each_start = ops.reshape(starts, (*starts.shape, 1, 1, 1))
        offsets = ops.map(lambda j, begin, start: j + begin - start, places, begin, each_start)
        nearest = ops.map(lambda i, last: op("minimum", op("maximum", i, 0), last), offsets, last)
        merged = ops.map(
            lambda i, last, old, fresh: (i < 0).select(old, (i <= last).select(fresh, 0)),
            *(offsets, last, ops.widened(old), ops.widened(indexing.gather(new, {2: nearest}))),
        )
        return ops.cast(merged, new.type)

    # Padding the past first would copy it twice.
    kept = past.shape[2] if past else 0
    parts = [part(0, kept, past)] if past and kept else []
    if capacity > kept:
        parts.append(part(kept, capacity - kept, ops.scalar(0, new.type)))
    return ops.concat(parts, 2)


def _visible(places: Tensor, last_places: Tensor, keys: Size, window: int) -> Tensor:
    """Which keys each query sees. A window counts the query's own token."""
    reach = ops.scalar(window if window >= 0 else keys, ir.i64)
    return ops.map(
        lambda i, last, j, reach: (j <= i) & (j <= last) & (i - j < reach),
        places.unsqueeze(1).unsqueeze(3),
        ops.reshape(last_places, (*last_places.shape, 1, 1, 1)),
        *(ops.iota(keys), reach),
    )
