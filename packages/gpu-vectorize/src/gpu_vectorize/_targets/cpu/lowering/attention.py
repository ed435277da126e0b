"""Lowering attention. The scores of a block of queries stay in the cache.

Many queries repay packing the keys and the values. A step of decoding has one, and reads them where
they lie, once for all the heads that share them. To give more threads work, it takes the keys in a
few chunks, each with a softmax of its own, and a map then merges those (flash decoding).
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace

from gpu_vectorize._functions.approximations.exponential import exp_above
from gpu_vectorize._functions.approximations.floats import Floats
from gpu_vectorize._ir import (
    Builder,
    Combiner,
    Copier,
    Declared,
    IndexType,
    Kernel,
    Value,
    combiner,
    f32,
    i32,
    i64,
    inline,
)
from gpu_vectorize._targets.cpu.lowering.factors import Context, as_factor
from gpu_vectorize._targets.cpu.lowering.matmul import lower_matmul
from gpu_vectorize._targets.cpu.lowering.nodes import ChunkedAttention, FusedAttention
from gpu_vectorize._targets.cpu.lowering.panels import packed, unbroadcast
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.accesses import Split, operand_views
from gpu_vectorize._tensor.ir.nodes import Attention, Iota, Map, MaskedRows, is_copy
from gpu_vectorize._tensor.ir.sizes import Size, ceildiv, is_static, same, typical
from gpu_vectorize._tensor.ir.strides import row_major
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library.arrays import statistics
from gpu_vectorize._tensor.passes.decomposition import decomposed_softmax

# A key whose logit is this far below the peak gets no weight. Its true weight, or a product with
# it, could be subnormal, and Intel's processors are twenty times slower on those.
_NEGLIGIBLE = -70.0
# One instruction, unlike `maximum`. It may lose a NaN, which reaches the sum of the weights anyway.
_PEAK = Combiner.of("peak", {"x": (f32, -math.inf)}, lambda a, b: [(a > b).select(a, b)])
_MOST_FEATURES = 512  # of a key or a value in decoding, whose code is unrolled over them
_FEWEST_CHUNKS, _MOST_CHUNKS = 12, 8  # in all, and of one head


def lower_attention(node: Attention, operands: Sequence[Tensor], context: Context) -> Tensor:
    (query, key, value, *_), processor = operands, context.processor
    if (
        query.shape[-2] == 1
        and key.shape[-2] != 1
        and all(is_static(x.shape[-1]) and x.shape[-1] <= _MOST_FEATURES for x in (key, value))
    ):
        return ops.reshape(_decoding(node, operands, processor), node.shape)
    query, key, value, *others = _with_shared_heads(operands)
    if query.shape[-2] == 1 or key.shape[-2] == 1:
        scores = lower_matmul(query, key.transpose(-1, -2), context)
        logits = ops.apply(node.modifier, [scores, *others])
        weights = decomposed_softmax(logits, (logits.ndim - 1,), node.masked_rows)
        return ops.reshape(lower_matmul(weights, value, context), node.shape)

    lowered = (
        ops.along_last_axis(query),
        packed(key.transpose(-1, -2), processor),
        packed(value, processor),
        _reach(node.modifier, others, key.shape[-2]).expand((*query.shape[:-1], 1)),
        *map(_streamed, others),
    )
    kernel = _softmax_kernel(node.modifier, _declared(others), node.masked_rows, processor.has_fma)
    result = ops.reshape(node.whole, (*query.shape[:-1], value.shape[-1]))
    fused = FusedAttention(f32, result.shape, result.strides, lowered, kernel, key.shape[-2])
    return Tensor(fused, node.shape, node.strides)


def _reach(modifier: Kernel, operands: Sequence[Tensor], keys: Size) -> Tensor:
    """For each query, how many keys there are up to the last that is not masked."""
    if (found := _visibility(modifier)) is None:
        return ops.scalar(keys, i64)
    kernel, positions = found
    is_seen = ops.apply(kernel, [ops.distinct(operands[n]) for n in positions])
    ends = ops.map(lambda is_seen, key: is_seen.select(key + 1, 0), is_seen, ops.iota(keys, i32))
    return ops.cast(statistics.reduce("maximum", ends, [ends.ndim - 1]), i64)


@functools.lru_cache(256)
def _visibility(modifier: Kernel) -> tuple[Kernel, list[int]] | None:
    """For a modifier that ends by selecting minus infinity, whatever the score: when it does not.

    That is a kernel of the modifier's other operands at some positions.
    """
    definitions = {op.results[0]: op for op in modifier.ops if op.results}
    score, *others = modifier.arguments
    conditions, logit = [], modifier.results[0]
    while (op := definitions.get(logit)) and op.opcode == "select":
        condition, logit, hidden = op.operands
        if hidden.constant != -math.inf:
            break
        conditions.append(condition)
    needed, steps = set(conditions), []
    for op in reversed(modifier.ops):
        if not needed.isdisjoint(op.results):
            needed.update(op.operands)
            steps.append(op)
    positions = [n for n, x in enumerate(others) if x in needed]
    if score in needed or not positions or any(op.blocks for op in steps):
        return None
    copier = Copier(b := Builder("visibility"))
    copier.copies = {others[n]: b.parameter(others[n].declared) for n in positions}
    for op in reversed(steps):
        operands = [copier.copies[x] for x in op.operands]
        copier.copies.update(zip(op.results, copier.op(op, operands), strict=True))
    return b.finish(
        [functools.reduce(operator.and_, [copier.copies[x] for x in conditions])]
    ), positions


def _with_shared_heads(operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """Where keys and values are copies that repeat each head, an axis broadcasts the originals."""
    query, key, value, *others = operands
    key, value = _uncopied(key), _uncopied(value)
    operands = query, key, value, *others
    split = operand_views(key) if is_copy(key.node) else None
    if not isinstance(split, Split) or split.loop >= key.ndim - 2:
        return operands
    sizes = key.shape[split.loop] // split.factor, split.factor
    return _with_shared_heads([x.split_axis(split.loop, *sizes) for x in operands])


def _uncopied(x: Tensor) -> Tensor:
    """The original of a copy, if its features are neighbours too."""
    views = operand_views(x) if is_copy(x.node) else None
    if not isinstance(views, list):
        return x
    original = _uncopied(views[0])
    return original if same(original.strides[-1], 1) else x


def _decoding(node: Attention, operands: Sequence[Tensor], processor: Processor) -> Tensor:
    query, key, value, *others = operands
    query, key = _with_scale_moved(query, key)
    key, value = (_unwidened(x, processor) for x in (key, value))
    query, key, value, *others = _with_shared_heads([query, key, value, *others])
    key, value = _in_rows(key), _in_rows(value)
    if key.ndim > 2 and all(same(x.strides[-3], 0) for x in (key, value)):
        query, *others = (x.squeeze(x.ndim - 2) for x in (query, *others))
        key, value = (x.select(x.ndim - 3, 0) for x in (key, value))
    *batch, rows, _ = query.shape
    chunks = min(ceildiv(_FEWEST_CHUNKS, typical(math.prod(batch))), _MOST_CHUNKS)
    size = value.shape[-1]
    shape = *batch, chunks, rows, size + 2
    lowered = ops.along_last_axis(query), key, value, *map(_streamed, others)
    kernel = _chunk_kernel(node.modifier, _declared(others), processor.has_fma)
    parts = ChunkedAttention(f32, shape, row_major(shape), lowered, kernel).whole

    each = [parts.select(len(batch), n) for n in range(chunks)]
    sums, peaks, totals = (
        [x.slice(x.ndim - 1, start, stop) for x in each]
        for start, stop in ((0, size), (size, size + 1), (size + 1, None))
    )
    merge = _merging_kernel(chunks, node.masked_rows, processor.has_fma)
    return ops.apply(merge, [*sums, *peaks, *totals], row_major(sums[0].shape))


def _with_scale_moved(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """torch's exporter scales the keys, which would copy them all in each step."""
    node = key.node
    if not (isinstance(node, Map) and isinstance(views := operand_views(key), list)):
        return query, key
    steps = [x for x in node.kernel.ops if x.opcode != "const"]
    if [(x.opcode, len(set(x.operands))) for x in steps] != [("mul", 2)]:
        return query, key
    unscaled = [x for x in views if not all(same(stride, 0) for stride in x.strides)]
    if len(unscaled) != 1:
        return query, key
    factors = [query if x is unscaled[0] else ops.distinct(x) for x in views]
    return ops.apply(node.kernel, factors), unscaled[0]


