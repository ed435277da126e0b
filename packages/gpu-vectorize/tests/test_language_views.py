"""Views, copies, orders in memory and arrays with no axes, against NumPy itself."""

import numpy as np
import pytest

from gpu_vectorize import CompileError, from_source, vectorize
from gpu_vectorize._vectorize.calls.libraries import NUMPY

# It shows the elements, their order in memory, and whether a later write to the source shows.
PROBE = """
def f(x, k):
    m, v, z = x.copy(), x[0] * 2, x + 1j
    result, out = {}, np.zeros((3, 24))
    out[0, : result.size] = result.flatten()
    for i, item in enumerate(np.nditer(result)):
        out[1, i] = item
    m += 100; v += 100; z += 100
    out[2, : result.size] = result.flatten()
    return out
"""
X = np.arange(24.0).reshape(2, 3, 4) ** 2 % 17


def assert_agrees(source, signature):
    exec(source, scope := {"np": np})
    k = np.array([1, 2])
    found = from_source(source, signature=f"(n,m),()->{signature}")(X, k)
    np.testing.assert_array_equal(found, [*map(scope["f"], X, k)], strict=True)


@pytest.mark.parametrize(
    "expression",
    [
        "m.T * 2", "m.T + m.T.copy()", "np.copy(m.T)", "np.array(v, ndmin=2, copy=None)",
        "np.asarray(m.T, order='C')", "m.astype(float, copy=False)", "np.full_like(m.T, v[:3])",
        "np.ascontiguousarray(m[:, 0])", "np.ascontiguousarray(m[:, : 2 * k])", "m[::-1].T",
        "np.ascontiguousarray(z.real)", "np.asfortranarray(m)", "m.T.ravel()", "m.T.ravel('K')",
        "m.flatten('F')", "v[::k].ravel()", "(m if k > 1 else m[::-1]).ravel()", "m.T.reshape(-1)",
        "m[:, ::2].reshape(-1)",
        "m[::-1, ::-1].reshape(2, 6)", "m.T.reshape((3, 4), order='F')", "v[:1].reshape(())",
        "m.flat[2:5]", "m.diagonal(-k)", "np.diag(m, 1)", "np.diag(v[:3], k - 1)", "m[0, k, ...]",
        "m[:, [2, 0]]", "np.tile(v, (2, 1))", "np.take(m, 1, 0)", "np.roll(m.T, 1, 0)",
        "np.concatenate((m.T, m.T))", "np.stack((v, v), 1)", "np.triu(v, 1)",
    ],
)  # fmt: skip
def test_a_result_is_laid_out_and_shared_as_in_numpy(expression):
    assert_agrees(PROBE.format(expression), "(3,24)")


WEIGHED = "sum(v * i for i, v in enumerate({}))"
LAYOUTS = {
    "row-major": X,
    "Fortran": np.asfortranarray(X),
    "permuted": X.transpose(1, 0, 2),
    "reversed": X[:, ::-1],
    "with gaps": np.asfortranarray(X)[::-1, :, ::2],
    "broadcast": np.broadcast_to(X[:, :1], X.shape),
    "windows": np.lib.stride_tricks.sliding_window_view(X.reshape(4, 6), 5, axis=1),
}


@pytest.mark.parametrize(
    "items",
    [
        "np.nditer(x)", "np.nditer(x[:, :, ::3])", "x.ravel('K')", "x[:, :, 1].flatten('A')",
        "np.nditer(x.reshape((2, -1), order='A'))", "np.nditer(np.copy(x))",
        "np.nditer(x.copy('A'))", "np.nditer(x * 2)", "np.nditer(x.sum(1) + x.argmax(1))",
        "np.nditer(np.nan_to_num(x))",
    ],
)  # fmt: skip
def test_an_arguments_layout_counts_as_in_numpy(items):
    source = f"lambda x: {WEIGHED.format(items)}"
    f, expected = from_source(source, signature="(a,b,c)->()"), eval(source, {"np": np})
    assert {name: f(x) for name, x in LAYOUTS.items()} == {
        name: expected(x) for name, x in LAYOUTS.items()
    }


