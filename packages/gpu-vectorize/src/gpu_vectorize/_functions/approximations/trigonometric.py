"""sin, cos and tan. Each writes `a = |x|` as `n π/2 + r`, with `|r|` at most about π/4."""

from __future__ import annotations

from typing import NamedTuple

from gpu_vectorize._functions.approximations.coefficients import (
    COS,
    COT,
    DIGIT_BITS,
    PI,
    SIN,
    TWO_OVER_PI_DIGITS,
)
from gpu_vectorize._functions.approximations.floats import Floats, fast_two_sum, shared, two_sum
from gpu_vectorize._ir import Value, f32, f64, i32

# Up to here, π/2 in three floats is precise enough, and `n` is rounded nearly the right way.
_HUGE = {32: 2.0**17, 64: 2.0**30}
# The digits of 2/π that matter to one argument: one for alignment, then as many bits as the
# argument has, as may cancel (30 or 62 at worst), and as the result has.
_DIGITS_USED = {32: 5, 64: 9}


class _Reduced(NamedTuple):
    quadrant: Value  # bits that end in `n`
    r: Value
    low: Value  # what rounding took from `r`


def sin(f: Floats, x: Value) -> Value:
    quadrant, r, _ = _reduce(f, x)
    return f.flip(_sine(f, quadrant, r), f.sign(x))


def cos(f: Floats, x: Value) -> Value:
    quadrant, r, _ = _reduce(f, x)
    return _sine(f, quadrant + 1, r)


def _sine(f: Floats, quadrant: Value, r: Value) -> Value:
    """sin(n π/2 + r), which is in turn sin(r), cos(r), -sin(r) and -cos(r)."""
    z = r * r
    sine = f.mad(r * z, f.polynomial(z, SIN), r)
    cosine = f.mad(z, f.polynomial(z, COS), 1)
    return f.flip(_is_odd(f, quadrant).select(cosine, sine), f.sign(quadrant << f.bits - 2))


def _is_odd(f: Floats, quadrant: Value) -> Value:
    return f.is_negative(quadrant << f.bits - 1)


def tan(f: Floats, x: Value) -> Value:
    # With g = r cot(r), tan(n π/2 + r) is r / g for even n, and -g / r for odd n.
    quadrant, r, low = _reduce(f, x)
    z = r * r
    series = f.polynomial(z, COT)
    g = f.mad(z, series, 1)
    g_lost = f.fma(z, series, 1 - g)
    odd = _is_odd(f, quadrant)
    rough = odd.select(-g, r) / odd.select(r, g)
    # Make up for both roundings: the slope of tan is 1 + tan^2, and g is near enough to 1.
    correction = f.mad(low, f.mad(rough, rough, 1), rough * odd.select(g_lost, -g_lost))
    return f.flip(rough + correction, f.sign(x))


@shared
def _reduce(f: Floats, x: Value) -> _Reduced:
    a = abs(x)
    n, quadrant = f.nearest(a, float(2 / PI))
    first, second, third = f.split(-PI / 2, 3)
    partial = f.fma(n, first, a)  # exact
    r = f.mad(n, third, f.fma(n, second, partial))
    product, product_lost = f.two_product(n, f.const(second))
    total, total_lost = fast_two_sum(partial, product)
    low = (total - r) + (f.mad(n, third, product_lost) + total_lost)
    return _Reduced(*f.unless_call(a > _HUGE[f.bits], [quadrant, r, low], _reduce_huge, a))


def _reduce_huge(f: Floats, a: Value) -> _Reduced:
    """Payne and Hanek's method, in float64.

    Only a window of the digits of 2/π is multiplied in: earlier ones add whole turns, and later
    ones add too little to show.
    """
    wide = f.widened()
    last_place = (f.to_bits(a) >> f.fraction_bits).cast(i32) - (f.bias + f.fraction_bits)
    first = f.op("quot", f.op("maximum", last_place - 2, 0), DIGIT_BITS)
    unit = wide.power_of_two((wide.bias - DIGIT_BITS * (first + 1)).cast(wide.unsigned))

    def add_digit(index: Value, scaled: Value, n: Value, high: Value, low: Value) -> list[Value]:
        digit = f.builder.lookup(TWO_OVER_PI_DIGITS, index, i32).cast(f64)
        for factor in [scaled] if f.type == f32 else wide.halves(scaled):
            term = factor * digit  # exact
            total, lost = two_sum(high, term - f.op("rint", term * 0.25) * 4)
            whole = f.op("rint", total)
            n, (high, low) = n + whole, fast_two_sum(total - whole, low + lost)
        return [index + 1, scaled * 2.0**-DIGIT_BITS, n, high, low]

    end, zero = first + _DIGITS_USED[f.bits], wide.const(0)
    start = [first, a.cast(f64) * unit, zero, zero, zero]
    *_, n, high, low = f.builder.while_(start, lambda index, *_: index < end, add_digit, brief=True)
    quadrant = f.nearest(n.cast(f.type))[1]
    pi_high, pi_low = wide.split(PI / 2)
    if f.type == f32:
        r = high * pi_high
        return _Reduced(quadrant, r.cast(f32), (r - r.cast(f32).cast(f64)).cast(f32))
    r, lost = f.two_product(high, f.const(pi_high))
    return _Reduced(quadrant, *fast_two_sum(r, f.mad(high, pi_low, f.mad(low, pi_high, lost))))
