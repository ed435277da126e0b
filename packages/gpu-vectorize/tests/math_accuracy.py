"""Inputs that stress each math function, its exact values, and errors in ULP."""

import functools

import numpy as np

from gpu_vectorize._ir import MATH, Builder, type_named
from gpu_vectorize._targets.cpu import Cpu
from gpu_vectorize._tensor.ir.layout import Layout

# Where each function does its real work. Every argument is also drawn from all bit patterns.
RANGES = {
    "exp": [(-1, 1), (-105, 90), (-746, 710)],
    "exp2": [(-1, 1), (-151, 129), (-1076, 1025)],
    "expm1": [(-1, 1), (-40, 40), (80, 90), (700, 710)],
    **dict.fromkeys(("log", "log2", "log10"), ((0.6, 1.6), (0, 4), (0, 100))),
    "log1p": [(-1, 1), (-0.4, 0.6), (0, 100)],
    **dict.fromkeys(("sin", "cos", "tan"), ((-2, 2), (-100, 100), (0, 2e5), (0, 2e9))),
    **dict.fromkeys(("asin", "acos", "atanh"), ((-1, 1), (0.1, 0.6), (0.99, 1))),
    **dict.fromkeys(("atan", "asinh", "cbrt"), ((-1, 1), (-3, 3), (-100, 100))),
    **dict.fromkeys(("sinh", "cosh"), ((-1.5, 1.5), (-22, 22), (80, 90), (700, 711))),
    "tanh": [(-1, 1), (-3, 3), (-22, 22)],
    "acosh": [(1, 1.2), (1, 3), (1, 100)],
    "erf": [(-1.5, 1.5), (-7, 7)],
    "erfc": [(-2, 2), (-7, 11), (10, 28)],
    **dict.fromkeys(("pow", "atan2", "hypot", "fmod"), ((-1, 1), (0, 10), (-100, 100))),
}


def compiled(formula, dtype, arity, target=None):
    """`formula(builder, *values)` as a function of contiguous one-dimensional arrays."""
    builder = Builder()
    values = [builder.parameter(type_named(np.dtype(dtype).name)) for _ in range(arity)]
    program = (target or Cpu()).compile(builder.finish([formula(builder, *values)]))

    @functools.cache
    def launch(size):
        return program.bind(Layout((size,), ((np.dtype(dtype).itemsize,),) * (arity + 1)))

    def call(*arrays, out=None):
        out = np.empty_like(arrays[0]) if out is None else out
        launch(out.size)(*arrays, out)
        return out

    return call


@functools.cache
def function(name, dtype, target=None):
    return compiled(lambda b, *xs: b.op(name, *xs), dtype, MATH[name].arity, target)


def arguments(name, dtype, count, seed=0):
    """Arrays of arguments, with `count` from each of several families."""
    rng, arity = np.random.default_rng(seed), MATH[name].arity
    shape, info = (arity, count), np.finfo(dtype)
    families = [rng.uniform(low, high, shape) for low, high in RANGES[name]]
    families.append(np.frombuffer(rng.bytes(arity * count * info.bits // 8), dtype).reshape(shape))
    near_zero = rng.choice([-1, 1], shape) * 2 ** rng.uniform(-info.nmant - 4, 0, shape)
    families += [near_zero, 1 + near_zero, info.smallest_normal * 4 * near_zero]
    if name == "pow":  # results from 0 to infinity, which need the most of the logarithm
        for base in rng.uniform(0.6, 1.6, count), 2 ** rng.uniform(-100, 100, count):
            results = rng.uniform(info.minexp - info.nmant - 2, info.maxexp + 1, count)
            families.append([base, results / np.log2(base)])
        families.append([rng.uniform(-3, 0, count), rng.integers(-60, 60, count)])
    if name == "hypot":  # parts of one size, where their squares leave the range
        families.append(families[0] * 2 ** rng.uniform(info.minexp - 9, info.maxexp - 1, count))
    if name in ("sin", "cos", "tan"):  # next to the zeros and the poles
        families.append(np.rint(2 ** rng.uniform(0, 34, shape)) * (np.pi / 2))
    with np.errstate(all="ignore"):
        return list(np.hstack([np.asarray(family, dtype) for family in families]))


def exact(name, *arrays):
    """The function in a wider type, or None if this platform has none."""
    wider = np.float64 if arrays[0].dtype == np.float32 else np.longdouble
    if np.finfo(wider).nmant <= np.finfo(arrays[0].dtype).nmant:
        return None
    with np.errstate(all="ignore"):
        wide = [array.astype(wider) for array in arrays]
        return _error_function(name, *wide) if name.startswith("erf") else getattr(np, name)(*wide)


def _error_function(name, x):
    """NumPy has no erf. A Taylor series serves below 1, and Laplace's continued fraction above."""
    a = np.minimum(abs(x), 30)
    root_pi, small = np.sqrt(np.arccos(x.dtype.type(-1))), a < 1
    near, far = x[small], a[~small]
    series, fraction = np.ones_like(near), far
    for n in range(26, 0, -1):
        series = 1 - series * near * near * (2 * n - 1) / (n * (2 * n + 1))
    for n in range(320, 0, -1):
        fraction = far + n / 2 / fraction
    head = far.astype(np.float32).astype(x.dtype)  # its square is exact
    tail = np.exp(-head * head) * np.exp((head - far) * (head + far)) / (root_pi * fraction)
    result = np.empty_like(x)
    if name == "erf":
        result[small], result[~small] = 2 * near * series / root_pi, np.sign(x[~small]) * (1 - tail)
    else:
        result[small] = 1 - 2 * near * series / root_pi
        result[~small] = np.where(x[~small] < 0, 2 - tail, tail)
    return result


def ulp_errors(got, want):
    """Errors in units of the exact value's last place. A wrong NaN or sign counts as infinite."""
    info, two = np.finfo(got.dtype), want.dtype.type(2)
    with np.errstate(all="ignore"):
        # Infinity counts as the float after the largest.
        limit = two**info.maxexp
        near, far = np.clip(got.astype(want.dtype), -limit, limit), np.clip(want, -limit, limit)
        exponent = np.frexp(np.clip(abs(far), info.smallest_normal, info.max))[1]
        errors = np.ldexp(abs(near - far), info.nmant + 1 - exponent).astype(np.float64)
    errors[np.isnan(errors) | (np.signbit(got) != np.signbit(want))] = np.inf
    errors[np.isnan(got) & np.isnan(want)] = 0
    return errors
