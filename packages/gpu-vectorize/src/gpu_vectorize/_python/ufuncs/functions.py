"""The elementwise functions that are not ufuncs, in terms of ufuncs.

Each function here takes the builder and then numbers. Python's own, unlike NumPy's, give a Python
number for Python numbers, so that `x * math.sqrt(2)` keeps the type of `x`. Their ints and bools
are always Python's.
"""

from __future__ import annotations

import cmath
import contextlib
import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_vectorize._functions import FUNCTIONS, MathFunction, named_in
from gpu_vectorize._functions.loops.floats import fma
from gpu_vectorize._ir import Builder, Type, bf16, boolean, c64, c128, f32, f64, i64, u64
from gpu_vectorize._python.kinds import PYTHON_INTS, WEAK, storage
from gpu_vectorize._python.ufuncs.apply import apply, exact, real_op
from gpu_vectorize._python.ufuncs.counting import COUNTING, modular_power
from gpu_vectorize._python.ufuncs.operators import (
    MAX_BITS,
    construct,
    counted,
    is_constant,
    operate,
    type_of,
    weakened,
)
from gpu_vectorize._python.ufuncs.python_ints import nearest_multiple, python_int
from gpu_vectorize._python.ufuncs.rules import Unsupported, limits, promote
from gpu_vectorize._python.ufuncs.scalars import Numeric, Scalar, convert, is_weak, kind_of

Elementwise = Callable[..., Any]

_EXACT_POWERS_OF_TEN = 22


def _python(function: Elementwise, original: Callable[..., Any] | None = None) -> Elementwise:
    """One of Python's functions. `original` is the function itself, to call on constants."""

    @functools.wraps(function)
    def wrapper(builder: Builder, /, *operands: Numeric, **named: Numeric) -> Any:
        if not all(map(is_weak, (*operands, *named.values()))):
            return _with_python_ints(builder, function(builder, *operands, **named))
        if original and is_constant(*operands, *named.values()):
            with contextlib.suppress(ArithmeticError, TypeError, ValueError):
                return original(*operands, **named)
        operands = tuple(counted(builder, x) for x in operands)
        return weakened(builder, function(builder, *operands, **named))

    return wrapper


def _with_python_ints(builder: Builder, result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(_with_python_ints(builder, item) for item in result)
    return result if type_of(result).kind in ("float", "complex") else weakened(builder, result)


def as_float(builder: Builder, x: Numeric) -> Numeric:
    """A number as `math` takes it: an integer or a bool is a float64, and a weak one stays weak."""
    if type_of(x).kind in ("float", "complex"):
        return x
    return operate(builder, "multiply", x, 1.0) if is_weak(x) else construct(builder, f64, x)


def _taking(prepare: Elementwise, function: Elementwise) -> Elementwise:
    @functools.wraps(function)
    def wrapper(builder: Builder, /, *operands: Numeric, **named: Numeric) -> Any:
        return function(builder, *(prepare(builder, x) for x in operands), **named)

    return wrapper


def _if_small(function: Callable[..., int]) -> Callable[..., int]:
    """A function of integers that declines those on which it could take long."""

    def bounded(*operands: int) -> int:
        if any(x > MAX_BITS // 16 for x in operands):
            raise OverflowError
        return function(*operands)

    return bounded


def _ufunc(name: str) -> Elementwise:
    if getattr(np, name).nin == 1:
        return lambda builder, x, /: apply(builder, name, x)
    return lambda builder, x, y, /: apply(builder, name, x, y)


def _recorded(function: MathFunction) -> Elementwise:
    """A function's record. Where NumPy has the function, its ufunc decides the types."""
    if name := function.names.get("numpy"):
        return _ufunc(str(name))
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in function.parameters])

    def call(builder: Builder, /, *given: Numeric, **named: Numeric) -> Numeric:
        try:
            operands = signature.bind(*given, **named).args
        except TypeError as error:
            raise Unsupported(f"a kernel cannot make this call: {error}") from None
        type_ = storage(promote([*map(kind_of, operands), WEAK[i64]]))
        if function.takes_integers and type_.is_integer:
            return Scalar.of(function(*(convert(builder, x, type_).value for x in operands)))
        return real_op(builder, function, *operands)

    return call


def _of_formulas(function: MathFunction) -> Elementwise:
    """Its integer results have the operands' type, unless those are all Python's."""
    recorded = _recorded(function)

    def call(builder: Builder, /, *given: Numeric, **named: Numeric) -> Any:
        is_python = all(map(is_weak, (*given, *named.values())))
        return (_python(recorded) if is_python else recorded)(builder, *given, **named)

    return call


