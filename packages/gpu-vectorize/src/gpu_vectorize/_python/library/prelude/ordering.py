"""Sorting and selection. NaN comes last, as in NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpu_vectorize._python.library.prelude.table import (
    copy_of,
    flat,
    implements,
    in_bounds,
    require_real,
)

_SHORT = 12  # a range up to this long is sorted by insertion
_KINDS = "quicksort", "mergesort", "heapsort", "stable"


def _before(a: Any, b: Any) -> Any:
    return (a < b) | ((a == a) & (b != b))


def _swap(items: Any, indices: Any, i: Any, j: Any) -> None:
    """`indices` is None, or an array that is rearranged along with the items."""
    items[i], items[j] = items[j], items[i]
    if indices is not None:
        indices[i], indices[j] = indices[j], indices[i]


def _key(items: Any, indices: Any, i: Any) -> Any:
    """What an item is ordered by. Indices break ties, which makes a sort stable."""
    return items[i], None if indices is None else indices[i]


def _less(a: Any, b: Any) -> Any:
    return a[0] < b[0] if a[1] is None else (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


def _is_less_at(items: Any, indices: Any, i: Any, j: Any) -> Any:
    return _less(_key(items, indices, i), _key(items, indices, j))


def _move_nans_last(items: Any, indices: Any) -> Any:
    """They keep their order. Gives the number of other items, which `<` then orders."""
    end = len(items)
    if np.isnan(items).any():
        for i in range(len(items) - 1, -1, -1):
            if items[i] != items[i]:
                end -= 1
                _swap(items, indices, i, end)
    return end


def _partition_range(items: Any, indices: Any, low: Any, high: Any, salt: Any) -> Any:
    """Lomuto's partition, with no branch on the data. Gives the range that is in its place.

    Smaller items go before the pivot. If it equals the item before the range, there are none, and
    its equals go there instead. So an array with few distinct values takes few passes.
    """
    # The median of three, from places that no ordinary pattern of items knows in advance.
    third = (high - low) // 3
    a = low + (salt * 40503 >> 4) % third
    b, c = a + third, a + 2 * third
    x, y, z = _key(items, indices, a), _key(items, indices, b), _key(items, indices, c)
    is_rising = _less(x, y)
    median = b if is_rising == _less(y, z) else c if is_rising == _less(x, z) else a
    _swap(items, indices, low, median)
    pivot, end = _key(items, indices, low), low + 1
    if indices is None and low > 0 and not items[low - 1] < pivot[0]:
        for i in range(low + 1, high):
            is_equal = not pivot[0] < items[i]
            _swap(items, indices, i, end)
            end += int(is_equal)
        return low, end
    for i in range(low + 1, high):
        is_smaller = _less(_key(items, indices, i), pivot)
        _swap(items, indices, i, end)
        end += int(is_smaller)
    _swap(items, indices, low, end - 1)
    return end - 1, end


def _insertion_sort(items: Any, indices: Any, low: Any, high: Any) -> None:
    for i in range(low + 1, high):
        key, j = _key(items, indices, i), i
        while j > low and _less(key, _key(items, indices, j - 1)):
            items[j] = items[j - 1]
            if indices is not None:
                indices[j] = indices[j - 1]
            j -= 1
        items[j] = key[0]
        if indices is not None:
            indices[j] = key[1]


def _heapsort(items: Any, indices: Any, low: Any, high: Any) -> None:
    count = high - low
    # The first iterations build the heap. Each later one moves its top to the end, and repairs it.
    for iteration in range(count + count // 2 - 1, 0, -1):
        root, end = max(iteration - count, 0), min(iteration, count)
        if iteration < count:
            _swap(items, indices, low, low + end)
        while (child := 2 * root + 1) < end:
            if child + 1 < end and _is_less_at(items, indices, low + child, low + child + 1):
                child += 1
            if not _is_less_at(items, indices, low + root, low + child):
                break
            _swap(items, indices, low + root, low + child)
            root = child


@in_bounds
def introsort(items: Any, indices: Any = None) -> None:
    """Sort an array or a list in place.

    Quicksort, with a stack of the ranges that wait. It falls back on heapsort where it makes no
    progress, so no input takes more than n log n steps.
    """
    count = _move_nans_last(items, indices)
    if not any(_is_less_at(items, indices, i, i - 1) for i in range(1, count)):
        return
    waiting, depth, salt = np.empty((np.minimum(len(items) // _SHORT + 1, 64), 3), np.int64), 0, 0
    low, high, budget = 0, count, 2 * count.bit_length() + 8
    while True:
        if high - low > _SHORT and budget > 0:
            salt = salt + 1 & 0xFFFFFF
            start, stop = _partition_range(items, indices, low, high, salt)
            # The longer side waits, so the stack grows only when the range at hand is halved.
            is_left_short, budget = start - low < high - stop, budget - 1
            waiting[depth, 0], waiting[depth, 1] = (stop, high) if is_left_short else (low, start)
            waiting[depth, 2], depth = budget, depth + 1
            low, high = (low, start) if is_left_short else (stop, high)
            continue
        if high - low <= _SHORT:
            _insertion_sort(items, indices, low, high)
        else:
            _heapsort(items, indices, low, high)
        if depth == 0:
            return
        depth -= 1
        low, high, budget = int(waiting[depth, 0]), int(waiting[depth, 1]), int(waiting[depth, 2])


@in_bounds
def select(items: Any, rank: Any, indices: Any = None) -> Any:
    """Put one item in its sorted place, with none greater before it, and give it.

    The rank must be in range.
    """
    low, high, salt = 0, _move_nans_last(items, indices), 0
    while low <= rank < high and high - low > 2:
        salt = salt + 1 & 0xFFFFFF
        start, stop = _partition_range(items, indices, low, high, salt)
        low, high = (low, start) if rank < start else (stop, high)
    if high - low == 2 and items[low + 1] < items[low]:
        _swap(items, indices, low, low + 1)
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
        introsort(lanes[index])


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
    order[:] = np.arange(len(order))
    introsort(copy_of(keys), order)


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
    if np.ndim(kth) or np.ndim(a) != 1:
        return np.argsort(a, axis)
    items = copy_of(a)
    order = copy_of(np.arange(len(items)))
    if len(items):
        select(items, int(kth) % len(items), order)
    return order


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
