"""Order statistics, and the reductions that skip NaN. With nothing left, they give NaN."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpu_vectorize._python.library.prelude.ordering import select
from gpu_vectorize._python.library.prelude.table import (
    along,
    copy_of,
    implements,
    inexact,
    require_real,
)


def _replaced(a: Any, filler: Any) -> Any:
    """An array with a filler in place of each NaN."""
    array = np.asarray(a)
    return np.where(np.isnan(array), filler, array) if array.dtype.kind in "fc" else array


@implements(np.nansum)
def _nansum(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
    return np.sum(_replaced(a, 0), axis, dtype=dtype, keepdims=keepdims)


@implements(np.nanprod)
def _nanprod(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Any:
    return np.prod(_replaced(a, 1), axis, dtype=dtype, keepdims=keepdims)


@implements(np.nancumsum)
def _nancumsum(a: Any, axis: Any = None) -> Any:
    return np.cumsum(_replaced(a, 0), axis)


@implements(np.nancumprod)
def _nancumprod(a: Any, axis: Any = None) -> Any:
    return np.cumprod(_replaced(a, 1), axis)


def _mean_of_known(values: Any, known: Any, lost: Any = 0) -> Any:
    total = np.sum(np.where(known, values, 0), dtype=np.result_type(values, np.float64))
    count = np.count_nonzero(known) - lost
    return (total / count if count > 0 else total * math.nan).astype(values.dtype)


def _nanmean_of(vector: Any) -> Any:
    return _mean_of_known(inexact(vector), ~np.isnan(vector))


def _nanvar_of(vector: Any, ddof: Any) -> Any:
    return _mean_of_known(np.abs(vector - _nanmean_of(vector)) ** 2, ~np.isnan(vector), ddof)


@implements(np.nanmean)
def _nanmean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return along(_nanmean_of, a, axis, keepdims)


@implements(np.nanvar)
def _nanvar(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    return along(_nanvar_of, a, axis, keepdims, ddof)


@implements(np.nanstd)
def _nanstd(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    return np.sqrt(along(_nanvar_of, a, axis, keepdims, ddof))


def _extreme_of(vector: Any, choose: Any) -> Any:
    if len(vector) == 0:
        raise ValueError("an empty array has no minimum or maximum")
    best = vector[0]
    for item in vector:
        best = choose(best, item)
    return best


@implements(np.nanmin)
def _nanmin(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return along(_extreme_of, a, axis, keepdims, np.fmin)


@implements(np.nanmax)
def _nanmax(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return along(_extreme_of, a, axis, keepdims, np.fmax)


def _position_of(vector: Any, find: Any, filler: float) -> Any:
    if np.isnan(vector).all():
        raise ValueError("All-NaN slice encountered")
    return find(_replaced(vector, filler))


@implements(np.nanargmin)
def _nanargmin(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return along(_position_of, a, axis, keepdims, np.argmin, math.inf, order="C")


@implements(np.nanargmax)
def _nanargmax(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return along(_position_of, a, axis, keepdims, np.argmax, -math.inf, order="C")


def _known(vector: Any, skips_nan: bool) -> Any:
    """A copy without the NaNs. Unless it `skips_nan`, one of them leaves nothing."""
    items, count = copy_of(vector, np.result_type(vector, 1.0)), 0
    for item in items:
        items[count] = item
        count += int(item == item)
    return items[: count if skips_nan or count == len(items) else 0]


def _neighbours(items: Any, rank: Any) -> Any:
    """The item of this rank, and the next one if there is any."""
    item = select(items, rank)
    return item, items[rank + 1 :].min() if rank + 1 < len(items) else item


def _median_of(vector: Any, skips_nan: bool) -> Any:
    items = _known(vector, skips_nan)
    if len(items) == 0:
        return items.dtype.type(math.nan)
    low, high = _neighbours(items, (len(items) - 1) // 2)
    return low if len(items) % 2 else (low + high) / 2


@implements(np.median)
def _median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return along(_median_of, a, axis, keepdims, False)


@implements(np.nanmedian)
def _nanmedian(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return along(_median_of, a, axis, keepdims, True)


def _quantile_of(vector: Any, q: Any, skips_nan: bool) -> Any:
    """Linear interpolation between the two nearest ranks."""
    items = _known(vector, skips_nan)
    if len(items) == 0:
        return items.dtype.type(math.nan) * q
    rank = int(position := (len(items) - 1) * float(q))
    low, high = _neighbours(items, rank)
    part = np.result_type(items, q).type(position - rank)
    return low + (high - low) * part if part < 0.5 else high - (high - low) * (1 - part)


def _quantiles(a: Any, q: Any, axis: Any, keepdims: bool, skips_nan: bool) -> Any:
    require_real(a)
    if not np.all((np.asarray(q) >= 0) & (np.asarray(q) <= 1)):
        raise ValueError("a quantile must be from 0 to 1, and a percentile from 0 to 100")
    if np.ndim(q) == 0:
        return along(_quantile_of, a, axis, keepdims, q, skips_nan, order="C")
    return np.stack(
        [along(_quantile_of, a, axis, keepdims, each, skips_nan, order="C") for each in q]
    )


def _fraction(percent: Any) -> Any:
    return np.asarray(percent) / 100 if np.ndim(percent) else percent / 100


@implements(np.quantile)
def _quantile(a: Any, q: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _quantiles(a, np.asarray(q) if np.ndim(q) else q, axis, keepdims, False)


@implements(np.nanquantile)
def _nanquantile(a: Any, q: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _quantiles(a, np.asarray(q) if np.ndim(q) else q, axis, keepdims, True)


@implements(np.percentile)
def _percentile(a: Any, q: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _quantiles(a, _fraction(q), axis, keepdims, False)


@implements(np.nanpercentile)
def _nanpercentile(a: Any, q: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _quantiles(a, _fraction(q), axis, keepdims, True)


@implements(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@implements(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None) -> Any:
    if weights is None:
        return np.mean(a, axis)
    values, shares = np.asarray(a), np.asarray(weights)
    if shares.shape != values.shape and axis is None:
        raise TypeError("axis must be given if the weights have another shape than the array")
    if shares.shape != values.shape and shares.shape != (np.size(values, axis),):
        raise ValueError("the weights must have the shape of the array, or its length along axis")
    if shares.ndim < values.ndim:
        values, axis = np.moveaxis(values, axis, -1), -1
    shares = np.asarray(shares, np.result_type(inexact(values), shares))
    whole = np.sum(np.broadcast_to(shares, values.shape), axis)
    if np.any(whole == 0):
        raise ZeroDivisionError("the weights sum to zero")
    return np.sum(inexact(values) * shares, axis) / whole


@implements(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    require_real(0 if weights is None else weights)
    bins = np.asarray(x)
    if bins.ndim != 1:
        raise ValueError("bincount needs a vector")
    if len(bins) and bins.min() < 0:
        raise ValueError("bincount takes no negative numbers")
    if weights is not None and np.shape(weights) != bins.shape:
        raise ValueError("the weights and the list of bincount differ in length")
    if minlength < 0:
        raise ValueError("minlength may not be negative")
    size = max(int(np.int64(bins.max())) + 1 if len(bins) else 0, minlength)
    counts = np.zeros(size, np.int64 if weights is None else np.float64)
    for i, each in enumerate(bins):
        counts[int(each) if bins.dtype.kind == "b" else each] += (
            1 if weights is None else weights[i]
        )
    return counts