def test_an_arguments_layout_decides_what_is_a_view_and_passes_through_a_loop():
    source = f"""
def f(x):
    y = x
    for _ in range(len(x)):
        y = y + 1
    z = x * 2
    z.reshape(-1)[1] = 100
    return z.sum() + {WEIGHED.format("np.nditer(y)")}
"""
    exec(source, scope := {"np": np})
    f = from_source(source, signature="(n,m)->()")
    for rows in X, np.asfortranarray(X):
        assert f(rows).tolist() == [*map(scope["f"], rows)]


def test_the_layout_of_an_excluded_or_a_global_array_counts_too():
    table = np.asfortranarray(X[0])[::-1]

    def f(k, excluded):
        pairs = enumerate(zip(np.nditer(table), np.nditer(excluded), strict=True))
        return k * sum(i * (a + b / 8) for i, (a, b) in pairs)

    assert vectorize(f, excluded={1})(2.0, table.T) == f(2.0, table.T)


def test_one_kernel_serves_all_layouts_where_they_cannot_count():
    f = from_source("lambda x: (x * 2).sum() + x.flatten()[1]", signature="(a,b,c)->()")
    routines = {f._specializer.prepare(NUMPY, [x], ())[0] for x in LAYOUTS.values()}
    assert len(routines) == 1


@pytest.mark.parametrize(
    "statements",
    [
        "z = np.zeros((3, 4), order='F'); z.T.ravel()[k] = 1; z.ravel()[0] = 2; s = z[:, 0].sum()",
        "y = x.T * 2; y.ravel()[k] = -1; y.reshape(2, 2, 3)[0, 0, 0] = -5; s = y.sum()",
        "y = (x if k > 1 else x.T) * 2; y.ravel()[0] = -1; s = y.sum()",
        "y = np.copy((x.T if k > 1 else x)[1:]) + 1; y.T.reshape(-1)[0] = -1; s = y.sum()",
        "y = (x if k > 1 else x.T) * 2; s = y.flatten('A')[1]",
        "t = np.zeros(()); u = t; t += x[0, 1]; s = u + 0",
        "t = np.array(x[0, 0]); u = t\n for v in x[k]: t += v\n s = u * 1",
        "t = np.ones(())\n def bump(w): w += k\n bump(t); t[()] *= 2; t[...] += 1; s = t + 0",
        "t = np.full((), 2.0); t.reshape(1)[0] = k; np.multiply(t, 3, out=t); s = t[()]",
        "y = x.copy(); cell = y[0, k, ...]; cell += 5; cell.fill(cell * 2); s = y[0, k] + cell",
        "t = np.zeros((), np.float32); t += np.float64(0.1); s = t + 0",
        "w = [1, k]; u = w; w *= 2; s = len(u) * 1.0",
        "y = x[0].copy(); y[:] = x[k][None]; s = y[1]",
    ],
)
def test_a_write_shows_where_it_does_in_numpy(statements):
    assert_agrees(f"def f(x, k):\n {statements}\n return s", "()")


def test_an_array_with_no_axes_that_has_one_name_takes_no_memory():
    f = from_source("def f(x):\n t = np.zeros_like(x)\n for i in range(3): t += x\n return t")
    assert f([1.0, 2.0]).tolist() == [3, 6]
    assert "store" not in f.inspect("float64")


def test_an_order_that_only_the_run_decides_is_never_guessed():
    source = "lambda x, k: sum(v * i for i, v in enumerate(np.nditer(x if k else x.T)))"
    with pytest.raises(NotImplementedError, match="give the order C or F"):
        from_source(source, signature="(n,m),()->()")(X, [1, 0])


@pytest.mark.parametrize(
    "expression",
    ["x.sum(keepdims=k > 1)", "np.zeros(2, order='K')", "np.array(x, order='X')", "x[..., ...]"],
)
def test_an_option_that_cannot_be_followed_is_refused(expression):
    with pytest.raises(CompileError):
        from_source(f"lambda x, k: np.sum({expression})", signature="(n,m),()->()")(X, [1, 2])
