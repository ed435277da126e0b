"""The callables, operators and attributes that kernels know, on any kind of value."""

from __future__ import annotations

import enum
import functools
import inspect
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_vectorize._ir import Type, bf16, f64, type_named
from gpu_vectorize._python.array_functions import (
    ARRAY_FUNCTIONS,
    METHODS,
    asarray,
    shape_of,
    size_of,
    transpose,
    type_of,
)
from gpu_vectorize._python.arrays import Array, as_array, component, elementwise, from_table, ufunc
from gpu_vectorize._python.branches import choose
from gpu_vectorize._python.context import Context, Flag
from gpu_vectorize._python.guards import ABSENT
from gpu_vectorize._python.sequences import (
    backwards,
    enumerated,
    fold,
    items_of,
    range_items,
    unpacked,
    zipped,
)
from gpu_vectorize._python.temporaries import made_at
from gpu_vectorize._python.ufuncs import (
    ELEMENTWISE,
    UFUNCS,
    Scalar,
    Unsupported,
    as_float,
    convert,
    exact,
    is_numeric,
    operate,
    special_function,
)
from gpu_vectorize._python.values import (
    Composite,
    definite,
    flag_of,
    is_none,
    noun,
    python_bool,
    without_none,
)
from graph_protocol._support import did_you_mean, plural


@dataclass(frozen=True, eq=False)
class Method(Composite):
    """A library function with its first argument given."""

    noun = "a method"

    function: Callable[..., Any]
    owner: Any


def adopt(context: Context, x: Any) -> Any:
    """A value from outside the function as a constant, with guards on what could change in it."""
    if not isinstance(x, np.ndarray | list | set | frozenset | tuple):
        return x
    if id(x) not in context.adopted:
        adopted: Any
        if isinstance(x, np.ndarray):
            adopted = from_table(x.copy()) if x.ndim else x[()]
            context.guards.array(x)
        else:
            items = x if isinstance(x, tuple) else context.guards.contents(x)
            adopted = tuple(adopt(context, item) for item in items)
            adopted = type(x)(*adopted) if hasattr(x, "_fields") else adopted
        context.adopted[id(x)] = x, adopted
    return context.adopted[id(x)][1]


def is_constant(x: Any) -> bool:
    """Whether nothing in a value waits for the run."""
    if isinstance(x, tuple):
        return all(map(is_constant, x))
    return not isinstance(x, Scalar | Composite)


def operator(context: Context, name: str, *operands: Any) -> Any:
    """The Python operator that stands for the ufunc `name`."""
    if all(map(is_numeric, operands)):
        return operate(context, name, *operands)
    if any(isinstance(x, Array) for x in operands):
        arrays = (as_array(context, x) for x in operands)
        return elementwise(context, lambda c, *numbers: operate(c, name, *numbers), *arrays)
    if name in ("equal", "not_equal"):
        alike = _equal(context, *operands)
        return python_bool(alike if name == "equal" else context.negate(alike))
    if name == "add" and all(isinstance(x, tuple) for x in operands):
        context.spend(sum(map(len, operands)))
        return operands[0] + operands[1]
    context.require(all(x is not None for x in operands), TypeError, "an operand is None")
    odd = next(x for x in operands if not is_numeric(x))
    remedy = "Use an array, as from `np.array` or `np.zeros`." if isinstance(odd, tuple) else None
    raise Unsupported(f"this operator needs numbers or arrays, not {noun(odd)}", remedy)


def _equal(context: Context, a: Any, b: Any) -> Flag:
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        pairs = (operator(context, "equal", *pair) for pair in zip(a, b, strict=True))
        return context.negate(context.either(*(context.negate(flag_of(context, x)) for x in pairs)))
    if not (isinstance(a, Hashable) and isinstance(b, Hashable)):
        raise Unsupported("objects that can change cannot be compared", "Compare their numbers.")
    return is_constant(a) and is_constant(b) and bool(a == b)


def contains(context: Context, sequence: Any, x: Any) -> Flag:
    def step(found: Any, item: Any) -> Any:
        alike = flag_of(context, operator(context, "equal", definite(context, item), x))
        return python_bool(context.either(flag_of(context, found), alike))

    if isinstance(sequence, Mapping) and is_constant(x):
        return context.guards.item(sequence, x) is not ABSENT
    return flag_of(context, fold(context, sequence, False, step))


