"""sin, cos and tan. Each takes the nearest multiple of π or π/2 out of `a = |x|`."""

from __future__ import annotations

from gpu_vectorize._ir import Value, f32, f64, i32
from gpu_vectorize._math.coefficients import COT, DIGIT_BITS, INVERSE_PI_DIGITS, PI, SIN
from gpu_vectorize._math.floats import Floats, fast_two_sum, two_sum

# Up to here, π in three floats is precise enough and `a / π` is rounded nearly the right way.
_HUGE = {32: 2.0**17, 64: 2.0**30}
# The digits of 1 / π that matter to one argument: one for alignment, then as many bits as the
# argument has, as may cancel (30 or 62 at worst), and as the result has.
_DIGITS_USED = {32: 5, 64: 9}


def sin(f: Floats, x: Value) -> Value:
    # sin(n π + r) = (-1)^n sin(r)
    a = abs(x)
    n, bits = f.nearest(a, float(1 / PI))
    return f.flip(_sine(f, a, n, bits, phase=0), f.sign(x))


def cos(f: Floats, x: Value) -> Value:
    # cos((n - 1/2) π + r) = (-1)^n sin(r)
    a = abs(x)
    n, bits = f.nearest(f.mad(a, float(1 / PI), 0.5))
    return _sine(f, a, n - 0.5, bits, phase=0.5)


def _sine(f: Floats, a: Value, multiple: Value, bits: Value, *, phase: float) -> Value:
    r = a
    for part in f.split(PI, 3):
        r = f.fma(multiple, -part, r)
    bits, r = f.unless(a > _HUGE[f.bits], [bits, r], lambda: _reduce_huge(f, a, 1, phase)[:2])
    z = r * r
    return f.flip(f.fma(r * z, f.polynomial(z, SIN, head=3), r), bits << f.bits - 1)


def tan(f: Floats, x: Value) -> Value:
    # tan(n π/2 + r) is tan(r) = r / g for even n, and -g / r for odd n, where g = r cot(r).
    a = abs(x)
    n, bits = f.nearest(a, float(2 / PI))
    first, second, third = f.split(PI / 2, 3)
    product, product_lost = f.two_product(n, f.const(-second))
    r, sum_lost = fast_two_sum(f.fma(n, -first, a), product)
    r, low = fast_two_sum(r, f.mad(n, -third, product_lost) + sum_lost)
    bits, r, low = f.unless(a > _HUGE[f.bits], [bits, r, low], lambda: _reduce_huge(f, a, 2, 0))
    z = r * r
    g = f.mad(z, f.polynomial(z, COT), 1)
    odd = f.is_negative(bits << f.bits - 1)
    rough = odd.select(-g, r) / odd.select(r, g)
    # The slope of tan is 1 + tan^2.
    return f.flip(f.mad(low, f.mad(rough, rough, 1), rough), f.sign(x))


def _reduce_huge(f: Floats, a: Value, parts: int, phase: float) -> tuple[Value, Value, Value]:
    """Write `a` as `(n - phase) π / parts + high + low`, by Payne and Hanek's method.

    Gives bits that end in the parity of `n`, then `high` and `low`. Only a window of the digits of
    1 / π is multiplied in: earlier ones add even integers, and later ones add too little to show.
    """
    wide = f.widened()
    last_place = (f.to_bits(a) >> f.fraction_bits).cast(i32) - (f.bias + f.fraction_bits)
    first = f.op("quot", f.op("maximum", last_place - 1, 0), DIGIT_BITS)
    unit = wide.power_of_two((wide.bias - DIGIT_BITS * (first + 1)).cast(wide.unsigned))

    def add_digit(index: Value, scaled: Value, n: Value, high: Value, low: Value) -> list[Value]:
        digit = f.builder.lookup(INVERSE_PI_DIGITS, index, i32).cast(f64)
        for factor in [scaled] if f.type == f32 else wide.halves(scaled):
            term = factor * digit  # exact
            total, lost = two_sum(high, term - f.op("rint", term * 0.5) * 2)
            whole = f.op("rint", total)
            n, (high, low) = n + whole, fast_two_sum(total - whole, low + lost)
        return [index + 1, scaled * 2.0**-DIGIT_BITS, n, high, low]

    end = first + _DIGITS_USED[f.bits]
    start = [first, a.cast(f64) * unit * parts, wide.const(0), wide.const(phase), wide.const(0)]
    *_, n, high, low = f.builder.while_(start, lambda index, *_: index < end, add_digit)
    pi_high, pi_low = wide.split(PI / parts)
    bits = f.nearest(n.cast(f.type))[1]
    if f.type == f32:
        r = high * pi_high
        return bits, r.cast(f32), (r - r.cast(f32).cast(f64)).cast(f32)
    r, lost = f.two_product(high, f.const(pi_high))
    return bits, *fast_two_sum(r, f.mad(high, pi_low, f.mad(low, pi_high, lost)))
