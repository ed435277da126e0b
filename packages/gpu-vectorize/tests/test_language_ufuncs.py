"""Each elementwise function against NumPy's own, for each type, on every pair of edge values."""

import builtins
import cmath
import itertools
import math
import sys

import numpy as np
import pytest

from gpu_vectorize import from_source
from gpu_vectorize._ir import bf16, c64, f32, f64
from gpu_vectorize._python.kinds import Weak
from gpu_vectorize._python.syntax.text import parse_source
from gpu_vectorize._python.translate import translate
from gpu_vectorize._python.ufuncs import UFUNCS
from ir_kernels import run
from language_runs import (
    COMPLEX,
    DTYPES,
    FLOATS,
    INTEGERS,
    TARGETS,
    Cpu,
    Gpu,
    assert_none,
    assert_same_bits,
    differing,
    edge_values,
    kernel_of,
    run_source,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# There NumPy takes from the C library an exponent of -1 for infinity, a `powf` that gives 0 for the
# least subnormal, and a `csqrt` that is wrong for the largest numbers.
ON_WINDOWS = sys.platform == "win32"

CIRCULAR = ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
CIRCULAR += [f"arc{name}" for name in CIRCULAR]
ROUNDED = {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "hypot", *CIRCULAR}
ROUNDED |= {"arctan2", "power", "float_power", "logaddexp", "logaddexp2"}
ROUNDED_IF_COMPLEX = {"sqrt", "absolute", "sign"}
# Which of two zeros these give depends on the processor, and on the position in the array.
EITHER_ZERO = {"fmax", "fmin", "maximum", "minimum", "nextafter"}


def grid(*dtypes):
    return [x.ravel() for x in np.meshgrid(*map(edge_values, dtypes))]


def assert_close(actual, expected, inputs, note, ulps):
    info = np.finfo(expected.dtype)
    size = np.abs(expected.astype(complex))
    error = np.abs(actual.astype(complex) - expected)
    near = (
        error <= ulps * (size * float(info.eps) + float(info.smallest_subnormal))
    ) & np.isfinite(size)
    signed = (size == 0) & (expected.dtype.kind == "f") & ((actual == 0) | (not ON_WINDOWS))
    assert_none(differing(actual, expected) & (~near | signed), actual, expected, inputs, note)


def expected_results(ufuncs, arrays):
    """The expression and NumPy's answer, for each result of each ufunc that takes these arrays."""
    for ufunc in ufuncs:
        try:
            results = ufunc(*arrays)
        except (TypeError, ValueError):
            continue
        call = f"np.{ufunc.__name__}({', '.join('xy'[: ufunc.nin])})"
        for n, result in enumerate(results if ufunc.nout > 1 else [results]):
            yield ufunc.__name__, call + f"[{n}]" * (ufunc.nout > 1), result


def compare_ufuncs(ufuncs, arrays, target):
    names, calls, answers = zip(*expected_results(ufuncs, arrays), strict=True)
    source = f"lambda {', '.join('xy'[: len(arrays)])}: ({', '.join(calls)},)"
    is_complex = any(x.dtype.kind == "c" for x in arrays)
    finite = np.all([np.isfinite(x) for x in arrays], axis=0)
    results = run_source(source, *arrays, target=target)
    for name, actual, expected in zip(names, results, answers, strict=True):
        if name in EITHER_ZERO:
            actual, expected = (x + x.dtype.type(0) for x in (actual, expected))
        if is_complex and name in ROUNDED | ROUNDED_IF_COMPLEX:
            kept = finite & np.isfinite(expected) if name in ROUNDED else slice(None)
            assert_close(actual[kept], expected[kept], [x[kept] for x in arrays], name, 64)
        elif name.startswith("logaddexp"):  # near zero it is a difference, in NumPy too
            tolerance = 4 * float(np.finfo(expected.dtype).eps)
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)
        elif name in ROUNDED and expected.dtype.kind == "f":
            assert_close(actual, expected, arrays, name, 8 if target is Gpu else 4)
        else:
            kept = arrays[0] != 0 if name == "reciprocal" and expected.dtype.kind in "iu" else ...
            kept = finite if name == "frexp" and ON_WINDOWS else kept
            assert_same_bits(actual[kept], expected[kept], [x[kept] for x in arrays], name)


def test_every_elementwise_ufunc_of_numpy_is_there():
    ufuncs = {x for x in vars(np).values() if isinstance(x, np.ufunc) and x.signature is None}
    assert ufuncs - set(UFUNCS) == {np.isnat}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("operands", [1, 2])
def test_ufuncs(operands, dtype, target):
    ufuncs = [ufunc for ufunc in UFUNCS if ufunc.nin == operands]
    if dtype in INTEGERS:  # their float loops are those of the floats
        ufuncs = [ufunc for ufunc in ufuncs if ufunc.__name__ not in ROUNDED - {"exp", "power"}]
    compare_ufuncs(ufuncs, grid(*[dtype] * operands), target)


