"""The sizes that operators with windows, scales or equations give, as runtimes compute them.

Shape propagation and the compiler share these. Each raises `ValueError` for what cannot run.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Ints = Sequence[int]


class Sliding(NamedTuple):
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
) -> list[Sliding]:
    """The windows of a convolution or a pooling, for each spatial axis."""
    windows = []
    for length, size, step, dilation, before, after in _axes(
        lengths, kernel_shape, strides, dilations, pads, auto_pad
    ):
        span = (size - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            needed = (-(-length // step) - 1) * step + span - length
            before, after = _halves(max(needed, 0), auto_pad)
        count = (length + before + after - span + (step - 1) * ceil_mode) // step + 1
        if ceil_mode and (count - 1) * step >= length + before:
            count -= 1  # the extra window may not start in the padding
        if count < 1:
            raise ValueError(f"a window of {span} does not fit an axis of {length}")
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
    for (length, size, step, dilation, before, after), extra, wanted in zip(
        _axes(lengths, kernel_shape, strides, dilations, pads, auto_pad),
        output_padding or [0] * rank,
        output_shape[-rank:] or [0] * rank,
        strict=True,
    ):
        whole = (length - 1) * step + (size - 1) * dilation + 1 + extra
        if wanted or auto_pad.startswith("SAME"):
            before, after = _halves(max(whole - (wanted or length * step), 0), auto_pad)
        if (count := wanted or whole - before - after) < 1:
            raise ValueError(f"the pads leave nothing of an axis of {whole}")
        windows.append(Sliding(size, step, dilation, before, after, count))
    return windows


def _axes(
    lengths: Ints, sizes: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str
) -> list[tuple[int, ...]]:
    rank = len(lengths)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad == "NOTSET" else [0] * (2 * rank)
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"{auto_pad!r} is no kind of auto_pad")
    if not rank or {len(sizes), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise ValueError(f"the kernel, strides, dilations and pads do not fit {rank} spatial axes")
    if min(*sizes, *strides, *dilations) < 1 or min(pads) < 0:
        raise ValueError("a kernel size, stride or dilation is under 1, or a pad is negative")
    return list(zip(lengths, sizes, strides, dilations, pads[:rank], pads[rank:], strict=True))


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    first = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return first, total - first


def resized(
    lengths: Ints, scales: Sequence[float], sizes: Ints, policy: str = "stretch"
) -> list[tuple[int, np.float32]]:
    """The new length and the scale of each axis. Runtimes work in float32, so 640 x 0.7 is 448."""
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(lengths):
        raise ValueError(f"either scales or sizes must be given, for {len(lengths)} axes")
    old = np.array(lengths, np.float32)
    if scales:
        factors = np.array(scales, np.float32)
        if not (np.isfinite(factors) & (factors > 0)).all():
            raise ValueError("a scale is not positive")
        return [(int(n * factor), factor) for n, factor in zip(old, factors, strict=True)]
    if min(sizes) < 0:
        raise ValueError("a size is negative")
    factors = np.array(sizes, np.float32) / np.maximum(old, 1)
    if policy == "stretch":
        return list(zip(sizes, factors, strict=True))
    factor = {"not_larger": factors.min(), "not_smaller": factors.max()}[policy]
    return [(int(n * factor + np.float32(0.5)), factor) for n in old]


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
        raise ValueError(f"{text!r} is not an equation of {len(shapes)} operands")
    operands = [
        _labels(term, len(x) - len(term) + 3) for term, x in zip(terms, shapes, strict=True)
    ]
    sizes: dict[str, int] = {}
    for labels, shape in zip(operands, shapes, strict=True):
        if len(labels) != len(shape):
            raise ValueError(f"{text!r} does not fit the shape {tuple(shape)}")
        for label, size in zip(labels, shape, strict=True):
            if sizes.setdefault(label, size) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                raise ValueError(f"in {text!r}, {label} is both {sizes[label]} and {size}")
    if not arrow:
        right = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    result = _labels(right, sum(label.startswith(".") for label in sizes))
    if len(set(result) & set(sizes)) < len(result):
        raise ValueError(f"the result of {text!r} has a label twice, or one of no operand")
    return Equation(operands, result, sizes)


def _labels(term: str, hidden: int) -> list[str]:
    ellipsis = [f".{n}" for n in range(hidden, 0, -1)]
    parts = re.findall(r"\.\.\.|.", term)
    return [label for part in parts for label in (ellipsis if part == "..." else [part])]
