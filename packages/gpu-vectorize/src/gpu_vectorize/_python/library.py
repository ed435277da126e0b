"""The callables, operators and attributes that kernels know, on any kind of value."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from types import UnionType
from typing import Any

import numpy as np

from gpu_vectorize._ir import Type, bf16, f64, type_named
from gpu_vectorize._python import prelude
from gpu_vectorize._python.array_functions import (
    ARRAY_FUNCTIONS,
    asarray,
    astype,
    type_from,
    type_of,
)
from gpu_vectorize._python.arrays import (
    Array,
    as_operand,
    assign,
    component,
    elementwise,
    from_table,
    retyped,
)
from gpu_vectorize._python.branches import choose
from gpu_vectorize._python.context import Context, Flag
from gpu_vectorize._python.guards import ABSENT
from gpu_vectorize._python.indexing import nonzero
from gpu_vectorize._python.jitted import from_numba
from gpu_vectorize._python.lists import List, append, drop_last, is_list, new_list
from gpu_vectorize._python.sequences import (
    Slice,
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
    OPERATORS,
    UFUNCS,
    Scalar,
    Unsupported,
    Weak,
    as_float,
    convert,
    describe,
    exact,
    is_numeric,
    kind_of,
    special_function,
    storage,
)
from gpu_vectorize._python.values import (
    Composite,
    ListDisplay,
    definite,
    flag_of,
    is_none,
    noun,
    python_bool,
    rebuilt,
    without_none,
)
from gpu_vectorize._python.views import VIEWS
from graph_protocol._support import plural


def adopt(context: Context, x: Any) -> Any:
    """A value from outside the function as a constant, with guards on what could change in it."""
    if id(x) not in context.adopted:
        adopted: Any
        if isinstance(x, np.ndarray):
            adopted = from_table(x.copy()) if x.ndim else x[()]
            context.guards.array(x)
        elif isinstance(x, list | set | frozenset | tuple):
            items = x if isinstance(x, tuple) else context.guards.contents(x)
            adopted = rebuilt(items, [adopt(context, item) for item in items])
            adopted = ListDisplay(adopted) if isinstance(x, list) else adopted
        else:
            adopted = from_numba(x)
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
        return context.rules.operator(context, name, *operands)
    if any(isinstance(x, Array) for x in operands):
        return _broadcast(context, context.rules.operator, name, operands)
    if name in ("equal", "not_equal"):
        alike = _equal(context, *operands)
        return python_bool(alike if name == "equal" else context.negate(alike))
    if name == "add" and all(isinstance(x, tuple) for x in operands):
        context.spend(sum(map(len, operands)))
        return operands[0] + operands[1]
    if name == "multiply" and {type(x) for x in operands} == {tuple, int}:
        context.spend(math.prod(len(x) if isinstance(x, tuple) else max(x, 0) for x in operands))
        return operands[0] * operands[1]
    if name == "bitwise_or" and all(isinstance(x, type | UnionType) for x in operands):
        return operands[0] | operands[1]
    context.require(all(x is not None for x in operands), TypeError, "an operand is None")
    odd = next(x for x in operands if not is_numeric(x))
    remedy = "Use an array, as from `np.array` or `np.zeros`." if isinstance(odd, tuple) else None
    raise Unsupported(f"this operator needs numbers or arrays, not {noun(odd)}", remedy)


def _broadcast(context: Context, compute: Callable[..., Any], name: str, given: Any) -> Any:
    """An operator or a ufunc on each element, with the types that the rules in force give it."""
    operands, array_type = [as_operand(context, x) for x in given], context.rules.array_type

    def on_numbers(context: Context, *numbers: Any) -> Any:
        return compute(context, name, *numbers)

    is_single = getattr(np, name).nout == 1
    if not (array_type and is_single and any(isinstance(x, Array) for x in operands)):
        return elementwise(context, on_numbers, *operands)
    type_ = array_type(name, tuple(map(type_of, operands)))
    unrounded = elementwise(
        context, on_numbers, *(getattr(x, "unrounded", 0) or x for x in operands)
    )
    return replace(astype(context, unrounded, type_), unrounded=unrounded)


def _equal(context: Context, a: Any, b: Any) -> Flag:
    if is_list(a) and is_list(b) and List in (type(a), type(b)):
        raise Unsupported("lists that change cannot be compared", "Use `np.array_equal`.")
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

    if isinstance(sequence, str) and isinstance(x, str):
        return x in sequence
    if isinstance(sequence, Mapping) and is_constant(x):
        return context.guards.item(sequence, x) is not ABSENT
    return flag_of(context, fold(context, sequence, False, step))


def _extreme(better: str, name: str) -> Callable[..., Any]:
    """Python's `min` or `max`: the first of equals wins, and NaN never replaces anything."""

    def function(context: Context, *operands: Any) -> Any:
        kinds = [kind_of(x) for x in operands if is_numeric(x)]
        is_mixed = len(kinds) == len(operands) and len({*map(storage, kinds)}) > 1
        if is_mixed and context.rules.unifies_extremes:
            operands = tuple(convert(context, x, context.rules.unify(kinds)) for x in operands)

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
    def call(context: Context, *operands: Any, out: Any = None, dtype: Any = None) -> Any:
        if len(operands) == function.nin + 1 and out is None:
            *operands, out = operands  # type: ignore[assignment]
        if len(operands) != function.nin:
            raise Unsupported(f"`{function.__name__}` takes {plural(function.nin, 'operand')} here")
        if dtype is not None:
            operands = _converted_for(context, function, operands, type_from(dtype))
        result = _broadcast(context, context.rules.ufunc, UFUNCS[function], operands)
        if out is None:
            return result
        if not isinstance(out, Array) or function.nout != 1:
            raise Unsupported("`out` must be one array", "Use the function's result instead.")
        if not np.can_cast(type_of(result).dtype, out.type.dtype, "same_kind"):
            raise Unsupported(f"cannot put {describe(type_of(result))} into {describe(out.type)}")
        assign(context, out, result)
        return out

    return call


