"""NumPy's functions on whole arrays, and advanced indexing, against NumPy itself.

Each expression is run on rows `x` and `y` and a small count `k`. The length of a result may differ
from row to row, so it is padded.
"""

import itertools
import warnings

import numpy as np
import pytest

from gpu_vectorize import CompileError, from_source
from long_runs import long_cases, long_only

TEMPLATE = """
def f(x, y, k):
    m, gaps, whole = x.reshape(2, -1), np.where(y > 0, x, np.nan), (x * 3).astype(np.int16)
    square = np.array([x[:3], y[:3], x[3:] * y[3:]])
    value = np.asarray({})
    out = np.zeros(40, value.dtype)
    out[: value.size] = value.ravel()
    return out, value.ndim, value.shape[0] if value.ndim else 0
"""

EXPRESSIONS = {
    "views": [
        "m.T.ravel()", "m.T.flat[k]", "m.flatten()[::-1]", "m.reshape(3, 1, 2).transpose(2, 0, 1)",
        "np.moveaxis(np.expand_dims(m, 0), 0, -1) + np.flip(m, 1)[..., None]",
        "np.broadcast_to(x[:k], (2, k))", "[v * i * j for (i, j), v in np.ndenumerate(m)]",
        "x.view(np.int64 if x.itemsize == 8 else np.int32) >> 9",
    ],
    "slices": ["x[k:-k]", "x[:: k + 1]", "x[k :: 2 * k - 3]", "(1, 2, 3, 4)[k:]", "x[slice(k)]"],
    "advanced indexing": [
        "x[x > y]", "x[[0, k, -1]]", "m[m > 0]", "m[:, y[:3] > 0]", "m[[1, 0], [k - 1, 1]]",
        "m[np.array([[0], [1]]), np.arange(k)]", "m[None][[0, 0], :, [2, 1]]", "np.where(x > 0)[0]",
        "np.argwhere(m > 0)", "np.take(m, [2, 0], 1)",
    ],
    "NaN": [
        "[np.nansum(gaps), np.nanprod(gaps), np.nanmean(gaps), np.nanstd(gaps, ddof=1)]",
        "[np.nanmin(gaps), np.nanmax(gaps), np.nanmedian(gaps), np.nanpercentile(gaps, 30)]",
        "np.nanargmax(np.append(gaps, -1)) + np.nancumsum(gaps)", "np.nanmean(whole)",
        "np.nanvar(gaps.reshape(2, 3), 1, keepdims=True)",
    ],
    "order": [
        "np.sort(gaps)", "np.sort(m, 0)", "np.argsort(whole, kind='stable')", "np.unique(whole)",
        "[np.median(x[: k + 1]), np.median(gaps)]", "np.median(whole.reshape(2, 3), axis=1)",
        "np.quantile(x, [0, 0.4, 1])", "np.partition(x, k)[k]", "np.digitize(x, [1, 0, -1])",
        "np.bincount(abs(whole), x)",
    ],
    "assembling": [
        "np.arange(0.5, k, 0.3)", "np.linspace(-1, 2, k + 1)", "np.eye(k, 3, 1)",
        "np.concatenate((x[:k], whole, [1]))", "np.hstack((m, m[:, :k]))", "np.vstack((x, y))",
        "np.stack((x, y), -1)", "np.column_stack((m.T, x[:3]))", "np.roll(m, k - 2)",
        "np.repeat(x, k)", "np.repeat(m, [k, 0, 2], 1)", "np.tile(m, k)", "np.delete(x, k)",
        "np.diag(x[:k]) + np.trace(m)", "np.triu(m, 1)", "whole.reshape(2, 3).cumsum(0)",
    ],
    "numerics": [
        "np.interp(gaps, np.sort(y), x, right=9)", "np.interp(k, [0, 1, 3], (2, np.inf, 5))",
        "np.diff(m, 2) + np.diff(m, axis=0)", "np.trapezoid(x, y)", "np.polyval(x[:k], y)",
        "np.convolve(x, y[: k + 1], 'same')", "np.correlate(x[: k + 1], y, 'same')",
        "[np.allclose(x, x + 1e-9), np.array_equal(x[:k], x[:2]), np.isin(k, whole)]",
        "np.average(m, 1, abs(y[:3])) + np.ptp(x)", "np.add(whole, whole, dtype=np.int64)",
    ],
    "summaries": [
        "np.histogram(x, 3)[0]", "np.corrcoef(x, y)", "np.pad(x, k, 'reflect')",
        "np.maximum.accumulate(m, 1)",
    ],
    "options": [
        "m - m.mean(axis=1, keepdims=1)", "np.median(m, 0, keepdims=1)", "np.trace(m, 1)",
        "np.sum(x[0], keepdims=True)", "np.linspace(0, 1, 3, dtype=complex)", "np.inner(x[0], m)",
        "np.arange(-3, 3, 1.5, dtype=int)", "whole.mean(dtype=np.int8)", "x[:k].max(initial=0.5)",
        "np.average(whole.astype(np.int8), weights=np.full(6, 100, np.int8))", "np.take(x, y > 0)",
    ],
    "linear algebra": [
        "np.cross(m, y[:3])", "np.outer(m, y[:2])",
        "[np.linalg.norm(x, p) for p in (1, 3, np.inf)]",
        "np.linalg.det(square)", "np.linalg.solve(square + 9 * np.eye(3, dtype=x.dtype), m.T)",
        "np.linalg.inv(np.linalg.cholesky(square @ square.T + np.eye(3)))",
    ],
}  # fmt: skip
MORE_SUMMARIES = [
    "np.concatenate(np.histogram(x, k + 1))", "np.histogram(x, [-1, 0, 2], weights=y)[0]",
    "np.histogram(whole, 3, (-9, 9), density=True)[0]", "np.histogram(whole * 0)[1]",
    "np.cov(m, rowvar=False)", "np.cov(x, y, ddof=2)", "np.corrcoef(square)", "np.cov(whole)",
    *(f"np.pad(m, ((0, 1), (k, 4)), {x!r})" for x in ("edge", "symmetric", "wrap", "reflect")),
    "np.pad(m, k // 2, constant_values=(1, 2))", "np.logical_or.accumulate(x > 0)",
    "np.add.accumulate(whole)", "np.subtract.reduce(m) + np.add.outer(x[:2], y[:3])",
    "x[np.argpartition(x, k)[k]]", "np.isin(whole, [0, 1, k], invert=True)",
]  # fmt: skip


