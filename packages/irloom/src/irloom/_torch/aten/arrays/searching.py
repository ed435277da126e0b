"""Ops that look values up: bags of embeddings, sorted edges, sets and bins."""

from __future__ import annotations

from gpu_vectorize._internal import Tensor, Value, indexing, ir, ops, searching, statistics
from irloom._torch.aten import dtypes
from irloom._torch.aten.dtypes import Unsupported, widened
from irloom._torch.aten.table import lowers

_BAD_ROW = ir.Failure(RuntimeError, "an index of a bag is out of range")
_BAG_MODES = "sum", "mean", "max"
_LARGEST_SET = 64  # each element is compared with all of it


@lowers("_embedding_bag _embedding_bag_forward_only", alone=True, cpu_only=True)
def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    mode: int,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int,
) -> tuple[Tensor, None, None, None]:
    """A `padding_idx` of -1 is none. The other results are for torch's own backward kernel."""
    count, bounds = ops.scalar(indices.size, ir.i64), ops.cast(offsets, ir.i64)
    if indices.ndim != 1 or offsets.size == include_last_offset:
        raise Unsupported("its indices are not one list of bags")
    if not include_last_offset:
        bounds = ops.concat([bounds, count.unsqueeze(0)], 0)
    starts, ends = bounds.slice(0, 0, -1), bounds.slice(0, 1, None)
    ends = ops.map(_checked_end, starts, ends, ops.iota(starts.size), count)
    starts = ops.map(lambda start: (start < 0).select(0, start), starts)
    rows = indexing.checked(indices, weight.shape[0], _BAD_ROW)
    if padding_idx >= 0:
        padding = ops.scalar(padding_idx, ir.i64)
        rows = ops.map(lambda row, left_out: row.eq(left_out).select(-1, row), rows, padding)
    bags = searching.reduce_bags(_BAG_MODES[mode], weight, rows, starts, ends, per_sample_weights)
    return ops.cast(bags, weight.type), None, None, None


@lowers("embedding_bag embedding_bag.padding_idx", alone=True, cpu_only=True)
def _public_embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    mode: int,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
) -> tuple[Tensor, None, None, None]:
    """Here a negative `padding_idx` counts from the end."""
    padding = -1 if padding_idx is None else padding_idx % weight.shape[0]
    operands = weight, indices, offsets
    return _embedding_bag(*operands, mode, per_sample_weights, include_last_offset, padding)


def _checked_end(start: Value, end: Value, bag: Value, count: Value) -> Value:
    fits = (start <= end) & (end <= count) & ((bag > 0) | start.eq(0))
    start.builder.check(fits, RuntimeError, "offsets must ascend from 0, and stay in the indices")
    return fits.select(end, 0)  # a target may put the check off


@lowers("searchsorted.Tensor", cpu_only=True)
def _searchsorted(
    sorted_sequence: Tensor,
    self: Tensor,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    edges = sorted_sequence
    if sorter:
        failure = ir.Failure(RuntimeError, "sorter index out of range")
        order = indexing.checked(sorter, edges.shape[-1], failure)
        edges = indexing.gather(edges, {edges.ndim - 1: order})
    type_ = dtypes.result_type([edges, self])
    x = widened(ops.cast(self, type_))
    found = searching.search_sorted(ops.cast(edges, type_), x, right=right or side == "right")
    return ops.cast(ops.reshape(found, x.shape), ir.i32 if out_int32 else ir.i64)


@lowers("bucketize.Tensor", cpu_only=True)
def _bucketize(x: Tensor, boundaries: Tensor, out_int32: bool, right: bool) -> Tensor:
    return _searchsorted(boundaries, x, out_int32, right)


@lowers("isin.Tensor_Tensor")
def _isin(elements: Tensor, test_elements: Tensor, invert: bool) -> Tensor:
    if test_elements.size > _LARGEST_SET:
        raise Unsupported("torch sorts so large a set")
    type_ = dtypes.result_type([elements, test_elements])
    pair = elements.unsqueeze(-1), ops.reshape(test_elements, (test_elements.size,))
    hits = ops.map(lambda a, b: a.eq(b).cast(ir.i32), *(widened(ops.cast(x, type_)) for x in pair))
    found = statistics.reduce("maximum", hits, [elements.ndim]).squeeze(elements.ndim)
    return ops.map(lambda hit, miss: hit.ne(miss), found, int(invert))


@lowers("histc")
def _histc(x: Tensor, bins: int, min: float, max: float) -> Tensor:
    """A mixture of experts counts the tokens of each in this way."""
    if not min < max or x.type not in (ir.f32, ir.f64):
        raise Unsupported("its range depends on data, or its bins on rounding")
    numbers = (ops.scalar(n, x.type) for n in (min, max, bins))
    places = ops.map(_bin, ops.reshape(x, (x.size,)), *numbers)
    counts, ones = ops.full((bins + 1,), 0, x.type), ops.full(places.shape, 1, x.type)
    return indexing.scatter(counts, 0, places, ones, "add").slice(0, 0, bins)


def _bin(x: Value, low: Value, high: Value, bins: Value) -> Value:
    """What lies outside the range goes to one more bin."""
    place = (x - low) * bins / (high - low)
    return (
        ((x >= low) & (x <= high)).select((place < bins).select(place, bins - 1), bins).cast(ir.i64)
    )
