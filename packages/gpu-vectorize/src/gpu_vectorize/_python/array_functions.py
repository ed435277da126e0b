"""NumPy's functions that make and convert arrays. Each takes the context before NumPy's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_vectorize._ir import (
    Type,
    f64,
    type_named,
)
from gpu_vectorize._python.arrays import (
    Array,
    allocate,
    as_array,
    as_operand,
    assign,
    elementwise,
    size_of,
)
from gpu_vectorize._python.context import Context
from gpu_vectorize._python.sequences import integer
from gpu_vectorize._python.ufuncs import (
    Numeric,
    Unsupported,
    construct,
    is_numeric,
    kind_of,
    storage,
)
from gpu_vectorize._python.values import noun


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


def _copy(context: Context, a: Any, dtype: Any = None, *, order: Any = None) -> Any:
    if dtype is None:
        a = as_array(context, a)
    return astype(context, a, type_of(a) if dtype is None else dtype)


def asarray(context: Context, a: Any, dtype: Any = None) -> Any:
    unchanged = isinstance(a, Array) and (dtype is None or type_from(dtype) == a.type)
    return a if unchanged else _copy(context, a, dtype)


def _full(context: Context, shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    sizes = [
        integer(context, n, "a size") for n in (shape if isinstance(shape, tuple) else [shape])
    ]
    type_ = type_of(as_array(context, fill_value)) if dtype is None else type_from(dtype)
    if not sizes:
        return astype(context, 0 if fill_value is None else fill_value, type_)
    array = allocate(context, type_, sizes)
    if fill_value is not None:
        assign(context, array, as_operand(context, fill_value))
    return array


def _full_like(
    context: Context, a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None
) -> Any:
    a = as_array(context, a)
    shape = shape_of(context, a) if shape is None else shape
    return _full(context, shape, fill_value, type_of(a) if dtype is None else dtype)


def _filled(value: int | None) -> Callable[..., Any]:
    return lambda context, shape, dtype=None, order=None: _full(
        context, shape, value, f64 if dtype is None else dtype
    )


def _filled_like(value: int | None) -> Callable[..., Any]:
    return lambda c, a, dtype=None, *, shape=None: _full_like(c, a, value, dtype, shape=shape)


def at_least_vector(context: Context, a: Any) -> Array:
    array: Array = as_array(context, (a,) if is_numeric(a) else a)
    return array


def constant_axis(axis: Any, ndim: int) -> int:
    if not isinstance(axis, int | np.integer) or not -ndim <= axis < ndim:
        raise Unsupported(f"`axis` must be a constant from {-ndim} to {ndim - 1}")
    return int(axis) % ndim


ARRAY_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.copy: lambda context, a, order=None: _copy(context, a),
    np.astype: astype,
    np.shape: shape_of,
    np.size: size_of,
    np.ndim: lambda context, a: len(shape_of(context, a)),
    np.array: _copy,
    np.asarray: asarray,
    np.asanyarray: asarray,
    np.full: _full,
    np.empty: _filled(None),
    np.zeros: _filled(0),
    np.ones: _filled(1),
    np.full_like: _full_like,
    np.empty_like: _filled_like(None),
    np.zeros_like: _filled_like(0),
    np.ones_like: _filled_like(1),
}
