"""Reducing over sliding windows, on the last axes of a tensor."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from gpu_vectorize._functions import op
from gpu_vectorize._ir import Number, Value, combiner, i32, i64
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.nodes import Window
from gpu_vectorize._tensor.ir.sizes import Size, is_static, upper_bound
from gpu_vectorize._tensor.ir.tensor import Tensor, replaced
from gpu_vectorize._tensor.library.arrays import statistics

# A window of up to this many elements is unrolled, so that the lanes go across windows.
_MOST_UNROLLED = 16
_MOST_UNROLLED_TAPS = 4  # along one axis


def clipped(window: Window, length: Size) -> Window:
    """The window without the taps that only ever see padding, as most do if it is very large."""
    size, step, dilation, before, count = window
    if size <= _MOST_UNROLLED_TAPS or (size - 1) * dilation < length:
        return window
    first = min(max(-(((count - 1) * step - before) // dilation), 0), size - 1)
    last = max(min((length - 1 + before) // dilation, size - 1), first)
    size = last - first + 1
    return Window(size, size if count == 1 else step, dilation, before - first * dilation, count)


def _clipped_to(x: Tensor, windows: Sequence[Window]) -> list[Window]:
    return list(map(clipped, windows, x.shape[x.ndim - len(windows) :]))


def windowed(x: Tensor, windows: Sequence[Window], filler: Number) -> Tensor:
    """The windows of `x`. The axes along a window come last."""
    return sliding_windows(padded(x, windows, filler), windows)


def padded(x: Tensor, windows: Sequence[Window], filler: Number | Tensor) -> Tensor:
    for axis, each in enumerate(windows, x.ndim - len(windows)):
        after = each.reach - each.before - x.shape[axis]
        x = ops.pad(x, axis, _widest(each.before), max(_widest(after), 0), filler)
    return x


def _widest(padding: Size) -> Size:
    """The padding may follow a length's remainder by the step. The most suits every length."""
    most = upper_bound(padding)
    return padding if most is None else most


