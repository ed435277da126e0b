"""The logit, and the terms of entropies and divergences."""

from __future__ import annotations

import math

from gpu_vectorize._functions.primitives import log, log1p
from gpu_vectorize._functions.record import composite, op
from gpu_vectorize._functions.special.tools import floats
from gpu_vectorize._ir import Value


@composite(lambda p: 1 / (p * (1 - p)), scipy="logit")
def logit(p: Value) -> Value:
    return _log_ratio(p, 1 - p, p + p - 1)


def _log_ratio(x: Value, y: Value, difference: Value) -> Value:
    """`log(x / y)`. Near 1, what the division lost is found from the exact `x - y`."""
    excess = difference / y
    near = abs(excess) < 0.5
    ratio = near.select(1 + excess, x / y)
    return log(ratio) + near.select((excess - (ratio - 1)) / ratio, 0)


def _both_ways(name: str) -> str:
    return f"{name} {name}.self_scalar {name}.other_scalar"


@composite(
    lambda x, y: (x.eq(0) & (y <= 0)).select(0, log(y)),
    lambda x, y: x.eq(0).select(0, x / y),
    scipy="xlogy",
    aten="xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other " + _both_ways("special_xlogy"),
)
def xlogy(x: Value, y: Value) -> Value:
    return (x.eq(0) & y.eq(y)).select(0, x * log(y))


@composite(
    lambda x, y: (x.eq(0) & (y <= -1)).select(0, log1p(y)),
    lambda x, y: x.eq(0).select(0, x / (1 + y)),
    scipy="xlog1py",
    aten=_both_ways("special_xlog1py"),
)
def xlog1py(x: Value, y: Value) -> Value:
    return (x.eq(0) & y.eq(y)).select(0, x * log1p(y))


@composite(lambda x: -1 - log(x), scipy="entr", aten="special_entr")
def entr(x: Value) -> Value:
    return (x <= 0).select((x < 0).select(floats(x).const(-math.inf), 0), -x * log(x))


def _log_quotient(x: Value, y: Value) -> Value:
    """`log(x / y)`, also where the quotient leaves the normal range."""
    usual = _log_ratio(x, y, x - y)
    extreme = ~(abs(usual) < -math.log(floats(x).smallest_normal)) & (x > 0)
    return floats(x).unless(extreme, [usual], lambda: [log(x) - log(y)])[0]


def _divergence(x: Value, y: Value, inside: Value, at_zero: Value | float) -> Value:
    """A divergence is infinite unless both operands are positive, or `x` is 0 and `y` not below."""
    edge = (x.eq(0) & (y >= 0)).select(at_zero, floats(x).const(math.inf))
    return (op("minimum", x, y) <= 0).select(edge, inside)


def _along_y(x: Value, y: Value) -> Value:
    return x.eq(0).select(0, -x / y)


@composite(lambda x, y: _log_quotient(x, y) + 1, _along_y, scipy="rel_entr")
def rel_entr(x: Value, y: Value) -> Value:
    return _divergence(x, y, x * _log_quotient(x, y), 0)


@composite(_log_quotient, lambda x, y: 1 + _along_y(x, y), scipy="kl_div")
def kl_div(x: Value, y: Value) -> Value:
    return _divergence(x, y, op("fma", x, _log_quotient(x, y), y - x), y)


@composite(scipy="huber")
def huber(delta: Value, r: Value) -> Value:
    loss = (abs(r) <= delta).select(0.5 * r * r, delta * (abs(r) - 0.5 * delta))
    return (delta < 0).select(math.inf, loss)
