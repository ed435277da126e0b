"""Attention in float32, for the CPU. The scores of a block of queries stay in the cache."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from gpu_vectorize._functions.approximations.exponential import exp_above
from gpu_vectorize._functions.approximations.floats import Floats
from gpu_vectorize._functions.primitives import tanh
from gpu_vectorize._ir import (
    Builder,
    Combiner,
    Declared,
    IndexType,
    Kernel,
    Value,
    combiner,
    f32,
    i32,
)
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.nodes import Attend, Iota
from gpu_vectorize._tensor.ir.strides import ShapeError, broadcast_shapes, dense_strides
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library import statistics
from gpu_vectorize._tensor.library.contraction import FEW_ROWS, along_depth, matmul, packed

# Which rows of weights become zeros, and not NaNs: those with no key to attend to, or all.
MaskedRows: TypeAlias = Literal["none", "empty", "all"]

# A key whose logit is this far below the peak gets no weight. Its true weight, or a product with
# it, could be subnormal, and Intel's processors are twenty times slower on those.
_NEGLIGIBLE = -70.0
# One instruction, unlike `maximum`. It may lose a NaN, which reaches the sum of the weights anyway.
_PEAK = Combiner.of("peak", {"x": (f32, -math.inf)}, lambda a, b: [(a > b).select(a, b)])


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


def filled(mask: Tensor, filler: Tensor, *, where: bool) -> ScoreModifier:
    """Put `filler` in the place of the scores whose mask is `where`."""
    return ScoreModifier(_filled_where_true if where else _filled_where_false, [mask, filler])


def causal(queries: int, keys: int, past: int = 0) -> ScoreModifier:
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


def _filled_where_true(score: Value, mask: Value, filler: Value) -> Value:
    return mask.select(filler.cast(f32), score)


def _filled_where_false(score: Value, mask: Value, filler: Value) -> Value:
    return mask.select(score, filler.cast(f32))


def _causal(score: Value, lead: Value) -> Value:
    return (lead >= 0).select(score, -math.inf)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    modifiers: Sequence[ScoreModifier],
    processor: Processor,
    masked_rows: MaskedRows = "empty",
) -> Tensor:
    """`softmax(modifiers(query @ key.T)) @ value`, as float32. Leading axes broadcast.

    There is at least one edit, and its operands broadcast to the scores.
    """
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ShapeError(f"the shapes {query.shape}, {key.shape} and {value.shape} do not attend")
    batch = broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    (queries, depth), keys = query.shape[-2:], key.shape[-2]
    shape = (*batch, queries, keys)
    if queries <= FEW_ROWS or keys == 1:
        logits = matmul(query, key.transpose(-1, -2), processor)
        for emit, given in modifiers:
            logits = ops.map(emit, logits, *(x.expand(shape) for x in given))
        softmax = statistics.safe_softmax if masked_rows == "empty" else statistics.softmax
        weights = softmax(logits, [logits.ndim - 1])
        return matmul(
            ops.map(_unless_nan, weights) if masked_rows == "all" else weights, value, processor
        )

    operands = (
        along_depth(ops.cast(query, f32)).expand((*batch, queries, depth)),
        packed(ops.cast(key, f32).transpose(-1, -2).expand((*batch, depth, keys)), processor),
        packed(ops.cast(value, f32).expand((*batch, *value.shape[-2:])), processor),
        *(_streamed(x).expand(shape) for edit in modifiers for x in edit.operands),
    )
    steps = tuple((emit, tuple(map(_declared, given))) for emit, given in modifiers)
    result = (*batch, queries, value.shape[-1])
    # The heads of one query are neighbours, as the product that follows wants them.
    order = (0, len(batch), *range(1, len(batch)), len(batch) + 1) if batch else (0, 1)
    kernel = _softmax_kernel(steps, masked_rows, processor.has_fma)
    return Attend(f32, result, dense_strides(result, order), operands, kernel).whole


def _streamed(x: Tensor) -> Tensor:
    """The same elements in a form that a vector of neighbouring keys can read at once."""
    is_ready = isinstance(x.node, Iota) or not x.shape or x.strides[-1] == 0
    return x if is_ready else along_depth(x)


def _declared(x: Tensor) -> Declared:
    return IndexType(x.type) if isinstance(x.node, Iota) else x.type


def _unless_nan(x: Value) -> Value:
    return x.ne(x).select(0, x)


@functools.cache
def _softmax_kernel(
    modifiers: tuple[tuple[Callable[..., Value], tuple[Declared, ...]], ...],
    masked_rows: MaskedRows,
    has_fma: bool,
) -> Kernel:
    b = Builder("attention")
    logit = b.parameter(f32)
    for emit, declared in modifiers:
        logit = emit(logit, *map(b.parameter, declared))
    (peak,) = b.reduce(_PEAK, logit)
    is_empty = peak.eq(-math.inf)
    weight = exp_above(Floats(b, f32, has_fma), logit - is_empty.select(0, peak), _NEGLIGIBLE)
    (total,) = b.reduce(combiner("add", f32), weight)
    weight = weight * is_empty.select(math.nan if masked_rows == "none" else 0, 1 / total)
    return b.finish([_unless_nan(weight) if masked_rows == "all" else weight])
