"""NumPy's functions that make and convert arrays. Each takes the context before NumPy's own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gpu_vectorize._ir import (
    Type,
    Value,
    f64,
    type_named,
)
from gpu_vectorize._python.arrays.array import (
    Array,
    allocate,
    as_array,
    as_operand,
    assign,
    elementwise,
    size_of,
    view,
)
from gpu_vectorize._python.arrays.indexing import subscript
from gpu_vectorize._python.arrays.sequences import integer
from gpu_vectorize._python.arrays.strides import (
    Layout,
    is_contiguous,
    new_layout,
    order_letter,
    strides_of,
)
from gpu_vectorize._python.arrays.temporaries import made_at
from gpu_vectorize._python.arrays.zero_dimensional import as_vector, new_array, sites_of
from gpu_vectorize._python.control.branches import choose
from gpu_vectorize._python.control.context import Context, Flag
from gpu_vectorize._python.control.values import constant_flag, noun
from gpu_vectorize._python.ufuncs import (
    Numeric,
    Unsupported,
    construct,
    is_numeric,
    kind_of,
    storage,
)


def type_from(dtype: Any) -> Type:
    """The type that a `dtype` argument names."""
    try:
        type_ = dtype if isinstance(dtype, Type) else type_named(np.dtype(dtype).name)
    except (TypeError, ValueError):
        type_ = None
    if type_ is None:
        raise Unsupported(f"{noun(dtype) if is_numeric(dtype) else dtype!r} is not a kernel's type")
    return type_


def type_of(x: Any) -> Type:
    return x.type if isinstance(x, Array) else storage(kind_of(x))


def shape_of(context: Context, a: Any) -> tuple[Numeric, ...]:
    a = as_array(context, a)
    return a.shape if isinstance(a, Array) else ()


def astype(context: Context, x: Any, dtype: Any, /) -> Any:
    type_ = type_from(dtype)
    if is_numeric(x):
        return context.rules.cast(context, type_, as_operand(context, x))
    array = as_array(context, x, type_)
    return elementwise(context, lambda c, number: construct(c, type_, number), array)


def view_or_copy(context: Context, is_view: Flag, view: Array, copy: Array) -> Array:
    """The one that NumPy would give. Its strides may leave that to the run."""
    if not isinstance(is_view, Value):
        return view if is_view else copy
    if not view.can_change:  # so only its strides tell it from the copy
        if view.layout.strides is None:
            return copy
        strides = choose(
            context,
            is_view,
            lambda: view.layout.strides,
            lambda: strides_of(context, copy.shape, copy.layout),
        )
        return replace(copy, known_layout=Layout(view.layout.order, strides))
    watched = made_at(context, copy, (context.site, "copy"))
    return Array.one_of(context, [(is_view, view), (context.negate(is_view), watched)])


def _array(
    context: Context,
    object: Any,
    dtype: Any = None,
    *,
    copy: Any = True,
    order: Any = "K",
    ndmin: Any = 0,
) -> Any:
    """With `copy=None`, a copy is made only if need be."""
    given = object if dtype is not None else as_array(context, object)
    type_, order = type_of(given) if dtype is None else type_from(dtype), order or "K"
    if not isinstance(ndmin, int):
        raise Unsupported("`ndmin` must be a constant")
    is_kept: Flag = False
    is_array = isinstance(object, Array) or bool(sites_of(object))
    if is_array and type_of(object) == type_ and not constant_flag(copy, "copy"):
        is_kept = not isinstance(object, Array) or _has_order(context, object, order)
    if copy is not None and not copy:
        context.require(is_kept, ValueError, "unable to avoid a copy")
    result = object
    if is_kept is not True:
        result = astype(context, given, type_)
        if not isinstance(result, Array):
            result = new_array(context, result)
        else:
            like = object if isinstance(object, Array) else result
            layout = new_layout(context, order, like.shape, like.shape, like.layout)
            result = replace(result, known_layout=layout)
            if isinstance(object, Array):
                result = replace(
                    view_or_copy(context, is_kept, object, result), known_layout=layout
                )
    missing = ndmin - len(shape_of(context, result))
    return subscript(context, result, (*[None] * missing, ...)) if missing > 0 else result


def _has_order(context: Context, array: Array, order: Any) -> Flag:
    letter = order_letter(order)
    if letter in "AK":
        return True
    context.require_layouts()
    axes = range(array.ndim)[:: 1 if letter == "C" else -1]
    shape = [array.shape[axis] for axis in axes]
    return is_contiguous(context, shape, array.layout.transposed(axes))


def asarray(
    context: Context, a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None
) -> Any:
    return _array(context, a, dtype, copy=copy, order=order)


def _as_contiguous(order: str) -> Callable[..., Any]:
    return lambda c, a, dtype=None: _array(c, a, dtype, copy=None, order=order, ndmin=1)


def _astype(context: Context, x: Any, /, dtype: Any, order: Any = "K", *, copy: Any = True) -> Any:
    if is_numeric(x) and not sites_of(x):
        return construct(context, type_from(dtype), as_operand(context, x))
    return _array(
        context, x, type_from(dtype), copy=constant_flag(copy, "copy") or None, order=order
    )


def _copy_method(context: Context, a: Any, /, order: Any = "C") -> Any:
    return _astype(context, a, type_of(a), order or "C")


def _new(context: Context, type_: Type, shape: Any, layout: Layout, fill_value: Any) -> Any:
    if not shape:
        number = as_operand(context, 0 if fill_value is None else fill_value)
        if not is_numeric(number):
            raise Unsupported(f"an array with no axes cannot hold {noun(number)}")
        return new_array(context, construct(context, type_, number))
    array = allocate(context, type_, shape)
    if fill_value is not None:
        assign(context, array, as_operand(context, fill_value))
    return replace(array, known_layout=layout)


def _sizes(context: Context, shape: Any) -> list[Numeric]:
    return [integer(context, n, "a size") for n in (shape if isinstance(shape, tuple) else [shape])]


def _full(
    context: Context, shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C"
) -> Any:
    sizes = _sizes(context, shape)
    type_ = type_of(as_array(context, fill_value)) if dtype is None else type_from(dtype)
    layout = new_layout(
        context, order_letter(order or "C", "CF"), sizes, sizes, Layout.row_major(len(sizes))
    )
    return _new(context, type_, sizes, layout, fill_value)


def _full_like(
    context: Context,
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    *,
    shape: Any = None,
) -> Any:
    a = as_array(context, a)
    sizes = shape_of(context, a) if shape is None else _sizes(context, shape)
    is_alike = isinstance(a, Array) and a.ndim == len(sizes)
    like = (a.shape, a.layout) if is_alike else (sizes, Layout.row_major(len(sizes)))
    type_ = type_of(a) if dtype is None else type_from(dtype)
    return _new(context, type_, sizes, new_layout(context, order or "K", sizes, *like), fill_value)


def _filled(value: int | None) -> Callable[..., Any]:
    return lambda context, shape, dtype=None, order="C": _full(
        context, shape, value, f64 if dtype is None else dtype, order
    )


def _filled_like(value: int | None) -> Callable[..., Any]:
    return lambda context, a, dtype=None, order="K", *, shape=None: _full_like(
        context, a, value, dtype, order, shape=shape
    )


def _size(context: Context, a: Any, axis: Any = None) -> Numeric:
    shape = shape_of(context, a)
    return size_of(context, a) if axis is None else shape[constant_axis(axis, len(shape))]


def at_least_vector(context: Context, a: Any) -> Array:
    if is_numeric(a):
        return as_vector(context, a)
    array: Array = as_array(context, a)
    return array if array.ndim else view(array, [1], (), lambda c, _, at: [])


def constant_axis(axis: Any, ndim: int) -> int:
    if not ndim:
        raise Unsupported("this has no axes")
    if type(axis) is bool or not isinstance(axis, int | np.integer) or not -ndim <= axis < ndim:
        raise Unsupported(f"`axis` must be a constant from {-ndim} to {ndim - 1}")
    return int(axis) % ndim


# These may give the very array that they are given.
CONVERSIONS: dict[Any, Callable[..., Any]] = {
    np.array: _array,
    np.asarray: asarray,
    np.asanyarray: asarray,
    np.ascontiguousarray: _as_contiguous("C"),
    np.asfortranarray: _as_contiguous("F"),
    np.astype: _astype,
    np.ndarray.astype: _astype,
    np.ndarray.copy: _copy_method,
}

ARRAY_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.copy: lambda context, a, order="K": _array(context, a, order=order),
    normalize_axis_index: lambda context, axis, ndim: constant_axis(axis, ndim),
    np.shape: shape_of,
    np.size: _size,
    np.ndim: lambda context, a: len(shape_of(context, a)),
    np.full: _full,
    np.empty: _filled(None),
    np.zeros: _filled(0),
    np.ones: _filled(1),
    np.full_like: _full_like,
    np.empty_like: _filled_like(None),
    np.zeros_like: _filled_like(0),
    np.ones_like: _filled_like(1),
}
