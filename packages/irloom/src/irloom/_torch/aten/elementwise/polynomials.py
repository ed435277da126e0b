"""The orthogonal polynomials of `torch.special`, by their three-term recurrences.

A degree is truncated to an integer, and a negative one gives 0.
"""

from __future__ import annotations

from collections.abc import Callable

from gpu_vectorize._internal import Value, ir, op
from irloom._torch.aten.dtypes import Unsupported
from irloom._torch.aten.elementwise.pointwise import pointwise

# From `k` and the polynomials of the degrees `k - 1` and `k`, that of the degree `k + 1`.
_Step = Callable[[Value, Value, Value], Value]
_Polynomial = Callable[[Value, Value], Value]

_LONGEST_RECURRENCE = 8  # of a Chebyshev polynomial that has a closed form
_HIGHEST_HERMITE = {ir.f32: 128, ir.f64: 512}  # beyond which torch gives NaN


def _polynomial(name: str) -> Callable[[_Polynomial], _Polynomial]:
    def enter(function: _Polynomial) -> _Polynomial:
        @pointwise(f"special_{name}", "float", takes_type=True)
        def formula(x: Value, degree: Value, type_: ir.Type) -> Value:
            if type_.is_narrow_float:
                raise Unsupported(f"torch has no polynomials in {type_}")
            n = degree.cast(ir.i64)
            return (n < 0).select(0, function(x, n))

        return function

    return enter


def _recur(n: Value, first: Value, step: _Step, is_needed: Value) -> Value:
    """The polynomial of degree `n`, from that of degree 1. It stops at a NaN, which would last."""
    b = first.builder
    _, _, last = b.while_(
        [b.const(1, ir.i64), b.const(1, first.type), first],
        lambda k, _, q: is_needed & (k < n) & q.eq(q),
        lambda k, p, q: [k + 1, q, step(k.cast(first.type), p, q)],
    )
    return n.eq(0).select(1, last)


def _alternating(x: Value, n: Value) -> Value:
    """The `n`th power of an `x` that is 1 or -1."""
    return (n & 1).eq(0).select(x.builder.const(1, x.type), x)


def _chebyshev(kind: str, x: Value, n: Value) -> Value:
    """Inside (-1, 1), a high degree is a ratio of sines or cosines of multiples of `acos(x)`."""
    angle, degree = op("acos", x), n.cast(x.type)
    if kind == "t":
        first, height, inside = x, x * x, op("cos", degree * angle)
    elif kind == "u":
        first, height = x + x, degree + 1
        inside = op("sin", (degree + 1) * angle) / op("sin", angle)
    else:
        wave, sign = ("cos", -1) if kind == "v" else ("sin", 1)
        first, height = x + x + sign, x.eq(sign).select(2 * degree + 1, 1)
        inside = op(wave, (degree + 0.5) * angle) / op(wave, angle / 2)
    is_end, is_closed = abs(x).eq(1), (abs(x) < 1) & (n > _LONGEST_RECURRENCE)
    recurred = _recur(n, first, lambda _, p, q: (x + x) * q - p, ~(is_end | is_closed))
    return is_end.select(_alternating(x, n) * height, is_closed.select(inside, recurred))


def _enter_chebyshev(kind: str) -> None:
    name = f"chebyshev_polynomial_{kind}"
    _polynomial(name)(lambda x, n: _chebyshev(kind, x, n))
    _polynomial(f"shifted_{name}")(lambda x, n: _chebyshev(kind, x + x - 1, n))


for _kind in "tuvw":
    _enter_chebyshev(_kind)


def _hermite(x: Value, n: Value, factor: int) -> Value:
    is_low = n <= _HIGHEST_HERMITE[x.type]
    recurred = _recur(n, factor * x, lambda k, p, q: factor * x * q - factor * k * p, is_low)
    return is_low.select(recurred, float("nan"))


_polynomial("hermite_polynomial_h")(lambda x, n: _hermite(x, n, 2))
_polynomial("hermite_polynomial_he")(lambda x, n: _hermite(x, n, 1))


@_polynomial("laguerre_polynomial_l")
def _laguerre(x: Value, n: Value) -> Value:
    return _recur(n, 1 - x, lambda k, p, q: ((k + k + (1 - x)) * q - k * p) / (k + 1), x.ne(0))


@_polynomial("legendre_polynomial_p")
def _legendre(x: Value, n: Value) -> Value:
    is_end = abs(x).eq(1)
    recurred = _recur(n, x, lambda k, p, q: ((k + k + 1) * x * q - k * p) / (k + 1), ~is_end)
    return is_end.select(_alternating(x, n), recurred)
