"""The inverses of the incomplete gamma and beta functions, and Student's t distribution.

The logarithm of a gamma variate has a log-concave density, and so has the logit of a beta variate.
So the logarithm of either tail is concave there, and Newton's method finds its way from the mean.
The slopes follow from those of the function that is inverted.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from gpu_vectorize._functions.primitives import exp, log, log1p
from gpu_vectorize._functions.record import FUNCTIONS, MathFunction, composite, op
from gpu_vectorize._functions.special.beta import betaln
from gpu_vectorize._functions.special.incomplete import (
    Tails,
    beta_tails,
    betainc,
    betaincc,
    gamma_tails,
    gammainc,
    gammaincc,
)
from gpu_vectorize._functions.special.tools import branch, floats, in_float64
from gpu_vectorize._ir import Value

_MOST_STEPS = 100
_CLOSE = 1e-6  # a miss in the tail's logarithm, which one more step cubes
_TINY, _HUGE = 2.0**-1022, 2.0**1022
_NORMAL_FROM = 1e22  # degrees of freedom, beyond which Student's t does not change in float64


def _solve(
    mean: Value, below: Value, above: Value, tails_at: Callable[[Value], tuple[Tails, Value]]
) -> Value:
    """The positive `w` at which the tails are `below` and `above`, of which the lesser is exact.

    `tails_at(w)` also gives the slope of the density's logarithm. All slopes are along `log(w)`.
    """
    is_upper, target = above < below, op("minimum", below, above)

    def step(n: Value, w: Value, last_usable: Value, _: Value) -> list[Value]:
        tails, bend = tails_at(w)
        tail = is_upper.select(tails.above, tails.below)
        miss = log(op("minimum", tail / target, _HUGE))
        slope = is_upper.select(-tails.density, tails.density) / tail
        # Go to the root of the parabola that has the same slope and curvature (Cauchy's method).
        newton = miss / slope
        move = 2 * newton / (1 + op("sqrt", op("maximum", 1 - 2 * newton * (bend - slope), 0)))
        # Where the tail has underflowed, go half of the way back.
        is_usable = (tail > 0) & (abs(move) < math.inf)
        new = is_usable.select(w * exp(-move), op("sqrt", w) * op("sqrt", last_usable))
        new = op("minimum", op("maximum", new, _TINY), _HUGE)
        is_done = (abs(miss) < _CLOSE) | new.eq(w)
        return [n + 1, new, is_usable.select(w, last_usable), is_done]

    def search() -> Value:
        zero = floats(mean).const(0)
        state = [zero, mean, mean, zero > 0]
        w = mean.builder.while_(
            state, lambda n, _, __, is_done: ~is_done & (n < _MOST_STEPS), step, brief=True
        )[1]
        return (w <= _TINY).select(0, (w >= _HUGE).select(math.inf, w))

    def edge() -> Value:
        end = is_upper.select(floats(mean).const(math.inf), 0)
        return target.eq(0).select(end, math.nan)

    return branch((target > 0) & (mean > 0) & (mean < math.inf), search, edge)


def _gamma_quantile(a: Value, below: Value, above: Value) -> Value:
    x = _solve(a, below, above, lambda x: (gamma_tails(a, x, exact_above=True), a - x))
    return (a >= 0).select(x, math.nan)


def _beta_odds(a: Value, b: Value, below: Value, above: Value) -> Value:
    """`x / (1 - x)`, from which `x` and `1 - x` both follow with no cancellation."""

    def tails_at(odds: Value) -> tuple[Tails, Value]:
        x, rest = odds / (1 + odds), 1 / (1 + odds)
        return _tails_of_either(a, b, x, rest), a * rest - b * x

    return (op("minimum", a, b) > 0).select(_solve(a / b, below, above, tails_at), math.nan)


def _tails_of_either(a: Value, b: Value, x: Value, rest: Value) -> Tails:
    """The tails at `x`, from whichever of it and `rest = 1 - x` has the more digits."""
    flips = rest < x
    below, above, density = beta_tails(
        flips.select(b, a), flips.select(a, b), flips.select(rest, x)
    )
    return Tails(flips.select(above, below), flips.select(below, above), density)


def _share(odds: Value) -> Value:
    return odds.eq(math.inf).select(1, odds / (1 + odds))


def _inverse_slopes(forward: MathFunction, inverse: str) -> list[Callable[..., Value]]:
    """By the implicit function theorem. The named function inverts `forward`'s last operand."""
    last = len(forward.parameters) - 1

    def along(position: int) -> Callable[..., Value]:
        def slope(*operands: Value) -> Value:
            at = *operands[:last], FUNCTIONS[inverse](*operands)
            rise = -forward.slope(position, *at) if position < last else 1
            return rise / forward.slope(last, *at)

        return in_float64(slope)

    return [along(position) for position in range(last + 1)]


@composite(*_inverse_slopes(gammainc, "gammaincinv"), scipy="gammaincinv")
@in_float64
def gammaincinv(a: Value, y: Value) -> Value:
    return _gamma_quantile(a, y, 1 - y)


@composite(*_inverse_slopes(gammaincc, "gammainccinv"), scipy="gammainccinv")
@in_float64
def gammainccinv(a: Value, y: Value) -> Value:
    return _gamma_quantile(a, 1 - y, y)


@composite(*_inverse_slopes(betainc, "betaincinv"), scipy="betaincinv")
@in_float64
def betaincinv(a: Value, b: Value, y: Value) -> Value:
    return _share(_beta_odds(a, b, y, 1 - y))


@composite(*_inverse_slopes(betaincc, "betainccinv"), scipy="betainccinv")
@in_float64
def betainccinv(a: Value, b: Value, y: Value) -> Value:
    return _share(_beta_odds(a, b, 1 - y, y))


@in_float64
def _student_density(df: Value, t: Value) -> Value:
    df = op("minimum", df, _NORMAL_FROM)
    return exp(-(df + 1) * 0.5 * log1p(t * t / df) - betaln(df * 0.5, 0.5)) / op("sqrt", df)


@composite(None, _student_density, scipy="stdtr")
@in_float64
def stdtr(df: Value, t: Value) -> Value:
    """The probability beyond `|t|` on both sides is `betainc(df / 2, 1 / 2, df / (df + t²))`."""
    df = op("minimum", df, _NORMAL_FROM)
    ratio = t * t / df
    tails = _tails_of_either(df * 0.5, floats(t).const(0.5), 1 / (1 + ratio), _share(ratio))
    beyond = ratio.eq(0).select(0.5, ratio.eq(math.inf).select(0, tails.below * 0.5))
    return ((df > 0) & t.eq(t)).select((t > 0).select(1 - beyond, beyond), math.nan)


@composite(*_inverse_slopes(stdtr, "stdtrit"), scipy="stdtrit")
@in_float64
def stdtrit(df: Value, p: Value) -> Value:
    df, beyond = op("minimum", df, _NORMAL_FROM), 2 * op("minimum", p, 1 - p)
    odds = _beta_odds(df * 0.5, floats(p).const(0.5), beyond, 1 - beyond)
    return op("copysign", op("sqrt", df) / op("sqrt", odds), p - 0.5)
