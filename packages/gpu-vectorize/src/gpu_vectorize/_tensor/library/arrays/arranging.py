"""Tensors made of copies and parts of another."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from gpu_vectorize._ir import Number, Type, f64, i32, i64
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.sizes import Size, is_size
from gpu_vectorize._tensor.ir.strides import ShapeError
from gpu_vectorize._tensor.ir.tensor import Tensor, replaced

_FARTHEST = 1 << 30  # a diagonal beyond any matrix, whose distances still fit an int32


def arange(start: Number, step: Number, count: Size, type_: Type) -> Tensor:
    """`count` evenly spaced numbers. They are computed in 64 bits, and rounded once."""
    working = i64 if is_size(start) and is_size(step) else f64
    numbers = ops.iota(count), ops.scalar(start, working), ops.scalar(step, working)
    return ops.map(
        lambda i, first, by, to: (first + i.cast(by.type) * by).cast(to), *numbers, type_
    )


def tile(x: Tensor, repeats: Sequence[Size]) -> Tensor:
    """As NumPy's `tile`."""
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.ndim) + x.shape, strict=True))
    spread = ops.reshape(x, tuple(n for _, size in pairs for n in (1, size)))
    copies = spread.expand(tuple(n for pair in pairs for n in pair))
    return ops.reshape(copies, tuple(map(math.prod, pairs)))


def triangle(x: Tensor, diagonal: Size, *, upper: bool) -> Tensor:
    """As NumPy's `triu` or `tril`."""
    (height, width), sign = x.shape[-2:], 1 if upper else -1
    reach = max(-_FARTHEST, min(diagonal, _FARTHEST))
    numbers = ops.iota(height + width, i32).node
    distance = Tensor(numbers, (height, width), (-sign, sign), -sign * reach)
    return ops.map(
        lambda a, d, zero: (d >= 0).select(a, zero), x, distance, ops.full((), 0, x.type)
    )


def pad_from_edges(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    """NumPy's `pad` in the mode `reflect`, `edge` or `wrap`. A negative width then cuts."""
    margin = _MARGINS[mode]
    first, last = margin(x, axis, max(before, 0)), margin(x.flip(axis), axis, max(after, 0))
    whole = ops.concat([first, x, last.flip(axis)], axis)
    return ops.pad(whole, axis, min(before, 0), min(after, 0))


def _wrapped(x: Tensor, axis: int, width: int) -> Tensor:
    size = x.shape[axis]
    if width > size:
        if not size:
            raise ShapeError("an empty axis has no elements to pad with")
        x = tile(x, replaced((1,) * x.ndim, axis, -(-width // size)))
    return x.slice(axis, x.shape[axis] - width, None)


def _mirrored(x: Tensor, axis: int, width: int) -> Tensor:
    if width < x.shape[axis]:
        return x.slice(axis, 1, width + 1).flip(axis)
    return _wrapped(ops.concat([x, x.slice(axis, 1, -1).flip(axis)], axis), axis, width)


# Each gives the `width` elements that go before the first of an axis.
_MARGINS: dict[str, Callable[[Tensor, int, int], Tensor]] = {
    "reflect": _mirrored,
    "edge": lambda x, axis, width: _wrapped(x.slice(axis, 0, 1), axis, width),
    "wrap": _wrapped,
}
