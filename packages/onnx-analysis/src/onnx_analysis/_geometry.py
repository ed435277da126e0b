"""The sizes that operators with windows, scales or equations give, as runtimes compute them.

Shape propagation and the compiler share these. Each raises `Mismatch`, a `ValueError`, for what
cannot run. A length may be a number or any other `Size`.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from onnx_analysis import _sizes
from onnx_analysis._sizes import Mismatch, Size, below, ceil_divide, floor_divide, maximum, number

Ints = Sequence[int]

# Exporters write "to the end" as the largest int32 or int64.
ENDLESS = (2**31 - 1, 2**63 - 1)
_LARGEST_TERM, _LONGEST_PRODUCT = 1024, (1 << 23) - 1


@dataclass(frozen=True)
class Sliding:
    """`count` windows along an axis that is padded by `before` and `after`."""

    size: int
    step: int
    dilation: int
    before: int
    after: int
    count: int


def sliding(
    lengths: Ints,
    kernel_shape: Ints,
    *,
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    is_pooling: bool = False,
) -> list[Sliding]:
    """The windows of a convolution or a pooling, for each spatial axis.

    With `is_pooling`, an input that is shorter than a window may give one window or none.
    """
    windows = []
    for length, size, step, dilation, before, after in _axes(
        lengths, kernel_shape, strides, dilations, pads, auto_pad
    ):
        span = (size - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            count = ceil_divide(length, step)
            before, after = _halves(maximum((count - 1) * step + span - length, 0), auto_pad)
        else:
            # With ceil_mode a last window may overhang, but not start in the padding.
            reach = _sizes.minimum(after - span + step - 1, -1) if ceil_mode else after - span
            count = floor_divide(length + before + reach, step) + 1
        if is_pooling and not ceil_mode and number(count) is not None and count < 1:
            count = 1 - (span - length - before - after) // step  # C rounds towards zero.
        if below(count, 0 if is_pooling else 1):
            raise Mismatch(f"a window of {span} does not fit an axis of {length}")
        windows.append(Sliding(size, step, dilation, before, after, count))
    return windows


def transposed(
    lengths: Ints,
    kernel_shape: Ints,
    *,
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    auto_pad: str = "NOTSET",
    output_padding: Ints = (),
    output_shape: Ints = (),
) -> list[Sliding]:
    """The windows of a ConvTranspose. `before` and `after` are cut off, which leaves `count`."""
    rank, windows = len(lengths), []
    if len(output_padding) not in (0, rank) or len(output_shape) not in (0, rank, rank + 2):
        raise Mismatch(f"output_padding or output_shape does not fit {rank} spatial axes")
    for (length, size, step, dilation, before, after), extra, wanted in zip(
        _axes(lengths, kernel_shape, strides, dilations, pads, auto_pad),
        output_padding or [0] * rank,
        output_shape[-rank:] or [0] * rank,
        strict=True,
    ):
        whole = (length - 1) * step + (size - 1) * dilation + 1 + extra
        if wanted or auto_pad.startswith("SAME"):
            before, after = _halves(maximum(whole - (wanted or length * step), 0), auto_pad)
        if wanted and below(whole, wanted) and below(whole - extra + step - 1, wanted):
            raise Mismatch(f"an axis of {length} cannot grow to {wanted}")
        if below(count := wanted or whole - before - after, 1):
            raise Mismatch(f"the pads leave nothing of an axis of {whole}")
        windows.append(Sliding(size, step, dilation, before, after, count))
    return windows


def _axes(
    lengths: Ints, sizes: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str
) -> list[tuple[int, ...]]:
    rank, auto_pad = len(lengths), auto_pad or "NOTSET"
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad == "NOTSET" else [0] * (2 * rank)
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise Mismatch(f"{auto_pad!r} is no kind of auto_pad")
    if not rank or {len(sizes), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise Mismatch(f"the kernel, strides, dilations and pads do not fit {rank} spatial axes")
    if any(below(n, 1) for n in (*sizes, *strides, *dilations)) or min(pads) < 0:
        raise Mismatch("a kernel size, stride or dilation is under 1, or a pad is negative")
    return list(zip(lengths, sizes, strides, dilations, pads[:rank], pads[rank:], strict=True))


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    half = floor_divide(total, 2)
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def resized(
    lengths: Ints, scales: Sequence[float], sizes: Ints, policy: str = "stretch"
) -> list[tuple[int, np.float32 | None]]:
    """The new length and the scale of each axis. Runtimes work in float32, so 640 x 0.7 is 448.

    The scale is None where it is just the new length over the old.
    """
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(lengths):
        raise Mismatch(f"either scales or sizes must be given, for {len(lengths)} axes")
    if scales:
        factors = np.array(scales, np.float32)
        if not (np.isfinite(factors) & (factors > 0)).all():
            raise Mismatch("a scale is not positive")
        return [(_scaled(n, factor), factor) for n, factor in zip(lengths, factors, strict=True)]
    if any(below(size, 0) for size in sizes):
        raise Mismatch("a size is negative")
    if policy == "stretch":
        return [(size, None) for size in sizes]
    if policy not in ("not_larger", "not_smaller"):
        raise Mismatch(f"{policy!r} is no kind of keep_aspect_ratio_policy")
    if any(number(n) is None for n in (*lengths, *sizes)):
        return [(_sizes.size(None), None) for _ in sizes]
    old, new = (np.array([int(n) for n in each], np.float32) for each in (lengths, sizes))
    ratios = new / np.maximum(old, 1)
    factor = ratios.min() if policy == "not_larger" else ratios.max()
    return [(int(n * factor + np.float32(0.5)), factor) for n in old]


def _scaled(length: Size, factor: np.float32) -> Size:
    # A formula holds if the factor is a simple fraction, such as 0.75 or 1/300, or so little off
    # one that float32 never rounds a product across a whole number.
    exact = Fraction(float(factor))
    simple = exact.limit_denominator(_LARGEST_TERM)
    above, under = simple.as_integer_ratio()
    is_near = -simple / 2**25 < exact - simple <= simple / 2**24
    if is_near and above <= _LARGEST_TERM and not below(_LONGEST_PRODUCT // above, length):
        return floor_divide(length * above, under)
    if number(length) is None:
        return _sizes.size(None)
    if not (scaled := float(np.float32(int(length))) * float(factor)) < 2**63:
        raise Mismatch("a scale is too large")
    return int(np.float32(scaled))


def sliced(length: Size, start: Size, end: Size, step: Size) -> Size:
    """How many elements a Slice keeps of one axis."""
    if number(step) is None:
        return _sizes.size(None)
    if step > 0:
        first, last = _position(start, length, 0, length), _position(end, length, 0, length)
        return maximum(ceil_divide(last - first, step), 0)
    first = _position(start, length, 0, length - 1)
    last = -1 if end in ENDLESS else _position(end, length, -1, length - 1)
    return maximum(ceil_divide(first - last, -step), 0)


def _position(index: Size, length: Size, low: int, high: Size) -> Size:
    """An index counted from the start of its axis, and clamped."""
    if number(length) is None and number(index) is not None and abs(index) >= ENDLESS[0]:
        return high if index > 0 else _sizes.minimum(low, high)
    if _sizes.at_least(index, 0):
        return _sizes.minimum(index, high)
    if below(index, 0):
        position = maximum(length + index, low)
        return position if high == length else _sizes.minimum(position, high)
    return _sizes.size(None)


class Equation(NamedTuple):
    """The label of each axis of an Einsum. An ellipsis is `.1`, `.2` and so on from its end."""

    operands: list[list[str]]
    result: list[str]
    sizes: dict[str, int]


def equation(text: str, shapes: Sequence[Ints]) -> Equation:
    """Parse an Einsum. A size of 1 broadcasts, as in NumPy."""
    left, arrow, right = text.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes):
        raise Mismatch(f"{text!r} is not an equation of {len(shapes)} operands")
    operands = [
        _labels(term, len(x) - len(term) + 3) for term, x in zip(terms, shapes, strict=True)
    ]
    sizes: dict[str, int] = {}
    for labels, shape in zip(operands, shapes, strict=True):
        if len(labels) != len(shape) or not all(x.isalpha() or x[1:] for x in labels):
            raise Mismatch(f"{text!r} does not fit the shape {tuple(shape)}")
        for label, size in zip(labels, shape, strict=True):
            known = sizes.get(label, 1)
            is_diagonal = _sizes.differ(size, shape[labels.index(label)])
            if is_diagonal or (_sizes.differ(size, known) and 1 not in (size, known)):
                raise Mismatch(f"in {text!r}, {label} is both {known} and {size}")
            (sizes[label],) = _sizes.broadcast([known], [size])
    if not arrow:
        right = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    result = _labels(right, sum(label.startswith(".") for label in sizes))
    if len(set(result) & set(sizes)) < len(result):
        raise Mismatch(f"the result of {text!r} has a label twice, or one of no operand")
    return Equation(operands, result, sizes)


def _labels(term: str, hidden: int) -> list[str]:
    ellipsis = [f".{n}" for n in range(hidden, 0, -1)]
    parts = re.findall(r"\.\.\.|.", term)
    return [label for part in parts for label in (ellipsis if part == "..." else [part])]
