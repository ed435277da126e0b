"""NumPy's functions that rearrange an array without computing anything."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_vectorize._python.arrays.array import (
    Array,
    Indices,
    as_array,
    as_assigned,
    assign,
    element_at,
    lazy_copy,
    product,
    require_broadcast,
    size_of,
    view,
)
from gpu_vectorize._python.arrays.constructors import (
    at_least_vector,
    constant_axis,
    shape_of,
    view_or_copy,
)
from gpu_vectorize._python.arrays.indexing import WHOLE, nonzero, subscript
from gpu_vectorize._python.arrays.sequences import (
    Items,
    Slice,
    add,
    extreme,
    in_range,
    integer,
    items_of,
    less,
)
from gpu_vectorize._python.arrays.strides import (
    Layout,
    Shape,
    can_reshape,
    common_order,
    equal,
    is_contiguous,
    is_fortran,
    order_letter,
    strides_of,
    times,
)
from gpu_vectorize._python.arrays.temporaries import made_at
from gpu_vectorize._python.arrays.zero_dimensional import require_memory
from gpu_vectorize._python.control.branches import choose
from gpu_vectorize._python.control.context import Context
from gpu_vectorize._python.control.guards import same
from gpu_vectorize._python.control.values import ListDisplay, noun
from gpu_vectorize._python.ufuncs import Numeric, Unsupported, is_numeric, operate, weakened

_NO_RESHAPE = "cannot reshape an array into this shape"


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


def _reshaped(array: Array, shape: Sequence[Numeric], layout: Layout | None = None) -> Array:
    """A view that has the same elements in row-major order."""

    def locate(context: Context, held: Any, at: Indices) -> Indices:
        position = at[0] if at else 0
        for size, index in zip(held[1][1:], at[1:], strict=True):
            position = operate(context, "add", operate(context, "multiply", position, size), index)
        return _unravel(context, position, held[0])

    return view(array, shape, (array.shape, tuple(shape)), locate, layout)


def _as_line(context: Context, a: Any) -> Array:
    array = at_least_vector(context, a)
    return array if array.ndim == 1 else _reshaped(array, [size_of(context, array)])


def flat(context: Context, a: Any) -> Array:
    return replace(_as_line(context, a), is_flat=True)


def _in_order(context: Context, a: Any, letter: str, arrange: Callable[[Array, bool], Any]) -> Any:
    """`arrange(view, is_transposed)`, for the view whose row-major order is the one named."""
    array = at_least_vector(context, a)
    if letter in "AK":
        context.require_layouts()
    if letter == "K":
        array = _permuted(array, common_order([(array.shape, array.layout)], array.ndim))
        if array.layout.strides:
            _require_sorted_strides(context, array.shape, array.layout.strides)
        return arrange(array, False)
    flag = is_fortran(context, array.shape, array.layout) if letter == "A" else letter == "F"
    if isinstance(flag, bool):
        return arrange(transpose(context, array) if flag else array, flag)
    options = []
    for is_transposed, when in (False, context.negate(flag)), (True, flag):
        with context.within(is_transposed):
            made = arrange(transpose(context, array) if is_transposed else array, is_transposed)
            options.append((when, made_at(context, made, context.site)))
    return Array.one_of(context, options)


def _flatten(context: Context, a: Any, /, order: Any = "C") -> Array:
    line = _in_order(context, a, order_letter(order or "C"), lambda x, _: _as_line(context, x))
    return lazy_copy(line)


def _ravel(context: Context, a: Any, order: Any = "C") -> Any:
    def ravelled(array: Array, _: bool) -> Array:
        line = replace(_as_line(context, array), known_layout=None, is_flat=False)
        is_view = is_contiguous(context, array.shape, array.layout)
        return view_or_copy(context, is_view, line, lazy_copy(line))

    context.require_layouts()
    return _in_order(context, a, order_letter(order or "C"), ravelled)


def _reshape(context: Context, a: Any, /, *given: Any, shape: Any = None, order: Any = "C") -> Any:
    if shape is None and not given:
        raise Unsupported("`reshape` needs a shape")
    sizes, total = _sizes(context, given if shape is None else [shape]), size_of(context, a)
    sizes, letter = _with_unknown_size(context, sizes, total), order_letter(order or "C", "CFA")
    if not sizes:
        return subscript(context, _as_line(context, a), (0, ...))

    def reshaped(array: Array, is_transposed: bool) -> Any:
        new = sizes[::-1] if is_transposed else sizes
        result = _reshaped(array, new, _reshaped_layout(context, array, new))
        is_view = can_reshape(context, array.shape, array.layout, new)
        copy = replace(lazy_copy(result), known_layout=None)
        result = view_or_copy(context, is_view, result, copy)
        return transpose(context, result) if is_transposed else result

    context.require_layouts()
    return _in_order(context, a, letter, reshaped)


def _with_unknown_size(context: Context, sizes: list[Numeric], total: Numeric) -> list[Numeric]:
    """The sizes, with the one that is negative worked out. The call raises unless they fit."""
    found = list(sizes)
    for n, size in enumerate(sizes):
        if isinstance(size, int) and size < 0:
            rest = product(context, sizes[:n] + sizes[n + 1 :])
            context.require(less(context, 0, rest), ValueError, _NO_RESHAPE)
            found[n] = total if same(rest, 1) else operate(context, "floor_divide", total, rest)
        else:
            is_natural = context.negate(less(context, size, 0))
            context.require(is_natural, ValueError, "only a constant size can be -1 in a kernel")
    context.require(equal(context, product(context, found), total), ValueError, _NO_RESHAPE)
    return found


def _reshaped_layout(context: Context, array: Array, shape: Sequence[Numeric]) -> Layout | None:
    """Each new stride is the place of the element that is one step along that axis."""
    if array.layout.is_row_major(array.shape):
        return None
    old, rows = strides_of(context, array.shape, array.layout), Layout.row_major(len(shape))
    strides = []
    for count in strides_of(context, shape, rows):
        indices = _unravel(context, count, array.shape)
        terms = (times(context, *pair) for pair in zip(indices, old, strict=True))
        strides.append(functools.reduce(functools.partial(add, context), terms))
    is_same_shape = len(shape) == array.ndim and all(map(same, shape, array.shape))
    return Layout((array.layout if is_same_shape else rows).order, tuple(strides))


def _permuted(array: Array, order: Sequence[int]) -> Array:
    if list(order) == sorted(order):
        return array
    shape, layout = [array.shape[n] for n in order], array.layout.transposed(order)
    return view(
        array, shape, (), lambda c, _, at: [at[order.index(n)] for n in sorted(order)], layout
    )


def transpose(context: Context, a: Any, /, *given: Any, axes: Any = None) -> Any:
    if is_numeric(array := as_array(context, a)):
        return array
    listed = given[0] if len(given) == 1 and not is_numeric(given[0]) else given or axes
    listed = reversed(range(array.ndim)) if listed is None else listed
    order = [constant_axis(n, array.ndim) for n in listed]
    if sorted(order) != [*range(array.ndim)]:
        raise Unsupported("`axes` must list each axis once")
    return _permuted(array, order)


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
    ndim = len(shape_of(context, array := as_array(context, m)))
    flipped = range(ndim) if axis is None else [constant_axis(axis, ndim)]
    keys = tuple(Slice(None, None, -1) if n in flipped else WHOLE for n in range(ndim))
    return subscript(context, array, keys)


def _expand_dims(context: Context, a: Any, axis: Any) -> Any:
    ndim = len(shape_of(context, array := as_array(context, a)))
    return subscript(context, array, (*[WHOLE] * constant_axis(axis, ndim + 1), None))


def _broadcast_to(context: Context, array: Any, shape: Any) -> Any:
    sizes = _shape(context, [shape])
    if not (sizes or shape_of(context, array)):
        return array
    source = at_least_vector(context, array)
    require_broadcast(context, source, sizes, "could not broadcast an array to this shape")
    added, old = len(sizes) - source.ndim, strides_of(context, source.shape, source.layout)
    kept = (0 if same(size, 1) else stride for size, stride in zip(source.shape, old, strict=True))
    order = (*range(added), *(added + axis for axis in source.layout.order))
    return replace(
        view(source, sizes, (), lambda *_: (), Layout(order, (*[0] * added, *kept))),
        held=(source, sizes),
        read=lambda c, held, at: element_at(c, held[0], held[1], at),
        write=None,
    )


def _diagonal(context: Context, a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Array:
    """A view that is read-only."""
    array, offset = at_least_vector(context, a), integer(context, offset, "`offset`")
    pair = [constant_axis(axis, array.ndim) for axis in (axis1, axis2)]
    if pair[0] == pair[1]:
        raise Unsupported("a diagonal needs two different axes")
    array = _permuted(array, [*(n for n in range(array.ndim) if n not in pair), *pair])
    if not same(offset, 0):
        skipped = (
            extreme(context, max, x, 0) for x in (operate(context, "negative", offset), offset)
        )
        array = subscript(context, array, (..., *(Slice(n, None, None) for n in skipped)))
    *strides, down, across = strides_of(context, array.shape, array.layout)
    order = tuple(dict.fromkeys(min(axis, array.ndim - 2) for axis in array.layout.order))
    shape = *array.shape[:-2], extreme(context, min, *array.shape[-2:])
    layout = Layout(order, (*strides, add(context, down, across)))
    return replace(view(array, shape, (), lambda c, _, at: [*at, at[-1]], layout), write=None)


def _nditer(context: Context, op: Any, /, *, order: Any = "K") -> Items:
    """In the order "K", an axis that runs backwards through memory is taken from its end."""
    if type(op) is tuple or isinstance(op, ListDisplay):
        raise Unsupported("`nditer` takes one array here", "Use `zip` of each array's `flat`.")
    letter = order_letter(order)

    def walked(array: Array, _: bool) -> Array:
        if letter == "K" and array.layout.strides:
            are_reversed = (less(context, stride, 0) for stride in array.layout.strides)
            steps = (choose(context, flag, lambda: -1, lambda: 1) for flag in are_reversed)
            array = subscript(context, array, tuple(Slice(None, None, step) for step in steps))
        return _as_line(context, array)

    return items_of(context, _in_order(context, op, letter, walked))


def _require_sorted_strides(context: Context, shape: Shape, strides: Shape) -> None:
    """The order of the axes is settled before the run, and a branch or a reshape may upset it."""
    steps = [operate(context, "absolute", stride) for stride in strides]
    for outer, inner in itertools.combinations(range(len(shape)), 2):
        is_idle = [less(context, shape[n], 2) for n in (outer, inner)]
        is_idle.append(equal(context, steps[outer], 0))
        is_sorted = context.either(
            *is_idle, context.negate(less(context, steps[outer], steps[inner]))
        )
        message = "only the run decides this array's order in memory; give the order C or F"
        context.require(is_sorted, NotImplementedError, message)


def _ndindex(context: Context, *shape: Any) -> Items:
    sizes = _shape(context, shape)
    return Items(product(context, sizes), sizes, lambda c, held, n: _unravel(c, n, held), not sizes)


def _ndenumerate(context: Context, arr: Any) -> Items:
    def at(context: Context, array: Array, position: Numeric) -> Any:
        indices = _unravel(context, position, array.shape)
        return indices[:ndim], array.get(context, indices)

    ndim = len(shape_of(context, arr))
    return Items(size_of(context, array := at_least_vector(context, arr)), array, at)


def _fill(context: Context, a: Array, value: Any, /) -> None:
    require_memory(context, a)
    if not (isinstance(a, Array) and is_numeric(value)):
        raise Unsupported(
            f"`fill` puts a number into an array, and not {noun(value)} into {noun(a)}"
        )
    assign(context, a, as_assigned(context, value, a.type))


def _item(context: Context, a: Any, /, *index: Any) -> Any:
    whole, index = (
        _as_line(context, a),
        index[0] if index and isinstance(index[0], tuple) else index,
    )
    if len(index) not in (0, 1, len(shape_of(context, a))):
        raise Unsupported("`item` takes one index, or one for each axis")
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
    np.diagonal: _diagonal,
    np.nonzero: nonzero,
    np.ndindex: _ndindex,
    np.ndenumerate: _ndenumerate,
    np.nditer: _nditer,
    np.ndarray.flatten: _flatten,
    np.ndarray.fill: _fill,
    np.ndarray.item: _item,
}
