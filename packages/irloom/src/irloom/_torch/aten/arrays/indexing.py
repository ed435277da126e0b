"""Ops that read or write through tensors of indices."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gpu_vectorize._internal import (
    Shape,
    ShapeError,
    Tensor,
    Value,
    call_ufunc,
    indexing,
    ir,
    op,
    ops,
    strides,
)
from irloom._torch.aten import layouts
from irloom._torch.aten.dtypes import Unsupported, number, opmath, require_room
from irloom._torch.aten.layouts import Arguments
from irloom._torch.aten.table import lowers

_OUT_OF_RANGE = ir.Failure(IndexError, "index out of range in self")
_OUT_OF_BOUNDS = ir.Failure(RuntimeError, "index is out of bounds for its dimension")
_BAD_SUBSCRIPT = ir.Failure(IndexError, "index is out of bounds for its dimension")
_REDUCTIONS = {
    "sum": "add",
    "add": "add",
    "prod": "mul",
    "multiply": "mul",
    "amax": "maximum",
    "amin": "minimum",
}


def _at_least_1d(x: Tensor) -> Tensor:
    return x if x.shape else x.unsqueeze(0)


def _picked(x: Tensor, indices: dict[int, Tensor], place: int) -> Tensor:
    """`x` with checked indices for some axes. Their shape goes to `place` among the rest."""
    shape = strides.broadcast_shapes(*(index.shape for index in indices.values()))
    count, rest = len(indices), [axis for axis in range(x.ndim) if axis not in indices]
    x = x.permute([*indices, *rest])
    for _ in shape:
        x = x.unsqueeze(count + place)
    after = len(rest) - place
    spread = [
        ops.reshape(i, (1,) * (x.ndim - i.ndim - after) + i.shape + (1,) * after)
        for i in indices.values()
    ]
    return indexing.gather(x, dict(enumerate(spread))).squeeze(*range(count))


@lowers("embedding")
def _embedding(x: Tensor, indices: Tensor) -> Tensor:
    return _picked(x, {0: indexing.checked(indices, x.shape[0], _OUT_OF_RANGE)}, 0)


@lowers("index_select")
def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    axis, source = x.axis(dim), _at_least_1d(x)
    failure = _OUT_OF_RANGE if axis == 0 else _OUT_OF_BOUNDS
    rows = indexing.checked(_at_least_1d(index), source.shape[axis], failure)
    result = _picked(source, {axis: rows}, axis)
    return result if x.shape else ops.reshape(result, ())


def _subscripts(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[dict[int, Tensor], int]:
    """The checked index of each axis that has one, and where their shape goes in the result."""
    given = {axis: index for axis, index in enumerate(indices) if index}
    if any(index.type in (ir.boolean, ir.u8) for index in given.values()):
        raise Unsupported("a mask makes its shape depend on data")
    checked = {
        axis: indexing.checked(index, x.shape[axis], _BAD_SUBSCRIPT, wraps=True)
        for axis, index in given.items()
    }
    are_adjacent = max(given) - min(given) == len(given) - 1
    return checked, min(given) if are_adjacent else 0


def _index_layout(shape: Shape, arguments: Arguments) -> Shape:
    """TensorIterator follows the axes that are not indexed, and then the indices."""
    return _index(arguments["self"], arguments["indices"]).strides


@lowers("index.Tensor _unsafe_index.Tensor", layout=_index_layout)
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return _picked(x, *_subscripts(x, indices))


def _within(x: Tensor, shape: Shape, but: int | None = None) -> Tensor:
    """The corner of `x` that has this shape."""
    if x.ndim != len(shape) or any(n > x.shape[a] for a, n in enumerate(shape) if a != but):
        raise ShapeError(f"an index of shape {shape} does not fit {x.shape}")
    for axis, size in enumerate(shape):
        x = x if axis == but else x.slice(axis, 0, size)
    return x


@lowers("gather")
def _gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    axis, source, places = x.axis(dim), _at_least_1d(x), _at_least_1d(index)
    places = indexing.checked(places, source.shape[axis], _OUT_OF_BOUNDS)
    result = indexing.gather(_within(source, places.shape, axis), {axis: places})
    return ops.reshape(result, index.shape)


def _scattered(x: Tensor, dim: int, index: Tensor, updates: Tensor, opcode: str | None) -> Tensor:
    axis, base, places = x.axis(dim), _at_least_1d(x), _at_least_1d(index)
    updates = _within(_at_least_1d(updates), places.shape)
    places = indexing.checked(places, base.shape[axis], _OUT_OF_BOUNDS)
    return ops.reshape(indexing.scatter(base, axis, places, updates, opcode), x.shape)


@lowers("scatter.src scatter.value scatter.reduce scatter.value_reduce", is_sparse=True)
def _scatter(
    x: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | None = None,
    value: ir.Number = 0,
    reduce: str | None = None,
) -> Tensor:
    updates = src or number(value, x.type).expand(index.shape)
    return _scattered(x, dim, index, updates, reduce and _REDUCTIONS[reduce])


@lowers("scatter_add", is_sparse=True)
def _scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _scattered(x, dim, index, src, "add")


@lowers("scatter_reduce.two", is_sparse=True)
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool
) -> Tensor:
    if x.type == ir.boolean and reduce == "mean":
        raise Unsupported("it averages bools")
    opcode, base = "add" if reduce == "mean" else _REDUCTIONS[reduce], x
    if not include_self:
        (identity,) = ir.combiner(opcode, opmath(x.type)).identity
        start = ops.cast(ops.full(index.shape, identity, opmath(x.type)), x.type)
        base = _scattered(x, dim, index, start, None)
    result = _scattered(base, dim, index, src, opcode)
    if reduce != "mean":
        return result
    own, ones = ops.full(x.shape, int(include_self), ir.i32), ops.full(index.shape, 1, ir.i32)
    return ops.map(_mean, result, _scattered(own, dim, index, ones, "add"))


def _mean(total: Value, count: Value) -> Value:
    wide = total.cast(opmath(total.type))
    count = op("maximum", count, 1).cast(wide.type)
    mean = wide / count if wide.type.kind == "float" else call_ufunc("floor_divide", wide, count)
    return mean.cast(total.type)


@lowers("index_reduce", is_sparse=True)
def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Tensor:
    after = [1] * (source.ndim - x.axis(dim) - 1)
    places = ops.reshape(index, (index.size, *after)).expand(_at_least_1d(source).shape)
    return _scatter_reduce(x, dim, places, source, reduce, include_self)


def _flat(x: Tensor) -> Tensor:
    return ops.reshape(x, (x.size,))


@lowers("take")
def _take(x: Tensor, index: Tensor) -> Tensor:
    return _index(_flat(x), [index])


@lowers("put", layout=layouts.preserved, is_sparse=True)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return ops.reshape(_index_put(_flat(x), [_flat(index)], _flat(source), accumulate), x.shape)


@lowers("masked_scatter", is_sparse=True)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Multimodal models put the features of an image among those of their text in this way."""
    shape = strides.broadcast_shapes(x.shape, mask.shape)
    # Where the mask is the same along the last axis, one count serves a whole row.
    rows = mask.expand(shape)
    rows = ops.distinct(rows, [len(shape) - 1]) if shape else rows
    width, flags = math.prod(shape) // rows.size, _flat(rows).unsqueeze(1)
    (counts,) = ops.scan(ir.combiner("add", ir.i64), [ops.cast(flags, ir.i64)], 0)
    numbers = counts, ops.iota(width), ops.scalar(width, ir.i64)
    places = ops.map(lambda on, n, at, size: on.select((n - 1) * size + at, 0), flags, *numbers)
    failure = ir.Failure(RuntimeError, "the source has fewer elements than the mask has ones")
    taken = indexing.gather_along(_flat(source), 0, indexing.checked(places, source.size, failure))
    return ops.map(Value.select, mask, ops.reshape(taken, shape), x)


