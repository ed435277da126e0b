"""Whole arrays inside a function, through `excluded` and `signature`, against `np.vectorize`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_vectorize import from_source, vectorize
from gpu_vectorize._ir import ArrayType, f64
from gpu_vectorize._python.syntax.text import parse_source
from gpu_vectorize._python.translate import translate

RANDOM = np.random.default_rng(0)
CORES = {"n": 5, "m": 3, "k": 4}


def search(x, t):
    low, high = 0, len(t)
    while low < high:
        middle = (low + high) // 2
        if t[middle] < x:
            low = middle + 1
        else:
            high = middle
    return low


def test_binary_search_of_an_excluded_table():
    assert vectorize(search, excluded={"t"})([1.5, 2.5], t=np.array([1, 2, 3, 4])).tolist() == [
        1,
        2,
    ]


@pytest.mark.parametrize(
    "expression",
    [
        "t[i] + t[-1] + t[i - 5] + len(t) + t.shape[0] + t.size",
        "m[i % 3, i] + m[-1][i] + m.T[i, 0] + m.shape[1] + m.ndim",
        "sum(t[:i]) + sum(t[i:]) + t[i::-2].sum() + len(t[-i:7]) + m[:, i].max()",
        "sum(a * b for row in m for a, b in zip(row, t))",
        "(t if i % 2 else m[0, 1:])[i % 4]",
        "np.searchsorted(np.arange(5) * 2, i) + np.searchsorted(np.arange(5), i, side='right')",
        "t[np.arange(3) + i % 2].sum() + (t[i] in t)",
    ],
)
def test_excluded_arrays(expression):
    source, i = f"lambda i, t, m: {expression}", np.arange(5)
    t, m = RANDOM.integers(-9, 9, 5), RANDOM.integers(-9, 9, (3, 5))
    expected = [eval(source)(each, t, m) for each in i.tolist()]
    assert from_source(source, excluded={1, 2})(i, t, m).tolist() == expected


@pytest.mark.parametrize("index", [3, -4, np.uint64(2**64 - 1), -(2**63), np.int8(-128)])
def test_an_index_out_of_range_raises_only_where_it_is_used(index):
    t, i = np.arange(3.0), np.array([index])
    with pytest.raises(IndexError, match="<source>:1"):
        from_source("lambda i, t: t[i]", excluded={1})(i, t)
    assert from_source("lambda i, t: t[i] if 0 <= i < len(t) else -1", excluded={1})(i, t) == [-1]


SMALL = st.integers(-5, 7).map(lambda n: f"({n})")
ENDS = SMALL | st.sampled_from(["k", "len(t)", "len(t) - 1", "-len(t)"])
INDICES = st.recursive(
    st.sampled_from(["i", "i", "len(t)"]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*&"), inner | SMALL)
        | st.builds(
            "({} {} {})".format,
            inner,
            st.sampled_from(["//", "%"]),
            st.sampled_from(["2", "3", "-2"]),
        )
        | st.builds("({} if k else -{})".format, inner, inner)
    ),
    max_leaves=3,
)


@given(
    ENDS,
    ENDS,
    st.sampled_from(["1", "2", "-1", "k or 1"]),
    INDICES,
    st.sampled_from(["t", "(1, 10, 100)"]),
)
def test_no_check_is_left_out_that_an_index_needs(start, stop, step, index, table):
    source = f"lambda k, t: sum({table}[{index}] for i in range({start}, {stop}, {step}))"
    python, compiled, t = eval(source), from_source(source, excluded={1}), 10 ** np.arange(5)
    for k in range(-2, 4):
        try:
            expected = python(k, t)
        except IndexError:
            with pytest.raises(IndexError):
                compiled(np.array([k]), t)
        else:
            assert compiled(np.array([k]), t) == [expected]


def test_every_slice_agrees_with_python():
    start, stop = np.meshgrid(np.arange(-7, 8), np.arange(-7, 8))
    t = 2 ** np.arange(5)
    source = f"lambda a, b, t: ({', '.join(f't[a:b:{s}].sum()' for s in (1, 2, -1, -3))})"
    expected = np.vectorize(eval(source), excluded={2})(start, stop, t)
    np.testing.assert_array_equal(from_source(source, excluded={2})(start, stop, t), expected)


def compare(function, signature, compiled, dtype="float64"):
    cores = signature.partition("->")[0][1:-1].split("),(")
    shapes = [(11, *(CORES[name] for name in core.split(",") if name)) for core in cores]
    arguments = [(RANDOM.normal(size=shape) * 9).astype(dtype) for shape in shapes]
    expected, actual = np.vectorize(function, signature=signature)(*arguments), compiled(*arguments)
    for got, wanted in zip(
        *(x if isinstance(x, tuple) else [x] for x in (actual, expected)), strict=True
    ):
        np.testing.assert_allclose(got, wanted, 1e-4 if dtype == "float32" else 1e-12, strict=True)


@pytest.mark.parametrize(
    ("signature", "source"),
    [
        ("(n),(n)->()", "lambda a, b: np.sum(a * b) + np.dot(a, b) + a @ b + np.vdot(a, b)"),
        ("(n)->(n)", "lambda x: x / x.sum()"),
        ("(n)->(n)", "lambda x: x"),
        ("(n)->(n)", "lambda x: (x - x.mean()) / x.std(ddof=1) + np.var(x) + np.linalg.norm(x)"),
        ("(n),()->(n)", "lambda x, k: np.where(x > k, x, 0)[::-1] + np.clip(x, 0, 1)"),
        ("(n)->(n)", "lambda x: x * 2 if x[0] > 0 else np.cumsum(x)"),
        ("(n)->(j)", "lambda x: x[1:] - x[:-1] + np.diff(x)"),
        ("(n)->(),(),(),()", "lambda x: (x.min(), np.max(x), x.argmin(), np.argmax(x))"),
        ("(n)->(),(),()", "lambda x: ((x > 0).any(), np.all(x > -9), np.count_nonzero(x > 0))"),
        ("(n)->(j)", "lambda x: np.array([x[0] * x[1], x.prod(), 1])"),
        ("(n)->(n),(n)", "lambda x: np.divmod(x, 4)"),
        ("(m,n),(n,k)->(m,k)", "lambda a, b: a @ b"),
        ("(m,n),(n)->(m)", "lambda a, v: a.dot(v) + a.sum(axis=1) + (v @ a.T)"),
        ("(m,n)->(m,n)", "lambda a: a - a.max(axis=0) + a.mean(1, keepdims=True)"),
        ("(m),(n)->(m,n)", "lambda a, b: np.outer(a, b) + a[:, None] * b[..., :1]"),
    ],
)
def test_expressions_of_core_arrays(signature, source):
    compare(eval(source), signature, from_source(source, signature=signature))


@pytest.mark.parametrize("dtype", ["float32", "int8", "bool", "complex128"])
def test_reductions_have_the_types_of_numpy(dtype):
    source, signature = (
        "lambda x: (x.sum(), x.mean(), x.max(), x @ x, x.var(), x.cumsum())",
        "(n)->(),(),(),(),(),(n)",
    )
    compare(eval(source), signature, from_source(source, signature=signature), dtype)


def smoothed(x):
    out = np.empty_like(x)
    out[0] = x[0]
    for i in range(1, len(x)):
        out[i] = 0.9 * out[i - 1] + 0.1 * x[i]
    return out


def softmax(x):
    e = np.exp(x - x.max())
    e /= e.sum()
    return e


def bubble_sorted(x):
    out = x.copy()
    for end in range(len(out) - 1, 0, -1):
        for i in range(end):
            if out[i] > out[i + 1]:
                out[i], out[i + 1] = out[i + 1], out[i]
    return out


def aliases(x):
    y = x * 2
    alias, before = y[1:], y + 1
    alias[0] = 7
    y[1:] += y[:-1]
    y[:] = y[::-1]
    return y + before


def histogram(x):
    counts = np.zeros(3, dtype=np.int32)
    for value in x:
        counts[int(value) % 3] += 1
    return counts


def early_return(x):
    if x[0] > 0:
        return np.zeros_like(x)
    out = np.full(x.shape, 2.0)
    for _ in range(3):
        out[:] = (out + abs(x) / out) / 2
    return out


@pytest.mark.parametrize(
    "function", [smoothed, softmax, bubble_sorted, aliases, histogram, early_return]
)
def test_arrays_that_are_filled(function):
    signature = "(n)->(j)" if function is histogram else "(n)->(n)"
    compare(function, signature, vectorize(function, signature=signature))


def reversed_through_a_copy(x):
    out = x.copy()
    for i, value in enumerate(out.copy()):
        out[len(out) - 1 - i] = value
    return out


def bump(a):
    a[0] += 100
    return 1.0


def operand_before_a_call(x):
    work = x.copy()
    return work * 2 + bump(work) + np.searchsorted(np.cumsum(abs(work)), work) * bump(work)


def written_through_a_choice(x):
    work = x.copy()
    chosen = work if x[0] > 0 else work * 2
    chosen[1] = 7
    return work + chosen


def packed(x):
    z = np.zeros(len(x), dtype=np.complex128)
    z.real[:] = x
    z.imag = x[::-1]
    np.imag(z[1:])[0] += 1
    return z


def shifted(x):
    out, position = x.copy(), int(x[0]) % len(x)
    out[position + 1 :] = out[position:-1]
    out[:position] = np.cumsum(out[:position])[::-1]
    return out


@pytest.mark.parametrize(
    "function",
    [reversed_through_a_copy, operand_before_a_call, written_through_a_choice, packed, shifted],
)
def test_an_array_has_the_value_that_it_had_when_it_was_evaluated(function):
    compare(function, "(n)->(n)", vectorize(function, signature="(n)->(n)"))


@pytest.mark.parametrize("body", ["t[i]; return 0", "g = t[i]; return 0", "return (t[i] + 1)[0]"])
def test_an_element_that_is_never_read_still_raises(body):
    function = from_source(f"def f(t, i): {body}", signature="(n),(m)->()")
    assert function([-1, 5], [0, 1]) == 0
    with pytest.raises(IndexError):
        function([-1, 5], [0, 2])


def test_rows_in_a_tuple_are_assigned_one_by_one():
    def rotate(m):
        out = m.copy()
        out[:] = out[1], out[0], out[0] * 2
        return out

    compare(rotate, "(m,n)->(m,n)", vectorize(rotate, signature="(m,n)->(m,n)"))


def test_an_expression_that_no_write_can_change_takes_no_memory():
    source = "def f(x):\n out = x.copy()\n out[0] = np.sum(out * 2 + x)\n out[1] = 0\n return out"
    kinds = [ArrayType(f64, 1, shared=False)]
    assert len(translate(parse_source(source), kinds, output_dims=["n"]).buffers) == 1


def test_a_list_is_one_array_where_the_signature_says_so():
    ends = from_source("lambda x: [x[0], x[-1]]", signature="(n)->(m)")
    assert ends(np.arange(6).reshape(2, 3)).tolist() == [[0, 2], [3, 5]]


def test_a_long_float32_sum_stays_accurate():
    total = from_source("lambda x: x.sum()", signature="(n)->()")(np.full(10**6, 0.1, "float32"))
    assert total == pytest.approx(1e5, rel=1e-6)


def test_empty_and_mismatched_cores():
    assert from_source("lambda x: x.sum()", signature="(n)->()")(np.ones((2, 0))).tolist() == [0, 0]
    with pytest.raises(ValueError, match="empty"):
        from_source("lambda x: x.max()", signature="(n)->()")(np.ones((2, 0)))
    dot = from_source("lambda a, b: np.sum(a * b)", signature="(n),(m)->()")
    assert dot(np.ones(3), np.ones(1)) == dot(np.ones(1), np.ones(3)) == 3
    with pytest.raises(ValueError, match="broadcast"):
        dot(np.ones(3), np.ones(2))
    uneven = from_source("lambda x: x if x[0] else x[1:]", signature="(n)->(m)")
    with pytest.raises(ValueError, match="size of a result"):
        uneven(np.eye(3))
