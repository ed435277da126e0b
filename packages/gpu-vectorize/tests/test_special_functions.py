"""The functions of scipy.special: against mpmath, and at their edges against SciPy."""

import itertools
import math
import pickle

import numpy as np
import pytest

pytest.importorskip("mpmath")
pytest.importorskip("scipy")

from mpmath import mp
from scipy import special

from gpu_vectorize import CompileError, from_source, vectorize
from gpu_vectorize._functions import named_in
from gpu_vectorize._ir import f32, f64
from gpu_vectorize._passes.autodiff import vjp
from ir_kernels import build, run
from long_runs import LONG, long_only
from special_accuracy import CASES, OF_ANY_ORDER, QUANTILES, arguments, errors, ours, scipys

RECORDS = named_in("scipy")
NAMES = sorted({case.name for case in CASES} | {"gammasgn"})
EDGES = [0.0, 0.25, 1, 2, 3, 7.5, 40, np.inf, np.nan]
EDGES += [-edge for edge in EDGES]


def marked(items):
    """mpmath is slow at some functions, which the short run compares with SciPy instead."""
    slow = QUANTILES + OF_ANY_ORDER
    return [pytest.param(x, marks=LONG if getattr(x, "name", x) in slow else ()) for x in items]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("case", marked(CASES), ids=repr)
def test_errors_are_within_the_stated_bound(case, dtype):
    inputs = arguments(case, dtype, 16 if "inc" in case.name else 60)
    got = ours(case.name)(*inputs)
    assert got.dtype == scipys(case.name)(*inputs).dtype
    (found,) = errors(case, inputs, got)
    assert len(found) > len(got) * 0.7
    assert found.max() <= case.bound


@pytest.mark.parametrize("name", ["stdtr", "gammaincinv", "betaincinv", "jv", "ive", "kv"])
def test_against_scipy(name):
    inputs = arguments(next(case for case in CASES if case.name == name), np.float64, 300)
    np.testing.assert_allclose(ours(name)(*inputs), scipys(name)(*inputs), 1e-9, 1e-280)


@pytest.mark.parametrize("name", marked(NAMES))
def test_poles_limits_and_arguments_outside_the_domain(name):
    arity = len(RECORDS[name].parameters) if name in RECORDS else 1
    inputs = np.array(list(itertools.product(EDGES, repeat=arity))).T.copy()
    got, want = ours(name)(*inputs), scipys(name)(*inputs)
    largest = abs(inputs).max(axis=0)
    if name == "gammaln":  # C's value at minus infinity
        want = np.where(largest == np.inf, np.inf, want)
    if name == "beta":  # a pole has no sign
        got, want = (np.where(np.isinf(y), np.inf, y) for y in (got, want))
    compared = largest < np.inf if name in ("beta", "betaln", "trigamma") else slice(None)
    if name in QUANTILES + OF_ANY_ORDER:  # SciPy's signs of infinity, and its limits, vary
        compared = np.isnan(inputs).any(axis=0) | (largest < np.inf) & (inputs[0] != 0)
        compared &= ~np.isinf(got) | np.isfinite(want)
        want = np.where(np.isnan(inputs).any(axis=0), np.nan, want)
        compared &= (inputs[0] != -7.5) | (inputs[-1] != 0)  # where Y is ±J, and so is zero
    np.testing.assert_allclose(got[compared], want[compared], rtol=1e-11)


def test_gamma_of_a_whole_number_is_exact():
    assert ours("gamma")(np.arange(1.0, 24)).tolist() == [math.factorial(n) for n in range(23)]
    assert ours("gammaln")(np.array([1.0, 2.0])).tolist() == [0, 0]


def test_lgamma_and_gamma_call_no_library():
    code = from_source("lambda x: math.lgamma(x) + math.gamma(x)").inspect("f8", stage="llvm")
    assert "@lgamma" not in code
    assert "@tgamma" not in code


def test_huge_parameters_take_no_longer_and_stay_accurate():
    a = np.array([1e9, 1e15, 1e300])
    np.testing.assert_allclose(ours("gammainc")(a, a), 0.5 + 1 / np.sqrt(18 * np.pi * a), 1e-13)
    np.testing.assert_allclose(ours("betainc")(a, a, np.full(3, 0.5)), 0.5, 1e-13)
    x = np.array([0.5, 3.0, 9.0])  # with one huge parameter, beta tends to gamma
    got = ours("betainc")(np.full(3, 3.0), np.full(3, 1e14), x * 1e-14)
    np.testing.assert_allclose(got, special.gammainc(3, x), 1e-11)


