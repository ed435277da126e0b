"""Sorting and selection. NaN comes last, as in NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpu_vectorize._python.library.prelude.table import copy_of, flat, implements, require_real

_KINDS = "quicksort", "mergesort", "heapsort", "stable"


def _before(a: Any, b: Any) -> Any:
    return (a < b) | ((a == a) & (b != b))


def heapsort(items: Any, before: Any = _before) -> None:
    """Sort in place, with no recursion and no further memory."""
    count = len(items)
    # The first iterations build the heap. Each later one moves its top to the end, and repairs it.
    for iteration in range(count + count // 2 - 1, 0, -1):
        root, end = max(iteration - count, 0), min(iteration, count)
        sinking = items[root if iteration >= count else end]
        if iteration < count:
            items[end] = items[0]
        while (child := 2 * root + 1) < end:
            if child + 1 < end and before(items[child], items[child + 1]):
                child += 1
            if not before(sinking, items[child]):
                break
            items[root], root = items[child], child
        items[root] = sinking


def select(items: Any, rank: Any) -> Any:
    """Hoare's selection: put one item in its sorted place, with none greater before it."""
    low, high = 0, len(items) - 1
    while low < high:
        pivot, left, right = items[rank], low, high
        while left <= right:
            while _before(items[left], pivot):
                left += 1
            while _before(pivot, items[right]):
                right -= 1
            if left <= right:
                items[left], items[right] = items[right], items[left]
                left, right = left + 1, right - 1
        low, high = left if right < rank else low, right if rank < left else high
    return items[rank]


def _require_known_kind(kind: Any, stable: Any) -> None:
    if kind is not None and (stable is not None or kind not in _KINDS):
        raise ValueError("give `stable` or a `kind` of sort, such as 'quicksort' or 'stable'")


def _require_ranks(kth: Any, count: Any) -> None:
    ranks = np.asarray(kth)
    if ranks.dtype.kind not in "iu":
        raise TypeError("kth must be an integer")
    if count and np.any((ranks < -count) | (ranks >= count)):
        raise ValueError("kth is out of bounds")


@implements(np.ndarray.sort)
def _sort_in_place(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> None:
    _require_known_kind(kind, stable)
    lanes = np.moveaxis(a, axis, -1)
    for index in np.ndindex(lanes.shape[:-1]):
        heapsort(lanes[index])


@implements(np.sort)
def _sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    copy = copy_of(flat(a) if axis is None else a)
    copy.sort(0 if axis is None else axis, kind, stable=stable)
    return copy


@implements(np.argsort)
def _argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    """It is always stable."""
    _require_known_kind(kind, stable)
    array, axis = (flat(a), 0) if axis is None else (np.atleast_1d(a), axis)
    order = np.empty(array.shape, np.int64)
    lanes, orders = np.moveaxis(array, axis, -1), np.moveaxis(order, axis, -1)
    for index in np.ndindex(lanes.shape[:-1]):
        _argsort_vector(lanes[index], orders[index])
    return order


def _argsort_vector(keys: Any, order: Any) -> None:
    def before(i: Any, j: Any) -> Any:
        a, b = keys[i], keys[j]
        return _before(a, b) | ((i < j) & ~_before(b, a))

    order[:] = np.arange(len(order))
    heapsort(order, before)


@implements(np.partition)
def _partition(a: Any, kth: Any, axis: Any = -1) -> Any:
    _require_ranks(kth, np.size(a, axis))
    if np.ndim(kth):
        return np.sort(a, axis)
    copy = copy_of(flat(a) if axis is None else a)
    lanes = np.moveaxis(copy, axis or 0, -1)
    for index in np.ndindex(lanes.shape[:-1]):
        if lanes.shape[-1]:
            select(lanes[index], int(kth) % lanes.shape[-1])
    return copy


@implements(np.argpartition)
def _argpartition(a: Any, kth: Any, axis: Any = -1) -> Any:
    _require_ranks(kth, np.size(a, axis))
    return np.argsort(a, axis)


@implements(np.unique)
def _unique(ar: Any) -> Any:
    items, count = np.sort(ar, None), 0
    for item in items:
        if count == 0 or _before(items[count - 1], item):
            items[count] = item
            count += 1
    return items[:count]


@implements(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    require_real(x, bins)
    edges, side = np.asarray(bins), "left" if right else "right"
    is_falling = _before(edges[1:], edges[:-1]).any()
    if is_falling and _before(edges[:-1], edges[1:]).any():
        raise ValueError("bins must be monotonically increasing or decreasing")
    if is_falling:
        return len(edges) - np.searchsorted(edges[::-1], x, side)  # type: ignore[call-overload]
    return np.searchsorted(edges, x, side)  # type: ignore[call-overload]
