"""NumPy's functions that rearrange an array without computing anything."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_vectorize._python.array_functions import asarray, at_least_vector, constant_axis
from gpu_vectorize._python.arrays import (
    Array,
    Indices,
    as_array,
    as_assigned,
    assign,
    derived,
    element_at,
    equal,
    product,
    require_broadcast,
    size_of,
    stored_copy,
    view,
)
from gpu_vectorize._python.context import Context
from gpu_vectorize._python.guards import same
from gpu_vectorize._python.indexing import WHOLE, nonzero, subscript
from gpu_vectorize._python.sequences import Items, Slice, extreme, in_range, integer, less
from gpu_vectorize._python.ufuncs import Numeric, Unsupported, is_numeric, operate, weakened


def _sizes(context: Context, shape: Sequence[Any]) -> list[Numeric]:
    """A shape that is given as numbers, or as one tuple of them."""
    listed = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    return [integer(context, size, "a size") for size in listed]


def _shape(context: Context, shape: Sequence[Any]) -> tuple[Numeric, ...]:
    """`_sizes`, of which none may be negative."""
    sizes = _sizes(context, shape)
    for size in sizes:
        context.require(context.negate(less(context, size, 0)), ValueError, "a size is negative")
    return tuple(sizes)


def _unravel(context: Context, position: Numeric, shape: Sequence[Numeric]) -> tuple[Numeric, ...]:
    indices = []
    for size in reversed(shape[1:]):
        position, index = operate(context, "divmod", position, extreme(context, max, size, 1))
        indices.append(in_range(index, size))
    return (in_range(position, shape[0]), *reversed(indices)) if shape else ()


def _reshaped(array: Array, shape: Sequence[Numeric]) -> Array:
    """A view that has the same elements in row-major order."""

    def locate(context: Context, held: Any, at: Indices) -> Indices:
        position = at[0]
        for size, index in zip(held[1][1:], at[1:], strict=True):
            position = operate(context, "add", operate(context, "multiply", position, size), index)
        return _unravel(context, position, held[0])

    reshaped: Array = view(array, shape, (array.shape, tuple(shape)), locate)
    return replace(reshaped, is_contiguous=array.is_contiguous)


def flat(context: Context, a: Any) -> Array:
    array = at_least_vector(context, a)
    return array if array.ndim == 1 else _reshaped(array, [size_of(context, array)])


def _flatten(context: Context, a: Any) -> Array:
    whole = flat(context, a)
    return derived([whole], whole.type, whole.shape, whole, lambda c, held, at: held.get(c, at))


def _ravel(context: Context, a: Any) -> Array:
    """A view of a contiguous array, and a copy of any other that can change."""
    array = at_least_vector(context, a)
    is_view = array.is_contiguous or array.temporary or not array.sources
    return flat(context, array) if is_view else _flatten(context, array)


def _reshape(context: Context, a: Any, /, *given: Any, shape: Any = None) -> Any:
    array = at_least_vector(context, a)
    sizes, total = _sizes(context, given if shape is None else [shape]), size_of(context, array)
    if unknown := [n for n, size in enumerate(sizes) if same(size, -1)]:
        rest = product(context, sizes[: unknown[0]] + sizes[unknown[0] + 1 :])
        sizes[unknown[0]] = (
            total if same(rest, 1) else operate(context, "floor_divide", total, rest)
        )
    negative = context.either(*(less(context, size, 0) for size in sizes))
    fitting = context.both(equal(context, product(context, sizes), total), context.negate(negative))
    context.require(fitting, ValueError, "cannot reshape an array into this shape")
    if not sizes:
        return flat(context, array).get(context, [0])
    if array.ndim == 1 or array.is_contiguous or array.temporary or not array.sources:
        return _reshaped(array, sizes)
    # NumPy copies here unless the strides allow a view, and only a write can tell which it did.
    return replace(_reshaped(stored_copy(context, array), sizes), write=None)


def transpose(context: Context, a: Any, /, *given: Any, axes: Any = None) -> Any:
    if is_numeric(array := as_array(context, a)):
        return array
    listed = given[0] if len(given) == 1 and not is_numeric(given[0]) else given or axes
    order = [constant_axis(n, array.ndim) for n in listed or reversed(range(array.ndim))]
    if sorted(order) != [*range(array.ndim)]:
        raise Unsupported("`axes` must list each axis once")
    if order == sorted(order):
        return array
    shape = [array.shape[n] for n in order]
    return view(array, shape, (), lambda c, _, at: [at[order.index(n)] for n in sorted(order)])


def _swapaxes(context: Context, a: Any, axis1: Any, axis2: Any) -> Any:
    order = [*range(ndim := at_least_vector(context, a).ndim)]
    first, second = constant_axis(axis1, ndim), constant_axis(axis2, ndim)
    order[first], order[second] = second, first
    return transpose(context, a, *order)


def _moveaxis(context: Context, a: Any, source: Any, destination: Any) -> Any:
    order = [*range(ndim := at_least_vector(context, a).ndim)]
    order.insert(constant_axis(destination, ndim), order.pop(constant_axis(source, ndim)))
    return transpose(context, a, *order)


def _flip(context: Context, m: Any, axis: Any = None) -> Any:
    ndim = (array := at_least_vector(context, m)).ndim
    flipped = range(ndim) if axis is None else [constant_axis(axis, ndim)]
    keys = tuple(Slice(None, None, -1) if n in flipped else WHOLE for n in range(ndim))
    return subscript(context, array, keys)


def _expand_dims(context: Context, a: Any, axis: Any) -> Any:
    if is_numeric(array := as_array(context, a)):
        return at_least_vector(context, array)
    return subscript(context, array, (*[WHOLE] * constant_axis(axis, array.ndim + 1), None))


def _broadcast_to(context: Context, array: Any, shape: Any) -> Array:
    source, sizes = at_least_vector(context, array), _shape(context, [shape])
    require_broadcast(context, source, sizes, "could not broadcast an array to this shape")
    return replace(
        view(source, sizes, (), lambda *_: ()),
        held=(source, sizes),
        read=lambda c, held, at: element_at(c, held[0], held[1], at),
        write=None,
    )


def _ndindex(context: Context, *shape: Any) -> Items:
    sizes = _shape(context, shape)
    return Items(product(context, sizes), sizes, lambda c, held, n: _unravel(c, n, held), not sizes)


def _ndenumerate(context: Context, arr: Any) -> Items:
    def at(context: Context, array: Array, position: Numeric) -> Any:
        indices = _unravel(context, position, array.shape)
        return indices, array.get(context, indices)

    return Items(size_of(context, array := at_least_vector(context, arr)), array, at)


def _fill(context: Context, a: Array, value: Any, /) -> None:
    assign(context, a, as_assigned(context, value, a.type))


def _item(context: Context, a: Any, /, *index: Any) -> Any:
    whole = flat(context, a)
    if not index:
        context.require(equal(context, whole.shape[0], 1), ValueError, "this is not one element")
    number = subscript(context, a if len(index) > 1 else whole, index or 0)
    return number if context.rules.has_python_numbers else weakened(context, number)


VIEWS: dict[Any, Callable[..., Any]] = {
    np.ravel: _ravel,
    np.reshape: _reshape,
    np.transpose: transpose,
    np.swapaxes: _swapaxes,
    np.moveaxis: _moveaxis,
    np.flip: _flip,
    np.expand_dims: _expand_dims,
    np.broadcast_to: _broadcast_to,
    np.atleast_1d: at_least_vector,
    np.ascontiguousarray: lambda c, a, dtype=None: asarray(c, at_least_vector(c, a), dtype),
    np.nonzero: nonzero,
    np.ndindex: _ndindex,
    np.ndenumerate: _ndenumerate,
    np.nditer: flat,
    np.ndarray.flatten: _flatten,
    np.ndarray.fill: _fill,
    np.ndarray.item: _item,
}
