"""Write `_functions/approximations/special_coefficients.py`, as `generate_coefficients.py` does."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from mpmath import mp, mpf
from tables import Goal, Polynomial, polynomial_lines, write

# Where a function changes from one polynomial to another, and where a polynomial is centred.
STIRLING_FROM = 5.5
DIGAMMA_LARGE = 6.0
ERFCX_CENTRE = {32: 2.0, 64: 4.0}
ERFINV_CENTRAL = 6.25
ERFINV_TAIL_CENTRE = 4.25
BESSEL_I_SMALL = 8.0
BESSEL_J_SMALL = 5.0


def lgamma(t: mpf, bits: int) -> Goal:
    """lgamma(2 + t) = t P(t)"""
    target = mp.loggamma(2 + t) / t
    return target, 1 / target


def stirling(z: mpf, bits: int) -> Goal:
    """lgamma(a) = (a - 1/2) log(a) - a + log(2 pi) / 2 + P(1 / a^2) / a"""
    a = 1 / mp.sqrt(z)
    return (mp.loggamma(a) - (a - 0.5) * mp.log(a) + a - mp.log(2 * mp.pi) / 2) * a, 1 / a


def sinc(z: mpf, bits: int) -> Goal:
    """sin(pi t) / (pi t) = 1 + t^2 P(t^2)"""
    value = mp.sincpi(mp.sqrt(z))
    return (value - 1) / z, z / value


@functools.cache
def _digamma_root() -> mpf:
    return mp.findroot(mp.digamma, 1.46)


def digamma(t: mpf, bits: int) -> Goal:
    """digamma(x) = (x - DIGAMMA_ROOT) P(x - 3/2) / x"""
    x = t + 1.5
    target = mp.digamma(x) * x / (x - _digamma_root())
    return target, 1 / target


def digamma_far(z: mpf, bits: int) -> Goal:
    """digamma(a) = log(a) - 1 / (2 a) - P(1 / a^2) / a^2"""
    a = 1 / mp.sqrt(z)
    return (mp.log(a) - 0.5 / a - mp.digamma(a)) / z, z / mp.digamma(a)


def erfcx(t: mpf, bits: int) -> Goal:
    """erfcx(a) = (1 + P(t)) / (1 + 2 a), with t = (a - ERFCX_CENTRE) / (a + ERFCX_CENTRE)"""
    a = ERFCX_CENTRE[bits] * (1 + t) / (1 - t)
    scaled = mp.erfc(a) * mp.exp(a * a) * (1 + 2 * a)
    return scaled - 1, 1 / scaled


def erfinv(t: mpf, bits: int) -> Goal:
    """erfinv(x) = x P(w - ERFINV_CENTRAL / 2), with w = -log(1 - x^2)"""
    x = mp.sqrt(-mp.expm1(-t - ERFINV_CENTRAL / 2))
    target = mp.erfinv(x) / x
    return target, 1 / target


def erfinv_tail(t: mpf, bits: int) -> Goal:
    """erfinv(x) = sqrt(w) P(log(w) - ERFINV_TAIL_CENTRE), which float64 takes as a first guess"""
    w = mp.exp(t + ERFINV_TAIL_CENTRE)
    root = mp.findroot(lambda y: mp.log(mp.erfc(y) * mp.erfc(-y)) + w, mp.sqrt(w))
    return root / mp.sqrt(w), mp.sqrt(w) / root


def i0_near(z: mpf, bits: int) -> Goal:
    """i0(a) = 1 + a^2 P(a^2)"""
    value = mp.besseli(0, mp.sqrt(z))
    return (value - 1) / z, z / value


def i1_near(z: mpf, bits: int) -> Goal:
    """i1(a) = a (1/2 + a^2 P(a^2))"""
    value = mp.besseli(1, mp.sqrt(z)) / mp.sqrt(z)
    return (value - 0.5) / z, z / value


def _scaled(order: int, t: mpf) -> Goal:
    a = 2 * BESSEL_I_SMALL / (t + 1)
    target = mp.besseli(order, a) * mp.exp(-a) * mp.sqrt(a)
    return target, 1 / target


def i0_far(t: mpf, bits: int) -> Goal:
    """i0e(a) = P(2 BESSEL_I_SMALL / a - 1) / sqrt(a)"""
    return _scaled(0, t)


def i1_far(t: mpf, bits: int) -> Goal:
    """i1e(a) = P(2 BESSEL_I_SMALL / a - 1) / sqrt(a)"""
    return _scaled(1, t)


def j0_near(t: mpf, bits: int) -> Goal:
    """j0(a) = 1 + a^2 P(a^2 - BESSEL_J_SMALL^2 / 2)"""
    z = t + BESSEL_J_SMALL**2 / 2
    return (mp.besselj(0, mp.sqrt(z)) - 1) / z, z


def j1_near(t: mpf, bits: int) -> Goal:
    """j1(a) = a (1/2 + a^2 P(a^2 - BESSEL_J_SMALL^2 / 2))"""
    z = t + BESSEL_J_SMALL**2 / 2
    return (mp.besselj(1, mp.sqrt(z)) / mp.sqrt(z) - 0.5) / z, 2 * z


@functools.cache
def _hankel(order: int, t: mpf) -> tuple[Goal, Goal]:
    """The two slow factors of Hankel's expansion, each over sqrt(pi)."""
    a = BESSEL_J_SMALL * mp.sqrt(2 / (t + 1))
    slow = mp.hankel1(order, a) * mp.expj((2 * order + 1) * mp.pi / 4 - a) * mp.sqrt(a / 2)
    return (slow.real, mp.sqrt(mp.pi)), (slow.imag * a, mp.sqrt(mp.pi) / a)


