"""NumPy's loops for complex numbers, as operations on their real parts.

The inverse functions follow W. Kahan, "Branch Cuts for Complex Elementary Functions" (1987).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from gpu_vectorize._functions.loops.floats import copysign, fma, isfinite, isinf, isnan, like, sqrt
from gpu_vectorize._functions.loops.integers import Loops, identity, opcode, repeated
from gpu_vectorize._ir import Type, Value, f64, i32

exp, log, log1p, sin, cos = map(opcode, ("exp", "log", "log1p", "sin", "cos"))
sinh, cosh, asinh, atan2, hypot = map(opcode, ("sinh", "cosh", "asinh", "atan2", "hypot"))

# NumPy multiplies out a whole power below this.
_PRODUCT_LIMIT = 100


@dataclass(frozen=True, eq=False)
class Complex:
    re: Value
    im: Value

    def cast(self, part: Type) -> Complex:
        return Complex(self.re.cast(part), self.im.cast(part))

    def scaled(self, factor: Value | float) -> Complex:
        return Complex(self.re * factor, self.im * factor)

    def constant(self, re: float, im: float = 0.0) -> Complex:
        return Complex(like(self.re, re), like(self.re, im))

    @property
    def is_zero(self) -> Value:
        return self.re.eq(0) & self.im.eq(0)

    @property
    def is_nan(self) -> Value:
        return isnan(self.re) | isnan(self.im)


def _select(condition: Value, a: Complex, b: Complex) -> Complex:
    return Complex(condition.select(a.re, b.re), condition.select(a.im, b.im))


def _multiply(a: Complex, b: Complex) -> Complex:
    # NumPy's SIMD loop fuses these products, on x86 and on ARM.
    return Complex(fma(a.re, b.re, -(a.im * b.im)), fma(a.re, b.im, a.im * b.re))


def _smith(b: Complex) -> tuple[Value, Value, Value]:
    """Whether the real part is the larger, and the smaller part and |b|² over the larger."""
    flat = abs(b.re) >= abs(b.im)
    large, small = flat.select(b.re, b.im), flat.select(b.im, b.re)
    ratio = small / large
    return flat, ratio, large + small * ratio


def _divide(a: Complex, b: Complex) -> Complex:
    flat, ratio, norm = _smith(b)
    by_real = Complex(a.re + a.im * ratio, a.im - a.re * ratio)
    by_imaginary = Complex(a.re * ratio + a.im, a.im * ratio - a.re)
    quotient = _select(flat, by_real, by_imaginary).scaled(1 / norm)
    return _select(b.is_zero, a.scaled(math.inf), quotient)


def _reciprocal(z: Complex) -> Complex:
    flat, ratio, norm = _smith(z)
    return Complex(flat.select(1, ratio) / norm, -flat.select(ratio, 1) / norm)


def _sign(z: Complex) -> Complex:
    size = hypot(z.re, z.im)
    re, im = (isinf(part).select(copysign(1.0, part), part / size) for part in (z.re, z.im))
    unit = _select(isinf(z.re) & isinf(z.im), z.constant(math.nan, math.nan), Complex(re, im))
    only = Complex(isinf(z.im).select(0, re), isinf(z.re).select(0, im))
    return _select(z.is_zero, z.constant(0), _select(isinf(z.re) ^ isinf(z.im), only, unit))


def _ordered(strict: str, last: str) -> Callable[[Complex, Complex], Value]:
    """NumPy orders complex numbers by their real parts, and then by the imaginary ones."""

    def compare(a: Complex, b: Complex) -> Value:
        decided = opcode(strict)(a.re, b.re) & ~(isnan(a.im) | isnan(b.im))
        return decided | a.re.eq(b.re) & opcode(last)(a.im, b.im)

    return compare


def _extreme(comparison: str, *, skip_nan: bool) -> Callable[[Complex, Complex], Complex]:
    return lambda a, b: _select((b if skip_nan else a).is_nan | COMPLEX[comparison](a, b), a, b)


def _rescaled(z: Complex) -> tuple[Complex, Value]:
    """`z` times 4ⁿ, away from overflow and from the subnormals, and 2⁻ⁿ."""
    size = abs(z.re) + abs(z.im)
    undo = (size > 1e300).select(2.0, (size < 1e-300).select(2.0**-54, like(size, 1)))
    return z.scaled(1 / (undo * undo)), undo


def _sqrt(z: Complex) -> Complex:
    safe, undo = _rescaled(z)
    large = sqrt((abs(safe.re) + hypot(safe.re, safe.im)) * 0.5) * undo
    small = z.is_zero.select(0, abs(z.im) / (2 * large))
    left, endless = z.re < 0, isinf(z.im)
    re, im = left.select(small, large), left.select(large, small)
    return Complex(endless.select(math.inf, re), copysign(endless.select(math.inf, im), z.im))


def _times(a: Value, b: Value) -> Value:
    """A product in which an exact zero outweighs infinity and NaN."""
    return (a.eq(0) | b.eq(0)).select(copysign(0.0, a) * copysign(1.0, b), a * b)


def _grown(grow: Callable[[Value], Value], x: Value, factor: Value) -> Value:
    """`grow(x) * factor` for an exponential `grow`, with no overflow before the product."""
    excess = (abs(x) > 700).select(copysign(opcode("minimum")(abs(x) - 700, 700), x), 0)
    rest = exp(excess if grow is exp else abs(excess))
    return _times(_times(grow(x - excess), factor), rest)


def _exp(z: Complex) -> Complex:
    re = (z.re.eq(math.inf) & ~isfinite(z.im)).select(math.inf, _grown(exp, z.re, cos(z.im)))
    return Complex(re, _grown(exp, z.re, sin(z.im)))


def _expm1(z: Complex) -> Complex:
    half = sin(z.im * 0.5)
    return Complex(opcode("expm1")(z.re) * cos(z.im) - 2 * half * half, exp(z.re) * sin(z.im))


def _log(z: Complex) -> Complex:
    safe, undo = _rescaled(z)
    size = hypot(safe.re, safe.im)
    large, small = (opcode(name)(abs(z.re), abs(z.im)) for name in ("maximum", "minimum"))
    near_one = 0.5 * log1p(fma(small, small, (large - 1) * (large + 1)))
    re = (abs(size - 1) < 0.3).select(near_one, log(size) + 2 * log(undo))
    return Complex(re, atan2(z.im, z.re))


def _sinh(z: Complex) -> Complex:
    return Complex(_grown(sinh, z.re, cos(z.im)), _grown(cosh, z.re, sin(z.im)))


def _cosh(z: Complex) -> Complex:
    return Complex(_grown(cosh, z.re, cos(z.im)), _grown(sinh, z.re, sin(z.im)))


def _tanh(z: Complex) -> Complex:
    s, sine, cosine = sinh(z.re), sin(z.im), cos(z.im)
    norm = s * s + cosine * cosine
    near = Complex(s * cosh(z.re) / norm, z.im.eq(0).select(z.im, sine * cosine / norm))
    far = Complex(copysign(1.0, z.re), _times(4 * sine * cosine, exp(-2 * abs(z.re))))
    return _select(abs(z.re) > 22, far, near)


def _arc(z: Complex) -> tuple[Value, Value, Value]:
    """The real parts of the arcsine and the arccosine, and the imaginary part of the arcsine."""
    below, above = _sqrt(Complex(1 - z.re, -z.im)), _sqrt(Complex(1 + z.re, z.im))
    sine = atan2(z.re, below.re * above.re - below.im * above.im)
    height = asinh(below.re * above.im - below.im * above.re)
    # Far out the products overflow, and the arcsine is a logarithm.
    far = hypot(z.re, z.im) > 1e150
    return (
        far.select(atan2(z.re, abs(z.im)), sine),
        far.select(atan2(abs(z.im), z.re), 2 * atan2(below.re, above.re)),
        far.select(copysign(_log(z).re + math.log(2), z.im), height),
    )


def _arcsin(z: Complex) -> Complex:
    sine, _, height = _arc(z)
    return Complex(sine, height)


def _arccos(z: Complex) -> Complex:
    _, cosine, height = _arc(z)
    return Complex(cosine, -height)


def _arccosh(z: Complex) -> Complex:
    _, cosine, height = _arc(z)
    return Complex(abs(height), copysign(cosine, z.im))


def _arctanh(z: Complex) -> Complex:
    x, y, size = abs(z.re), z.im, hypot(z.re, z.im)
    gap = hypot(1 - x, y)
    re = (gap < 1e-150).select(0.5 * (math.log(2) - log(gap)), 0.25 * log1p(4 * x / gap / gap))
    im = 0.5 * atan2(2 * y, (1 - x) * (1 + x) - y * y)
    far = Complex(isinf(size).select(0, x / size / size), copysign(math.pi / 2, y))
    result = _select(size > 1e150, far, Complex(re, im))
    return Complex(copysign(result.re, z.re), result.im)


def _rotated(function: Callable[[Complex], Complex]) -> Callable[[Complex], Complex]:
    """-i f(iz), which turns a hyperbolic function into the circular one, and back."""

    def loop(z: Complex) -> Complex:
        turned = function(Complex(-z.im, z.re))
        return Complex(turned.im, -turned.re)

    return loop


def _whole_power(base: Complex, exponent: Value) -> Complex:
    def step(*state: Value) -> list[Value]:
        result, square, left = Complex(*state[:2]), Complex(*state[2:4]), state[4]
        result = _select((left & 1).ne(0), _multiply(result, square), result)
        square = _multiply(square, square)
        return [result.re, result.im, square.re, square.im, left >> 1]

    one = base.constant(1)
    start = [one.re, one.im, base.re, base.im, abs(exponent).cast(i32)]
    product = Complex(
        *exponent.builder.while_(start, lambda *state: state[4] > 0, step, brief=True)[:2]
    )
    return _select(exponent < 0, _divide(one, product), product)


def _power(base: Complex, exponent: Complex) -> Complex:
    def product() -> list[Value]:
        result = _whole_power(base, exponent.re)
        return [result.re, result.im]

    def general() -> list[Value]:
        result = _exp(_multiply(exponent.cast(f64), _log(base.cast(f64)))).cast(base.re.type)
        return [result.re, result.im]

    known = exponent.re.constant if exponent.im.constant == 0 else None
    if known and known in range(1, _PRODUCT_LIMIT):
        result = repeated(_multiply, base, int(known))
    else:
        whole = exponent.im.eq(0) & opcode("rint")(exponent.re).eq(exponent.re)
        small = whole & (abs(exponent.re) < _PRODUCT_LIMIT)
        result = Complex(*small.builder.if_(small, product, general))
    of_zero = _select(exponent.re > 0, base.constant(0), base.constant(math.nan, math.nan))
    return _select(exponent.is_zero, base.constant(1), _select(base.is_zero, of_zero, result))


def _in_float64(function: Callable[[Complex], Complex]) -> Callable[[Complex], Complex]:
    return lambda z: function(z.cast(f64)).cast(z.re.type)


_FUNCTIONS: dict[str, Callable[[Complex], Complex]] = {
    "sqrt": _sqrt,
    "exp": _exp,
    "exp2": lambda z: _exp(z.scaled(math.log(2))),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda z: _log(z).scaled(1 / math.log(2)),
    "log10": lambda z: _log(z).scaled(1 / math.log(10)),
    "log1p": lambda z: _log(Complex(z.re + 1, z.im)),
    "sin": _rotated(_sinh),
    "cos": lambda z: _cosh(Complex(-z.im, z.re)),
    "tan": _rotated(_tanh),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "arcsin": _arcsin,
    "arccos": _arccos,
    "arctan": _rotated(_arctanh),
    "arcsinh": _rotated(_arcsin),
    "arccosh": _arccosh,
    "arctanh": _arctanh,
}

COMPLEX: Loops = {
    **{name: _in_float64(function) for name, function in _FUNCTIONS.items()},
    "add": lambda a, b: Complex(a.re + b.re, a.im + b.im),
    "subtract": lambda a, b: Complex(a.re - b.re, a.im - b.im),
    "multiply": _multiply,
    "divide": _divide,
    "square": lambda z: _multiply(z, z),
    "reciprocal": _reciprocal,
    **dict.fromkeys(("power", "float_power"), _power),
    "positive": identity,
    "negative": lambda z: Complex(-z.re, -z.im),
    "conjugate": lambda z: Complex(z.re, -z.im),
    "absolute": lambda z: hypot(z.re, z.im),
    "sign": _sign,
    "rint": lambda z: Complex(opcode("rint")(z.re), opcode("rint")(z.im)),
    "isnan": lambda z: z.is_nan,
    "isinf": lambda z: isinf(z.re) | isinf(z.im),
    "isfinite": lambda z: isfinite(z.re) & isfinite(z.im),
    "equal": lambda a, b: a.re.eq(b.re) & a.im.eq(b.im),
    "not_equal": lambda a, b: a.re.ne(b.re) | a.im.ne(b.im),
    "less": _ordered("lt", "lt"),
    "less_equal": _ordered("lt", "le"),
    "greater": _ordered("gt", "gt"),
    "greater_equal": _ordered("gt", "ge"),
    "maximum": _extreme("greater_equal", skip_nan=False),
    "minimum": _extreme("less_equal", skip_nan=False),
    "fmax": _extreme("greater_equal", skip_nan=True),
    "fmin": _extreme("less_equal", skip_nan=True),
}
