"""Attention, and the score modifiers that scale, cap and mask it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpu_vectorize._functions.primitives import tanh
from gpu_vectorize._ir import Builder, Declared, Kernel, Value, f32, i32
from gpu_vectorize._passes.simplify import simplify
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.nodes import Attention, MaskedRows
from gpu_vectorize._tensor.ir.sizes import Shape, Size
from gpu_vectorize._tensor.ir.strides import ShapeError, broadcast_shapes, dense_strides
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library.arrays import statistics
from gpu_vectorize._tensor.library.arrays.matmul import matmul


class ScoreModifier(NamedTuple):
    """A step from scores to logits: a function of a score and of these operands' elements."""

    emit: Callable[..., Value]
    operands: Sequence[Tensor]


def scaled(factor: float) -> ScoreModifier:
    return ScoreModifier(_scaled, [ops.scalar(factor, f32)])


def capped(limit: float) -> ScoreModifier:
    """Bound the scores softly."""
    return ScoreModifier(_capped, [ops.scalar(limit, f32)])


def masked(mask: Tensor) -> ScoreModifier:
    """A boolean mask says which keys take part. Any other is added."""
    return ScoreModifier(_masked, [mask])


def causal(queries: Size, keys: Size, past: Size = 0) -> ScoreModifier:
    """Query `i` attends to the keys up to `i + past`."""
    return ScoreModifier(
        _causal, [Tensor(ops.iota(queries + keys, i32).node, (queries, keys), (1, -1), past)]
    )


def _scaled(score: Value, factor: Value) -> Value:
    return score * factor


def _capped(score: Value, limit: Value) -> Value:
    return tanh(score / limit) * limit


def _masked(score: Value, mask: Value) -> Value:
    return mask.select(score, -math.inf) if mask.type.kind == "bool" else score + mask.cast(f32)


def _causal(score: Value, lead: Value) -> Value:
    return (lead >= 0).select(score, -math.inf)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    modifiers: Sequence[ScoreModifier],
    masked_rows: MaskedRows = "empty",
) -> Tensor:
    """`softmax(modifiers(query @ key.T)) @ value`, as float32. Leading axes broadcast.

    The operands of the modifiers broadcast to the scores.
    """
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ShapeError(f"the shapes {query.shape}, {key.shape} and {value.shape} do not attend")
    batch = broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    scores, result = ((*batch, query.shape[-2], n) for n in (key.shape[-2], value.shape[-1]))
    kernel, others = _as_kernel(modifiers, scores)
    operands = (
        *(ops.cast(x, f32).expand((*batch, *x.shape[-2:])) for x in (query, key, value)),
        *others,
    )
    # The heads of one query are neighbours, as the matmul that follows wants them.
    order = (0, len(batch), *range(1, len(batch)), len(batch) + 1) if batch else (0, 1)
    return Attention(f32, result, dense_strides(result, order), operands, kernel, masked_rows).whole


def gradients(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    masks: Sequence[ScoreModifier],
) -> list[Tensor]:
    """Those of the three operands of `attend`, whose scores are scaled and then masked.

    Keys and values have the axes (batch, heads, length, size). The queries may have a multiple of
    those heads, and the ones that share their keys are then the rows of one matrix.
    """
    scores = (*query.shape[:-1], key.shape[-2])
    rows = (*key.shape[:2], query.shape[1] // key.shape[1] * query.shape[2])
    queries, given = (ops.reshape(x, (*rows, x.shape[-1])) for x in (query, gradient))
    kernel, others = _as_kernel([scaled(scale), *masks], scores)
    logits = ops.apply(kernel, [ops.reshape(matmul(queries, _transposed(key)), scores), *others])
    weights = statistics.softmax(logits, [3], "empty")
    of_weights = ops.reshape(matmul(given, _transposed(value)), scores)
    mean = statistics.reduce("add", ops.multiply(weights, of_weights), [3])
    of_scores = ops.map(
        lambda w, g, m, s: w * (g - m) * s, weights, of_weights, mean, ops.scalar(scale, f32)
    )
    weights, of_scores = (ops.reshape(x, (*rows, scores[-1])) for x in (weights, of_scores))
    return [
        ops.reshape(matmul(of_scores, key), query.shape),
        matmul(_transposed(of_scores), queries),
        matmul(_transposed(weights), given),
    ]


def _transposed(x: Tensor) -> Tensor:
    return x.transpose(-1, -2)


def _as_kernel(modifiers: Sequence[ScoreModifier], scores: Shape) -> tuple[Kernel, list[Tensor]]:
    """One function of a score and of the other operands, which get the shape of the scores."""
    kernel = _composed(tuple((emit, tuple(map(ops.declared, given))) for emit, given in modifiers))
    return kernel, [x.expand(scores) for modifier in modifiers for x in modifier.operands]


@functools.lru_cache(256)
def _composed(steps: tuple[tuple[Callable[..., Value], tuple[Declared, ...]], ...]) -> Kernel:
    builder = Builder("score_modifier")
    score = builder.parameter(f32)
    for emit, declared in steps:
        score = emit(score, *map(builder.parameter, declared))
    return simplify(builder.finish([score]))