def _converted_for(context: Context, function: np.ufunc, given: Any, result: Type) -> Any:
    """The operands of a ufunc, converted for the loop that gives this type."""
    operands = [as_operand(context, x) for x in given]
    kinds = [x.type if isinstance(x, Array) else kind_of(x) for x in operands]
    dtypes: Any = [
        kind.python if isinstance(kind, Weak) and kind.python is not bool else storage(kind).dtype
        for kind in kinds
    ]
    wanted: Any = (None,) * function.nin + (result.dtype,) * function.nout
    try:
        loop = function.resolve_dtypes((*dtypes, *[None] * function.nout), signature=wanted)
    except TypeError as error:
        raise Unsupported(str(error)) from None
    return tuple(asarray(context, *pair) for pair in zip(operands, loop, strict=False))


def _operator_function(name: str) -> Callable[..., Any]:
    """`abs`, `divmod`, or a function of the `operator` module."""
    if getattr(np, name).nin == 1:
        return lambda context, x, /: operator(context, name, x)
    return lambda context, x, y, /: operator(context, name, x, y)


def _pow(context: Context, base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return operator(context, "power", base, exp)
    return _lifted(ELEMENTWISE[pow])(context, base, exp, mod)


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
            context, on_numbers, *(x if x is None else as_operand(context, x) for x in given)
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


def _where(context: Context, condition: Any, /, *choices: Any) -> Any:
    if not choices:
        return nonzero(context, condition)
    return _lifted(ELEMENTWISE[np.where])(context, condition, *choices)


def _view(context: Context, x: Any, /, dtype: Any) -> Any:
    """The same bits as another type of the same size."""
    source, type_ = type_of(x), type_from(dtype)
    if source.bits != type_.bits or {source.kind, type_.kind} & {"bool", "complex"}:
        raise Unsupported("a view must have an integer or float type of the same size")

    def cast(context: Context, number: Any, to: Type) -> Scalar:
        return Scalar.of(
            convert(context, number, type_ if to == source else source).value.bitcast(to)
        )

    return retyped(x, type_, cast) if isinstance(x, Array) else cast(context, x, type_)


def dtype_for(type_: Type) -> Any:
    """What `x.dtype` gives. NumPy has no dtype for bfloat16, so that type stands for itself."""
    return bf16 if type_ == bf16 else type_.dtype


def _result_type(context: Context, *given: Any) -> Any:
    kinds = [
        kind_of(x) if is_numeric(x) else x.type if isinstance(x, Array) else type_from(x)
        for x in given
    ]
    return dtype_for(storage(context.rules.unify(kinds)))


def _class_of(context: Context, x: Any, /) -> Any:
    if is_numeric(x):
        kind = kind_of(as_operand(context, x))
        return kind.python if isinstance(kind, Weak) else bf16 if kind == bf16 else kind.dtype.type
    if isinstance(x, Composite) and not isinstance(x, Array | List):
        raise Unsupported(f"{noun(x)} has no class in a kernel")
    return list if is_list(x) else np.ndarray if isinstance(x, Array) else type(x)


def _isinstance(context: Context, x: Any, classes: Any, /) -> bool:
    own = [np.float16 if (cls := _class_of(context, x)) is bf16 else cls]
    if is_numeric(x) and context.rules.has_python_numbers:
        own.append(type(own[0]().item()))
    try:
        return any(issubclass(each, classes) for each in own)
    except TypeError as error:
        raise Unsupported(str(error)) from None


LIBRARY: dict[Any, Callable[..., Any]] = {
    **{function: _numpy_ufunc(function) for function in UFUNCS},
    **{python: _lifted(function) for python, function in ELEMENTWISE.items()},
    **{cls: _cast(t) for cls in np.sctypeDict.values() if (t := type_named(np.dtype(cls).name))},
    **{python: _operator_function(name) for name, python in OPERATORS.items()},
    pow: _pow,
    **ARRAY_FUNCTIONS,
    **VIEWS,
    np.real: _real,
    np.imag: _imag,
    np.where: _where,
    np.result_type: _result_type,
    np.ndarray.conjugate: _conjugate,
    np.ndarray.view: _view,
    bool: lambda context, x=False, /: python_bool(flag_of(context, x)),
    len: lambda context, x, /: items_of(context, x).length,
    tuple: lambda context, x=(), /: unpacked(context, x),
    list: lambda context, x=(), /: new_list(context, x),
    list.append: append,
    prelude.drop_last: drop_last,
    slice: lambda context, *ends: Slice(
        *(None, *ends, None) if len(ends) == 1 else (*ends, None)[:3]
    ),
    type: _class_of,
    isinstance: _isinstance,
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
_ON_CONSTANTS = (np.finfo, np.iinfo, np.dtype, np.issubdtype, float, np.float32, np.float64)


def find(context: Context, callee: Any) -> Callable[..., Any] | None:
    """How to translate a call of this, if it is part of the library."""
    if special := special_function(callee):
        return _lifted(special)
    if id(callee) in _BY_ID and callee in context.rules.functions:
        return _lifted(context.rules.functions[callee])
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
