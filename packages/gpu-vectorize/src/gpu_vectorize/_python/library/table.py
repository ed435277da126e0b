"""The table of the callables that the front end translates itself, on any kind of value."""

from __future__ import annotations

import functools
import inspect
import operator as python_operators
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_vectorize._ir import Type, bf16, i64, type_named
from gpu_vectorize._python.arrays.array import Array, as_operand, assign, elementwise, from_table
from gpu_vectorize._python.arrays.constructors import (
    ARRAY_FUNCTIONS,
    CONVERSIONS,
    asarray,
    astype,
    type_from,
    type_of,
)
from gpu_vectorize._python.arrays.indexing import nonzero
from gpu_vectorize._python.arrays.lists import List, append, drop_last, is_list, new_list
from gpu_vectorize._python.arrays.retyping import component, retyped
from gpu_vectorize._python.arrays.sequences import (
    Slice,
    backwards,
    enumerated,
    items_of,
    range_items,
    unpacked,
    zipped,
)
from gpu_vectorize._python.arrays.strides import new_layout
from gpu_vectorize._python.arrays.zero_dimensional import require_memory, sites_of
from gpu_vectorize._python.control.context import Context
from gpu_vectorize._python.control.guards import ABSENT
from gpu_vectorize._python.control.values import (
    Composite,
    ListDisplay,
    flag_of,
    noun,
    python_bool,
    rebuilt,
)
from gpu_vectorize._python.library import prelude
from gpu_vectorize._python.library.iterables import ITERABLE_FUNCTIONS
from gpu_vectorize._python.library.operations import broadcast, operator
from gpu_vectorize._python.library.reductions import REDUCTIONS
from gpu_vectorize._python.library.views import VIEWS
from gpu_vectorize._python.numba.jitted import from_numba
from gpu_vectorize._python.ufuncs import (
    ELEMENTWISE,
    OPERATORS,
    UFUNCS,
    Scalar,
    Unsupported,
    Weak,
    convert,
    describe,
    is_numeric,
    kind_of,
    special_function,
    storage,
    weakened,
)
from gpu_vectorize._python.ufuncs.operators import counted
from graph_protocol._support import plural


def adopt(context: Context, x: Any) -> Any:
    """A value from outside the function as a constant, with guards on what could change in it."""
    if id(x) not in context.adopted:
        adopted: Any
        if isinstance(x, np.ndarray):
            adopted = from_table(x) if x.ndim else x[()]
            context.guards.array(x)
        elif isinstance(x, list | set | frozenset | tuple):
            items = x if isinstance(x, tuple) else context.guards.contents(x)
            adopted = rebuilt(items, [adopt(context, item) for item in items])
            adopted = ListDisplay(adopted) if isinstance(x, list) else adopted
        else:
            adopted = from_numba(x)
        context.adopted[id(x)] = x, adopted
    return context.adopted[id(x)][1]


def _numpy_ufunc(function: np.ufunc) -> Callable[..., Any]:
    def call(context: Context, *operands: Any, out: Any = None, dtype: Any = None) -> Any:
        if len(operands) == function.nin + 1 and out is None:
            *operands, out = operands  # type: ignore[assignment]
        if len(operands) != function.nin:
            raise Unsupported(f"`{function.__name__}` takes {plural(function.nin, 'operand')} here")
        if dtype is not None:
            operands = _converted_for(context, function, operands, type_from(dtype))
        result = broadcast(context, context.rules.ufunc, UFUNCS[function], operands)
        if out is None:
            return result
        out = out[0] if isinstance(out, tuple) and len(out) == 1 else out
        require_memory(context, out)
        if not isinstance(out, Array) or function.nout != 1:
            raise Unsupported("`out` must be one array", "Use the function's result instead.")
        if not np.can_cast(type_of(result).dtype, out.type.dtype, "same_kind"):
            raise Unsupported(f"cannot put {describe(type_of(result))} into {describe(out.type)}")
        if isinstance(result, Array) and result.ndim > out.ndim:
            raise Unsupported(f"an array of {result.ndim} dimensions does not fit into {out.ndim}")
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
    return tuple(astype(context, *pair) for pair in zip(operands, loop, strict=False))


def _operator_function(name: str) -> Callable[..., Any]:
    """`abs`, `divmod`, or a function of the `operator` module."""
    if getattr(np, name).nin == 1:
        return lambda context, x, /: operator(context, name, x)
    return lambda context, x, y, /: operator(context, name, x, y)