def _real_only(x: Numeric) -> Numeric:
    if type_of(x).kind == "complex":
        raise Unsupported("this needs a real number", "Use `z.real` or `abs(z)`.")
    return x


def _whole(rounding: str | None) -> Elementwise:
    def function(builder: Builder, x: Numeric = 0, /) -> Numeric:
        if rounding and type_of(x).kind == "float":
            x = apply(builder, rounding, x)
        return python_int(builder, x)

    return function


def _constant_int(x: Numeric, what: str) -> int:
    if not (is_constant(x) and type_of(x).is_integer):
        raise Unsupported(f"{what} must be a constant integer")
    return int(x)


def _real(builder: Builder, val: Numeric) -> Numeric:
    if not isinstance(val, Scalar):
        return val.real
    if val.kind == WEAK[boolean]:  # in Python, `True.real` is the int 1
        return convert(builder, val, WEAK[i64])
    return (
        Scalar(WEAK[f64] if is_weak(val) else val.type.part, val.parts[:1])
        if val.parts[1:]
        else val
    )


def _imag(builder: Builder, val: Numeric) -> Numeric:
    if not isinstance(val, Scalar):
        return val.imag
    return (
        _real(builder, replace(val, parts=val.parts[::-1]))
        if val.parts[1:]
        else convert(builder, 0, kind_of(_real(builder, val)))
    )


def _from_parts(builder: Builder, type_: Type, re: Numeric, im: Numeric) -> Scalar:
    return Scalar(type_, tuple(convert(builder, x, type_.part).value for x in (re, im)))


def _float(builder: Builder, x: Numeric = 0.0, /) -> Numeric:
    return weakened(builder, construct(builder, f64, _real_only(x)))


def _complex(builder: Builder, real: Numeric = 0, imag: Numeric = None) -> Numeric:
    if imag is None:
        return weakened(builder, construct(builder, c128, real))
    return weakened(builder, _from_parts(builder, c128, _real_only(real), _real_only(imag)))


def _around(builder: Builder, a: Numeric, decimals: Numeric = 0) -> Numeric:
    type_ = type_of(a)
    if type_.kind == "complex":
        re, im = (_around(builder, part(builder, a), decimals) for part in (_real, _imag))
        return _from_parts(builder, type_, re, im)
    digits = _constant_int(decimals, "the number of decimals")
    if type_.is_integer and digits >= 0:
        return construct(builder, type_, a)
    if digits == 0:
        return apply(builder, "rint", a)
    scale = float(f"1e{abs(digits)}")
    there, back = ("multiply", "divide") if digits > 0 else ("divide", "multiply")
    rounded = apply(builder, back, apply(builder, "rint", apply(builder, there, a, scale)), scale)
    return construct(builder, type_, rounded) if type_.is_integer else rounded


def _round(builder: Builder, number: Numeric, ndigits: Numeric = None) -> Numeric:
    if ndigits is None:
        return _python(_whole("rint"), round)(builder, number)
    if not is_weak(number):
        return _around(builder, number, ndigits)
    return _python(_round_exactly, round)(builder, number, ndigits)


def _round_exactly(builder: Builder, number: Numeric, ndigits: Numeric) -> Numeric:
    """Python rounds the exact value. NumPy's scaled one may be a tie where that is none."""
    digits = _constant_int(ndigits, "the number of decimals")
    if type_of(number).is_integer and digits < 0:
        return nearest_multiple(builder, number, 10 ** min(-digits, 20))
    if type_of(number) != f64 or not 0 < digits <= _EXACT_POWERS_OF_TEN:
        return _around(builder, number, digits)
    x, scale = convert(builder, number, f64).value, builder.const(10.0**digits, f64)
    with exact(builder):
        scaled = x * scale
        lost, whole = fma(x, scale, -scaled), builder.op("rint", scaled)
        is_false_tie = abs(scaled - whole).eq(0.5) & lost.ne(0)
        whole = is_false_tie.select(scaled + builder.op("copysign", 0.5, lost), whole)
        return Scalar.of((abs(scaled) < 2.0**53).select(whole / scale, x))


def _where(builder: Builder, condition: Numeric, x: Numeric, y: Numeric, /) -> Scalar:
    type_ = storage(promote([kind_of(x), kind_of(y)]))
    flag = convert(builder, condition, boolean).value
    pairs = zip(convert(builder, x, type_).parts, convert(builder, y, type_).parts, strict=True)
    return Scalar(type_, tuple(flag.select(*pair) for pair in pairs))


