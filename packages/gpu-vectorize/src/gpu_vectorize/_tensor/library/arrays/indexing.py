"""Reading and writing through tensors of indices. Every index is checked."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_vectorize._ir import ArrayType, Builder, Failure, Kernel, Type, Value, boolean, f32, i64
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.accesses import Split, operand_views
from gpu_vectorize._tensor.ir.interpreter import MOST_ELEMENTS
from gpu_vectorize._tensor.ir.layout import CoreDims
from gpu_vectorize._tensor.ir.nodes import Address, Iota, Map, Scalar, Scatter
from gpu_vectorize._tensor.ir.sizes import Shape, Size, is_static, same, typical
from gpu_vectorize._tensor.ir.strides import ShapeError, broadcast_shapes, memory_order, merged_axes
from gpu_vectorize._tensor.ir.tensor import Tensor, replaced

# A scatter gives its threads so many blocks of neighbours at most, each a multiple of `_BLOCK`.
_MOST_BLOCKS, _BLOCK = 4, 32
_MOST_SUNK_MAPS, _CHEAP = 4, 6


def checked(index: Tensor, size: Size, failure: Failure, *, wraps: bool = False) -> Tensor:
    """The indices as int64, after a check against `size`. With `wraps`, -1 is the last."""
    if not size:
        raise ShapeError("an axis that is indexed is empty")
    places = ops.map(_checked, ops.distinct(index), ops.scalar(size, i64), failure, wraps)
    return places.expand(index.shape)


def _checked(index: Value, size: Value, failure: Failure, wraps: bool) -> Value:
    index = index.cast(i64)
    if wraps:
        index = (index < 0).select(index + size, index)
    is_inside = (index >= 0) & (index < size)
    index.builder.check(is_inside, failure.exception, failure.message)
    # A target may put the check off, so the index must be harmless without it.
    return is_inside.select(index, 0)


def gather(x: Tensor, indices: Mapping[int, Tensor]) -> Tensor:
    """`x`, with the index along some axes taken from tensors, which must be in range.

    The indices have as many axes as `x`, and broadcast with its other axes. An embedding is
    `gather(table[:, None, :], {0: words[None, :, None]})`.
    """
    return _gather(x, indices, _MOST_SUNK_MAPS)


def take(x: Tensor, axis: int, indices: NDArray[Any]) -> Tensor:
    """NumPy's `take` for known indices that are in range. Regular ones give a view."""
    flat, shape = indices.ravel(), replaced(x.shape, axis, *indices.shape)
    if not flat.size:
        return ops.full(shape, 0, x.type)
    repeats = int(np.argmax(flat != flat[0])) or flat.size
    count, first = flat.size // repeats, int(flat[0])
    step = int(flat[repeats]) - first if count > 1 else 1
    if np.array_equal(flat, np.repeat(first + step * np.arange(count), repeats)):
        picked = x.slice(axis, first, None, step).slice(axis, 0, count).unsqueeze(axis + 1)
        return ops.reshape(picked.expand(replaced(picked.shape, axis + 1, repeats)), shape)
    return gather_along(
        x, axis, ops.constant(indices.astype(np.int64), i64, is_frozen=flat.size <= MOST_ELEMENTS)
    )


