"""Arguments for each special function, its exact values from mpmath, and its stated bound."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from mpmath import mp
from scipy import special

from gpu_vectorize import vectorize


class Case(NamedTuple):
    """An error counts in last places of `unit(y, *arguments)`, for the exact result `y`."""

    name: str
    domain: str
    exact: Callable
    draw: Callable
    bound: float
    unit: Callable = lambda y, *_: y

    def __repr__(self):
        return f"{self.name}, {self.domain}"


def mixed(*families):
    """Arguments from each family in turn. A pair is a uniform range."""

    def draw(rng, n, info):
        each = -(-n // len(families))
        parts = [f(rng, each, info) if callable(f) else rng.uniform(*f, each) for f in families]
        return np.hstack(parts)[..., :n]

    return draw


def powers(low=None, high=None, then=lambda x: x):
    """A family that is uniform in the exponent, by default over the whole type."""

    def draw(rng, n, info):
        least = info.minexp - info.nmant if low is None else low
        return then(2 ** rng.uniform(least, info.maxexp - 1 if high is None else high, n))

    return draw


def together(*draws):
    return lambda rng, n, info: [rng.permutation(draw(rng, n, info)) for draw in draws]


def gamma_arguments(rng, n, info):
    a = mixed((0, 30), powers(-20, 20))(rng, n, info)
    near_mean = abs(a + rng.normal(0, 4, n) * np.sqrt(a + 1))
    return [a, np.where(rng.random(n) < 0.7, near_mean, a * 2 ** rng.uniform(-6, 3, n))]


def beta_arguments(rng, n, info):
    a, b = together(*[mixed((0.5, 30), powers(-1, 13))] * 2)(rng, n, info)
    odds = a / b * np.exp(rng.normal(0, 3, n) * np.sqrt(1 / a + 1 / b))
    return [a, b, np.where(rng.random(n) < 0.8, odds / (1 + odds), rng.random(n))]


def erfcx(x):
    return mp.hyperu(0.5, 0.5, x * x) / mp.sqrt(mp.pi) if x > 30 else mp.erfc(x) * mp.exp(x * x)


def erfcinv(q):
    if q > 0.01:
        return mp.erfinv(1 - q)
    return mp.findroot(lambda y: mp.log(mp.erfc(y) / q), mp.sqrt(-mp.log(q)))


def log_ndtr(x):
    if x > 0:
        return mp.log1p(-mp.ncdf(-x))
    return mp.log(erfcx(-x / mp.sqrt(2)) / 2) - x * x / 2


def positive_series(ratio):
    """mpmath's own hypergeometric sums give up on large parameters."""
    term = total = mp.mpf(1)
    n = 0
    while term > total * mp.eps:
        n += 1
        term *= ratio(n)
        total += term
    return total


def gammainc(a, x):
    if x > a + 1:
        return 1 - gammaincc(a, x)
    return mp.exp(a * mp.log(x) - x - mp.loggamma(a + 1)) * positive_series(lambda n: x / (a + n))


def gammaincc(a, x):
    if x <= a + 1:
        return 1 - gammainc(a, x)
    # Step down by Q(a, x) = Q(a - 1, x) + x^(a-1) e^-x / Γ(a), while the steps matter.
    term, total = mp.exp((a - 1) * mp.log(x) - x - mp.loggamma(a)), 0
    while a > 1 and term > total * mp.eps:
        a, total, term = a - 1, total + term, term * (a - 1) / x
    return total + (mp.gammainc(a, x, mp.inf, regularized=True) if a <= 1 else 0)


def betainc(a, b, x):
    if x > (a + 1) / (a + b + 2):
        return 1 - betainc(b, a, 1 - x)
    if x > 0.99:
        with mp.extraprec(200):
            return mp.betainc(a, b, 0, x, regularized=True)
    series = positive_series(lambda n: x * (a + b + n - 1) / (a + n))
    return x**a * (1 - x) ** b / (a * mp.beta(a, b)) * series


def betaincc(a, b, x):
    return betainc(b, a, mp.fsub(1, x, exact=True))


def stdtr(df, t):
    tail = betainc(df / 2, mp.mpf(0.5), df / (df + t * t)) / 2 if t else mp.mpf(0.5)
    return 1 - tail if t > 0 else tail


def inverse_of(forward, name):
    """Newton's method on mpmath's function, from a start that need only be near."""

    def inverse(*arguments):
        *parameters, level = arguments
        x = mp.mpf(float(ours(name)(*map(float, arguments))))
        if not x or (x == 1 and name.startswith("beta")):
            return x
        for _ in range(4):
            step = x * mp.ldexp(1, -60)
            here = forward(*parameters, x)
            x -= (here - level) * step / (here - forward(*parameters, x - step))
        return x

    return inverse


