"""Convolutions, in the `product_type`. Their results have the channels last in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gpu_vectorize._ir import f32
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.nodes import Conv, FilterGradient, Window
from gpu_vectorize._tensor.ir.sizes import ceildiv, is_static, round_up
from gpu_vectorize._tensor.ir.strides import ShapeError, channels_last, dense_strides, row_major
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library.arrays.matmul import matmul, product_type
from gpu_vectorize._tensor.library.layers import pooling, quantization

_FEWEST_FILTERS = 8


def convolve(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """The cross-correlation of (batch, channels, *space) with (filters, channels, *taps)."""
    if x.shape[1] != groups * weight.shape[1] or weight.shape[0] % groups:
        raise ShapeError(f"a weight of shape {weight.shape} does not fit {x.shape[1]} channels")
    shape = (x.shape[0], weight.shape[0], *(each.count for each in windows))
    type_ = product_type(x, weight)
    if not (x.size and weight.size):
        return ops.full(shape, 0, type_)
    operands = ops.cast(x, type_), ops.cast(weight, type_)
    return Conv(type_, shape, channels_last(shape), operands, tuple(windows), groups).whole


def filter_gradient(x: Tensor, gradient: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """The gradient of the weight of `convolve`, given that of its result.

    The gradient of its image is `convolve_transposed` of that gradient and the weight.
    """
    shape = (gradient.shape[1], x.shape[1] // groups, *(each.size for each in windows))
    operands = ops.cast(x, f32), ops.cast(gradient, f32)
    return FilterGradient(f32, shape, row_major(shape), operands, tuple(windows), groups).whole


def convolve_transposed(
    x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int
) -> Tensor:
    """The transpose of `convolve`, for a weight of (channels, filters, *taps).

    Of a `Window`, `before` is cut off the result, and `count` elements are kept.
    """
    (batch, channels, *space), (_, filters, *taps) = x.shape, weight.shape
    if channels != weight.shape[0] or channels % groups:
        raise ShapeError(f"a weight of shape {weight.shape} does not fit {channels} channels")
    shape = (batch, groups * filters, *(each.count for each in windows))
    if not (x.size and weight.size and math.prod(shape)):
        return ops.full(shape, 0, f32)
    # By phases, a small image is mostly padding, and a few filters leave the SIMD lanes idle.
    is_small = any(is_static(n) and n < size for n, size in zip(space, taps, strict=True))
    is_narrow = filters < _FEWEST_FILTERS < channels // groups
    if is_small or is_narrow or not is_static(*taps, *(each.before for each in windows)):
        return _by_overlap_add(x, weight, windows, groups)
    if all(each.step == 1 for each in windows):  # there is one phase
        phase = [_phases(each)[0] for each in windows]
        mirrored = _phase_filters(weight, phase, groups)
        return convolve(x, mirrored, [each.window for each in phase], groups)
    return _by_phases(x, weight, windows, groups)


def _by_overlap_add(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """One matmul gives each pixel's window, and those are added up."""
    (batch, channels, *space), (_, filters, *taps) = x.shape, weight.shape
    counts, rank, depth = [each.count for each in windows], len(space), channels // groups
    pixels = ops.reshape(x.move_axis(1, -1), (x.size // channels, groups, depth)).transpose(0, 1)
    matrix = ops.reshape(weight.move_axis(1, -1), (groups, depth, math.prod(taps) * filters))
    spread = ops.reshape(matmul(pixels, matrix), (groups, batch, *space, *taps, filters))
    for axis, each in enumerate(windows, 2):
        spread = pooling.overlap_add(spread.move_axis(2 + rank, axis + 1), axis, each)
    result = ops.reshape(spread.move_axis(0, -2), (batch, *counts, groups * filters))
    return result.move_axis(rank + 1, 1)


class _Phases(NamedTuple):
    """`width` neighbouring phases along one axis, which read the same `window` of the input.

    `taps` are those of the first phase. Each later phase has the taps after those.
    """

    width: int
    taps: range
    window: Window


def _phases(window: Window) -> list[_Phases]:
    """Input `i` and tap `t` reach result `i * step + t * dilation - before`.

    So the results of one *phase*, which are a step apart, are an ordinary convolution with some of
    the taps, from the last to the first.
    """
    size, step, dilation, before, count = window
    common, found = math.gcd(step, dilation), list[_Phases]()
    for phase in range(step):
        reaching = (t for t in range(size) if (phase + before - t * dilation) % step == 0)
        taps = range(next(reaching, size), size, step // common)
        lead = (taps[-1] * dilation - phase - before) // step if taps else 0
        own = Window(len(taps), 1, dilation // common, lead, ceildiv(count, step))
        last = found[-1] if found else None
        if last and last.window == own and (not taps or taps.start == last.taps.start + last.width):
            found[-1] = last._replace(width=last.width + 1)
        else:
            found.append(_Phases(1, taps, own))
    return found


def _by_phases(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """A convolution for each kind of phase. Their results are interleaved."""
    batch, filters, rank = x.shape[0], weight.shape[1], len(windows)
    phases = [_phases(each) for each in windows]
    margins = [max(each.window.before for each in along) for along in phases]

    def padded(x: Tensor, filler: int) -> Tensor:
        for axis, (along, margin) in enumerate(zip(phases, margins, strict=True), 2):
            ends = (each.window.reach - each.window.before for each in along if each.taps)
            x = ops.pad(x, axis, margin, max(max(ends, default=0) - x.shape[axis], 0), filler)
        return with_channels_last(x)

    x = quantization.on_integers(padded, ops.cast(x, f32))  # all phases read this one copy

    def results(chosen: list[_Phases]) -> Tensor:
        """The axes (batch, steps, phases, steps, phases, ..., groups, filters)."""
        if len(chosen) < rank:
            parts = [results([*chosen, each]) for each in phases[len(chosen)]]
            return ops.concat(parts, 2 + 2 * len(chosen))
        counts, widths = [each.window.count for each in chosen], [each.width for each in chosen]
        shape = (batch, *counts, groups, *widths, filters)
        if all(each.taps for each in chosen):
            pairs = zip(chosen, margins, strict=True)
            own = [each.window._replace(before=each.window.before - n) for each, n in pairs]
            product = convolve(x, _phase_filters(weight, chosen, groups), own, groups)
            result = ops.reshape(product.move_axis(1, -1), shape)
        else:
            result = ops.full(shape, 0, f32)
        interleaved = (axis for n in range(rank) for axis in (1 + n, rank + 2 + n))
        return result.permute([0, *interleaved, rank + 1, 2 * rank + 2])

    lengths = (round_up(each.count, each.step) for each in windows)
    result = ops.reshape(results([]), (batch, *lengths, groups * filters))
    result = replace(result, shape=(batch, *(each.count for each in windows), groups * filters))
    return result.move_axis(rank + 1, 1)


def _phase_filters(weight: Tensor, chosen: Sequence[_Phases], groups: int) -> Tensor:
    """From (channels, filters, *taps) to (groups x phases x filters, channels, *taps).

    The filters are the fastest axis in memory, so that no later copy transposes.
    """
    depth, rank = weight.shape[0] // groups, len(chosen)
    if groups == 1 and weight.size == math.prod(weight.shape[:2]):
        return weight.transpose(0, 1)
    # All phases pick their taps from one copy, which is the only one to take them apart.
    tap_major = dense_strides(weight.shape, [*range(2, weight.ndim), 0, 1])
    weight = ops.copy(ops.cast(weight, f32), tap_major)
    for axis, (width, taps, _) in enumerate(chosen, 2):
        used = weight.slice(axis, taps.start, taps[-1] + width)
        weight = used.windows(axis, width, taps.step).flip(axis)
    places, phases = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)
    by_tap = weight.split_axis(0, groups, depth).permute([*places, 1, 0, *phases, 2])
    by_tap = ops.map(lambda w: w, by_tap, strides=row_major(by_tap.shape), stored=(0,))
    shape = (*by_tap.shape[: rank + 1], math.prod(by_tap.shape[rank + 1 :]))
    return ops.reshape(by_tap, shape).permute([rank + 1, rank, *range(rank)])


def with_channels_last(x: Tensor) -> Tensor:
    """The same elements in memory, with each pixel's channels together."""
    x = ops.in_memory(x)
    return ops.copy(x, channels_last(x.shape)) if x.strides[1] != 1 and x.shape[1] > 1 else x
