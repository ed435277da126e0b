"""Write `_functions/approximations/coefficients.py`. It takes no arguments, and needs mpmath.

Each function below describes one polynomial P. Its docstring is the identity that P serves. It
returns the ideal value of P, and the relative error that a unit of error in P leaves in the result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from mpmath import mp, mpf
from tables import PRECISIONS, Goal, Polynomial, polynomial_lines, rows, write

# Where a function changes from one polynomial to another, or stops changing.
LIMITS = {
    "TANH_SMALL": {32: 0.55, 64: 0.55},
    "ERF_SMALL": {32: 0.96875, 64: 1.125},
    "ERF_SATURATED": {32: 4.0, 64: 6.0},
    "ERFC_SMALL": {32: 0.5, 64: 0.5},
    "ERFC_CENTRE": {32: 2.0, 64: 4.0},
    "ERFC_VANISHED": {32: 10.125, 64: 27.25},
}
ERF_SQUARINGS = {32: 2, 64: 3}
DIGIT_BITS, DIGITS = 24, 50


def exp(r: mpf, bits: int) -> Goal:
    """exp(r) = 1 + r P(r)"""
    # float32's fit has little to spare, so it is weighted by the last place, which doubles at 1.
    return mp.expm1(r) / r, r / (1 if r < 0 else 2)


def exp2(r: mpf, bits: int) -> Goal:
    """2^r = 1 + r P(r)"""
    return (2**r - 1) / r, r / 2**r


def expm1(r: mpf, bits: int) -> Goal:
    """expm1(r) = r + r^2 P(r)"""
    return (mp.expm1(r) - r) / r**2, r**2 / mp.expm1(r)


def _odd(function: Callable[[mpf], mpf], z: mpf) -> Goal:
    r = mp.sqrt(z)
    return (function(r) - r) / r**3, r**3 / function(r)


def _even(function: Callable[[mpf], mpf], z: mpf) -> Goal:
    value = function(mp.sqrt(z))
    return (value - 1) / z, z / value


def sinh(z: mpf, bits: int) -> Goal:
    """sinh(r) = r + r^3 P(r^2)"""
    return _odd(mp.sinh, z)


def cosh(z: mpf, bits: int) -> Goal:
    """cosh(r) = 1 + r^2 P(r^2)"""
    return _even(mp.cosh, z)


def coth(z: mpf, bits: int) -> Goal:
    """r coth(r) = 1 + r^2 P(r^2)"""
    return _even(lambda r: r * mp.coth(r), z)


def log(z: mpf, bits: int) -> Goal:
    """2 atanh(s) = 2 s + s^3 P(s^2)"""
    target, weight = _odd(mp.atanh, z)
    return 2 * target, weight / 2


def pow_log2(z: mpf, bits: int) -> Goal:
    """2 atanh(s) / log(2) = s P(s^2)"""
    s = mp.sqrt(z)
    target = 2 * mp.atanh(s) / mp.ln2 / s
    return target, 1 / target


def pow_log(z: mpf, bits: int) -> Goal:
    """2 atanh(s) = 2 s + 2/3 s^3 + s^5 P(s^2)"""
    target, weight = log(z, bits)
    return (target - mpf(2) / 3) / z, weight * z


def cbrt(f: mpf, bits: int) -> Goal:
    """cbrt(1 + f) = P(f), as a first guess"""
    return mp.cbrt(1 + f), 1 / mp.cbrt(1 + f)


def sin(z: mpf, bits: int) -> Goal:
    """sin(r) = r + r^3 P(r^2)"""
    return _odd(mp.sin, z)


def cos(z: mpf, bits: int) -> Goal:
    """cos(r) = 1 + r^2 P(r^2)"""
    return _even(mp.cos, z)


def cot(z: mpf, bits: int) -> Goal:
    """r cot(r) = 1 + r^2 P(r^2)"""
    return _even(lambda r: r * mp.cot(r), z)


def asin(z: mpf, bits: int) -> Goal:
    """asin(t) = t + t^3 P(t^2)"""
    return _odd(mp.asin, z)


def atan(z: mpf, bits: int) -> Goal:
    """atan(t) = t + t^3 P(t^2)"""
    return _odd(mp.atan, z)


def erf(z: mpf, bits: int) -> Goal:
    """erf(a) = a + a P(a^2)"""
    a = mp.sqrt(z)
    return mp.erf(a) / a - 1, a / mp.erf(a)


def erf_tail(t: mpf, bits: int) -> Goal:
    """erf(ERF_SMALL + t) = 1 - P(t)^(2^ERF_SQUARINGS)"""
    power, tail = 2 ** ERF_SQUARINGS[bits], mp.erfc(LIMITS["ERF_SMALL"][bits] + t)
    root = mp.root(tail, power)
    # Rounding takes a share of the allowance that grows with the tail. The floor keeps the error
    # small beside the root, so that the power passes it on linearly.
    weight = power * tail * (1 + 8 * tail)
    return root, max(weight, mpf(2) ** (4 - PRECISIONS[bits])) / root


def erfc_near(z: mpf, bits: int) -> Goal:
    """erfc(a) = 1 - a - a P(a^2)"""
    a = mp.sqrt(z)
    return mp.erf(a) / a - 1, a / mp.erfc(a)


def erfc(t: mpf, bits: int) -> Goal:
    """erfc(a) = exp(-a^2) (1 + P(t)) / (1 + 2 a), with t = (a - ERFC_CENTRE) / (a + ERFC_CENTRE)"""
    a = LIMITS["ERFC_CENTRE"][bits] * (1 + t) / (1 - t)
    scaled = mp.erfc(a) * mp.exp(a * a) * (1 + 2 * a)
    return scaled - 1, 1 / scaled


def polynomials(bits: int) -> list[Polynomial]:
    """The intervals are a little wide wherever a reduction may round to the wrong side."""
    limit = {name: mpf(values[bits]) for name, values in LIMITS.items()}
    half_ln2, root2 = mp.ln2 / 2 * 1.0001, mp.sqrt(2)
    s_squared = ((root2 - 1) / (root2 + 1)) ** 2
    octant_squared = (mp.pi / 4 + {32: 0.008, 64: 1e-6}[bits]) ** 2
    centre = limit["ERFC_CENTRE"]
    t_range = [(limit[a] - centre) / (limit[a] + centre) for a in ("ERFC_SMALL", "ERFC_VANISHED")]
    return [
        Polynomial(exp, -half_ln2, half_ln2, {32: 5, 64: 11}),
        Polynomial(exp2, -0.5, 0.5, {32: 6, 64: 11}),
        Polynomial(expm1, -half_ln2, half_ln2, {32: 5, 64: 10}),
        Polynomial(sinh, 0, half_ln2**2, {32: 2, 64: 5}),
        Polynomial(cosh, 0, half_ln2**2, {32: 3, 64: 5}),
        Polynomial(coth, 0, limit["TANH_SMALL"] ** 2, {32: 3, 64: 8}),
        Polynomial(log, 0, s_squared, {32: 3, 64: 7}),
        Polynomial(pow_log2, 0, s_squared, {32: 5}, widened=True),
        Polynomial(pow_log, 0, s_squared, {64: 7}),
        Polynomial(cbrt, 1 / root2 - 1, root2 - 1, {32: 3, 64: 6}),
        Polynomial(sin, 0, octant_squared, {32: 3, 64: 6}),
        Polynomial(cos, 0, octant_squared, {32: 4, 64: 6}),
        Polynomial(cot, 0, octant_squared, {32: 4, 64: 9}),
        Polynomial(asin, 0, 0.25, {32: 5, 64: 12}),
        Polynomial(atan, 0, 1, {32: 8, 64: 20}),
        Polynomial(erf, 0, limit["ERF_SMALL"] ** 2, {32: 6, 64: 13}),
        Polynomial(erf_tail, 0, limit["ERF_SATURATED"] - limit["ERF_SMALL"], {32: 8, 64: 17}),
        Polynomial(erfc_near, 0, limit["ERFC_SMALL"] ** 2, {32: 5, 64: 9}),
        Polynomial(erfc, *t_range, {32: 9, 64: 21}),
    ]


def _lines() -> Iterator[str]:
    yield "\nfrom fractions import Fraction\n"
    for name, value in (("PI", mp.pi), ("LN2", mp.ln2), ("LN10", mp.ln10)):
        yield f'{name} = Fraction("{mp.nstr(+value, 60)}")'
    yield f"\n# The digits of 2 / pi after the point, in base 2^DIGIT_BITS\n{DIGIT_BITS = }"
    with mp.workprec(DIGIT_BITS * DIGITS + 64):
        leading = [int(mp.ldexp(2 / mp.pi, DIGIT_BITS * (i + 1))) for i in range(DIGITS)]
    yield "TWO_OVER_PI_DIGITS = ("
    yield from rows([f"0x{digits % 2**DIGIT_BITS:06X}" for digits in leading], 9, indent=4)
    yield ")  # fmt: skip\n"
    yield from (f"{name} = {values}" for name, values in LIMITS.items())
    yield f"{ERF_SQUARINGS = }"
    yield from polynomial_lines(polynomials)


if __name__ == "__main__":
    write("coefficients.py", __file__, _lines())
