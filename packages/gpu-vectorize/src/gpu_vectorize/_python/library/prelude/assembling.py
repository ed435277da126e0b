"""New arrays from ranges, and from the parts of other arrays."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gpu_vectorize._python.library.prelude.table import flat, implements


@implements(np.arange)
def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    if stop is None:
        start, stop = 0, start
    if step == 0:
        raise ZeroDivisionError("the step of arange is zero")
    if np.result_type(start, stop, step).kind != "f":
        return np.asarray(np.array(range(start, stop, step)), dtype)
    counts = np.array(range(math.ceil((stop - start) / step)))
    if dtype is not None and np.dtype(dtype).kind in "iu":  # NumPy converts the first two items
        return np.asarray(int(start) + counts * (int(start + step) - int(start)), dtype)
    return np.asarray(start + counts * np.float64(start + step - start), dtype)


@implements(np.linspace)
def _linspace(start: Any, stop: Any, num: Any = 50, endpoint: Any = True, dtype: Any = None) -> Any:
    points = np.empty(num, np.result_type(start, stop, 1.0))
    gaps = max(int(num) - 1 if endpoint else int(num), 1)
    first, last = points.dtype.type(start), points.dtype.type(stop)
    for i in range(num):
        points[i] = last if endpoint and i == gaps else i * ((last - first) / gaps) + first
    if dtype is not None and np.dtype(dtype).kind in "iu":
        return np.floor(points).astype(dtype)
    return np.asarray(points, dtype)


@implements(np.eye)
def _eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    if N < 0 or (M is not None and M < 0):
        raise ValueError("the size of a new array is negative")
    rows, columns = np.array(range(N)), np.array(range(N if M is None else M))
    return (rows[:, None] + k == columns).astype(dtype)


@implements(np.identity)
def _identity(n: Any, dtype: Any = float) -> Any:
    return np.eye(n, dtype=dtype)


def _resized(shape: Any, axis: Any, size: Any) -> Any:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _empty_beside(parts: Any, shape: Any) -> Any:
    """A new array with the type, and the order in memory, that the parts have in common."""
    like = parts[0]
    if len(shape) > 1:  # an elementwise result has that order, even if it has no elements
        like = sum(np.copy(each)[(slice(0),) * each.ndim] != 0 for each in parts)
    return np.empty_like(like, np.result_type(*parts), shape=shape)


@implements(np.concatenate)
def _concatenate(arrays: Any, axis: Any = 0) -> Any:
    if axis is None:
        return np.concatenate([flat(each) for each in arrays])
    parts = [np.asarray(each) for each in arrays]
    axis = normalize_axis_index(axis, parts[0].ndim)
    total = sum(each.shape[axis] for each in parts)
    whole = _empty_beside(parts, _resized(parts[0].shape, axis, total))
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
    if isinstance(arrays, np.ndarray) or np.ndim(arrays[0]) < 2:
        return np.moveaxis(np.array(arrays), 0, axis).copy()
    return np.concatenate([np.expand_dims(each, axis) for each in arrays], axis)


@implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if np.ndim(shift):
        raise ValueError("a kernel rolls by one shift at a time")
    if axis is None:
        return np.roll(flat(a), shift, 0).reshape(np.shape(a))
    count = np.shape(a)[normalize_axis_index(axis, np.ndim(a))]
    rolled = np.take(a, (np.arange(count) - int(shift)) % count, axis)
    if np.ndim(a) == 1:
        return rolled
    like = np.empty_like(a)  # which keeps the order in memory
    like[...] = rolled
    return like


@implements(np.take)
def _take(a: Any, indices: Any, axis: Any = None) -> Any:
    array, axis = (flat(a), 0) if axis is None else (np.asarray(a), axis)
    positions = np.asarray(indices, None if isinstance(indices, np.ndarray) else np.int64)
    if positions.dtype.kind == "b":  # which is no mask here
        positions = positions.astype(np.int64)
    taken = array[(slice(None),) * normalize_axis_index(axis, array.ndim) + (positions,)]
    return np.asarray(taken, order="C") if positions.ndim else taken.copy()


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    count = np.size(a, axis)
    if np.any(np.asarray(repeats) < 0):
        raise ValueError("repeats may not be negative")
    if np.ndim(repeats) == 0:
        return np.take(a, np.arange(count * int(repeats)) // int(repeats), axis)
    ends = np.cumsum(np.broadcast_to(repeats, count))
    return np.take(a, np.searchsorted(ends, np.arange(ends[-1] if count else 0), "right"), axis)


@implements(np.tile)
def _tile(A: Any, reps: Any) -> Any:
    counts = tuple(reps) if np.ndim(reps) else (reps,)
    tiled = np.array(A, ndmin=len(counts))
    for back, count in enumerate(counts[::-1]):
        if count < 0:
            raise ValueError("reps may not be negative")
        size = tiled.shape[-1 - back]
        tiled = np.take(tiled, np.arange(size * int(count)) % size, -1 - back)
    return tiled


@implements(np.delete)
def _delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    is_kept = np.ones(np.size(arr, axis), bool)
    is_kept[obj] = False
    if axis is None or np.ndim(arr) < 2:
        return np.take(arr, np.flatnonzero(is_kept), axis)
    before: Any = (slice(None),) * normalize_axis_index(axis, np.ndim(arr))
    kept = np.asarray(arr)[*before, np.flatnonzero(is_kept)]
    if not (isinstance(obj, slice) or np.ndim(obj) == 0):
        return kept
    result = np.empty_like(arr, order="A", shape=kept.shape)
    result[...] = kept
    return result


@implements(np.flatnonzero)
def _flatnonzero(a: Any) -> Any:
    return np.nonzero(flat(a))[0]


@implements(np.argwhere)
def _argwhere(a: Any) -> Any:
    return np.array(np.nonzero(a)).T if np.ndim(a) else np.zeros((int(bool(a)), 0), np.int64)


@implements(np.flipud)
def _flipud(m: Any) -> Any:
    return np.flip(m, 0)


@implements(np.fliplr)
def _fliplr(m: Any) -> Any:
    return np.flip(m, 1)


@implements(np.diag)
def _diag(v: Any, k: Any = 0) -> Any:
    if np.ndim(v) == 2:
        return np.diagonal(v, k)
    if np.ndim(v) != 1:
        raise ValueError("diag needs an array of one or two dimensions")
    items, offset = np.asarray(v), int(k)
    matrix = np.zeros((len(items) + abs(offset),) * 2, items.dtype)
    for i, item in enumerate(items):
        matrix[i + max(-offset, 0), i + max(offset, 0)] = item
    return matrix


@implements(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    if a.ndim < 2 or (a.ndim > 2 and min(a.shape) != max(a.shape)):
        raise ValueError("fill_diagonal needs a matrix, or an array whose axes have one length")
    values = val if np.ndim(val) == 0 else np.array(val).flat
    for i in range(min(a.shape) if np.size(values) else 0):
        a[(i,) * a.ndim] = values if np.ndim(val) == 0 else values[i % len(values)]


def _is_lower(m: Any, k: Any) -> Any:
    """A vector stands for the square matrix that has it in each row."""
    rows, columns = np.shape(m)[-2:] if np.ndim(m) > 1 else np.shape(m) * 2
    return np.arange(rows)[:, None] + k >= np.arange(columns)


@implements(np.tril)
def _tril(m: Any, k: Any = 0) -> Any:
    return np.where(_is_lower(m, k), m, np.zeros_like(m, shape=()))


@implements(np.triu)
def _triu(m: Any, k: Any = 0) -> Any:
    return np.where(_is_lower(m, int(k) - 1), np.zeros_like(m, shape=()), m)


def _pair(given: Any, ndim: Any, axis: Any) -> Any:
    """What `pad` has for the two ends of an axis, from one number, one pair or a pair for each."""
    if np.ndim(given) == 0:
        return given, given
    if np.ndim(given) > 2 or (np.ndim(given) == 2 and len(given) != 1 and len(given) != ndim):
        raise ValueError("pad takes a number, a pair, or a pair for each axis")
    pair = given if np.ndim(given) == 1 else given[min(axis, len(given) - 1)]
    if not 1 <= len(pair) <= 2:
        raise ValueError("pad takes a number, a pair, or a pair for each axis")
    return pair[0], pair[-1]


def _padded_source(position: Any, size: Any, mode: str) -> Any:
    """The index that is copied to a position, which may be past either end."""
    if mode == "edge":
        return min(max(position, 0), size - 1)
    if mode == "wrap":
        return position % size
    period = 2 * size if mode == "symmetric" else max(2 * size - 2, 1)
    turned = position % period
    return turned if turned < size else period - turned - (mode == "symmetric")


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise ValueError("a kernel pads by constant, edge, reflect, symmetric or wrap")
    if np.asarray(pad_width).dtype.kind not in "iu":
        raise TypeError("`pad_width` must be of integral type")
    inner = np.asarray(array)
    widths = [_pair(pad_width, inner.ndim, axis) for axis in tuple(range(inner.ndim))]
    if any(min(pair) < 0 for pair in widths):
        raise ValueError("`pad_width` may not be negative")
    ends = [
        (int(before), int(before) + size, int(after))
        for (before, after), size in zip(widths, inner.shape, strict=True)
    ]
    padded = np.empty(tuple(stop + after for _, stop, after in ends), inner.dtype)
    padded[tuple(slice(start, stop) for start, stop, _ in ends)] = inner
    # The corners are first filled from what is not yet there, and then again along a later axis.
    for axis, (start, stop, _) in enumerate(ends):
        rows = np.moveaxis(padded, axis, 0)
        if mode == "constant":
            rows[:start], rows[stop:] = _pair(constant_values, inner.ndim, axis)
            continue
        if start == stop and len(rows):
            raise ValueError("an empty axis can only be padded by a constant")
        for i in range(len(rows) - (stop - start)):
            row = i if i < start else i + stop - start
            source = start + _padded_source(row - start, stop - start, mode)
            for index in np.ndindex(rows.shape[1:]):
                rows[row, *index] = rows[source, *index]
    return padded
