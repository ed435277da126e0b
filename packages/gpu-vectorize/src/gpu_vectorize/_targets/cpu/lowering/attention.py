"""Lowering attention. The scores of a block of queries stay in the cache."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from gpu_vectorize._functions.approximations.exponential import exp_above
from gpu_vectorize._functions.approximations.floats import Floats
from gpu_vectorize._ir import Builder, Combiner, Declared, IndexType, Kernel, combiner, f32, inline
from gpu_vectorize._targets.cpu.lowering.factors import Context
from gpu_vectorize._targets.cpu.lowering.matmul import lower_matmul
from gpu_vectorize._targets.cpu.lowering.nodes import FusedAttention
from gpu_vectorize._targets.cpu.lowering.panels import packed
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.nodes import Attention, Iota, MaskedRows
from gpu_vectorize._tensor.ir.strides import row_major
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.passes.decomposition import decomposed_softmax

# A key whose logit is this far below the peak gets no weight. Its true weight, or a product with
# it, could be subnormal, and Intel's processors are twenty times slower on those.
_NEGLIGIBLE = -70.0
# One instruction, unlike `maximum`. It may lose a NaN, which reaches the sum of the weights anyway.
_PEAK = Combiner.of("peak", {"x": (f32, -math.inf)}, lambda a, b: [(a > b).select(a, b)])


def lower_attention(node: Attention, operands: Sequence[Tensor], context: Context) -> Tensor:
    (query, key, value, *others), processor = operands, context.processor
    if query.shape[-2] == 1 or key.shape[-2] == 1:
        scores = lower_matmul(query, key.transpose(-1, -2), context)
        logits = ops.apply(node.modifier, [scores, *others])
        weights = decomposed_softmax(logits, (logits.ndim - 1,), node.masked_rows)
        return lower_matmul(weights, value, context)

    lowered = (
        ops.along_last_axis(query),
        packed(key.transpose(-1, -2), processor),
        packed(value, processor),
        *map(_streamed, others),
    )
    declared = tuple(IndexType(x.type) if isinstance(x.node, Iota) else x.type for x in others)
    kernel = _softmax_kernel(node.modifier, declared, node.masked_rows, processor.has_fma)
    return FusedAttention(f32, node.shape, node.strides, lowered, kernel, key.shape[-2]).whole


def _streamed(x: Tensor) -> Tensor:
    """The same elements in a form that a vector of neighbouring keys can read at once."""
    if isinstance(x.node, Iota) or x.strides[-1] in (0, 1):
        return x
    distinct = ops.distinct(x)
    return ops.copy(distinct, row_major(distinct.shape)).expand(x.shape)


@functools.lru_cache(256)
def _softmax_kernel(
    modifier: Kernel, declared: tuple[Declared, ...], masked_rows: MaskedRows, has_fma: bool
) -> Kernel:
    b = Builder("attention")
    (logit,) = inline(b, modifier, list(map(b.parameter, (f32, *declared))))
    (peak,) = b.reduce(_PEAK, logit)
    is_empty = peak.eq(-math.inf)
    weight = exp_above(Floats(b, f32, has_fma), logit - is_empty.select(0, peak), _NEGLIGIBLE)
    (total,) = b.reduce(combiner("add", f32), weight)
    weight = weight * is_empty.select(math.nan if masked_rows == "none" else 0, 1 / total)
    return b.finish([weight.ne(weight).select(0, weight) if masked_rows == "all" else weight])