def order_and_argument(rng, n, info):
    v = mixed((-4, 4), (-30, 30), (0, 300))(rng, n, info)
    x = rng.permutation(mixed((0, 70), powers(-10, 9))(rng, n, info))
    return [v, np.where(rng.random(n) < 0.3, abs(v) * rng.uniform(0.7, 1.3, n), x)]


def besselk(v, x):
    with mp.extraprec(500):  # mpmath loses digits unawares where the order is near `x`
        return mp.besselk(v, x)


def scaled(function, sign):
    return lambda v, x: function(v, x) * mp.exp(sign * x)


def oscillating_unit(y, v, x):
    """The phase, and the length of the recurrence, grow with the order."""
    height = mp.hypot(mp.besselj(v, x), mp.bessely(v, x)) if x > v else y
    return through_exp(height) * (1 + abs(v) / 32)


def modified_unit(y, v, x):
    """For a negative order, I is the difference of two terms."""
    size = abs(y) * (mp.besseli(-v, x) / abs(mp.besseli(v, x)) + 1) if v < 0 else y
    return through_exp(size) * (1 + abs(v) / 32)


def log_gamma(x):
    return mp.loggamma(x).real


def at_least_1(y, *_):
    return max(abs(y), 1)


def through_exp(y, *_):
    """An exponential turns the last place of its argument into a relative error."""
    return y * (1 + abs(mp.log(abs(y)))) if y else y


def envelope(y, x):
    return max(abs(y), min(abs(x) / 2, 1 / mp.sqrt(abs(x) + 2)))


ANY_SIZE, TINY = powers(), powers(high=0)
POSITIVE = mixed((0, 3), (0, 40), ANY_SIZE)
NEGATIVE = mixed((-6, 0), (-180, 0), powers(high=20, then=lambda x: -x * 1.001))
SIGNED = mixed((-10, 10), (-100, 100), (-720, 720), ANY_SIZE)
BELOW_1 = powers(-23, -1, lambda x: 1 - x)
PROBABILITY = mixed((0, 1), (0.4, 0.6), TINY, BELOW_1)
TWO_SIZES = together(*[mixed((0, 12), powers(-30, 30))] * 2)
LEVEL = mixed((0, 1), (0, 1), powers(-100, 0), BELOW_1)
SHAPE = mixed((0.5, 30), powers(-1, 12))
CLOSE = together(*[mixed((1, 1.5), (0, 10), powers(-100, 100))] * 2)

