"""erf and erfc. Each computes a form for small `a = |x|` and one for large, and then chooses."""

from __future__ import annotations

from gpu_vectorize._functions.approximations.coefficients import (
    ERF,
    ERF_SATURATED,
    ERF_SMALL,
    ERF_SQUARINGS,
    ERF_TAIL,
    ERFC,
    ERFC_CENTRE,
    ERFC_NEAR,
    ERFC_SMALL,
    ERFC_VANISHED,
)
from gpu_vectorize._functions.approximations.exponential import expm1_rest, reduce
from gpu_vectorize._functions.approximations.floats import Floats, fast_two_sum
from gpu_vectorize._ir import Value


def erf(f: Floats, x: Value) -> Value:
    a = f.op("minimum", abs(x), ERF_SATURATED[f.bits])
    near = f.mad(a, f.polynomial(a * a, ERF, head=3), a)
    # 1 - erf falls too steeply for a polynomial, but a root of it does not, and squaring the root
    # a few times is much cheaper than an exponential.
    beyond = a - ERF_SMALL[f.bits]
    root = f.polynomial(beyond, ERF_TAIL, head=3)
    for _ in range(ERF_SQUARINGS[f.bits] - 1):
        root = root * root
    return f.flip(f.is_negative(beyond).select(near, f.mad(-root, root, 1)), f.sign(x))


def erfc(f: Floats, x: Value) -> Value:
    a = f.op("minimum", abs(x), ERFC_VANISHED[f.bits])
    near = f.mad(-x, f.polynomial(x * x, ERFC_NEAR), 1 - x)
    far = _erfc_far(f, a)
    return (a < ERFC_SMALL[f.bits]).select(near, (x < 0).select(2 - far, far))


def _erfc_far(f: Floats, a: Value) -> Value:
    """`exp(-a^2) (1 + p) / (1 + 2 a)`, with each factor kept as a small excess over a round one."""
    square, square_lost = f.two_product(a, a)
    n, bits, high, slack = reduce(f, -square, offset=2 * f.bias)
    rest = expm1_rest(f, high, f.mad(n, slack, -square_lost))  # exp(-a^2) = 2^n (1 + high + rest)
    divisor, divisor_lost = fast_two_sum(a + a, f.const(1))
    inverse = 1 / divisor
    shortfall = f.mad(-inverse, divisor_lost, f.fma(-inverse, divisor, 1))
    centre = ERFC_CENTRE[f.bits]
    p = f.polynomial((a - centre) / (a + centre), ERFC, head=3)
    p = p + f.mad(p, shortfall, shortfall)
    excess = high + (p + f.mad(p, high + rest, rest))
    return f.scale(f.fma(inverse, excess, inverse), bits)
