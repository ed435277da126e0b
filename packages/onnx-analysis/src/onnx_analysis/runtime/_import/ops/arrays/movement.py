"""Operators that only make, measure or move elements. Most are views."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from gpu_vectorize._internal import (
    Ints,
    Shape,
    ShapeError,
    Size,
    Tensor,
    arranging,
    ir,
    op,
    ops,
    sizes,
    strides,
)
from onnx_analysis import _geometry
from onnx_analysis.runtime._import.ops.table import KnownTerm, Run, axes_of, lowers
from onnx_analysis.runtime._import.values import Array, Term, constant, element_type

_LONGEST_STEP = 1 << 40  # beyond any axis, and still safe to multiply by a stride


@lowers("Identity")
def _identity(x: Term) -> Term:
    return x


@lowers("Shape")
def _shape(x: Term, *, start: int = 0, end: int | None = None) -> Tensor:
    shape = x.shape[start:end]
    if sizes.is_static(*shape):
        return constant(np.array(shape, np.int64))
    return ops.concat([ops.scalar(size, ir.i64).expand((1,)) for size in shape], 0)


@lowers("Size")
def _size(x: Term) -> Tensor:
    return ops.scalar(math.prod(x.shape), ir.i64)


def _sizes(shape: Shape) -> Shape:
    if any(size < 0 for size in shape):
        raise ShapeError(f"{shape} has a negative size")
    return shape


@lowers("ConstantOfShape")
def _constant_of_shape(shape: Shape, *, value: Array | None = None) -> Tensor:
    return constant(np.zeros((), np.float32) if value is None else value.reshape(())).expand(
        _sizes(shape)
    )


@lowers("Range")
def _range(start: KnownTerm, limit: Term, delta: float, *, stash_type: int = 1, run: Run) -> Tensor:
    """A computed limit makes the count a symbol, whatever its type is."""
    assert start.array is not None
    first, type_ = start.array.item(), start.tensor.type
    if not delta:
        raise ShapeError(f"no range goes from {first} by 0")
    if type_.kind != "float":
        last, _ = run.wait_for(limit.tensor)
        return arranging.arange(first, delta, max(-((first - last) // delta), 0), type_)
    numbers = (ops.scalar(float(x), ir.f64) for x in (first, delta))
    count, _ = run.wait_for(ops.map(_steps, ops.cast(limit.tensor, ir.f64), *numbers))
    return arranging.arange(float(first), float(delta), count, type_)


def _steps(limit: ir.Value, first: ir.Value, delta: ir.Value) -> ir.Value:
    steps = (limit - first) / delta
    limit.builder.check(abs(steps) < 2.0**62, ValueError, "a Range has no end")
    return op("maximum", op("ceil", steps), 0).cast(ir.i64)


@lowers("EyeLike")
def _eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    (_, _), type_ = x.shape, element_type(dtype) if dtype else x.type
    row, column = (ops.index_along(axis, x.shape) for axis in range(2))
    is_on = ops.map(lambda i, j, shift: (j - i).eq(shift), row, column, ops.scalar(k, ir.i64))
    return ops.cast(is_on, type_)


@lowers("Reshape")
def _reshape(x: Tensor, shape: Shape, *, allowzero: int = 0) -> Tensor:
    new = [x.shape[axis] if not (size or allowzero) else size for axis, size in enumerate(shape)]
    if new.count(-1) == 1 and (rest := -math.prod(new)) > 0:
        new[new.index(-1)] = x.size // rest
    return ops.reshape(x, _sizes(tuple(new)))


@lowers("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.ndim else x.axis(axis)
    return ops.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@lowers("Squeeze")
def _squeeze(x: Tensor, axes: Ints = ()) -> Tensor:
    if any(x.shape[axis] != 1 for axis in axes_of(x, axes)):
        raise ShapeError(f"the axes {axes} of the shape {x.shape} do not all have one element")
    return x.squeeze(*(axes_of(x, axes) or range(x.ndim)))


@lowers("Unsqueeze")
def _unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    return functools.reduce(Tensor.unsqueeze, sorted(axes_of(x, axes, len(axes))), x)


@lowers("Transpose")
def _transpose(x: Tensor, *, perm: Ints = ()) -> Tensor:
    return x.permute(perm or range(x.ndim)[::-1])


@lowers("Expand")
def _expand(x: Tensor, shape: Shape) -> Tensor:
    return x.expand(strides.broadcast_shapes(x.shape, _sizes(shape)))


@lowers("Tile", since=6)
def _tile(x: Tensor, repeats: Shape) -> Tensor:
    if len(repeats) != x.ndim:
        raise ShapeError(f"the repeats {repeats} do not fit the shape {x.shape}")
    return arranging.tile(x, _sizes(repeats))


@lowers("Slice")
def _slice(x: Tensor, starts: Shape, ends: Shape, axes: Ints = (), steps: Ints = ()) -> Tensor:
    count = len(starts)
    for axis, start, end, step in zip(
        axes_of(x, axes or range(count)), starts, ends, steps or [1] * count, strict=True
    ):
        size = x.shape[axis]
        # Unlike Python, ONNX moves a start that lies before the axis to its first element.
        start = max(start, -size) if start < 0 else start
        stop = None if sizes.is_static(end) and end in _geometry.ENDLESS else end  # backwards too
        x = x.slice(axis, start, stop, max(-_LONGEST_STEP, min(step, _LONGEST_STEP)))
    return x


@lowers("Concat")
def concat(*parts: Tensor, axis: int = 1) -> Tensor:
    filled = [x for x in parts if x.size] or parts
    return ops.concat(filled, filled[0].axis(axis))


@lowers("Split", since=2)
def _split(
    x: Tensor, split: Shape = (), *, axis: int = 0, num_outputs: int = 0, outputs: Sequence[bool]
) -> list[Tensor]:
    axis, count = x.axis(axis), len(outputs)
    size = x.shape[axis]
    each = sizes.ceildiv(size, count)
    split = split or (*[each] * (count - 1), size - each * (count - 1))
    if sum(_sizes(split)) != size or len(split) != count:
        raise ShapeError(f"an axis of {size} does not fall into {count} parts of {split}")
    return [x.slice(axis, *ends) for ends in pairwise(accumulate(split, initial=0))]


@lowers("Pad", since=2)
def _pad(
    x: Tensor,
    pads: Shape,
    constant_value: Tensor | None = None,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
    value: float = 0,
) -> Tensor:
    padded = axes_of(x, range(x.ndim) if axes is None else axes)
    has_filler = constant_value and constant_value.size
    filler = ops.reshape(constant_value, ()) if constant_value and has_filler else value
    for axis, before, after in zip(padded, pads[: len(padded)], pads[len(padded) :], strict=True):
        _sizes((x.shape[axis] + before + after,))
        if mode == "constant":  # a cut may reach into the other end's padding
            x = ops.pad(x, axis, max(before, 0), max(after, 0), filler)
            x = ops.pad(x, axis, min(before, 0), min(after, 0))
        else:
            x = ops.pad(x, axis, min(before, 0), min(after, 0))
            x = arranging.pad_from_edges(x, axis, max(before, 0), max(after, 0), mode)
    return x


@lowers("Trilu")
def _trilu(x: Tensor, k: Size = 0, *, upper: int = 1) -> Tensor:
    return ops.cast(arranging.triangle(ops.widened(x), k, upper=bool(upper)), x.type)


@lowers("DepthToSpace")
def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), n = x.shape, *_sizes((blocksize,))
    depth = channels // (n * n)
    if mode == "DCR":
        blocks = x.split_axis(1, n, n, depth).permute((0, 3, 4, 1, 5, 2))
    else:
        blocks = x.split_axis(1, depth, n, n).permute((0, 1, 4, 2, 5, 3))
    return ops.reshape(blocks, (batch, depth, height * n, width * n))


@lowers("SpaceToDepth")
def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), n = x.shape, *_sizes((blocksize,))
    blocks = ops.reshape(x, (batch, channels, height // n, n, width // n, n))
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return ops.reshape(blocks.permute(order), (batch, channels * n * n, height // n, width // n))