def gather_along(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """`take`, for a tensor of indices."""
    spread = x
    for _ in range(indices.ndim):
        spread = spread.unsqueeze(axis + 1)
    places = ops.reshape(indices, (*[1] * (axis + 1), *indices.shape, *[1] * (x.ndim - axis - 1)))
    return gather(spread, {axis: places}).squeeze(axis)


def _gather(x: Tensor, indices: Mapping[int, Tensor], depth: int) -> Tensor:
    first, node = x, x.node
    for axis in indices:
        first = first.slice(axis, 0, 1)
    shape = broadcast_shapes(first.shape, *(index.shape for index in indices.values()))
    if depth < _MOST_SUNK_MAPS and not any(x.strides[axis] for axis in indices):
        return first.expand(shape)
    is_sunk = depth and isinstance(node, Map) and _may_sink(node, shape)
    if is_sunk and (result := _through_map(x, indices, shape, depth)):
        return result
    if isinstance(node, Iota | Scalar):
        return _gather(ops.copy(x), indices, 0)

    offset = None
    for axis, index in indices.items():
        stride = ops.scalar(x.strides[axis], i64)
        if offset is None:
            offset = ops.map(lambda i, step: i * step, index, stride)
        else:
            offset = ops.map(lambda i, step, rest: i * step + rest, index, stride, offset)
    return ops.map(lambda base, at: base.builder.gather(base, at), pointers(x, indices), offset)


def pointers(x: Tensor, axes: Collection[int]) -> Tensor:
    """The address of the first element along some axes, from which a map may gather along them."""
    node, first = x.node, x
    for axis in axes:
        first = first.slice(axis, 0, 1)
    reach = CoreDims(
        tuple(x.shape[axis] for axis in axes),
        tuple(x.strides[axis] * x.type.itemsize for axis in axes),
    )
    address = Address(x.type, node.shape, node.strides, (node.whole,), reach)
    return Tensor(address, first.shape, first.strides, first.offset)


def _through_map(
    x: Tensor, indices: Mapping[int, Tensor], shape: Shape, depth: int
) -> Tensor | None:
    """A few elements of `f(y)` are `f` of a few of `y`, so `f(y)` need not be stored."""
    match operand_views(x):
        case list(views):
            operands = tuple(_gather(y, indices, depth - 1).expand(shape) for y in views)
            node = x.node.with_operands(operands)
            node.shape, node.strides, node.origin = shape, ops.strides_like(shape, operands), None
            return node.whole
        case Split(axis, factor) if all(x.shape[axis] == 1 for x in indices.values()):
            if axis not in indices:  # as for the blocks of a quantised table
                spread = {n + (n > axis): x.unsqueeze(axis) for n, x in indices.items()}
                parts = x.split_axis(axis, x.shape[axis] // factor, factor)
                return ops.reshape(_gather(parts, spread, depth), shape)
    return None


def _may_sink(node: Map, shape: Shape) -> bool:
    is_plain = not (node.kernel.effect or any(p.is_position for p in node.kernel.arguments))
    # A cheap map that makes its table no smaller, as dequantising does, never repays being stored.
    source = max((typical(x.node.size) * x.type.itemsize for x in node.operands), default=0)
    is_light = node.kernel.cost <= _CHEAP and source <= typical(node.size) * node.type.itemsize
    return is_plain and (is_light or 2 * typical(math.prod(shape)) <= typical(node.size))


def scatter(
    x: Tensor, axis: int, index: Tensor, updates: Tensor, opcode: str | None = None
) -> Tensor:
    """`x`, with each update put at its `index` along `axis`, or combined there by `opcode`.

    The indices must be in range, and broadcast to the updates. Along the other axes, the updates
    are no longer than `x`. Those that meet at one element take effect in their order.
    """
    index, updates = ops.in_memory(index).expand(updates.shape), ops.in_memory(updates)
    result = ops.copy(x, ops.strides_like(x.shape, [x, updates]))
    target = result
    for other, size in enumerate(updates.shape):
        if other != axis:
            if size > x.shape[other]:
                raise ShapeError(f"updates of shape {updates.shape} do not fit {x.shape}")
            target = target.slice(other, 0, size)

    order = memory_order(target.shape, target.strides)
    views = [each.permute(order) for each in (target, index, updates)]
    target, index, updates = _in_blocks(views, order.index(axis))
    is_shared = same(index.strides[-1], 0)
    kernel = _scatter_kernel(x.type, opcode, is_shared)
    return Scatter(x.type, x.shape, result.strides, (result, target, index, updates), kernel).whole


def _in_blocks(views: list[Tensor], axis: int) -> list[Tensor]:
    """With the axes `(..., axis, block)`. A block is a run of neighbours, for one thread."""
    if axis == views[0].ndim - 1:
        return [x.unsqueeze(-1) for x in views]
    inner = slice(axis + 1, None)
    runs = merged_axes(views[0].shape[inner], [x.strides[inner] for x in views])
    *outer, length = [size for _, size in runs] or [1]
    counts = range(_MOST_BLOCKS, 0, -1) if is_static(length) else [1]
    count = next((n for n in counts if n > 1 and length % (n * _BLOCK) == 0), 1)
    shapes = ((*x.shape[: axis + 1], *outer, count, length // count) for x in views)
    return [ops.reshape(*pair).move_axis(axis, -2) for pair in zip(views, shapes, strict=True)]


@functools.cache
def _scatter_kernel(type_: Type, opcode: str | None, is_shared: bool) -> Kernel:
    """`for i, j: target[index[i, j], j] op= updates[i, j]`, on memory that no other thread has.

    If each `i` has one index that `is_shared` by its block, the inner loop can be vectorised.
    """
    b = Builder("scatter")
    target, index, updates = (b.parameter(ArrayType(t, 2, False)) for t in (type_, i64, type_))
    working = f32 if type_.is_narrow_float else type_
    opcode = (
        {"add": "or", "maximum": "or"}.get(opcode, "and") if opcode and type_ == boolean else opcode
    )

    def update(i: Value, shared: Value | None, j: Value) -> list[Value]:
        row = b.load(index, [i, j]) if shared is None else shared
        place, value = [row, j], b.load(updates, [i, j])
        if opcode:
            value = b.op(opcode, b.load(target, place).cast(working), value.cast(working))
        b.store(target, place, value.cast(type_))
        return [j + 1]

    def update_block(i: Value) -> list[Value]:
        first = b.const(0, i64)
        shared = b.load(index, [i, first]) if is_shared else None
        b.while_([first], lambda j: j < b.dim(updates, 1), functools.partial(update, i, shared))
        return [i + 1]

    b.while_([b.const(0, i64)], lambda i: i < b.dim(updates, 0), update_block)
    return b.finish([])