@pytest.mark.parametrize("first", DTYPES)
def test_mixed_types(first):
    ufuncs = [np.add, np.divide, np.less, np.equal, np.greater_equal, np.right_shift]
    for second in ("int8", "uint8", "int64", "uint64", "float16", "complex64"):
        compare_ufuncs(ufuncs, grid(first, second), Cpu)


def test_result_types_of_every_pair():
    samples = {
        **{name: np.ones(1, name) for name in DTYPES},
        **{Weak(t): t(1) for t in (bool, int, float, complex)},
    }
    for a, b in itertools.product(DTYPES, samples):
        kernel = kernel_of("lambda x, y: (x + y, y / x, np.where(x, x, y), y if x else x)", [a, b])
        x, y = samples[a], samples[b]
        expected = [(x + y).dtype, (y / x).dtype, *[np.result_type(x, y)] * 2]
        assert [result.type.dtype for result in kernel.results] == expected


@pytest.mark.parametrize(
    ("other", "result"),
    [
        (bf16, bf16),
        ("int8", bf16),
        (Weak(float), bf16),
        ("float16", f32),
        ("float32", f32),
        ("int32", f64),
        (Weak(complex), c64),
    ],
)
def test_bfloat16_promotes_like_float16(other, result):
    assert kernel_of("lambda x, y: x * y", [bf16, other]).results[0].type == result


def test_bfloat16_rounds_after_each_operation():
    dtype = pytest.importorskip("ml_dtypes").bfloat16
    x, y = np.random.default_rng(0).normal(size=(2, 500)).astype(dtype)
    kernel = kernel_of("lambda x, y: (x * y + x) / y - np.nextafter(x, y)", [bf16, bf16])
    actual = run(kernel, x.view("u2"), y.view("u2"))
    np.testing.assert_array_equal(actual, ((x * y + x) / y - np.nextafter(x, y)).view("u2"))


def compare_expressions(expressions, *arrays, ulps=0):
    parameters = ", ".join("xyz"[: len(arrays)])
    source = f"lambda {parameters}: ({', '.join(expressions)},)"
    for note, actual, expected in zip(
        expressions, run_source(source, *arrays), eval(source)(*arrays), strict=True
    ):
        if ulps:
            assert_close(actual, expected, arrays, note, ulps)
        else:
            assert_same_bits(actual, expected, arrays, note)


@pytest.mark.parametrize("dtype", [*INTEGERS, *FLOATS])
def test_constant_operands(dtype):
    divisors = [0, 1, 2, 3, 64, 127, *([] if dtype.startswith("u") else [-1, -2, -7, -128])]
    expressions = [f"x {op} {d}" for op in ("//", "%") for d in divisors]
    expressions += [f"x ** {n}" for n in (0, 1, 2, 0.5, *((3, 13) if dtype in INTEGERS else (-1,)))]
    expressions += [f"x {op} {n}" for op in ("<", "==") for n in (-1, 300, 2**63, -(2**70))]
    compare_expressions(expressions, edge_values(dtype))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_powers(dtype):
    x, y = grid(dtype, dtype)
    compare_expressions(["x ** y", "2 ** y", "3 ** y"], x[y >= 0], y[y >= 0])


@pytest.mark.parametrize("dtype", FLOATS)
def test_whole_powers_are_as_accurate_as_pow(dtype):
    x = np.concatenate(
        [edge_values(dtype), np.random.default_rng(0).lognormal(0, 20, 2000).astype(dtype)]
    )
    compare_expressions([f"x ** {n}" for n in (3, 4.0, 5, 7, 16, 17, -2.0, -3)], x, ulps=2)


@pytest.mark.parametrize("exponent", [0.5, 2.0, -1.0])
def test_a_python_exponent_at_run_time_takes_the_shortcuts_of_numpy(exponent):
    x = edge_values("float32")
    actual = run(kernel_of("lambda x, y: x ** y", ["float32", Weak(float)]), x, np.array(exponent))
    assert_same_bits(actual, x**exponent, [x])


@pytest.mark.parametrize("dtype", FLOATS)
def test_ldexp_rounds_once(dtype):
    x, n = np.meshgrid(
        edge_values(dtype), np.array([*range(-2200, 2200, 7), 2**31 - 1, -(2**31)], "int32")
    )
    compare_expressions(["np.ldexp(x, y)"], x, n)


@pytest.mark.parametrize("dtype", [*FLOATS, "int8", "uint64", "complex64"])
def test_functions_that_are_not_ufuncs(dtype):
    expressions = ["np.round(x)", "np.real(x)", "x.imag", "np.nan_to_num(x)", "np.where(y, x, 2)"]
    expressions += ["np.isclose(x, y)", "np.isclose(x, y, 0.5, equal_nan=True)"]
    if dtype not in COMPLEX:
        expressions += ["np.clip(x, 1, 7)", "x.clip(max=2.5)", "np.fix(x)"]
        expressions += ["np.isposinf(x)", "np.isneginf(x)", "x.round(1)", "x.astype(bool)"]
        # NumPy 2.0 refuses a bound that the dtype cannot hold.
        if np.lib.NumpyVersion(np.__version__) >= "2.1.0":
            expressions += ["np.clip(x, -300, 300)"]
    compare_expressions(expressions, *grid(dtype, dtype))


