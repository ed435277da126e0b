"""Ops that only move or make elements: copies, casts, fills, joins and padding."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gpu_vectorize._internal import (
    ShapeError,
    Tensor,
    Value,
    arranging,
    ir,
    op,
    ops,
    replaced,
    sizes,
    sliced,
    statistics,
    strides,
)
from irloom._torch.aten import dtypes, layouts
from irloom._torch.aten.arrays.views import axes_of
from irloom._torch.aten.dtypes import Unsupported, number, type_of
from irloom._torch.aten.layouts import Arguments, Layout
from irloom._torch.aten.table import Rule, by_name, lowers, register
from irloom._torch.private import OpOverload

# Each part of a concatenation is a launch of its own.
_MOST_PARTS = 64


def _converted(x: Tensor, dtype: torch.dtype | None = None, other: Tensor | None = None) -> Tensor:
    return ops.cast(x, other.type if other else type_of(dtype) if dtype else x.type)


def _unless_converted(op: OpOverload, arguments: Arguments) -> Tensor | None:
    """`to` and `contiguous` return the tensor itself if it is as they would make it."""
    x: Tensor = arguments["self"]
    wanted = arguments.get("memory_format")
    if arguments.get("copy") or by_name(_converted)(op, arguments).type != x.type:
        return None
    if wanted in (None, torch.preserve_format):
        return x
    if op is not torch.ops.aten.contiguous.default:
        return x if layouts.looks_channels_last(x) == (wanted != torch.contiguous_format) else None
    is_ready = strides.same_layout(x.shape, x.strides, layouts.preserved(x.shape, arguments))
    return x if is_ready else None


def _contiguous_arguments(arguments: Arguments) -> Arguments:
    """A schema gives a default memory format as its number."""
    is_default = arguments["memory_format"] == 0
    return {**arguments, "memory_format": torch.contiguous_format} if is_default else arguments


lowers("clone _to_copy lift_fresh_copy", layout=layouts.preserved)(_converted)
lowers(
    "to.dtype to.dtype_layout to.device to.other type_as",
    layout=layouts.preserved,
    alias=_unless_converted,
)(_converted)
register(
    "contiguous",
    Rule(
        by_name(_converted),
        lambda shape, arguments: layouts.preserved(shape, _contiguous_arguments(arguments)),
        lambda op, arguments: _unless_converted(op, _contiguous_arguments(arguments)),
    ),
)


@lowers("copy", layout=layouts.preserved)
def _copy(x: Tensor, src: Tensor | ir.Number) -> Tensor:
    return _as_tensor(src, x.type).expand(x.shape)


def _as_tensor(value: Tensor | ir.Number, type_: ir.Type) -> Tensor:
    return ops.cast(value, type_) if isinstance(value, Tensor) else number(value, type_)


def _fills(
    names: str, value: Callable[[Arguments], Any], layout: Layout = layouts.requested
) -> None:
    def lower(op: OpOverload, arguments: Arguments) -> Tensor:
        like, filler = arguments.get("self"), value(arguments)
        if arguments.get("dtype"):
            type_ = type_of(arguments["dtype"])
        elif like or "fill_value" in arguments:
            type_ = like.type if like else dtypes.result_type([filler])
        else:
            type_ = dtypes.default_float()
        shape = arguments.get("size", like.shape if like else ())
        return _as_tensor(filler, type_).expand(tuple(shape))

    register(names, Rule(lower, layout))


_fills("zeros new_zeros new_empty empty.memory_format _efficientzerotensor", lambda _: 0)
_fills("ones new_ones", lambda _: 1)
_fills("full new_full", lambda arguments: arguments["fill_value"])
_fills("scalar_tensor", lambda arguments: arguments["s"])
_fills("zero zeros_like empty_like", lambda _: 0, layout=layouts.preserved)
_fills("ones_like", lambda _: 1, layout=layouts.preserved)
_fills("full_like", lambda arguments: arguments["fill_value"], layout=layouts.preserved)
_fills("fill.Scalar fill.Tensor", lambda arguments: arguments["value"], layout=layouts.preserved)


@lowers("arange arange.start arange.start_step")
def _arange(
    end: float, start: float = 0, step: float = 1, dtype: torch.dtype | None = None
) -> Tensor:
    type_ = type_of(dtype) if dtype else dtypes.result_type([start, end, step, 0])
    is_whole = all(map(sizes.is_size, (start, end, step)))
    if not (is_whole or type_.kind == "float"):
        raise Unsupported("it counts integers in fractional steps")
    if not step or not ((end - start) * step >= 0 and (is_whole or math.isfinite(end - start))):
        raise ShapeError(f"no range goes from {start} to {end} by {step}")
    count: Any = -((start - end) // step) if is_whole else math.ceil((end - start) / step)
    return arranging.arange(start, step, count, type_)


@lowers("linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor")
def _linspace(
    start: Tensor | float, end: Tensor | float, steps: int, dtype: torch.dtype | None
) -> Tensor:
    type_ = type_of(dtype) if dtype else dtypes.default_float()
    if type_ not in (ir.f32, ir.f64):
        raise Unsupported("torch rounds its steps in a way of its own")
    ends = (_as_tensor(x, type_) for x in (start, end))
    return ops.map(_spaced, ops.iota(steps), ops.scalar(steps, ir.i64), *ends)


def _spaced(at: Value, steps: Value, start: Value, end: Value) -> Value:
    """Each half counts from its own end, so that both ends are exact."""
    step = (end - start) / (steps - 1).cast(start.type)
    rising = op("fma", step, at.cast(step.type), start)
    falling = op("fma", step, (at + 1 - steps).cast(step.type), end)
    return steps.eq(1).select(start, (at < steps >> 1).select(rising, falling))


@lowers("logspace logspace.Tensor_Tensor logspace.Tensor_Scalar logspace.Scalar_Tensor")
def _logspace(
    start: Tensor | float, end: Tensor | float, steps: int, base: float, dtype: torch.dtype | None
) -> Tensor:
    type_ = type_of(dtype) if dtype else dtypes.default_float()
    if type_ not in (ir.f32, ir.f64):
        raise Unsupported("torch rounds its steps in a way of its own")
    exponents = _linspace(_as_tensor(start, type_), _as_tensor(end, type_), steps, torch.float64)
    return ops.cast(ops.map(lambda a, b: op("pow", a, b), number(base, ir.f64), exponents), type_)


@lowers("cat concat concatenate", layout=layouts.concatenated)
def _cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    if len(tensors) > _MOST_PARTS:
        raise Unsupported(f"it joins more than {_MOST_PARTS} tensors")
    type_ = functools.reduce(dtypes.promote, (x.type for x in tensors))
    parts = [x for x in tensors if x.ndim != 1 or x.shape[0]] or tensors[:1]
    if not parts[0].shape:
        raise ShapeError("0-d tensors cannot be joined")
    return ops.concat([ops.cast(x, type_) for x in parts], parts[0].axis(dim))


@lowers("stack", layout=layouts.stacked)
def _stack(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return _cat([x.unsqueeze(dim) for x in tensors], dim)


@lowers("flip", layout=layouts.preserved)
def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    return functools.reduce(Tensor.flip, axes_of(x, dims), x)


@lowers(
    "roll",
    layout=lambda shape, a: (layouts.suggested if a["dims"] else layouts.contiguous)(shape, a),
)
def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    if not dims:
        return ops.reshape(_roll(ops.reshape(x, (x.size,)), shifts, [0]), x.shape)
    for shift, axis in zip(shifts, map(x.axis, dims), strict=True):
        cut = -shift % x.shape[axis]
        x = ops.concat([x.slice(axis, cut, None), x.slice(axis, 0, cut)], axis)
    return x


@lowers("repeat")
def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    return arranging.tile(x, repeats)


lowers("tril", alone=True)(lambda x, diagonal: arranging.triangle(x, diagonal, upper=False))
lowers("triu", alone=True)(lambda x, diagonal: arranging.triangle(x, diagonal, upper=True))


def _sides(x: Tensor, widths: Sequence[int]) -> list[tuple[int, int, int]]:
    """Each padded axis, with its two widths. torch lists them from the last axis."""
    axes = reversed(range(x.ndim))
    return list(zip(axes, widths[::2], widths[1::2], strict=False))


@lowers(
    "constant_pad_nd",
    layout=lambda shape, a: (
        layouts.suggested if max(a["pad"], default=0) > 0 else layouts.preserved
    )(shape, a),
)
def _constant_pad(x: Tensor, pad: Sequence[int], value: ir.Number) -> Tensor:
    for axis, before, after in _sides(x, pad):
        x = ops.pad(x, axis, before, after, number(value, x.type))
    return x


def _edge_pads(kind: str, mode: str) -> None:
    def lower(x: Tensor, padding: Sequence[int]) -> Tensor:
        for axis, before, after in _sides(x, padding):
            if mode == "reflect" and max(before, after) >= x.shape[axis]:
                raise ShapeError(f"an axis of {x.shape[axis]} is too short to mirror")
            x = arranging.pad_from_edges(x, axis, before, after, mode)
        return x

    lowers(f"{kind}_pad1d", alone=True)(lower)
    lowers(f"{kind}_pad2d {kind}_pad3d", layout=layouts.suggested, alone=True)(lower)


_edge_pads("reflection", "reflect")
_edge_pads("replication", "edge")


@lowers("slice_scatter", layout=layouts.scattered_into)
def _slice_scatter(
    x: Tensor, src: Tensor, dim: int, start: int | None, end: int | None, step: int
) -> Tensor:
    axis = x.axis(dim)
    first, count = sliced(x.shape[axis], start, end, step)
    last = first + (count - 1) * step
    src = ops.cast(src, x.type).expand(replaced(x.shape, axis, count))
    parts = [x.slice(axis, 0, first), src, x.slice(axis, last + 1, None)]
    if step > 1 and count > 1:
        # Every element of `src` but the last is followed by a gap, which keeps what `x` has there.
        gaps = x.slice(axis, first, last).split_axis(axis, count - 1, step)
        pairs = [src.slice(axis, 0, -1).unsqueeze(axis + 1), gaps.slice(axis + 1, 1, None)]
        woven = ops.reshape(ops.concat(pairs, axis + 1), replaced(x.shape, axis, last - first))
        parts[1:2] = woven, src.slice(axis, -1, None)
    return ops.concat(parts, axis)


@lowers("select_scatter", layout=layouts.scattered_into)
def _select_scatter(x: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    axis = x.axis(dim)
    start = index + x.shape[axis] if index < 0 else index
    return _slice_scatter(x, src.unsqueeze(axis), axis, start, start + 1, 1)


@lowers("diagonal_scatter", layout=layouts.scattered_into)
def _diagonal_scatter(x: Tensor, src: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    rows, columns = x.axis(dim1), x.axis(dim2)
    # The diagonal is padded to the length of the rows' axis, and stands in every column.
    first = max(-offset, 0)
    line = ops.pad(src, src.ndim - 1, first, x.shape[rows] - first - src.shape[-1]).unsqueeze(-1)
    others = [axis for axis in range(x.ndim) if axis not in (rows, columns)]
    spread = line.permute([[*others, rows, columns].index(axis) for axis in range(x.ndim)])
    indices = (ops.index_along(axis, x.shape) for axis in (rows, columns))
    return ops.map(
        lambda old, new, i, j, shift: (j - i).eq(shift).select(new, old),
        x,
        ops.cast(spread, x.type),
        *indices,
        ops.scalar(offset, ir.i64),
    )


@lowers(
    "replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward",
    layout=layouts.suggested,
)
def _replication_pad_backward(x: Tensor, self: Tensor, padding: Sequence[int]) -> Tensor:
    grad = dtypes.widened(x)
    for axis, before, after in _sides(x, padding):
        # Once a cut is undone, each end takes the sum of its own gradient and its copies'.
        grad = ops.pad(grad, axis, max(-before, 0), max(-after, 0))
        ends = (max(before, 0) + 1, -max(after, 0) - 1) if self.shape[axis] > 1 else (None, None)
        first = statistics.reduce("add", grad.slice(axis, 0, ends[0]), [axis])
        last = statistics.reduce("add", grad.slice(axis, ends[1], None), [axis])
        grad = (
            first if ends[0] is None else ops.concat([first, grad.slice(axis, *ends), last], axis)
        )
    return ops.cast(grad, x.type)
