"""Ops that return views."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate

from gpu_vectorize._internal import Shape, ShapeError, Tensor, ops, sizes
from irloom._torch.aten.layouts import Arguments
from irloom._torch.aten.table import Rule, by_name, register, view
from irloom._torch.private import OpOverload


def axes_of(x: Tensor, dim: int | Sequence[int]) -> list[int]:
    """The axes that `dim` names. A 0-d tensor takes 0 and -1, and has none."""
    axes = [x.axis(each) for each in (dim if isinstance(dim, Sequence) else [dim])]
    if len(set(axes)) < len(axes):
        raise ShapeError(f"the axes {dim} repeat")
    return axes if x.shape else []


def inferred(shape: Sequence[int], size: int) -> Shape:
    """A shape with its -1 worked out."""
    known = -math.prod(shape)
    return tuple(size // (known or 1) if each == -1 else each for each in shape)


view("alias detach")(lambda x: x)
view("permute")(lambda x, dims: x.permute(axes_of(x, dims)))
view("transpose.int")(lambda x, dim0, dim1: x.transpose(dim0, dim1))
view("t")(lambda x: x.transpose(0, -1))
view("unsqueeze")(lambda x, dim: x.unsqueeze(dim))
view("select.int")(lambda x, dim, index: x.select(_axis(x, dim), index))
view("slice.Tensor")(lambda x, dim, start, end, step: x.slice(_axis(x, dim), start, end, step))
view("unbind.int")(lambda x, dim: [x.select(x.axis(dim), i) for i in range(x.shape[x.axis(dim)])])
view("diagonal")(lambda x, offset, dim1, dim2: x.diagonal(x.axis(dim1), x.axis(dim2), offset))


def _axis(x: Tensor, dim: int) -> int:
    if not x.shape:
        raise ShapeError("a 0-d tensor has no axis")
    return x.axis(dim)


@view("squeeze squeeze.dim squeeze.dims")
def _squeeze(x: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    return x.squeeze(*(range(x.ndim) if dim is None else axes_of(x, dim)))


@view("expand")
def _expand(x: Tensor, size: Sequence[int]) -> Tensor:
    own = (1,) * (len(size) - x.ndim) + x.shape
    return x.expand(tuple(old if new == -1 else new for old, new in zip(own, size, strict=False)))


@view("unfold")
def _unfold(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    return x.windows(x.axis(dimension), size, step) if x.shape else x.unsqueeze(0).slice(0, 0, size)


@view("split_with_sizes unsafe_split_with_sizes")
def _split_with_sizes(x: Tensor, split_sizes: Sequence[int], dim: int) -> list[Tensor]:
    axis, ends = _axis(x, dim), list(accumulate(split_sizes))
    if ends[-1] != x.shape[axis]:
        raise ShapeError(f"the sizes {split_sizes} do not add up to {x.shape[axis]}")
    return [x.slice(axis, end - size, end) for size, end in zip(split_sizes, ends, strict=True)]


@view("split.Tensor unsafe_split.Tensor")
def _split(x: Tensor, split_size: int, dim: int) -> list[Tensor]:
    axis = _axis(x, dim)
    starts = (n * split_size for n in range(sizes.ceildiv(x.shape[axis], split_size)))
    return [x.slice(axis, start, start + split_size) for start in starts]


@view("chunk unsafe_chunk")
def _chunk(x: Tensor, chunks: int, dim: int) -> list[Tensor]:
    return _split(x, sizes.ceildiv(x.shape[_axis(x, dim)], chunks), dim)


def _reshapes(names: str, new_shape: Callable[..., Shape]) -> None:
    """Enter ops that give a view where strides allow one, and otherwise a contiguous copy."""
    shape_of = by_name(new_shape)

    def lower(op: OpOverload, arguments: Arguments) -> Tensor:
        return ops.reshape(arguments["self"], shape_of(op, arguments))

    def alias(op: OpOverload, arguments: Arguments) -> Tensor | None:
        result: Tensor | None = arguments["self"].view(shape_of(op, arguments))
        return result

    register(names, Rule(lower, alias=alias, is_view=True))


def _flattened(x: Tensor, start_dim: int, end_dim: int) -> Shape:
    first, last = x.axis(start_dim), x.axis(end_dim) + 1
    return (*x.shape[:first], math.prod(x.shape[first:last]), *x.shape[last:])


_reshapes("view _unsafe_view _reshape_alias", lambda x, size: inferred(size, x.size))
_reshapes("reshape", lambda x, shape: inferred(shape, x.size))
_reshapes("flatten.using_ints", _flattened)
