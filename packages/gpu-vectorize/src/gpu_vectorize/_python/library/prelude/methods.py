"""Running totals, and the methods of NumPy's ufuncs."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpu_vectorize._python.library.prelude.table import along, flat, implements


def _running_type(ufunc: Any, array: Any, dtype: Any) -> Any:
    if dtype is not None:
        return dtype
    if (ufunc is np.add or ufunc is np.multiply) and array.dtype.kind in "biu":
        return np.uint64 if array.dtype.kind == "u" else np.int64
    one = array.dtype.type(1)
    return ufunc(one, one).dtype


@implements(np.ufunc.accumulate)
def _accumulate(ufunc: Any, /, array: Any, axis: Any = 0, dtype: Any = None) -> Any:
    items = np.asarray(array)
    if items.ndim == 0:
        raise TypeError("cannot accumulate on a scalar")
    totals = np.empty_like(items != 0, _running_type(ufunc, items, dtype))
    rows, terms = np.moveaxis(totals, axis, 0), np.moveaxis(items, axis, 0)
    for i in range(len(rows)):
        for index in np.ndindex(rows.shape[1:]):
            term = terms[i, *index].astype(totals.dtype)
            rows[i, *index] = ufunc(rows[i - 1, *index], term) if i > 0 else term
    return totals


def _reduce_vector(vector: Any, ufunc: Any, dtype: Any, initial: Any) -> Any:
    as_total = np.dtype(_running_type(ufunc, vector, dtype)).type
    if initial is None and len(vector) == 0:
        if ufunc.identity is None:
            raise ValueError("an empty array cannot be reduced without an identity or initial=")
        return np.asarray(ufunc.identity).astype(as_total)[()]
    total = as_total(vector[0] if initial is None else initial)
    for item in vector[1:] if initial is None else vector:
        total = as_total(ufunc(total, as_total(item)))
    return total


@implements(np.ufunc.reduce)
def _reduce(
    ufunc: Any,
    /,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
) -> Any:
    if ufunc is np.add and initial is None:  # which must be as accurate as NumPy's pairwise sum
        return np.sum(array, axis, dtype=dtype, keepdims=keepdims)
    return along(_reduce_vector, array, axis, keepdims, ufunc, dtype, initial)


@implements(np.ufunc.outer)
def _outer(ufunc: Any, A: Any, B: Any, /) -> Any:
    return ufunc(np.asarray(A)[(..., *(None,) * np.ndim(B))], np.asarray(B))


@implements(np.cumsum)
def _cumsum(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    return np.add.accumulate(flat(a) if axis is None else np.atleast_1d(a), axis or 0, dtype)


@implements(np.cumprod)
def _cumprod(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    return np.multiply.accumulate(flat(a) if axis is None else np.atleast_1d(a), axis or 0, dtype)