def _extreme(better: str, name: str) -> Callable[..., Any]:
    """Python's `min` or `max`: the first of equals wins, and NaN never replaces anything."""

    def function(context: Context, *operands: Any) -> Any:
        def step(best: Any, item: Any) -> Any:
            def contest() -> Any:
                old = without_none(context, best, "an operand is None")
                wins = operator(context, better, definite(context, item), definite(context, old))
                return choose(context, flag_of(context, wins), lambda: item, lambda: old)

            return choose(context, is_none(context, best), lambda: item, contest)

        best = fold(context, operands[0] if len(operands) == 1 else operands, None, step)
        filled = context.negate(is_none(context, best))
        context.require(filled, ValueError, f"{name}() arg is an empty sequence")
        return without_none(context, best, "an operand is None")

    return function


def _total(name: str, empty: int) -> Callable[..., Any]:
    def function(context: Context, iterable: Any, /, start: Any = empty) -> Any:
        def step(total: Any, item: Any) -> Any:
            total = operator(context, name, *definite(context, (total, item)))
            return made_at(context, total, context.site)

        return fold(context, iterable, start, step)

    return function


def _quantifier(goal: bool) -> Callable[..., Any]:
    def function(context: Context, iterable: Any, /) -> Any:
        def reached(x: Any) -> Flag:
            return flag_of(context, x) if goal else context.negate(flag_of(context, x))

        return fold(
            context, iterable, not goal, lambda _, x: python_bool(flag_of(context, x)), reached
        )

    return function


def _sumprod(context: Context, p: Any, q: Any, /) -> Any:
    def step(total: Any, pair: Any) -> Any:
        product = operator(context, "multiply", *definite(context, pair))
        return operator(context, "add", definite(context, total), product)

    return fold(context, zipped(context, p, q, strict=True), 0, step)


def _dist(context: Context, p: Any, q: Any, /) -> Any:
    def step(length: Any, pair: Any) -> Any:
        gap = operator(
            context, "subtract", *(as_float(context, x) for x in definite(context, pair))
        )
        return ELEMENTWISE[math.hypot](context, definite(context, length), gap)

    return fold(context, zipped(context, p, q, strict=True), 0.0, step)


def _fsum(context: Context, iterable: Any, /) -> Any:
    """A sum that carries its rounding error, and so has twice the precision of float64."""

    def step(state: Any, item: Any) -> Any:
        total, error, x = (
            convert(context, y, f64).value for y in definite(context, (*state, item))
        )
        with exact(context):
            new = total + x
            lost = (abs(total) >= abs(x)).select(total - new + x, x - new + total)
            return Scalar.of(new), Scalar.of((abs(new) < math.inf).select(error + lost, 0))

    return operator(context, "add", *definite(context, fold(context, iterable, (0.0, 0.0), step)))


def _numpy_ufunc(function: np.ufunc) -> Callable[..., Any]:
    def call(context: Context, *operands: Any, **named: Any) -> Any:
        if named or len(operands) != function.nin:
            reason = f"`{function.__name__}` takes {plural(function.nin, 'operand')} here"
            raise Unsupported(reason, "Use its result, in place of `out=`, `where=` or `dtype=`.")
        return ufunc(context, UFUNCS[function], *(as_array(context, x) for x in operands))

    return call


