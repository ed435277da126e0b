"""New arrays from ranges, and from the parts of other arrays."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpu_vectorize._python.prelude.table import copy_of, implements


@implements(np.arange)
def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    if stop is None:
        start, stop = 0, start
    if np.result_type(start, stop, step).kind != "f":
        return np.asarray(np.array(range(start, stop, step)), dtype)
    if step == 0:
        raise ZeroDivisionError("the step of arange is zero")
    counts = np.array(range(math.ceil((stop - start) / step)))
    return np.asarray(start + counts * np.float64(start + step - start), dtype)


@implements(np.linspace)
def _linspace(start: Any, stop: Any, num: Any = 50, endpoint: Any = True, dtype: Any = None) -> Any:
    points = np.empty(num, np.result_type(start, stop, 1.0))
    gaps = max(int(num) - 1 if endpoint else int(num), 1)
    first, last = points.dtype.type(start), points.dtype.type(stop)
    for i in range(num):
        points[i] = last if endpoint and i == gaps else i * ((last - first) / gaps) + first
    if dtype is not None and np.dtype(dtype).kind != "f":
        return np.floor(points).astype(dtype)
    return np.asarray(points, dtype)


@implements(np.eye)
def _eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return (np.arange(N)[:, None] + k == np.arange(N if M is None else M)).astype(dtype)


@implements(np.identity)
def _identity(n: Any, dtype: Any = float) -> Any:
    return np.eye(n, dtype=dtype)


def _resized(shape: Any, axis: Any, size: Any) -> Any:
    return (*shape[: axis % len(shape)], size, *shape[axis % len(shape) + 1 :])


@implements(np.concatenate)
def _concatenate(arrays: Any, axis: Any = 0) -> Any:
    if axis is None:
        return np.concatenate([np.ravel(each) for each in arrays])
    parts = [np.asarray(each) for each in arrays]
    total = sum(each.shape[axis] for each in parts)
    whole = np.empty(_resized(parts[0].shape, axis, total), np.result_type(*parts))
    rows, start = np.moveaxis(whole, axis, 0), 0
    for each in parts:
        part = np.moveaxis(each, axis, 0)
        if part.shape[1:] != rows.shape[1:]:
            raise ValueError("the arrays to concatenate differ along another axis")
        for i in range(len(part)):
            rows[start + i] = part[i]
        start += len(part)
    return whole


@implements(np.append)
def _append(arr: Any, values: Any, axis: Any = None) -> Any:
    return np.concatenate((arr, values), axis)


@implements(np.hstack)
def _hstack(tup: Any) -> Any:
    parts = [np.atleast_1d(each) for each in tup]
    return np.concatenate(parts, min(parts[0].ndim - 1, 1))


@implements(np.atleast_2d)
def _atleast_2d(a: Any) -> Any:
    return np.atleast_1d(a)[None] if np.ndim(a) < 2 else np.asarray(a)


@implements(np.vstack)
def _vstack(tup: Any) -> Any:
    return np.concatenate([np.atleast_2d(each) for each in tup])


@implements(np.column_stack)
def _column_stack(tup: Any) -> Any:
    return np.concatenate([np.atleast_2d(each).T if np.ndim(each) < 2 else each for each in tup], 1)


@implements(np.stack)
def _stack(arrays: Any, axis: Any = 0) -> Any:
    return np.moveaxis(np.array(arrays), 0, axis)


@implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return np.roll(np.ravel(a), shift, 0).reshape(np.shape(a))
    count = np.shape(a)[axis]
    return np.take(a, (np.arange(count) - int(shift)) % count, axis)


@implements(np.take)
def _take(a: Any, indices: Any, axis: Any = None) -> Any:
    if axis is None:
        return np.ravel(a)[np.asarray(indices)]
    return np.asarray(a)[(slice(None),) * (axis % np.ndim(a)) + (np.asarray(indices),)]


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    count = np.size(a) if axis is None else np.shape(a)[axis]
    if np.any(np.asarray(repeats) < 0):
        raise ValueError("repeats may not be negative")
    if np.ndim(repeats) == 0:
        return np.take(a, np.arange(count * int(repeats)) // int(repeats), axis)
    ends = np.cumsum(np.broadcast_to(repeats, count))
    return np.take(a, np.searchsorted(ends, np.arange(ends[-1] if count else 0), "right"), axis)


@implements(np.tile)
def _tile(A: Any, reps: Any) -> Any:
    count = np.atleast_1d(A).shape[-1]
    return np.take(np.atleast_1d(A), np.arange(count * int(reps)) % count, -1)


@implements(np.delete)
def _delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    is_kept = np.ones(np.size(arr) if axis is None else np.shape(arr)[axis], bool)
    is_kept[obj] = False
    return np.take(arr, np.flatnonzero(is_kept), axis)


@implements(np.flatnonzero)
def _flatnonzero(a: Any) -> Any:
    return np.nonzero(np.ravel(a))[0]


@implements(np.argwhere)
def _argwhere(a: Any) -> Any:
    return np.stack(np.nonzero(a), 1)


@implements(np.flipud)
def _flipud(m: Any) -> Any:
    return np.flip(m, 0)


@implements(np.fliplr)
def _fliplr(m: Any) -> Any:
    return np.flip(m, 1)


@implements(np.diagonal)
def _diagonal(a: Any) -> Any:
    steps = np.arange(min(np.shape(a)[:2]))
    return np.moveaxis(np.asarray(a)[steps, steps], 0, -1)


@implements(np.diag)
def _diag(v: Any) -> Any:
    if np.ndim(v) == 2:
        return np.diagonal(v)
    return np.where(np.eye(len(v), dtype=bool), v, np.zeros_like(v, shape=()))


@implements(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    steps = np.arange(min(a.shape))
    a[(steps,) * a.ndim] = val


@implements(np.tril)
def _tril(m: Any, k: Any = 0) -> Any:
    rows, columns = np.shape(m)[-2:]
    is_lower = np.arange(rows)[:, None] + k >= np.arange(columns)
    return np.where(is_lower, m, np.zeros_like(m, shape=()))


@implements(np.triu)
def _triu(m: Any, k: Any = 0) -> Any:
    return np.swapaxes(np.tril(np.swapaxes(m, -1, -2), -k), -1, -2)


def _accumulated(combine: Any, a: Any, axis: Any, dtype: Any) -> Any:
    array = np.ravel(a) if axis is None else np.asarray(a)
    if dtype is None and array.dtype.kind in "biu":
        dtype = np.uint64 if array.dtype.kind == "u" else np.int64
    totals = copy_of(array, dtype)
    rows = np.moveaxis(totals, axis or 0, 0)
    for i in range(1, len(rows)):
        for index in np.ndindex(rows.shape[1:]):
            rows[i, *index] = combine(rows[i - 1, *index], rows[i, *index])
    return totals


@implements(np.cumsum)
def _cumsum(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    return _accumulated(np.add, a, axis, dtype)


@implements(np.cumprod)
def _cumprod(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    return _accumulated(np.multiply, a, axis, dtype)