EXACT = {case.name: case.exact for case in CASES if case.name in RECORDS}
POINTS = {
    1: [[0.01], [0.3], [0.9]],
    2: [[0.4, 0.7], [3.0, 6.0], [3.0, 1.5], [30.0, 28.0]],
    3: [[2.0, 3.0, 0.3], [2.0, 3.0, 0.8], [0.7, 20.0, 0.1], [700.0, 900.0, 0.43]],
}
MORE = {"gammainc": [[800.0, 790.0]], "gammaincc": [[800.0, 830.0]], "erfcx": [[-2.0], [25.0]]}
WHOLE_LINE = "digamma", "gamma", "i0", "i1", "i0e", "i1e", "j0", "j1", "log_ndtr"
MORE |= dict.fromkeys(WHOLE_LINE, ([-2.5], [13.0]))
MORE |= {name: [[0.0, 2.0], [-2.0, 3.0], [-1.3, 0.5], [70.0, 66.0]] for name in OF_ANY_ORDER}


@pytest.mark.parametrize("name", marked(EXACT))
def test_gradient_against_mpmath(name):
    arity = len(RECORDS[name].parameters)
    points = [*POINTS[arity], *MORE.get(name, [])]
    if name in QUANTILES[1:]:
        points = [[*point[:-1], level] for point in points for level in (0.02, 0.7)]
    kernel = vjp(build(lambda b, *xs: RECORDS[name](*xs), *[f64] * arity), range(arity))
    got = np.atleast_2d(run(kernel, *np.array(points).T.copy(), np.ones(1)))
    with mp.workprec(100):
        orders = np.eye(arity, dtype=int).tolist()
        want = [[float(mp.diff(EXACT[name], p, order)) for p in points] for order in orders]
    np.testing.assert_allclose(got, want, rtol=1e-10)


def test_higher_derivatives_of_lgamma_through_torch():
    torch = pytest.importorskip("torch")
    x = torch.tensor([-2.3, 0.2, 1.5, 40.0], dtype=torch.float64, requires_grad=True)
    y = ours("gammaln")(x)
    for order in range(3):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        want = [float(mp.psi(order, point)) for point in x.tolist()]
        np.testing.assert_allclose(y.detach(), want, rtol=1e-12)


@pytest.mark.parametrize("type_", [f32, f64], ids=str)
def test_cuda_code_on_the_emulator(type_):
    from cuda_emulator import Emulator

    names = ["erfcx", "log_ndtr", "ndtri", "digamma", "i0e", "j1", "logit", "gammaincc"]
    names += ["betainc"] * (type_ == f64)
    x = np.linspace(0.03, 0.97, 9, dtype=type_.dtype)

    def operands(name, x):
        stretched = x if name in ("ndtri", "logit", "betainc") else x * 20 - 2 * ("inc" not in name)
        return [*[x * 9, x * 900][: len(RECORDS[name].parameters) - 1], stretched]

    kernel = build(lambda b, x: [RECORDS[name](*operands(name, x)) for name in names], type_)
    for name, got in zip(names, run(kernel, x, target=Emulator()), strict=True):
        want = scipys(name)(*operands(name, x))
        np.testing.assert_allclose(got, want, 1e-5 if type_ == f32 else 1e-12, err_msg=name)


@long_only
@pytest.mark.parametrize("name", ["stdtrit", "gammaincinv", "jv", "iv"])
def test_cuda_code_of_the_longest_functions(name):
    from cuda_emulator import Emulator

    inputs = arguments(next(case for case in CASES if case.name == name), np.float64, 9)
    got = run(build(lambda b, *xs: RECORDS[name](*xs), f64, f64), *inputs, target=Emulator())
    np.testing.assert_allclose(got, scipys(name)(*inputs), 1e-10, 1e-280)


@pytest.mark.parametrize("dtype", ["?", "i1", "i8", "f2", "f4"])
def test_types_are_scipys(dtype):
    def formula(x):
        return special.ndtr(x), special.xlogy(2.0, x), special.polygamma(2, x)

    x = np.array([1, 3], dtype)
    for got, want in zip(vectorize(formula)(x), formula(x), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6, strict=True)


def test_arrays_fastmath_and_pickle():
    f = vectorize(lambda p: special.entr(p).sum() + special.ndtri(p[0]), signature="(n)->()")
    p = np.array([1e-300, 0.25, 0.75])
    want = special.entr(p).sum() + special.ndtri(p[0])
    assert pickle.loads(pickle.dumps(f))(p) == pytest.approx(want, rel=1e-14)
    x = np.linspace(-30, 3, 50)
    assert (vectorize(special.ndtr, fastmath=True)(x) == ours("ndtr")(x)).all()


@pytest.mark.parametrize("function", [special.logsumexp, special.softmax, special.log_softmax])
@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_functions_of_whole_arrays(function, axis, dtype):
    x = np.array([[1, 900, 899], [-3, 2, 0]], dtype)
    want = function(x, axis=axis)
    got = vectorize(lambda a: function(a, axis=axis), signature=f"(2,3)->{want.shape}")(x)
    np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-30, strict=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: special.erf(x * 1j), "real numbers only"),
        (lambda x: special.gammainc(x), "takes 2 operands"),
        (lambda x: special.polygamma(x, 1.0), "must be a constant"),
        (lambda x: special.hyp2f1(1, 1, 1, x), "do not have `hyp2f1`"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(CompileError, match=message):
        vectorize(function)(np.ones(2))
