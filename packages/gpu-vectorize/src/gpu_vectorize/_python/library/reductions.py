"""NumPy's reductions, products and searches, as loops. Each takes the context first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_vectorize._ir import (
    ANY_ORDER,
    LIKE_FLOAT32,
    Type,
    Value,
    boolean,
    c128,
    f32,
    f64,
    i64,
    u64,
)
from gpu_vectorize._python.arrays.array import (
    INT,
    Array,
    Indices,
    allocate,
    as_array,
    elementwise,
    index_values,
    size_of,
    stored_copy,
    sweep,
    ufunc,
    view,
)
from gpu_vectorize._python.arrays.constructors import (
    asarray,
    astype,
    at_least_vector,
    constant_axis,
    shape_of,
    type_from,
    type_of,
)
from gpu_vectorize._python.arrays.indexing import subscript
from gpu_vectorize._python.arrays.sequences import Slice, less
from gpu_vectorize._python.arrays.strides import Layout, common_order, dense_layout, equal
from gpu_vectorize._python.control.context import Context
from gpu_vectorize._python.control.values import constant_flag
from gpu_vectorize._python.library.views import flat
from gpu_vectorize._python.ufuncs import (
    ELEMENTWISE,
    Numeric,
    Scalar,
    Unsupported,
    apply,
    convert,
    is_numeric,
    operate,
    promote,
    storage,
    weakened,
)

_where = ELEMENTWISE[np.where]
_EMPTY = "an empty array has no minimum or maximum"


def _vector(context: Context, a: Any) -> Array:
    if (array := at_least_vector(context, a)).ndim != 1:
        raise Unsupported("this needs an array of one dimension", "Loop over the rows.")
    return array


def _tabulate(
    context: Context, shape: Sequence[Numeric], compute: Callable[[Indices], Numeric]
) -> Any:
    """An array whose elements cost a loop each, and so are computed once and stored."""
    if not shape:
        return compute([])
    with context.probe():
        type_ = type_of(compute([convert(context, 0, INT)] * len(shape)))
    array = allocate(context, type_, shape)
    sweep(context, shape, [], lambda at: array.set(context, at, compute(at)))
    return array


def _lane(array: Array, axis: int, others: Indices) -> Array:
    """The vector along one axis, at given indices of the others."""
    lane: Array = view(
        array,
        [array.shape[axis]],
        tuple(others),
        lambda c, held, at: [*held[:axis], *at, *held[axis:]],
    )
    return lane


def reduction(
    whole: Callable[..., Numeric],
    *allowed: str,
    needs_elements: bool = False,
    keeps_order: bool = True,
) -> Callable[..., Any]:
    """A reduction of a whole array, with NumPy's `axis` and `keepdims`."""

    def function(
        context: Context, a: Any, axis: Any = None, *, keepdims: Any = False, **named: Any
    ) -> Any:
        if unknown := named.keys() - allowed:
            raise Unsupported(f"`{min(unknown)}=` is not supported here")
        array = at_least_vector(context, a)
        if needs_elements and axis is not None and named.get("initial") is None:
            # NumPy raises for this even if there is no lane to reduce.
            length = array.shape[constant_axis(axis, array.ndim)]
            context.require(less(context, 0, length), ValueError, _EMPTY)
        if axis is None:
            result = whole(context, array, **named)
            kept: Any = (None,) * len(shape_of(context, a))
        else:
            n = constant_axis(axis, array.ndim)
            shape = array.shape[:n] + array.shape[n + 1 :]
            result = _tabulate(
                context, shape, lambda at: whole(context, _lane(array, n, at), **named)
            )
            if shape and keeps_order:
                walked = common_order([(array.shape, array.layout)], array.ndim)
                order = tuple(each - (each > n) for each in walked if each != n)
                strides = array.layout.strides
                rest = Layout(order, strides and strides[:n] + strides[n + 1 :])
                layout = dense_layout(context, shape, order, [(shape, rest)])
                result = replace(result, known_layout=layout)
            kept = (Slice(None, None, None),) * n + (None,) * bool(shape_of(context, a))
        return subscript(context, result, kept) if constant_flag(keepdims, "keepdims") else result

    return function


