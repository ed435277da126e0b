"""Each inlined function is within 2 ULP and has C's special values, with and without FMA."""

import functools
import math

import numpy as np
import pytest

from gpu_vectorize._functions import APPROXIMATIONS
from gpu_vectorize._ir import MATH
from gpu_vectorize._targets.cpu import PROCESSORS, Cpu
from math_accuracy import RANGES, arguments, compiled, exact, function, ulp_errors

every_function = pytest.mark.parametrize("name", RANGES)
MPMATH_FORMS = {
    "exp2": lambda mp, x: mp.power(2, x),
    "log2": lambda mp, x: mp.log(x, 2),
    "cbrt": lambda mp, x: mp.sign(x) * mp.cbrt(abs(x)),
    "pow": lambda mp, x, y: mp.power(x, y),
    "fmod": lambda mp, x, y: mp.sign(x) * mp.fmod(abs(x), abs(y)),
}


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    return request.param


@pytest.fixture(params=["host", "no-fma"])
def target(request):
    if request.param == "no-fma" and Cpu().processor.is_arm:
        pytest.skip("needs an x86 CPU")
    return None if request.param == "host" else Cpu(PROCESSORS["x86-64-v2"])


def edges(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.smallest_normal, info.eps, 0.5, 1 - info.epsneg, 1]
    sizes += [1 + info.eps, 2, 3, 1 / info.eps + 1, 2 / info.eps, info.max, np.inf, np.nan]
    return np.array([*sizes, *(-size for size in sizes)], dtype)


def assert_within_2_ulp(name, got, inputs):
    want = exact(name, *inputs)
    if want is None:
        pytest.skip("needs a long double that is wider than float64")
    errors = ulp_errors(got, want)
    worst = errors.argmax()
    assert errors[worst] <= 2, f"{name}{[x[worst] for x in inputs]} = {got[worst]}"
    return want


def test_only_the_gamma_functions_have_bounds_of_their_own():
    assert APPROXIMATIONS.keys() - RANGES == {"lgamma", "tgamma"}


@every_function
def test_random_arguments(name, dtype, target):
    inputs = arguments(name, dtype, 4000)
    assert_within_2_ulp(name, function(name, dtype, target)(*inputs), inputs)


@every_function
def test_special_values(name, dtype, target):
    inputs = [grid.ravel() for grid in np.meshgrid(*[edges(dtype)] * MATH[name].arity)]
    got = function(name, dtype, target)(*inputs)
    want = assert_within_2_ulp(name, got, inputs)
    special = np.isin(abs(want), [0, 1, np.inf])
    np.testing.assert_array_equal(got[special], want[special])


@functools.cache
def mpmath_cases(name):
    """Arguments with a finite result, and that result as the sum of two floats."""
    mp = pytest.importorskip("mpmath").mp
    form = MPMATH_FORMS.get(name, lambda mp, *xs: getattr(mp, name)(*xs))
    inputs = np.array(arguments(name, np.float64, 25, seed=1))
    results = abs(function(name, np.float64)(*inputs))
    inputs = inputs[:, (abs(inputs) < 1e100).all(0) & (results > 1e-280) & (results < np.inf)]
    with mp.workprec(200):
        wanted = [form(mp, *map(mp.mpf, row)) for row in inputs.T]
        return inputs.copy(), np.array([(float(y), float(y - float(y))) for y in wanted]).T


@every_function
def test_float64_against_mpmath(name, target):
    inputs, (high, low) = mpmath_cases(name)
    got = function(name, np.float64, target)(*inputs)
    assert len(got) > 50
    assert (abs(got - high - low) <= 2 * np.spacing(abs(high))).all()


@every_function
def test_a_lane_does_not_depend_on_its_neighbours(name, dtype):
    inputs = arguments(name, dtype, 256)
    order = np.random.default_rng(0).permutation(len(inputs[0]))
    call = function(name, dtype)
    np.testing.assert_array_equal(call(*(x[order] for x in inputs)), call(*inputs)[order])


@functools.cache
def near_multiples_of_half_pi(dtype):
    """In each binade, a continued fraction finds a float for which the reduction cancels badly."""
    mp, info = pytest.importorskip("mpmath").mp, np.finfo(dtype)
    hard = []
    with mp.workprec(1400):
        for exponent in range(-info.nmant, info.maxexp - info.nmant):
            rest, older, newer = mp.frac(mp.ldexp(2, exponent) / mp.pi), 0, 1
            while newer < 2 ** (info.nmant + 1):
                older, newer, rest = newer, int(1 / rest) * newer + older, mp.frac(1 / rest)
            hard.append(math.ldexp(older, exponent))
    return hard


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_arguments_nearest_to_multiples_of_half_pi(name, dtype, target):
    mp, hard = pytest.importorskip("mpmath").mp, near_multiples_of_half_pi(dtype)
    with mp.workprec(100):
        want = np.array([float(getattr(mp, name)(x)) for x in hard])
    got = function(name, dtype, target)(np.array(hard, dtype))
    assert (abs(got - want) <= 2 * np.spacing(abs(want).astype(dtype))).all()


def test_results_that_people_expect_to_be_exact(dtype, target):
    def call(name, *inputs):
        return function(name, dtype, target)(*(np.array(x, dtype) for x in inputs)).tolist()

    info, whole = np.finfo(dtype), np.arange(1, 200)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    assert call("exp2", exponents) == list(np.ldexp(1.0, exponents))
    assert call("log2", np.ldexp(1.0, exponents)) == list(exponents)
    assert call("log10", 10 ** np.arange(11)) == list(range(11))
    assert call("cbrt", -(whole**3)) == list(-whole)
    assert call("hypot", 3 * whole, 4 * whole) == list(5 * whole)
    bases, powers = (grid.ravel() for grid in np.meshgrid(np.arange(-25, 26), np.arange(6)))
    assert call("pow", bases, powers) == list(bases**powers)
    assert call("pow", [10] * 11, range(11)) == list(10 ** np.arange(11))
    assert call("sin", [np.pi / 2]) == call("cos", [1e-9]) == [1]
    angles = [dtype(np.pi), dtype(np.pi / 2)]
    assert call("acos", [-1, 0]) == call("atan2", [0, 1], [-1, 0]) == angles


@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf"])
def test_bounded_functions_stay_within_1(name, dtype, target):
    assert np.nanmax(abs(function(name, dtype, target)(*arguments(name, dtype, 4000)))) == 1


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, 7, 32, -1, -2, -3, 0.5, 1.5, -0.5, 2.4])
def test_pow_with_a_constant_exponent(exponent, dtype, target):
    x = np.concatenate([edges(dtype), arguments("cbrt", dtype, 4000)[0]])
    got = compiled(lambda b, x: b.op("pow", x, exponent), dtype, 1, target)(x)
    assert_within_2_ulp("pow", got, [x, np.full_like(x, exponent)])


@pytest.mark.parametrize("base", [0, 1, 2, 10, 0.9, -2, math.inf])
def test_pow_with_a_constant_base(base, dtype):
    y = np.concatenate([edges(dtype), arguments("exp2", dtype, 4000)[0]])
    got = compiled(lambda b, y: b.op("pow", base, y), dtype, 1)(y)
    assert_within_2_ulp("pow", got, [np.full_like(y, base), y])