def _pow(context: Context, base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return operator(context, "power", base, exp)
    return _lifted(ELEMENTWISE[pow])(context, base, exp, mod)


def _nan_to_num(context: Context, x: Any, **named: Any) -> Any:
    """It works on a copy, whose layout is not always that of a ufunc's result."""
    result = _lifted(ELEMENTWISE[np.nan_to_num])(context, x, **named)
    if not (isinstance(x, Array) and isinstance(result, Array) and x.ndim == result.ndim):
        return result
    return replace(result, known_layout=new_layout(context, "K", result.shape, x.shape, x.layout))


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
    def cast(context: Context, x: Any = 0, /) -> Any:
        return asarray(context, x, type_) if isinstance(x, Array) else astype(context, x, type_)

    return cast


def _is_real_array(x: Any) -> bool:
    return isinstance(x, Array) and x.type.kind != "complex"


def _real(context: Context, val: Any) -> Any:
    if not isinstance(val, Array):
        return _lifted(ELEMENTWISE[np.real])(context, val)
    return val if _is_real_array(val) else component(context, val, 0)


def _imag(context: Context, val: Any) -> Any:
    if not isinstance(val, Array):
        return _lifted(ELEMENTWISE[np.imag])(context, val)
    if not _is_real_array(val):
        return component(context, val, 1)

    def refuse(context: Context, *_: Any) -> None:
        context.require(False, ValueError, "the imaginary part of a real array is read-only")

    return Array(val.type, val.shape, (), lambda c, *_: convert(c, 0, val.type), refuse)


def _conjugate(context: Context, x: Any, /) -> Any:
    """Unlike the ufunc, the method gives a real array itself and not a copy."""
    if is_numeric(x) and isinstance(kind_of(x), Weak):
        return weakened(context, LIBRARY[np.conjugate](context, counted(context, x)))
    return x if _is_real_array(x) else LIBRARY[np.conjugate](context, x)


def _where(context: Context, condition: Any, /, *choices: Any) -> Any:
    if len(choices) not in (0, 2):
        raise Unsupported("`where` takes a condition, and then two choices or none")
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
    if sites_of(x):
        return np.ndarray
    if is_numeric(x):
        kind = kind_of(as_operand(context, x))
        return kind.python if isinstance(kind, Weak) else bf16 if kind == bf16 else kind.dtype.type
    if isinstance(x, Composite) and not isinstance(x, Array | List):
        raise Unsupported(f"{noun(x)} has no class in a kernel")
    return list if is_list(x) else np.ndarray if isinstance(x, Array) else type(x)


def _isinstance(context: Context, x: Any, classes: Any, /) -> bool:
    own = [np.float16 if (cls := _class_of(context, x)) is bf16 else cls]
    if is_numeric(x) and not sites_of(x) and context.rules.has_python_numbers:
        own.append(type(own[0]().item()))
    try:
        return any(issubclass(each, classes) for each in own)
    except TypeError as error:
        raise Unsupported(str(error)) from None


def _random_bits(context: Context, *seed: Any) -> Scalar:
    context.draws += 1
    return Scalar.of(context.random(*(convert(context, x, i64).value for x in seed)))


LIBRARY: dict[Any, Callable[..., Any]] = {
    **{function: _numpy_ufunc(function) for function in UFUNCS},
    **{python: _lifted(function) for python, function in ELEMENTWISE.items()},
    np.nan_to_num: _nan_to_num,
    **{cls: _cast(t) for cls in np.sctypeDict.values() if (t := type_named(np.dtype(cls).name))},
    **{python: _operator_function(name) for name, python in OPERATORS.items()},
    python_operators.abs: _operator_function("absolute"),
    pow: _pow,
    **ARRAY_FUNCTIONS,
    **CONVERSIONS,
    **REDUCTIONS,
    **VIEWS,
    **ITERABLE_FUNCTIONS,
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
    prelude.random_bits: _random_bits,
    slice: lambda context, *ends: Slice(
        *(None, *ends, None) if len(ends) == 1 else (*ends, None)[:3]
    ),
    type: _class_of,
    isinstance: _isinstance,
    range: range_items,
    zip: zipped,
    enumerate: enumerated,
    reversed: backwards,
}

_BY_ID = {id(callee): function for callee, function in LIBRARY.items()}

_TAKE_REFERENCES = {
    *map(id, (*VIEWS, *CONVERSIONS, type, isinstance, np.real, np.imag, np.ndarray.view))
}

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


def referenced_argument(callee: Any) -> int | None:
    """The position of the array that a function may write into, or give a view of."""
    if isinstance(callee, np.ufunc):
        return callee.nin
    return 0 if id(callee) in _TAKE_REFERENCES else None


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
