"""Reading and writing through indices. Every index is checked."""

from __future__ import annotations

import math

import numpy as np

from gpu_vectorize._internal import ShapeError, Size, Tensor, indexing, ir, op, ops, replaced, sizes
from onnx_analysis.runtime._import.ops.table import lowers, require_alike
from onnx_analysis.runtime._import.values import Array, Term, Unsupported

_COMBINATIONS = {"none": None, "add": "add", "mul": "mul", "min": "minimum", "max": "maximum"}


def _checked(indices: Tensor, size: Size, source: Term, *, wraps: bool = True) -> Tensor:
    where = f"in {source.name!r}" if source.name else "that the model computes"
    failure = ir.Failure(IndexError, f"an index {where} is out of range")
    if not (size or indices.size):
        return ops.cast(indices, ir.i64)
    return indexing.checked(indices, size, failure, wraps=wraps)


def _in_range(indices: Array, size: int) -> Array:
    if (outside := indices[(indices < -size) | (indices >= size)]).size:
        raise ShapeError(f"the index {outside[0]} is out of range for an axis of {size}")
    return np.where(indices < 0, indices + size, indices)


@lowers("Gather")
def gather(x: Tensor, indices: Term, *, axis: int = 0) -> Tensor:
    axis = x.axis(axis)
    known, size = indices.array, x.shape[axis]
    if known is not None and known.size == 1:
        return ops.reshape(x.select(axis, known.item()), replaced(x.shape, axis, *known.shape))
    if known is None or known.dtype == object or not sizes.is_static(size):
        return indexing.gather_along(x, axis, _checked(indices.tensor, size, indices))
    return indexing.take(x, axis, _in_range(known, size))


@lowers("GatherElements")
def _gather_elements(x: Tensor, indices: Term, *, axis: int = 0) -> Tensor:
    axis, shape = x.axis(axis), indices.shape
    for other, (size, wanted) in enumerate(zip(x.shape, shape, strict=True)):
        if other != axis:
            if wanted > size:
                raise ShapeError(f"indices of shape {shape} do not fit {x.shape}")
            x = x.slice(other, 0, wanted)
    return indexing.gather(x, {axis: _checked(indices.tensor, x.shape[axis], indices)})


def _coordinates(x: Tensor, indices: Term, first: int) -> list[Tensor]:
    """The last axis of `indices` taken apart, with each checked against an axis from `first` on."""
    given = indices.tensor
    return [
        _checked(given.select(given.ndim - 1, n), x.shape[first + n], indices)
        for n in range(given.shape[-1])
    ]


@lowers("GatherND")
def _gather_nd(x: Tensor, indices: Term, *, batch_dims: int = 0) -> Tensor:
    *outer, depth = indices.shape
    batch, picks, rest = outer[:batch_dims], outer[batch_dims:], x.shape[batch_dims + depth :]
    spread = x
    for _ in picks:
        spread = spread.unsqueeze(batch_dims + depth)
    shape = (*batch, *[1] * depth, *picks, *[1] * len(rest))
    places = [ops.reshape(each, shape) for each in _coordinates(x, indices, batch_dims)]
    result = indexing.gather(spread, dict(enumerate(places, batch_dims)))
    return result.squeeze(*range(batch_dims, batch_dims + depth))


def _scattered(x: Tensor, axis: int, places: Tensor, updates: Tensor, reduction: str) -> Tensor:
    require_alike(x, updates)
    if reduction not in _COMBINATIONS:
        raise Unsupported(f"there is no kernel for the reduction {reduction!r}")
    return (
        indexing.scatter(x, axis, places, updates, _COMBINATIONS[reduction]) if updates.size else x
    )


@lowers("Scatter ScatterElements")
def _scatter_elements(
    x: Tensor, indices: Term, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    if indices.shape != updates.shape or updates.ndim != x.ndim:
        raise ShapeError(f"indices of shape {indices.shape} do not fit the updates")
    places = _checked(indices.tensor, x.shape[x.axis(axis)], indices)
    return _scattered(x, x.axis(axis), places, updates, reduction)


@lowers("ScatterND")
def _scatter_nd(x: Tensor, indices: Term, updates: Tensor, *, reduction: str = "none") -> Tensor:
    *outer, depth = indices.shape
    if updates.shape != (*outer, *x.shape[depth:]):
        raise ShapeError(f"updates of shape {updates.shape} do not fit the indices")
    place = ops.full(tuple(outer), 0, ir.i64)
    for size, coordinate in zip(x.shape, _coordinates(x, indices, 0), strict=False):
        place = ops.map(lambda p, n, i: p * n + i, place, ops.scalar(size, ir.i64), coordinate)
    width, count = math.prod(x.shape[depth:]), math.prod(outer)
    rows = ops.reshape(x, (math.prod(x.shape[:depth]), width))
    places, updates = ops.reshape(place, (count, 1)), ops.reshape(updates, (count, width))
    return ops.reshape(_scattered(rows, 0, places, updates, reduction), x.shape)


@lowers("TensorScatter")
def _tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Term | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis, ones = cache.axis(axis), (1,) * cache.ndim
    length, count = cache.shape[axis], update.shape[axis]
    fits = replaced(cache.shape, axis, count) == update.shape and count <= length
    if not (axis and fits and mode in ("linear", "circular")):
        raise ShapeError(
            f"the update does not fit the cache along axis {axis} in the mode {mode!r}"
        )
    places = ops.index_along(axis, replaced(ones, axis, count))
    if starts and update.size:
        first = ops.reshape(starts.tensor, (cache.shape[0], *ones[1:]))
        places = ops.map(_written_place, first, places, ops.scalar(length, ir.i64), mode)
        places = _checked(places, length, starts, wraps=False)
    return _scattered(cache, axis, places, update, "none")


def _written_place(first: ir.Value, number: ir.Value, length: ir.Value, mode: str) -> ir.Value:
    return op("rem", first + number, length) if mode == "circular" else first + number


@lowers("ReverseSequence")
def _reverse_sequence(
    x: Tensor, lengths: Term, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    if {batch_axis, time_axis} != {0, 1}:
        raise ShapeError("its batch and its time are not the first two axes")
    ones, steps = (1,) * x.ndim, x.shape[time_axis]
    ends = ops.reshape(lengths.tensor, replaced(ones, batch_axis, x.shape[batch_axis]))
    ends = _checked(ends, steps + 1, lengths, wraps=False)
    times = ops.index_along(time_axis, replaced(ones, time_axis, steps))
    places = ops.map(lambda t, end: (t < end).select(end - 1 - t, t), times, ends)
    return indexing.gather(x, {time_axis: places}) if x.size else x


@lowers("OneHot", since=11)
def _one_hot(indices: Tensor, depth: float, values: Tensor, *, axis: int = -1) -> Tensor:
    axis, size = indices.axis(axis, extra=1), int(depth)
    if size < 1:
        raise ShapeError(f"the depth {size} is not positive")
    wanted = ops.cast(indices, ir.i64).unsqueeze(axis)
    numbers = ops.index_along(axis, replaced(wanted.shape, axis, size))
    is_hot = ops.map(
        lambda i, at, n: i.eq(at) | (i + n).eq(at), wanted, numbers, ops.scalar(size, ir.i64)
    )
    off, on = (ops.widened(values).select(0, n) for n in range(2))
    return ops.cast(ops.map(lambda hot, a, b: hot.select(a, b), is_hot, on, off), values.type)