def _unwidened(x: Tensor, processor: Processor) -> Tensor:
    """A cache of 16 bits is widened as it is read."""
    narrow = as_factor(x, -1, processor)
    return narrow.values if narrow and narrow.values.type.is_narrow_float else x


def _in_rows(x: Tensor) -> Tensor:
    """In memory, with a fixed number of contiguous features."""
    distinct = ops.along_last_axis(unbroadcast(x))
    return replace(distinct, shape=(*distinct.shape[:-1], int(x.shape[-1]))).expand(x.shape)


def _declared(operands: Sequence[Tensor]) -> tuple[Declared, ...]:
    return tuple(IndexType(x.type) if isinstance(x.node, Iota) else x.type for x in operands)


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
    weight, peak, total = _exponentials(b, modifier, declared, has_fma)
    weight = weight * peak.eq(-math.inf).select(_of_masked_row(masked_rows), 1 / total)
    return b.finish([weight.ne(weight).select(0, weight) if masked_rows == "all" else weight])


@functools.lru_cache(256)
def _chunk_kernel(modifier: Kernel, declared: tuple[Declared, ...], has_fma: bool) -> Kernel:
    b = Builder("attention")
    return b.finish(_exponentials(b, modifier, declared, has_fma))


def _exponentials(
    b: Builder, modifier: Kernel, declared: tuple[Declared, ...], has_fma: bool
) -> list[Value]:
    """A key's weight before it is normalised, the peak of the logits, and the weights' total."""
    (logit,) = inline(b, modifier, list(map(b.parameter, (f32, *declared))))
    (peak,) = b.reduce(_PEAK, logit)
    weight = _below(peak, logit, has_fma)
    return [weight, peak, *b.reduce(combiner("add", f32), weight)]


def _below(peak: Value, logit: Value, has_fma: bool) -> Value:
    difference = logit - peak.eq(-math.inf).select(0, peak)
    return exp_above(Floats(peak.builder, f32, has_fma), difference, _NEGLIGIBLE)


def _of_masked_row(masked_rows: MaskedRows) -> float:
    return math.nan if masked_rows == "none" else 0


@functools.cache
def _merging_kernel(chunks: int, masked_rows: MaskedRows, has_fma: bool) -> Kernel:
    """It takes each chunk's weighted sum, then each peak, and then each total."""
    b = Builder("merge")
    sums, peaks, totals = ([b.parameter(f32) for _ in range(chunks)] for _ in range(3))
    peaks = [total.eq(0).select(-math.inf, x) for x, total in zip(peaks, totals, strict=True)]
    peak = functools.reduce(lambda x, y: (x > y).select(x, y), peaks)
    shares = [_below(peak, x, has_fma) for x in peaks]
    result, total = (
        functools.reduce(operator.add, map(operator.mul, parts, shares)) for parts in (sums, totals)
    )
    result = result * total.eq(0).select(_of_masked_row(masked_rows), 1 / total)
    return b.finish([total.ne(total).select(0, result) if masked_rows == "all" else result])