@lowers("index_fill.int_Scalar index_fill.int_Tensor", layout=layouts.preserved, is_sparse=True)
def _index_fill(x: Tensor, dim: int, index: Tensor, value: Tensor | ir.Number) -> Tensor:
    if isinstance(value, Tensor):
        require_room(value, x.type)
    filler = value if isinstance(value, Tensor) else number(value, x.type)
    subscripts = [*[None] * x.axis(dim), _at_least_1d(index)]
    return ops.reshape(_index_put(_at_least_1d(x), subscripts, filler, False), x.shape)


@lowers("index_put _unsafe_index_put", layout=layouts.preserved, is_sparse=True)
def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    """The axes that are indexed become the first, as one, and the indices one list."""
    subscripts, place = _subscripts(x, indices)
    order = [*subscripts, *(axis for axis in range(x.ndim) if axis not in subscripts)]
    moved = x.permute(order)
    rest, (row, *others) = moved.shape[len(subscripts) :], subscripts.values()
    for size, index in zip(moved.shape[1:], others, strict=False):
        row = ops.map(
            lambda outer, n, inner: outer * n + inner, row, ops.scalar(size, ir.i64), index
        )

    shape = (*rest[:place], *row.shape, *rest[place:])
    values = ops.cast(values, x.type).squeeze(*range(values.ndim - len(shape))).expand(shape)
    end = place + row.ndim
    values = values.permute([*range(place, end), *range(place), *range(end, len(shape))])
    result = indexing.scatter(
        ops.reshape(moved, (moved.size // math.prod(rest), *rest)),
        0,
        ops.reshape(row, (row.size, *[1] * len(rest))),
        ops.reshape(values, (row.size, *rest)),
        "add" if accumulate else None,
    )
    return ops.reshape(result, moved.shape).permute([order.index(a) for a in range(x.ndim)])