def _take_in(context: Context, name: str, so_far: Scalar, x: Numeric, goal: Type | None) -> Numeric:
    """One step of a reduction whose result will be a `goal`. Its terms may come in any order."""
    x = convert(context, x, so_far.kind)
    if name not in ("add", "multiply") or so_far.type not in (f32, f64):
        step: Numeric = apply(context, name, so_far, x)
        return step
    order = LIKE_FLOAT32 if name == "add" and goal == f32 else ANY_ORDER
    opcode = "add" if name == "add" else "mul"
    return Scalar.of(context.emit(opcode, [so_far.value, x.value], [x.type], order)[0])


def _reduce(
    context: Context, array: Array, name: str, start: Scalar, goal: Type | None = None
) -> Scalar:
    def step(at: Indices, so_far: Scalar) -> list[Numeric]:
        return [_take_in(context, name, so_far, array.get(context, at), goal)]

    return sweep(context, array.shape, [start], step)[0]


def _total_type(type_: Type) -> Type:
    return {"bool": i64, "int": i64, "uint": u64}.get(type_.kind, type_)


def _widest(type_: Type) -> Type:
    return {"float": f64, "complex": c128}.get(type_.kind, type_)


def _inexact(type_: Type) -> Type:
    return type_ if type_.kind in ("float", "complex") else f64


def _wide_sum(context: Context, array: Array, type_: Type) -> Scalar:
    # Adding in float64 keeps a long float32 sum as accurate as NumPy's pairwise one.
    zero = convert(context, 0, _widest(type_))
    return _reduce(context, asarray(context, array, type_), "add", zero, type_)


def _sum(context: Context, array: Array, dtype: Any = None) -> Scalar:
    type_ = _total_type(array.type) if dtype is None else type_from(dtype)
    return convert(context, _wide_sum(context, array, type_), type_)


def _prod(context: Context, array: Array, dtype: Any = None) -> Scalar:
    type_ = _total_type(array.type) if dtype is None else type_from(dtype)
    return _reduce(context, array, "multiply", convert(context, 1, type_))


def _average(context: Context, array: Array, count: Numeric) -> Scalar:
    type_ = _inexact(array.type)
    return convert(
        context, apply(context, "divide", _wide_sum(context, array, type_), count), type_
    )


def _mean(context: Context, array: Array, dtype: Any = None) -> Scalar:
    if dtype is None or _inexact(type_ := type_from(dtype)) == type_:
        return _average(context, asarray(context, array, dtype), size_of(context, array))
    total = convert(context, _sum(context, array, type_), f64)
    return convert(context, apply(context, "divide", total, size_of(context, array)), type_)


def _squares(context: Context, array: Array) -> Array:
    sizes = ufunc(context, "absolute", asarray(context, array, _inexact(array.type)))
    squares: Array = ufunc(context, "square", sizes)
    return squares


def _var(context: Context, array: Array, ddof: Any = 0) -> Scalar:
    squares = _squares(context, ufunc(context, "subtract", array, _mean(context, array)))
    freedom = operate(context, "subtract", size_of(context, array), weakened(context, ddof))
    return _average(context, squares, apply(context, "maximum", freedom, 0))


def _first(context: Context, array: Array) -> Scalar:
    filled = less(context, 0, size_of(context, array))
    context.require(filled, ValueError, _EMPTY)
    return convert(context, array.get(context, [0] * array.ndim), array.type)


def _extreme(name: str) -> Callable[..., Any]:
    def whole(context: Context, array: Array, initial: Any = None) -> Scalar:
        if initial is None:
            return _reduce(context, array, name, _first(context, array))
        start = context.rules.element(context, array.type, initial)
        return _reduce(context, array, name, convert(context, start, array.type))

    return reduction(whole, "initial", needs_elements=True)


def _position(better: str) -> Callable[..., Any]:
    def whole(context: Context, array: Array) -> Scalar:
        def step(at: Indices, best: Scalar, found: Scalar, count: Scalar) -> list[Numeric]:
            x = convert(context, array.get(context, at), array.type)
            new_nan, old_nan = (apply(context, "isnan", y).value for y in (x, best))
            wins = Scalar.of((apply(context, better, x, best).value | new_nan) & ~old_nan)
            chosen = _where(context, wins, x, best), _where(context, wins, count, found)
            return [*chosen, apply(context, "add", count, 1)]

        zero = convert(context, 0, i64)
        return sweep(context, array.shape, [_first(context, array), zero, zero], step)[1]

    return reduction(whole, needs_elements=True, keeps_order=False)