@pytest.mark.parametrize(
    ("expression", "dtype"),
    [
        (expression, "float32" if n % 2 else "float64")
        for group in EXPRESSIONS.values()
        for n, expression in enumerate(group)
    ]
    + long_cases(*itertools.product(MORE_SUMMARIES, ["float32", "float64"])),
)
def test_an_expression_agrees_with_numpy(expression, dtype):
    source = TEMPLATE.format(expression)
    x, y = np.random.default_rng(0).normal(size=(2, 12, 6)).astype(dtype)
    y[0], k = -abs(y[0]), np.arange(12) % 4
    exec(source, scope := {"np": np})
    with warnings.catch_warnings(action="ignore"):
        expected = [*map(np.array, zip(*map(scope["f"], x, y, k), strict=True))]
    results = from_source(source, signature="(n),(n),()->(40),(),()")(x, y, k)
    tolerance = 50 * np.finfo(dtype).eps
    for result, column in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, column, tolerance, tolerance, strict=True)


@pytest.mark.parametrize(
    "statement",
    [
        "z[z > 0] = -z[z > 0] * k",
        "z[[0, k, k]] += 1",
        "z.reshape(2, 3)[:, [2, 0]] = z[:2]",
        "z[1:].sort(); z.ravel()[k] = 7; z.reshape(2, 3).T.flat[k + 1] = 8",
        "z.reshape(2, 3).T.ravel()[k] = 7; z.flatten().fill(0)",
        "i = np.argsort(z); i[i + 0] = np.arange(6); z[:] = i",
        "np.fill_diagonal(z.reshape(2, 3), x[k:] + 1)",
        "np.multiply(z, z[::-1], z); np.fill_diagonal(z.reshape(2, 3), k)",
    ],
)
def test_an_assignment_agrees_with_numpy(statement):
    source = f"def f(x, k):\n z = x.copy()\n {statement}\n return z"
    x, k = np.random.default_rng(0).normal(size=(8, 6)), np.arange(8) % 4
    exec(source, scope := {"np": np})
    expected = [*map(scope["f"], x, k)]
    np.testing.assert_array_equal(from_source(source, signature="(n),()->(n)")(x, k), expected)