def j0_p(t: mpf, bits: int) -> Goal:
    """j0(a) sqrt(a) = (cos a + sin a) P(t) + ..., with t = 2 (BESSEL_J_SMALL / a)^2 - 1"""
    return _hankel(0, t)[0]


def j0_q(t: mpf, bits: int) -> Goal:
    """j0(a) sqrt(a) = ... + (cos a - sin a) P(t) / a"""
    return _hankel(0, t)[1]


def j1_p(t: mpf, bits: int) -> Goal:
    """j1(a) sqrt(a) = (sin a - cos a) P(t) + ..."""
    return _hankel(1, t)[0]


def j1_q(t: mpf, bits: int) -> Goal:
    """j1(a) sqrt(a) = ... + (sin a + cos a) P(t) / a"""
    return _hankel(1, t)[1]


def polynomials(bits: int) -> list[Polynomial]:
    last_w = {32: 104, 64: 745}[bits]  # of the least subnormal
    tail = [mp.log(w) - ERFINV_TAIL_CENTRE for w in (ERFINV_CENTRAL, last_w)]
    half_j = BESSEL_J_SMALL**2 / 2
    return [
        Polynomial(lgamma, -0.5, 0.5, {32: 10, 64: 19}, widened=True),
        Polynomial(stirling, 0, STIRLING_FROM**-2, {32: 3, 64: 7}, widened=True),
        Polynomial(sinc, 0, 0.25, {32: 5, 64: 8}, widened=True),
        Polynomial(digamma, -0.5, 0.5, {32: 9, 64: 19}),
        Polynomial(digamma_far, 0, DIGAMMA_LARGE**-2, {32: 2, 64: 7}),
        Polynomial(erfcx, -1, 1, {32: 12, 64: 25}),
        Polynomial(erfinv, -ERFINV_CENTRAL / 2, ERFINV_CENTRAL / 2, {32: 11, 64: 25}),
        Polynomial(erfinv_tail, *tail, {32: 11, 64: 15}),
        Polynomial(i0_near, 0, BESSEL_I_SMALL**2, {32: 9, 64: 15}),
        Polynomial(i1_near, 0, BESSEL_I_SMALL**2, {32: 9, 64: 14}),
        Polynomial(i0_far, -1, 1, {32: 6, 64: 24}),
        Polynomial(i1_far, -1, 1, {32: 6, 64: 23}),
        Polynomial(j0_near, -half_j, half_j, {32: 7, 64: 12}),
        Polynomial(j1_near, -half_j, half_j, {32: 7, 64: 12}),
        *(Polynomial(goal, -1, 1, {32: 5, 64: 17}) for goal in (j0_p, j0_q, j1_p, j1_q)),
    ]


def _lines() -> Iterator[str]:
    yield "\nfrom fractions import Fraction\n"
    constants = {"HALF_LN_2PI": mp.log(2 * mp.pi) / 2, "DIGAMMA_ROOT": _digamma_root()}
    for name, value in constants.items():
        yield f'{name} = Fraction("{mp.nstr(value, 40)}")'
    yield f"\n{STIRLING_FROM = }\n{DIGAMMA_LARGE = }\n{ERFCX_CENTRE = }\n{ERFINV_CENTRAL = }"
    yield f"{ERFINV_TAIL_CENTRE = }\n{BESSEL_I_SMALL = }\n{BESSEL_J_SMALL = }"
    yield from polynomial_lines(polynomials)


if __name__ == "__main__":
    write("special_coefficients.py", __file__, _lines())
