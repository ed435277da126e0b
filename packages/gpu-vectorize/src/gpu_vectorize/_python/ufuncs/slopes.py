"""The derivatives of loops whose own arithmetic would give wrong ones.

A loop may answer a special case with a constant or a copy: `logaddexp(a, a)` is `a + log 2`, and
`exp(x + 0j)` has an imaginary part of exactly zero. That is the right value, but not the right
slope. So these loops tell autodiff their slopes. A slope is made of these same loops, and so has
right slopes too.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from gpu_vectorize._functions.loops.floats import FLOAT, like
from gpu_vectorize._functions.loops.integers import Loops
from gpu_vectorize._ir import Value
from gpu_vectorize._python.ufuncs.complexes import COMPLEX, Complex


def _f(name: str, *operands: Complex) -> Complex:
    result: Complex = SLOPED_COMPLEX[name](*operands)
    return result


def _plus(z: Complex, number: float) -> Complex:
    return Complex(z.re + number, z.im)


def _one_plus_square(z: Complex, sign: int) -> Complex:
    return _plus(_f("square", z).scaled(sign), 1)


def _over_root(z: Complex) -> Complex:
    return _f("reciprocal", _f("sqrt", z))


def _product(a: Complex, b: Complex, is_zero: Value) -> Complex:
    product = _f("multiply", a, b)
    return Complex(is_zero.select(0, product.re), is_zero.select(0, product.im))


_POWER: tuple[Callable[..., Complex], ...] = (
    lambda a, b: _product(b, _f("power", a, _plus(b, -1)), a.is_zero & b.is_zero),
    lambda a, b: _product(_f("power", a, b), _f("log", a), a.is_zero),
)

# The complex derivative along each operand.
_HOLOMORPHIC: dict[str, tuple[Callable[..., Complex], ...]] = {
    "sqrt": (lambda z: _over_root(z).scaled(0.5),),
    **dict.fromkeys(("exp", "expm1"), (lambda z: _f("exp", z),)),
    "exp2": (lambda z: _f("exp2", z).scaled(math.log(2)),),
    "log": (lambda z: _f("reciprocal", z),),
    "log2": (lambda z: _f("reciprocal", z.scaled(math.log(2))),),
    "log10": (lambda z: _f("reciprocal", z.scaled(math.log(10))),),
    "log1p": (lambda z: _f("reciprocal", _plus(z, 1)),),
    "sin": (lambda z: _f("cos", z),),
    "cos": (lambda z: _f("sin", z).scaled(-1),),
    "tan": (lambda z: _one_plus_square(_f("tan", z), 1),),
    "sinh": (lambda z: _f("cosh", z),),
    "cosh": (lambda z: _f("sinh", z),),
    "tanh": (lambda z: _one_plus_square(_f("tanh", z), -1),),
    "arcsin": (lambda z: _over_root(_one_plus_square(z, -1)),),
    "arccos": (lambda z: _over_root(_one_plus_square(z, -1)).scaled(-1),),
    "arctan": (lambda z: _f("reciprocal", _one_plus_square(z, 1)),),
    "arcsinh": (lambda z: _over_root(_one_plus_square(z, 1)),),
    "arccosh": (lambda z: _f("multiply", _over_root(_plus(z, -1)), _over_root(_plus(z, 1))),),
    "arctanh": (lambda z: _f("reciprocal", _one_plus_square(z, -1)),),
    **dict.fromkeys(("power", "float_power"), _POWER),
}


def _share(exp: str, name: str, lead: Value) -> Value:
    """The logistic function, in a form whose own slope never overflows."""
    share: Value = FLOAT[exp](-SLOPED_FLOAT[name](like(lead, 0), -lead))
    return share


# The slope along each operand. Of several results, it is that of the one in `_SLOPED_RESULT`.
_REAL: dict[str, tuple[Callable[..., Value], ...]] = {
    "logaddexp": (
        lambda a, b: _share("exp", "logaddexp", a - b),
        lambda a, b: _share("exp", "logaddexp", b - a),
    ),
    "logaddexp2": (
        lambda a, b: _share("exp2", "logaddexp2", a - b),
        lambda a, b: _share("exp2", "logaddexp2", b - a),
    ),
    **dict.fromkeys(
        ("remainder", "divmod"),
        (lambda a, b: like(a, 1), lambda a, b: -FLOAT["floor_divide"](a, b)),
    ),
    "modf": (lambda x: like(x, 1),),
}
_SLOPED_RESULT = {"divmod": 1, "modf": 0}


@dataclass(frozen=True)
class _RealSlope:
    name: str

    def __call__(self, position: int, *operands: Value) -> Value:
        return _REAL[self.name][position](*operands)


@dataclass(frozen=True)
class _ComplexSlope:
    """The slopes of one part of a result along each part of each operand, by Cauchy-Riemann."""

    name: str
    is_imaginary: bool

    def __call__(self, position: int, *parts: Value) -> Value:
        operand, along_imaginary = divmod(position, 2)
        slope = _HOLOMORPHIC[self.name][operand](*map(Complex, parts[::2], parts[1::2]))
        turned = Complex(-slope.im, slope.re) if along_imaginary else slope
        return turned.im if self.is_imaginary else turned.re


def _real_loop(name: str) -> Callable[..., Value | tuple[Value, ...]]:
    def loop(*operands: Value) -> Value | tuple[Value, ...]:
        made, builder = FLOAT[name](*operands), operands[0].builder
        if name not in _SLOPED_RESULT:
            return builder.with_slopes(made, operands, _RealSlope(name))
        results, position = list(made), _SLOPED_RESULT[name]
        results[position] = builder.with_slopes(results[position], operands, _RealSlope(name))
        return tuple(results)

    return loop


def _complex_loop(name: str) -> Callable[..., Complex]:
    def loop(*operands: Complex) -> Complex:
        made, parts = COMPLEX[name](*operands), [part for z in operands for part in (z.re, z.im)]
        builder = made.re.builder
        return Complex(
            builder.with_slopes(made.re, parts, _ComplexSlope(name, is_imaginary=False)),
            builder.with_slopes(made.im, parts, _ComplexSlope(name, is_imaginary=True)),
        )

    return loop


SLOPED_FLOAT: Loops = {**FLOAT, **{name: _real_loop(name) for name in _REAL}}
SLOPED_COMPLEX: Loops = {**COMPLEX, **{name: _complex_loop(name) for name in _HOLOMORPHIC}}