def _clip(
    builder: Builder,
    a: Numeric,
    a_min: Numeric = None,
    a_max: Numeric = None,
    *,
    min: Numeric = None,
    max: Numeric = None,
) -> Numeric:
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise Unsupported("`clip` got a bound twice")
    a = construct(builder, type_of(a), a)
    given = {"maximum": min if a_min is None else a_min, "minimum": max if a_max is None else a_max}
    bounds = {name: bound for name, bound in given.items() if bound is not None}
    type_ = storage(promote(map(kind_of, [a, *bounds.values()])))
    a = construct(builder, type_, a)
    for name, bound in bounds.items():
        if type_.is_integer and kind_of(bound) in PYTHON_INTS:
            # A Python int beyond the type, on the side where it clips nothing, is no error.
            edge = limits(type_)[name == "minimum"]
            if is_constant(bound):
                bound = sorted([bound, edge])[name == "maximum"]
            elif edge <= limits(i64)[1]:
                bound = weakened(builder, apply(builder, name, bound, edge))
        # Of two equal zeros, NumPy keeps the element's if the bounds are scalars.
        keep = all(map(is_weak, bounds.values())) and len(bounds) == 2 and type_.bits > 16
        a = apply(builder, name, *((bound, a) if keep else (a, bound)))
    return a


def _angle(builder: Builder, z: Numeric, deg: Numeric = False) -> Numeric:
    im = _imag(builder, z) if type_of(z).kind == "complex" else 0
    angle = apply(builder, "arctan2", im, _real(builder, z))
    return _where(builder, deg, apply(builder, "multiply", angle, 180 / math.pi), angle)


def _sinc(builder: Builder, x: Numeric) -> Numeric:
    angle = apply(builder, "multiply", math.pi, x)
    return _where(builder, angle, apply(builder, "divide", apply(builder, "sin", angle), angle), 1)


def _nan_to_num(
    builder: Builder,
    x: Numeric,
    *,
    nan: Numeric = 0.0,
    posinf: Numeric = None,
    neginf: Numeric = None,
) -> Numeric:
    type_ = type_of(x)
    if type_.kind == "complex":
        parts = (part(builder, x) for part in (_real, _imag))
        re, im = (_nan_to_num(builder, p, nan=nan, posinf=posinf, neginf=neginf) for p in parts)
        return _from_parts(builder, type_, re, im)
    result = x = construct(builder, type_, x)
    if type_.kind == "float":
        largest = (2 - 2**-7) * 2.0**127 if type_ == bf16 else float(np.finfo(type_.dtype).max)
        for test, stand_in in (
            (apply(builder, "isnan", x), nan),
            (apply(builder, "equal", x, math.inf), largest if posinf is None else posinf),
            (apply(builder, "equal", x, -math.inf), -largest if neginf is None else neginf),
        ):
            result = _where(builder, test, construct(builder, type_, stand_in), result)
    return result


def _within(
    builder: Builder, a: Numeric, b: Numeric, tolerance: Numeric, *finite: Numeric
) -> Numeric:
    gap = apply(builder, "absolute", apply(builder, "subtract", a, b))
    close = apply(builder, "less_equal", gap, tolerance)
    for x in finite:
        close = apply(builder, "logical_and", close, apply(builder, "isfinite", x))
    return apply(builder, "logical_or", close, apply(builder, "equal", a, b))


def _numpy_isclose(
    builder: Builder,
    a: Numeric,
    b: Numeric,
    rtol: Numeric = 1e-5,
    atol: Numeric = 1e-8,
    equal_nan: Numeric = False,
) -> Numeric:
    b = as_float(builder, b)
    relative = operate(builder, "multiply", rtol, operate(builder, "absolute", b))
    close = _within(builder, a, b, operate(builder, "add", atol, relative), b)
    both_nan = apply(builder, "logical_and", apply(builder, "isnan", a), apply(builder, "isnan", b))
    return apply(builder, "logical_or", close, apply(builder, "logical_and", both_nan, equal_nan))


def _math_isclose(
    builder: Builder, a: Numeric, b: Numeric, *, rel_tol: Numeric = 1e-9, abs_tol: Numeric = 0.0
) -> Numeric:
    size = apply(builder, "maximum", *(operate(builder, "absolute", x) for x in (a, b)))
    tolerance = apply(builder, "maximum", apply(builder, "multiply", rel_tol, size), abs_tol)
    return _within(builder, a, b, tolerance, a, b)


def _log(builder: Builder, x: Numeric, base: Numeric = None, /) -> Numeric:
    if base is None:
        return apply(builder, "log", x)
    return apply(builder, "divide", *(ELEMENTWISE[math.log](builder, y) for y in (x, base)))