def sliding_windows(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """The windows of a tensor that is `padded` already."""
    for axis, each in enumerate(windows, x.ndim - len(windows)):
        stride = x.strides[axis]
        shape = (*replaced(x.shape, axis, each.count), each.size)
        strides = (*replaced(x.strides, axis, stride * each.step), stride * each.dilation)
        x = Tensor(x.node, shape, strides, x.offset + (_widest(each.before) - each.before) * stride)
    return x


def taps(spread: Tensor, rank: int) -> list[Tensor]:
    """A view for each place in a window, whose axes are the last `rank`."""
    first = spread.ndim - rank
    return [
        functools.reduce(lambda view, index: view.select(first, index), place, spread)
        for place in itertools.product(*map(range, spread.shape[first:]))
    ]


def pool(opcode: str, x: Tensor, windows: Sequence[Window]) -> Tensor:
    """Reduce each window with `add`, `minimum` or `maximum`. Padding takes no part."""
    if any(not each.count for each in windows):
        counts = (each.count for each in windows)
        return ops.full((*x.shape[: x.ndim - len(windows)], *counts), 0, x.type)
    spread = windowed(x, _clipped_to(x, windows), *combiner(opcode, x.type).identity)
    axes = range(x.ndim, spread.ndim)
    if not is_static(*spread.shape[x.ndim :]) or statistics.count(spread, axes) > _MOST_UNROLLED:
        return statistics.reduce(opcode, spread, axes).squeeze(*axes)
    return ops.map(_combined, opcode, *taps(spread, len(windows)))


def _combined(opcode: str, *taps: Value) -> Value:
    return functools.reduce(functools.partial(op, opcode), taps)


def arg_pool(x: Tensor, windows: Sequence[Window], pooled: Tensor) -> Tensor:
    """Where each window's `pooled` extreme lies, as a row-major index into the pooled axes.

    Of equal elements it is the first, and of NaNs the last.
    """
    if not pooled.size:
        return ops.full(pooled.shape, 0, i64)
    shape, windows = x.shape[x.ndim - len(windows) :], _clipped_to(x, windows)
    numbers = ops.iota(math.prod(shape), i32 if math.prod(shape) < 1 << 30 else i64)
    places = windowed(ops.reshape(numbers, shape), windows, -1)
    # Any padding would do. That of a max pool is stored already.
    spread = windowed(x, windows, *combiner("maximum", x.type).identity)
    axes = range(x.ndim, x.ndim + len(windows))
    extreme = ops.reshape(pooled, pooled.shape + (1,) * len(windows))
    return place_of_extreme(spread, places, extreme, axes)


def place_of_extreme(
    spread: Tensor, places: Tensor, extreme: Tensor, axes: Sequence[int]
) -> Tensor:
    """`arg_pool`, for windows along `axes`. A negative place is padding."""
    best = statistics.reduce("maximum", ops.map(_rank, spread, places, extreme), axes)
    return ops.map(lambda rank: (rank < 0).select(~rank, rank).cast(i64), best.squeeze(*axes))


def _rank(x: Value, place: Value, extreme: Value) -> Value:
    """Greatest for the element that is wanted: a NaN's place, or the complement of an extreme's."""
    nowhere = -(1 << place.type.bits - 1)
    return (place < 0).select(nowhere, x.ne(x).select(place, x.eq(extreme).select(~place, nowhere)))


def window_sizes(
    x: Tensor, windows: Sequence[Window], margins: Sequence[tuple[int, int]]
) -> Tensor:
    """How many elements of each window lie in the axes of `x`, or within `margins` of them."""
    result = ops.full((), 1, x.type)
    for axis, (each, (low, high)) in enumerate(zip(windows, margins, strict=True), -len(windows)):
        shape = (each.count, *[1] * (-axis - 1))
        starts = Tensor(
            ops.iota(each.reach, i32).node, shape, (each.step, *shape[1:]), -each.before
        )
        bounds = (ops.scalar(n, i32) for n in (each.size, -low, x.shape[axis] + high))
        result = ops.map(_times_taps, result, starts, *bounds, each.dilation)
    return result


def _times_taps(
    so_far: Value, start: Value, size: Value, low: Value, high: Value, dilation: int
) -> Value:
    def taps_below(limit: Value) -> Value:
        room = op("maximum", limit - start, 0)
        return op(
            "minimum", op("quot", room + (dilation - 1), dilation) if dilation > 1 else room, size
        )

    return so_far * (taps_below(high) - taps_below(low)).cast(so_far.type)


def unpool(x: Tensor, windows: Sequence[Window], sizes: Sequence[int]) -> Tensor:
    """The transpose of pooling with `add`: an element gets the sum of the windows that hold it."""
    windows = list(map(clipped, windows, sizes))
    for axis, (each, size) in enumerate(zip(windows, sizes, strict=True), x.ndim - len(windows)):
        shape, spaced = replaced(x.shape, axis, each.count * each.step), x.unsqueeze(axis + 1)
        if each.size == each.step:
            x = ops.reshape(spaced.expand(replaced(spaced.shape, axis + 1, each.step)), shape)
            x = ops.pad(x, axis, -each.before, size + each.before - shape[axis])
        else:
            x = ops.reshape(ops.pad(spaced, axis + 1, 0, each.step - 1), shape)
            backwards = Window(each.size, 1, 1, each.size - 1 - each.before, size)
            x = pool("add", x.move_axis(axis, -1), [backwards]).move_axis(x.ndim - 1, axis)
    return x


def overlap_add(x: Tensor, axis: int, window: Window) -> Tensor:
    """Add up the overlapping windows that `axis` numbers, and that the next axis runs along.

    Cut into pieces of one step, piece `n` of window `i` lands on piece `i + n` of the result.
    """
    count, step = x.shape[axis], window.step
    if window.dilation > 1:
        spaced = ops.pad(x.unsqueeze(axis + 2), axis + 2, 0, window.dilation - 1)
        x = ops.reshape(spaced, replaced(x.shape, axis + 1, window.size * window.dilation))
    pieces = -(-x.shape[axis + 1] // step)
    x = ops.pad(x, axis + 1, 0, -x.shape[axis + 1] % step).split_axis(axis + 1, pieces, step)
    # With zero windows at both ends, each piece of the result is the sum of an anti-diagonal.
    x = ops.pad(x, axis, pieces - 1, pieces - 1)
    terms = x.windows(axis, pieces).flip(axis + 1).diagonal(axis + 1, x.ndim)
    if pieces > _MOST_UNROLLED:
        total = statistics.reduce("add", terms, [terms.ndim - 1]).squeeze(terms.ndim - 1)
    else:
        total = ops.map(_combined, "add", *taps(terms, 1))
    length, end = (count + pieces - 1) * step, window.before + window.count
    line = ops.reshape(total, (*total.shape[:axis], length, *total.shape[axis + 2 :]))
    return ops.pad(line, axis, 0, max(end - length, 0)).slice(axis, window.before, end)
