"""Pooling and its gradients, in one to three dimensions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from gpu_vectorize._internal import (
    Shape,
    ShapeError,
    Tensor,
    Value,
    Window,
    functions,
    indexing,
    ir,
    ops,
    pooling,
    replaced,
    statistics,
)
from irloom._torch.aten import layouts
from irloom._torch.aten.dtypes import Unsupported, widened
from irloom._torch.aten.layouts import Arguments
from irloom._torch.aten.table import Lowering, Rule, by_name, lowers, register
from irloom._torch.private import OpOverload

# Uneven windows are masks over the whole axis, so the work grows with their number.
_MOST_UNEVEN_WINDOWS = 16


def _pools(pattern: str, ranks: Sequence[int] = (2, 3)) -> Callable[[Lowering], Lowering]:
    """Enter a function for each number of pooled axes. It may also take `rank` and `windows`."""

    def enter(function: Lowering) -> Lowering:
        call = by_name(function)

        def lower(rank: int, op: OpOverload, arguments: Arguments) -> object:
            windows = sliding_windows(rank, arguments) if "kernel_size" in arguments else None
            return call(op, {**arguments, "rank": rank, "windows": windows})

        for rank in ranks:
            is_plain = rank == 3 and ("avg" in pattern or "adaptive" in pattern)
            layout = layouts.contiguous if is_plain else layouts.suggested
            rule = Rule(functools.partial(lower, rank), layout, alone=True)
            register(pattern.format(rank), rule)
        return function

    return enter


def for_each_axis(given: Sequence[int] | int, rank: int) -> list[int]:
    """An option may have one number for all axes."""
    return [*given] * (rank // len(given)) if isinstance(given, Sequence) else [given] * rank


def sliding_windows(rank: int, arguments: Arguments) -> list[Window]:
    def each(name: str, default: Sequence[int]) -> Sequence[int]:
        return for_each_axis(arguments.get(name) or default, rank)

    kernel = each("kernel_size", [])
    options = kernel, each("stride", kernel), each("dilation", [1]), each("padding", [0])
    windows = []
    for length, size, step, dilation, pad in zip(
        arguments["self"].shape[-rank:], *options, strict=True
    ):
        room = length + 2 * pad - dilation * (size - 1) - 1
        count = (room + (step - 1) * arguments["ceil_mode"]) // step + 1
        if arguments["ceil_mode"] and (count - 1) * step >= length + pad:
            count -= 1  # the extra window may not start in the padding
        if count < 1:
            raise ShapeError(f"a window of {size} does not fit an axis of {length}")
        windows.append(Window(size, step, dilation, pad, count))
    return windows


@_pools("max_pool{}d", (1, 2, 3))
def _max_pool(x: Tensor, windows: Sequence[Window]) -> Tensor:
    return ops.cast(pooling.pool("maximum", widened(x), windows), x.type)


@_pools("max_pool{}d_with_indices")
def _max_pool_with_indices(x: Tensor, windows: Sequence[Window]) -> tuple[Tensor, Tensor]:
    pooled = _max_pool(x, windows)
    return pooled, pooling.arg_pool(widened(x), windows, widened(pooled))


@_pools("max_pool{}d_with_indices_backward")
@_pools("adaptive_max_pool{}d_backward")
def _max_pool_backward(x: Tensor, self: Tensor, indices: Tensor, rank: int) -> Tensor:
    def flat(each: Tensor) -> Tensor:
        return ops.reshape(each, (*each.shape[:-rank], math.prod(each.shape[-rank:])))

    zeros = flat(ops.full(self.shape, 0, x.type))
    failure = ir.Failure(RuntimeError, "a pooling index is out of bounds")
    places = indexing.checked(flat(indices), zeros.shape[-1], failure)
    total = indexing.scatter(zeros, zeros.ndim - 1, places, flat(x), "add")
    return ops.reshape(total, self.shape)


def _averaged(
    totals: Tensor,
    x: Tensor,
    windows: Sequence[Window],
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    if totals.type.kind != "float":
        raise Unsupported("it averages integers")
    margins = [(each.before * count_include_pad,) * 2 for each in windows]
    counts = (
        ops.scalar(divisor, totals.type)
        if divisor
        else pooling.window_sizes(widened(x), windows, margins)
    )
    return ops.map(lambda total, size: total / size, totals, counts)


@_pools("avg_pool{}d")
def _avg_pool(
    x: Tensor,
    windows: Sequence[Window],
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    totals = pooling.pool("add", widened(x), windows)
    return ops.cast(_averaged(totals, x, windows, count_include_pad, divisor_override), x.type)


@_pools("avg_pool{}d_backward")
def _avg_pool_backward(
    x: Tensor,
    self: Tensor,
    windows: Sequence[Window],
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    shares = _averaged(widened(x), self, windows, count_include_pad, divisor_override)
    return ops.cast(pooling.unpool(shares, windows, self.shape[-len(windows) :]), x.type)


def _adaptive_step(x: Tensor, axis: int, length: int, count: int, *, backward: bool) -> Tensor:
    """Average `length` elements of an axis in `count` windows, or do the transpose of that."""
    if count < 1:
        raise Unsupported("its result is empty")
    if length % count == 0:
        if not backward:
            return statistics.mean(x.split_axis(axis, count, length // count), [axis + 1]).squeeze(
                axis + 1
            )
        share = ops.map(lambda a, n: a / n, x, ops.scalar(length // count, x.type)).unsqueeze(
            axis + 1
        )
        spread = share.expand(replaced(x.shape, axis, count, length // count))
        return ops.reshape(spread, replaced(x.shape, axis, length))
    if count > _MOST_UNEVEN_WINDOWS:
        raise Unsupported("its windows are many and uneven")
    shape, folded = replaced(x.shape, axis, count, length), axis + (not backward)
    numbers = (ops.index_along(each, shape) for each in (axis, axis + 1))
    lengths = ops.scalar(length, ir.i64), ops.scalar(count, ir.i64)
    shares = ops.map(_uneven_share, x.unsqueeze(axis + backward), *numbers, *lengths)
    return statistics.reduce("add", shares, [folded]).squeeze(folded)


def _uneven_window(window: Value, length: Value, count: Value) -> tuple[Value, Value]:
    start = functions.op("quot", window * length, count)
    return start, functions.op("quot", (window + 1) * length + count - 1, count)


def _uneven_share(
    x: Value, window: ir.Value, at: ir.Value, length: ir.Value, count: ir.Value
) -> Value:
    start, end = _uneven_window(window, length, count)
    return ((at >= start) & (at < end)).select(x / (end - start).cast(x.type), 0)


@_pools("_adaptive_avg_pool{}d")
@_pools("adaptive_avg_pool{}d")
def _adaptive_avg_pool(x: Tensor, output_size: Sequence[int], rank: int) -> Tensor:
    result = widened(x)
    for axis, count in enumerate(for_each_axis(output_size, rank), x.ndim - rank):
        result = _adaptive_step(result, axis, x.shape[axis], count, backward=False)
    return ops.cast(result, x.type)


def _as_image_of_one_row(shape: Shape, arguments: Arguments) -> Shape:
    image = arguments["self"].unsqueeze(-2)
    return replaced(layouts.suggested((*shape[:-1], 1, shape[-1]), {"self": image}), len(shape) - 1)


@lowers("adaptive_avg_pool1d", layout=_as_image_of_one_row, alone=True)
def _adaptive_avg_pool1d(x: Tensor, output_size: Sequence[int]) -> Tensor:
    return _adaptive_avg_pool(x, output_size, 1)


@_pools("_adaptive_avg_pool{}d_backward")
def _adaptive_avg_pool_backward(x: Tensor, self: Tensor, rank: int) -> Tensor:
    result = widened(x)
    for axis in range(x.ndim - rank, x.ndim):
        result = _adaptive_step(result, axis, self.shape[axis], x.shape[axis], backward=True)
    return ops.cast(result, x.type)


@_pools("adaptive_max_pool{}d")
def _adaptive_max_pool(x: Tensor, output_size: Sequence[int], rank: int) -> tuple[Tensor, Tensor]:
    """Uneven windows are gathered, and the shorter ones repeat their last element."""
    first = x.ndim - rank
    spread, places = widened(x), ops.reshape(ops.iota(math.prod(x.shape[first:])), x.shape[first:])
    for number, count in enumerate(for_each_axis(output_size, rank)):
        length = x.shape[first + number]
        spread = _adaptive_windows(spread, first + 2 * number, length, count)
        places = _adaptive_windows(places, 2 * number, length, count)
    axes = range(first + 1, spread.ndim, 2)
    pooled = statistics.reduce("maximum", spread, axes)
    found = pooling.place_of_extreme(spread, places, pooled, axes)
    return ops.cast(pooled.squeeze(*axes), x.type), found


def _adaptive_windows(x: Tensor, axis: int, length: int, count: int) -> Tensor:
    if count < 1:
        raise Unsupported("its result is empty")
    if length % count == 0:
        return x.split_axis(axis, count, length // count)
    numbers = ops.iota(count).unsqueeze(1), ops.iota(length // count + 2)
    lengths = ops.scalar(length, ir.i64), ops.scalar(count, ir.i64)
    return indexing.gather_along(x, axis, ops.map(_uneven_tap, *numbers, *lengths))


def _uneven_tap(window: Value, tap: Value, length: Value, count: Value) -> Value:
    start, end = _uneven_window(window, length, count)
    return functions.op("minimum", start + tap, end - 1)


@lowers("im2col", alone=True)
def _im2col(
    x: Tensor,
    kernel_size: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Tensor:
    options = {"kernel_size": kernel_size, "dilation": dilation, "padding": padding}
    windows = sliding_windows(2, {"self": x, "stride": stride, "ceil_mode": False, **options})
    spread = pooling.windowed(x, windows, 0).move_axis(-1, -4).move_axis(-1, -4)
    *batch, channels, rows, columns, down, across = spread.shape
    return ops.reshape(spread, (*batch, channels * rows * columns, down * across))
