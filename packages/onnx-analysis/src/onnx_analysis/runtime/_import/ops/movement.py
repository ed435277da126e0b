"""Operators that only make, measure or move elements. Most are views."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from gpu_vectorize._internal import Ints, ShapeError, Tensor, arranging, ops, strides
from onnx_analysis import _geometry
from onnx_analysis.runtime._import.ops.table import axes_of, lowers
from onnx_analysis.runtime._import.values import Array, Term, constant, element_type


@lowers("Identity")
def _identity(x: Term) -> Term:
    return x


@lowers("Shape")
def _shape(x: Term, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@lowers("Size")
def _size(x: Term) -> Array:
    return np.array(math.prod(x.shape), np.int64)


def _sizes(shape: Ints) -> Ints:
    if min(shape, default=0) < 0:
        raise ShapeError(f"{shape} has a negative size")
    return shape


@lowers("ConstantOfShape")
def _constant_of_shape(shape: Ints, *, value: Array | None = None) -> Array:
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), _sizes(shape))


@lowers("Range")
def _range(start: Array, limit: float, delta: float, *, stash_type: int = 1) -> Array:
    first = start.item()
    if not delta or not math.isfinite(steps := (limit - first) / delta):
        raise ShapeError(f"no range goes from {first} to {limit} by {delta}")
    count = -((first - limit) // delta) if isinstance(delta, int) else math.ceil(steps)
    return np.asarray(first + np.arange(max(count, 0)) * delta, start.dtype)


@lowers("EyeLike")
def _eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    height, width = x.shape
    return ops.cast(
        constant(np.eye(height, width, k, bool)), element_type(dtype) if dtype else x.type
    )


@lowers("Reshape")
def _reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    sizes = [x.shape[axis] if not (size or allowzero) else size for axis, size in enumerate(shape)]
    if sizes.count(-1) == 1 and (rest := -math.prod(sizes)) > 0:
        sizes[sizes.index(-1)] = x.size // rest
    return ops.reshape(x, _sizes(tuple(sizes)))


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
def _expand(x: Tensor, shape: Ints) -> Tensor:
    return x.expand(strides.broadcast_shapes(x.shape, _sizes(shape)))


@lowers("Tile", since=6)
def _tile(x: Tensor, repeats: Ints) -> Tensor:
    if len(repeats) != x.ndim:
        raise ShapeError(f"the repeats {repeats} do not fit the shape {x.shape}")
    return arranging.tile(x, _sizes(repeats))


@lowers("Slice")
def _slice(x: Tensor, starts: Ints, ends: Ints, axes: Ints = (), steps: Ints = ()) -> Tensor:
    count = len(starts)
    for axis, start, end, step in zip(
        axes_of(x, axes or range(count)), starts, ends, steps or [1] * count, strict=True
    ):
        size = x.shape[axis]
        # Unlike Python, ONNX moves a start that lies before the axis to its first element.
        start = max(start, -size)
        stop = None if end in _geometry.ENDLESS else end  # backwards too
        x = x.slice(axis, start, stop, max(-size - 1, min(step, size + 1)))
    return x


@lowers("Concat")
def _concat(*parts: Tensor, axis: int = 1) -> Tensor:
    filled = [x for x in parts if x.size] or parts
    return ops.concat(filled, filled[0].axis(axis))


@lowers("Split", since=2)
def _split(
    x: Tensor, split: Ints = (), *, axis: int = 0, num_outputs: int = 0, outputs: Sequence[bool]
) -> list[Tensor]:
    axis, count = x.axis(axis), len(outputs)
    size = x.shape[axis]
    each = -(-size // count)
    split = split or (*[each] * (count - 1), size - each * (count - 1))
    if sum(_sizes(split)) != size or len(split) != count:
        raise ShapeError(f"an axis of {size} does not fall into {count} parts of {split}")
    return [x.slice(axis, *ends) for ends in pairwise(accumulate(split, initial=0))]


@lowers("Pad", since=2)
def _pad(
    x: Tensor,
    pads: Ints,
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
def _trilu(x: Tensor, k: int = 0, *, upper: int = 1) -> Tensor:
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