# fmt: off
CASES = [
    Case("gammaln", "x > 0", log_gamma, POSITIVE, 4),
    Case("gammaln", "x < 0", log_gamma, NEGATIVE, 4, at_least_1),
    Case("loggamma", "all", log_gamma, POSITIVE, 4),
    Case("gamma", "all", mp.gamma, mixed((-6, 6), (-180, 172), TINY), 6),
    Case("digamma", "x > 0", mp.digamma, POSITIVE, 4),
    Case("digamma", "x < 0", mp.digamma, NEGATIVE, 8,
         lambda y, x: max(abs(y), 1, mp.log(-x))),
    Case("trigamma", "all", functools.partial(mp.psi, 1), mixed((-30, 30), powers(-50, 60)), 8),
    Case("betaln", "a, b > 0", lambda a, b: mp.log(mp.beta(a, b)), TWO_SIZES, 32, at_least_1),
    Case("beta", "a, b > 0", mp.beta, TWO_SIZES, 32, through_exp),
    Case("gammainc", "a < 10^6", gammainc, gamma_arguments, 32, through_exp),
    Case("gammaincc", "a < 10^6", gammaincc, gamma_arguments, 32, through_exp),
    Case("betainc", "1/2 < a, b < 8192", betainc, beta_arguments, 128, through_exp),
    Case("betaincc", "1/2 < a, b < 8192", betaincc, beta_arguments, 128, through_exp),
    Case("erfcx", "all", erfcx, mixed((-1, 1), (-27, 30), ANY_SIZE), 5),
    Case("erfinv", "all", mp.erfinv, mixed((-1, 1), TINY, BELOW_1), 5),
    Case("erfcinv", "all", erfcinv, mixed((0, 2), TINY), 5),
    Case("ndtr", "all", mp.ncdf, mixed((-3, 3), (-39, 9)), 8),
    Case("log_ndtr", "all", log_ndtr, mixed((-3, 3), (-39, 39), powers(0, 60, np.negative)), 8),
    Case("ndtri", "all", lambda p: -mp.sqrt(2) * erfcinv(2 * p), PROBABILITY, 6),
    Case("expit", "normal results", mp.sigmoid, mixed((-5, 5), (-87, 40)), 4),
    Case("log_expit", "all", lambda x: -mp.log1p(mp.exp(-x)), SIGNED, 4),
    Case("logit", "all", lambda p: mp.log(p / (1 - p)), PROBABILITY, 4),
    Case("entr", "all", lambda x: -x * mp.log(x), POSITIVE, 4),
    Case("xlogy", "all", lambda x, y: x * mp.log(y), CLOSE, 4),
    Case("xlog1py", "all", lambda x, y: x * mp.log1p(y), CLOSE, 4),
    Case("rel_entr", "all", lambda x, y: x * mp.log(x / y), CLOSE, 5),
    Case("kl_div", "all", lambda x, y: x * mp.log(x / y) - x + y, CLOSE, 5,
         lambda y, a, b: max(y, abs(a - b))),
    Case("huber", "all", lambda d, r: r * r / 2 if r <= d else d * (r - d / 2), TWO_SIZES, 2),
    Case("i0", "all", functools.partial(mp.besseli, 0), SIGNED, 8),
    Case("i1", "all", functools.partial(mp.besseli, 1), SIGNED, 8),
    Case("i0e", "all", lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), SIGNED, 8),
    Case("i1e", "all", lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), SIGNED, 8),
    Case("j0", "all", functools.partial(mp.besselj, 0), SIGNED, 8, envelope),
    Case("j1", "all", functools.partial(mp.besselj, 1), SIGNED, 12, envelope),
    Case("stdtr", "1 < df < 4096", stdtr,
         together(mixed((1, 30), powers(0, 12)), mixed((-5, 5), (-99, 9))), 128, through_exp),
    Case("stdtrit", "1 < df < 4096", inverse_of(stdtr, "stdtrit"),
         together(mixed((1, 30), powers(0, 12)), LEVEL), 128, through_exp),
    *(Case(f"{f.__name__}inv", "1/2 < a < 4096", inverse_of(f, f"{f.__name__}inv"),
           together(SHAPE, LEVEL), 32, through_exp) for f in (gammainc, gammaincc)),
    *(Case(f"{f.__name__}inv", "1/2 < a, b < 4096", inverse_of(f, f"{f.__name__}inv"),
           together(SHAPE, SHAPE, LEVEL), 128, through_exp) for f in (betainc, betaincc)),
    Case("jv", "-30 < v < 300", mp.besselj, order_and_argument, 64, oscillating_unit),
    Case("yv", "-30 < v < 300", mp.bessely, order_and_argument, 64, oscillating_unit),
    Case("iv", "-30 < v < 300", mp.besseli, order_and_argument, 64, modified_unit),
    Case("ive", "-30 < v < 300", scaled(mp.besseli, -1), order_and_argument, 64, modified_unit),
    Case("kv", "-30 < v < 300", besselk, order_and_argument, 64, modified_unit),
    Case("kve", "-30 < v < 300", scaled(besselk, 1), order_and_argument, 64, modified_unit),
]
# fmt: on
# mpmath is slow at these.
QUANTILES = "stdtr", "stdtrit", "gammaincinv", "gammainccinv", "betaincinv", "betainccinv"
OF_ANY_ORDER = "jv", "yv", "iv", "ive", "kv", "kve"


def scipys(name):
    return functools.partial(special.polygamma, 1) if name == "trigamma" else getattr(special, name)


@functools.cache
def ours(name):
    return vectorize(scipys(name))


def arguments(case, dtype, count, seed=0):
    drawn = case.draw(np.random.default_rng(seed), count, np.finfo(dtype))
    return list(np.array(drawn, dtype, ndmin=2))


def errors(case, inputs, *results):
    """For each array of results, its errors. Arguments at a pole are left out."""
    info, table = np.finfo(inputs[0].dtype), []
    with mp.workprec(128):
        limit = mp.ldexp(1, info.maxexp)  # infinity counts as the float after the largest
        for row in np.transpose([*inputs, *results]).tolist():
            given = list(map(mp.mpf, row[: len(inputs)]))
            if not np.isfinite(scipys(case.name)(*row[: len(inputs)])) and given[0] % 1 == 0:
                continue
            want = max(-limit, min(case.exact(*given), limit))
            unit = max(abs(case.unit(want, *given)), float(info.smallest_normal))
            place = mp.ldexp(1, mp.frexp(unit)[1] - info.nmant - 1)
            gots = [mp.sign(got) * limit if mp.isinf(got) else got for got in row[len(inputs) :]]
            table.append([float(abs(got - want) / place) for got in gots])
    return np.array(table).T
