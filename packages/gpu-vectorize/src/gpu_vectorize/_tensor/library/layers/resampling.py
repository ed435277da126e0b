"""Resampling, one axis at a time. The places and weights of the samples are small tensors."""

from __future__ import annotations

import math

from gpu_vectorize._functions import op
from gpu_vectorize._ir import Value, f64, i64
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.interpreter import Interpreter
from gpu_vectorize._tensor.ir.sizes import Size, is_static
from gpu_vectorize._tensor.ir.tensor import Tensor, replaced
from gpu_vectorize._tensor.library.arrays import indexing, statistics
from gpu_vectorize._tensor.library.layers import normalization, sampling

_MOST_UNROLLED_TAPS = 4


def repeated(x: Tensor, axis: int, times: int) -> Tensor:
    """With each element so many times in a row."""
    length = x.shape[axis]
    copies = x.unsqueeze(axis + 1).expand(replaced(x.shape, axis, length, times))
    return ops.reshape(copies, replaced(x.shape, axis, length * times))


def kernel_taps(
    places: Tensor, length: Tensor, mode: str, stretch: float, a: float, excludes_outside: bool
) -> tuple[Tensor, Tensor]:
    """The old elements around each place, and their weights, with a row for each tap.

    A `stretch` under 1 adds some. The `mode` is `linear`, or `cubic` with the coefficient `a`.
    """
    reach = math.ceil({"linear": 1, "cubic": 2}[mode] / stretch)
    offsets = ops.cast(ops.iota(2 * reach), f64).unsqueeze(1)
    wide = ops.cast(places, f64)
    taps = ops.map(lambda at, n, first: op("floor", at) + n + first, wide, offsets, 1 - reach)
    weights = ops.map(_weight, taps, wide, ops.scalar(stretch, f64), mode, a)
    if excludes_outside:
        weights = ops.map(
            lambda w, at, n: ((at >= 0) & (at < n.cast(f64))).select(w, 0), weights, taps, length
        )
    totals = statistics.reduce("add", weights, [0])
    return taps, ops.map(lambda w, total: w / total.eq(0).select(1, total), weights, totals)


def _weight(tap: Value, place: Value, stretch: Value, mode: str, a: float) -> Value:
    d = abs(tap - place) * stretch
    return op("maximum", 1 - d, 0) if mode == "linear" else sampling.cubic_weight(d, a)


def sampled(x: Tensor, axis: int, places: Tensor) -> Tensor:
    """The elements at some whole places along an axis, or at its nearest end."""
    indices = _clamped(places, x.shape[axis])
    known = Interpreter().evaluate(indices) if is_static(x.shape[axis]) else None
    return (
        indexing.gather_along(x, axis, indices) if known is None else indexing.take(x, axis, known)
    )


def weighted(x: Tensor, axis: int, taps: Tensor, weights: Tensor) -> Tensor:
    """An axis resampled by what `kernel_taps` gives."""
    if taps.shape[0] > _MOST_UNROLLED_TAPS:
        terms = ops.multiply(sampled(x, axis, taps), along(weights, axis, x.ndim + 1))
        return statistics.reduce("add", terms, [axis]).squeeze(axis)
    total = None
    for n in range(taps.shape[0]):
        factor = along(weights.select(0, n), axis, x.ndim)
        total = normalization.affine(sampled(x, axis, taps.select(0, n)), factor, total)
    assert total is not None
    return total


def along(table: Tensor, axis: int, ndim: int) -> Tensor:
    """A table shaped to broadcast from `axis` on."""
    return ops.reshape(table, (*table.shape, *[1] * (ndim - axis - table.ndim)))


def _clamped(places: Tensor, length: Size) -> Tensor:
    last = ops.scalar(length - 1, i64)
    return ops.map(lambda at, n: op("maximum", op("minimum", at.cast(i64), n), 0), places, last)