def _lifted(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of numbers that takes arrays too."""

    @functools.wraps(function)
    def call(context: Context, *operands: Any, **named: Any) -> Any:
        def on_numbers(context: Context, *numbers: Any) -> Any:
            by_name = dict(zip(named, numbers[len(operands) :], strict=True))
            return function(context, *numbers[: len(operands)], **by_name)

        given = [*operands, *named.values()]
        context.require(not given or given[0] is not None, TypeError, "an operand is None")
        return elementwise(
            context, on_numbers, *(x if x is None else as_array(context, x) for x in given)
        )

    return call


def _cast(type_: Type) -> Callable[..., Any]:
    return lambda context, x=0, /: asarray(context, x, type_)


def _is_real_array(x: Any) -> bool:
    return isinstance(x, Array) and x.type.kind != "complex"


def _real(context: Context, val: Any) -> Any:
    if not isinstance(val, Array):
        return _lifted(ELEMENTWISE[np.real])(context, val)
    return val if _is_real_array(val) else component(val, 0)


def _imag(context: Context, val: Any) -> Any:
    if not isinstance(val, Array):
        return _lifted(ELEMENTWISE[np.imag])(context, val)
    if not _is_real_array(val):
        return component(val, 1)

    def refuse(context: Context, *_: Any) -> None:
        context.require(False, ValueError, "the imaginary part of a real array is read-only")

    return Array(val.type, val.shape, (), lambda c, *_: convert(c, 0, val.type), refuse)


def _conjugate(context: Context, x: Any, /) -> Any:
    """Unlike the ufunc, the method gives a real array itself and not a copy."""
    return x if _is_real_array(x) else LIBRARY[np.conjugate](context, x)


LIBRARY: dict[Any, Callable[..., Any]] = {
    **{function: _numpy_ufunc(function) for function in UFUNCS},
    **{python: _lifted(function) for python, function in ELEMENTWISE.items()},
    **{cls: _cast(t) for cls in np.sctypeDict.values() if (t := type_named(np.dtype(cls).name))},
    **ARRAY_FUNCTIONS,
    np.real: _real,
    np.imag: _imag,
    bool: lambda context, x=False, /: python_bool(flag_of(context, x)),
    len: lambda context, x, /: items_of(context, x).length,
    tuple: lambda context, x=(), /: unpacked(context, x),
    list: lambda context, x=(), /: unpacked(context, x),
    range: range_items,
    zip: zipped,
    enumerate: enumerated,
    reversed: backwards,
    min: _extreme("less", "min"),
    max: _extreme("greater", "max"),
    sum: _total("add", 0),
    any: _quantifier(True),
    all: _quantifier(False),
    math.prod: _total("multiply", 1),
    math.fsum: _fsum,
    math.dist: _dist,
    **({math.sumprod: _sumprod} if hasattr(math, "sumprod") else {}),
}

_BY_ID = {id(callee): function for callee, function in LIBRARY.items()}

# These are called while the function is translated, if they are given only types or text.
_ON_CONSTANTS = (np.finfo, np.iinfo, np.dtype, np.result_type, float, np.float32, np.float64)

_PROPERTIES: dict[str, Callable[..., Any]] = {
    "real": _real,
    "imag": _imag,
    "shape": shape_of,
    "size": size_of,
    "ndim": LIBRARY[np.ndim],
    "T": transpose,
    "dtype": lambda context, x: bf16 if type_of(x) == bf16 else type_of(x).dtype,
}
_METHODS = {
    **METHODS,
    **dict.fromkeys(("conj", "conjugate"), _conjugate),
    **{name: LIBRARY[getattr(np, name)] for name in ("clip", "round")},
    **{name: LIBRARY[getattr(int, name)] for name in ("bit_length", "bit_count")},
}


def attribute(context: Context, owner: Any, name: str) -> Any:
    if isinstance(owner, Array) or (is_numeric(owner) and not isinstance(owner, enum.Enum)):
        if name in _PROPERTIES:
            return _PROPERTIES[name](context, owner)
        if name in _METHODS:
            return Method(_METHODS[name], owner)
        hint = did_you_mean(name, [*_PROPERTIES, *_METHODS])
        raise Unsupported(f"{noun(owner)} has no `{name}` in a kernel{hint}")
    if owner is bf16 and name == "type":
        return bf16
    found = ABSENT if isinstance(owner, Composite) else context.guards.attribute(owner, name)
    if found is ABSENT:
        what = f"`{owner.__name__}`" if inspect.ismodule(owner) else noun(owner)
        raise Unsupported(f"{what} has no attribute `{name}`{did_you_mean(name, dir(owner))}")
    return adopt(context, found)


def find(callee: Any) -> Callable[..., Any] | None:
    """How to translate a call of this, if it is part of the library."""
    if special := special_function(callee):
        return _lifted(special)
    # By identity, since a callable object of the user's may not be hashable.
    return _cast(callee) if isinstance(callee, Type) else _BY_ID.get(id(callee))


def call_on_constants(callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The result of a call such as `np.finfo(x.dtype)` or `float("inf")`, or else `ABSENT`."""
    given = [*args, *kwargs.values()]
    described = given and all(isinstance(x, str | type | np.dtype) for x in given)
    if not described and (callee is np.finfo or callee is np.iinfo):
        raise Unsupported("this needs a NumPy dtype", "Pass `x.dtype`, unless that is bfloat16.")
    if not (described and any(callee is known for known in _ON_CONSTANTS)):
        return ABSENT
    try:
        return callee(*args, **kwargs)
    except (TypeError, ValueError) as error:
        raise Unsupported(str(error)) from None


def call_library(
    context: Context, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]
) -> Any:
    try:
        return function(context, *args, **kwargs)
    except TypeError:
        try:
            inspect.signature(function).bind(context, *args, **kwargs)
        except TypeError as error:
            raise Unsupported(f"a kernel cannot make this call: {error}") from None
        raise