def test_sorting_and_selecting_long_rows_with_ties():
    x = np.random.default_rng(0).integers(0, 50, (40, 301)).astype("f4")
    x[::3, ::7] = np.nan
    source = "lambda x: (np.sort(x), np.argsort(x), np.nanmedian(x))"
    ordered, order, middle = from_source(source, signature="(n)->(n),(n),()")(x)
    np.testing.assert_array_equal(ordered, np.sort(x))
    np.testing.assert_array_equal(order, np.argsort(x, kind="stable"))
    np.testing.assert_array_equal(middle, np.nanmedian(x, 1))


@long_only
def test_isin_of_long_rows():
    a, b = np.random.default_rng(0).integers(0, 400, (2, 3, 200)).astype(float)
    a[:, 0] = b[:, 1] = np.nan
    found = from_source("lambda a, b: np.isin(a, b)", signature="(n),(m)->(n)")(a, b)
    np.testing.assert_array_equal(found, [*map(np.isin, a, b)])


@pytest.mark.parametrize(
    ("expression", "error"),
    [
        ("x[np.array([0, 9])][0]", IndexError),
        ("x[x[1:] > 0].sum()", IndexError),
        ("x.reshape(3, -1)[0, 0]", ValueError),
        ("np.nanargmin(x * np.nan)", ValueError),
        ("np.cross(x, x)[0]", ValueError),
        ("np.linalg.inv(np.outer(x, x))[0, 0]", np.linalg.LinAlgError),
        ("np.zeros(int(x[0]) - 2).sum()", ValueError),
        ("np.bincount([0, 1], x).sum()", ValueError),
        ("np.digitize(x[0], [0, 2, 1])", ValueError),
        ("np.average(np.outer(x, x), weights=x)", TypeError),
        ("np.argpartition(x, 4)[0]", ValueError),
        ("np.sort(x, kind='best')[0]", ValueError),
        ("np.tile(x, -1).sum()", ValueError),
        ("np.eye(len(x) - 5).sum()", ValueError),
        ("np.diff(x, -1)[0]", ValueError),
        ("np.linalg.norm(x, 'fro')", ValueError),
        ("np.array(x[::2], copy=False, order='C')[0]", ValueError),
        ("np.histogram(x * np.nan)[0][0]", ValueError),
        ("np.pad(x, len(x) - 5)[0]", ValueError),
        ("np.interp(x[0] * 1j, x, x)", TypeError),
    ],
)
def test_the_call_raises_what_numpy_raises(expression, error):
    with pytest.raises(error) as raised:
        from_source(f"lambda x: {expression}", signature="(n)->()")(np.ones(4))
    assert not isinstance(raised.value, CompileError)


@pytest.mark.parametrize("signature", ["(n)->(n)", "(n)->(3,2)"])
def test_a_function_that_always_raises_says_its_own_error(signature):
    with pytest.raises(KeyError, match="always"):
        from_source("def f(x): raise KeyError('always')", signature=signature)(np.ones(4))


@pytest.mark.parametrize(
    "row", [[0, -50], [-40, 1e-30, -41], [3, 3, 3], [], [np.inf, 0], [-np.inf] * 2, [np.nan, 0]]
)
def test_logsumexp(row):
    special = pytest.importorskip("scipy.special")
    source = "from scipy.special import logsumexp\nlambda x: logsumexp(x)"
    found = from_source(source, signature="(n)->()")(np.array(row, float))
    np.testing.assert_allclose(found, special.logsumexp(row), rtol=1e-14)


def test_python_rounds_the_exact_value_of_a_float():
    x = np.array([2.675, 0.125, 0.375, 1.005, -1.115, 1e300, 8.345, 0.285])
    assert from_source("lambda x: round(float(x), 2)")(x).tolist() == [
        round(v, 2) for v in x.tolist()
    ]