def _logical(name: str, start: bool) -> Callable[..., Any]:
    return reduction(lambda c, array: _reduce(c, array, name, convert(c, start, boolean)))


def matmul(context: Context, a: Any, b: Any, /) -> Any:
    a, b = as_array(context, a), as_array(context, b)
    if not all(isinstance(x, Array) and x.ndim <= 2 for x in (a, b)):
        raise Unsupported("a matrix product needs arrays of one or two dimensions")
    context.require(equal(context, a.shape[-1], b.shape[0]), ValueError, "shapes are not aligned")
    type_, split = storage(promote([a.type, b.type])), a.ndim - 1
    if type_ in (f32, f64):
        # An element that is read many times is computed once, and in memory for the microkernel.
        a, b = (
            stored_copy(context, x, type_)
            if other.ndim == 2 and (x.weight or x.type != type_)
            else x
            for x, other in ((a, b), (b, a))
        )

    def entry(at: Indices) -> Scalar:
        def step(k: Indices, total: Scalar) -> list[Numeric]:
            pair = a.get(context, [*at[:split], *k]), b.get(context, [*k, *at[split:]])
            kind = f32 if type_ == f32 else total.kind
            product = apply(context, "multiply", *(convert(context, x, kind) for x in pair))
            return [_take_in(context, "add", total, product, type_)]

        zero = convert(context, 0, _widest(type_))
        return convert(context, sweep(context, b.shape[:1], [zero], step)[0], type_)

    return _tabulate(context, a.shape[:-1] + b.shape[1:], entry)


def _dot(context: Context, a: Any, b: Any) -> Any:
    if is_numeric(a) or is_numeric(b):
        both = as_array(context, a), as_array(context, b)
        return ufunc(context, "multiply", *(astype(context, x, type_of(x)) for x in both))
    return matmul(context, a, b)


def _vecdot(context: Context, a: Any, b: Any, /) -> Any:
    a = _vector(context, a)
    a = ufunc(context, "conjugate", a) if a.type.kind == "complex" else a
    return matmul(context, a, _vector(context, b))


def _searchsorted(context: Context, a: Any, v: Any, side: Any = "left") -> Any:
    if side not in ("left", "right"):
        raise Unsupported("`side` must be 'left' or 'right'")

    def search(context: Context, x: Numeric, held: tuple[Array]) -> Scalar:
        def halve(low: Value, high: Value) -> list[Value]:
            middle = low + high >> 1
            entry = convert(context, held[0].get(context, [Scalar(INT, (middle,))]), held[0].type)
            p, q = (entry, x) if side == "left" else (x, entry)
            p_nan, q_nan = (apply(context, "isnan", y).value for y in (p, q))
            before = apply(context, "less", p, q).value | q_nan & ~p_nan  # NaN sorts last
            right = before if side == "left" else ~before
            return [right.select(middle + 1, low), right.select(high, middle)]

        x = convert(context, x, type_of(x))
        ends = index_values(context, [0, held[0].shape[0]])
        return Scalar.of(context.while_(ends, lambda low, high: low < high, halve, brief=True)[0])

    found = elementwise(context, search, as_array(context, v), (_vector(context, a),))
    return replace(found, known_layout=None) if isinstance(found, Array) else found


_BY_NAME = {
    "sum": reduction(_sum, "dtype"),
    "prod": reduction(_prod, "dtype"),
    "mean": reduction(_mean, "dtype"),
    "var": reduction(_var, "ddof"),
    "std": reduction(lambda c, array, ddof=0: apply(c, "sqrt", _var(c, array, ddof)), "ddof"),
    "min": _extreme("minimum"),
    "max": _extreme("maximum"),
    "argmin": _position("less"),
    "argmax": _position("greater"),
    "any": _logical("logical_or", False),
    "all": _logical("logical_and", True),
}

REDUCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): function for name, function in _BY_NAME.items()},
    np.dot: _dot,
    np.searchsorted: _searchsorted,
    np.amin: _BY_NAME["min"],
    np.amax: _BY_NAME["max"],
    np.count_nonzero: reduction(lambda c, array: _sum(c, astype(c, array, boolean))),
    np.matmul: matmul,
    np.vdot: lambda c, a, b, /: _vecdot(c, flat(c, a), flat(c, b)),
    np.vecdot: _vecdot,
}