def test_rounded_functions_that_are_not_ufuncs():
    x = np.array([0, 0.25, -1.5, 3.75])
    compare_expressions(
        ["np.sinc(x)", "np.angle(x + 1j)", "np.angle(x, deg=True)", "np.round(x * 70, -1)"],
        x,
        ulps=4,
    )


@pytest.mark.parametrize("dtype", COMPLEX)
@pytest.mark.skipif(ON_WINDOWS, reason="NumPy is wrong there")
def test_complex_functions_over_many_magnitudes_and_on_their_branch_cuts(dtype):
    largest = float(np.finfo(dtype).max)
    sizes = [0.0, 1 / largest, 1e-20, 1e-5, 0.3, 0.999, 1.0, 1.001, 4.0, 30.0, 1e10, largest / 2]
    parts = [sign * size for size in sizes for sign in (1, -1)]
    z = np.array([complex(re, im) for re in parts for im in parts], dtype)
    names = ["sqrt", "exp", "log", *CIRCULAR]
    results = run_source(f"lambda z: ({', '.join(f'np.{name}(z)' for name in names)})", z)
    for name, actual in zip(names, results, strict=True):
        expected = getattr(np, name)(z.astype(complex)).astype(dtype)
        kept = np.isfinite(expected)
        assert_close(actual[kept], expected[kept], [z[kept]], name, 16)


MATH_CALLS = """
    acos(x), asin(x), atan(x), asinh(x), atanh(x), acosh(y), cos(x), cosh(x), sin(y), sinh(y),
    tan(y), tanh(y), atan2(y, x), degrees(x), radians(y), cbrt(x), sqrt(y), erf(x), erfc(x),
    gamma(y), lgamma(y), exp(y), exp2(y), expm1(y), log(y), log(y, 3), log10(y), log1p(y), log2(y),
    pow(y, x), pow(int(y), -1), ceil(x), floor(y), trunc(y), fabs(y), copysign(y, x), fmod(y, x),
    remainder(y, x), isfinite(y), isinf(y), isnan(y), isclose(y, x), nextafter(y, x), ulp(y),
    hypot(y, x), hypot(x, y, 2), ldexp(x, 5), *frexp(y), *modf(y), dist((x, 1), (y, 2)),
    prod((x, y, 3)), fsum((1e20, x, -1e20)), gcd(int(y), 12, 18), lcm(int(y), 4), factorial(int(y)),
    isqrt(int(y * 1e17)), comb(int(y) + 40, 25), perm(int(y), 3),
    round(y), round(y, 1), *divmod(y, x), builtins.pow(y, x), builtins.pow(int(y), 77, 1000003),
    builtins.pow(-int(y), 77, 2**62 + 1), int(y).bit_length(), int(y).bit_count(),
    cmath.log(x, 2),
    cmath.sqrt(x), cmath.exp(1j * y), cmath.phase(x + 1j), cmath.rect(y, x), *cmath.polar(x + 2j),
"""


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint32"])
def test_math_of_small_integers_agrees_with_python(dtype):
    unary = "exp expm1 log log1p log2 log10 sqrt cbrt sin cos tan sinh tanh atan asinh erfc lgamma"
    calls = [f"math.{name}(k)" for name in (*unary.split(), "gamma", "degrees", "fabs", "ulp")]
    binary = ["atan2", "hypot", "pow", "fmod", "remainder", "copysign", "nextafter", "lcm"]
    calls += [f"math.{name}({operands})" for name in binary for operands in ("k, j", "3, k")]
    calls += ["math.ldexp(1, k)", "math.ldexp(0.3, k)", "math.ldexp(k, j)", "math.log(k, 3)"]
    calls += ["math.dist((k, 1), (j, 3))", "math.frexp(k)[0]", "cmath.phase(k)", "cmath.rect(k, j)"]
    source = f"lambda k, j: ({', '.join(calls)})"
    k, j = np.array([[1, 12, 100, 127], [2, 101, 7, 3]]).astype(dtype)
    expected = zip(*map(eval(source), k.tolist(), j.tolist()), strict=True)
    results = from_source(f"import cmath\nf = {source}")(k, j)
    for call, result, column in zip(calls, results, expected, strict=True):
        np.testing.assert_allclose(result, np.array(column), 1e-14, err_msg=call, strict=True)


def test_math_functions_agree_with_python():
    source = f"lambda x, y: ({MATH_CALLS})"
    scope = {**vars(math), "cmath": cmath, "builtins": builtins}
    x, y = np.array([-0.75, 0.5, 0.125, 0.9]), np.array([1.5, 2.5, 6.125, 19.0])
    columns = zip(*map(eval(source, scope), x.tolist(), y.tolist()), strict=True)
    results = run(translate(parse_source(source, scope), [f64, f64]).kernel, x, y)
    for n, (actual, expected) in enumerate(zip(results, map(np.array, columns), strict=True)):
        assert actual.dtype.kind == expected.dtype.kind, n
        if expected.dtype.kind in "fc":
            np.testing.assert_allclose(actual, expected, rtol=1e-14, err_msg=str(n))
        else:
            assert actual.tolist() == expected.tolist(), n