def _folded(name: str, empty: Numeric) -> Elementwise:
    def function(builder: Builder, *operands: Numeric) -> Numeric:
        padded = operands if len(operands) > 1 else (empty, empty, *operands)[-2:]
        return functools.reduce(functools.partial(apply, builder, name), padded)

    return function


def _fma(builder: Builder, x: Numeric, y: Numeric, z: Numeric, /) -> Numeric:
    kind = promote(map(kind_of, (x, y, z)))
    return real_op(builder, fma, *(convert(builder, operand, kind) for operand in (x, y, z)))


def _ldexp(builder: Builder, x: Numeric, i: Numeric, /) -> Numeric:
    if type_of(i) == u64:  # NumPy has no loop for it
        i = construct(builder, i64, apply(builder, "minimum", i, limits(i64)[1]))
    x = construct(builder, f64, x) if is_weak(x) else as_float(builder, x)
    return apply(builder, "ldexp", x, i)


def _ulp(builder: Builder, x: Numeric, /) -> Numeric:
    size = apply(builder, "fabs", x)
    above = apply(builder, "spacing", size)
    below = apply(builder, "subtract", size, apply(builder, "nextafter", size, 0))
    return _where(builder, apply(builder, "isfinite", above), above, below)


def _complex_domain(name: str) -> Elementwise:
    def function(builder: Builder, z: Numeric, /) -> Numeric:
        single = kind_of(z) in (f32, c64)
        return apply(builder, name, construct(builder, c64 if single else c128, z))

    return function


def _complex_log(builder: Builder, z: Numeric, base: Numeric = None, /) -> Numeric:
    if base is None:
        return _complex_domain("log")(builder, z)
    return apply(builder, "divide", *(ELEMENTWISE[cmath.log](builder, y) for y in (z, base)))


_INVERSES = {f"a{f}": f"arc{f}" for f in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
_SHARED = "exp log10 sqrt sin cos tan sinh cosh tanh isnan isinf isfinite"
_REAL = "copysign degrees fabs frexp isfinite isinf isnan modf nextafter radians sqrt"

_OF_FLOATS: dict[str, Elementwise] = {
    **{name: _recorded(function) for name, function in named_in("math").items()},
    **{name: _ufunc(name) for name in _REAL.split()},
    "pow": _ufunc("power"),
    "ulp": _ulp,
    "fma": _fma,
    "log": _log,
    "hypot": _folded("hypot", 0),
    "isclose": _math_isclose,
}

_MATH: dict[str, Elementwise] = {
    **{name: _taking(as_float, function) for name, function in _OF_FLOATS.items()},
    **{name: _whole(name) for name in ("floor", "ceil", "trunc")},
    "ldexp": _ldexp,
}


_CMATH: dict[str, Elementwise] = {
    **{name: _complex_domain(_INVERSES.get(name, name)) for name in (*_SHARED.split(), *_INVERSES)},
    "log": _complex_log,
    "phase": lambda builder, z, /: _angle(builder, z),
    "polar": lambda builder, z, /: (apply(builder, "absolute", z), _angle(builder, z)),
    "rect": lambda builder, r, phi, /: _from_parts(
        builder,
        c128,
        *(apply(builder, "multiply", r, apply(builder, f, phi)) for f in ("cos", "sin")),
    ),
    "isclose": _math_isclose,
}

_PYTHON: dict[Any, Elementwise] = {
    **{getattr(math, name): function for name, function in _MATH.items() if hasattr(math, name)},
    **{getattr(cmath, name): _taking(as_float, function) for name, function in _CMATH.items()},
    int: _whole(None),
    float: _float,
    complex: _complex,
}


# Each callable that works number by number, other than the ufuncs.
ELEMENTWISE: dict[Any, Elementwise] = {
    **{python: _python(function, python) for python, function in _PYTHON.items()},
    **{function: _of_formulas(function) for function in FUNCTIONS.values()},
    pow: _python(modular_power),
    round: _round,
    **{python: _python(function, _if_small(python)) for python, function in COUNTING.items()},
    np.where: _where,
    np.clip: _clip,
    np.round: _around,
    np.around: _around,
    np.fix: _ufunc("trunc"),
    np.real: _real,
    np.imag: _imag,
    np.angle: _angle,
    np.sinc: _sinc,
    np.nan_to_num: _nan_to_num,
    np.isclose: _numpy_isclose,
    np.isposinf: lambda builder, x: apply(builder, "equal", _real_only(x), math.inf),
    np.isneginf: lambda builder, x: apply(builder, "equal", _real_only(x), -math.inf),
}
