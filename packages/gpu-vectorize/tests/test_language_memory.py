"""Lists, named tuples, recursion, and arrays whose size or identity only the run decides.

Python itself is the oracle.
"""

import collections
import math
import typing

import numpy as np
import pytest

from gpu_vectorize import CompileError, from_source, vectorize

X = np.random.default_rng(0).integers(-9, 9, (10, 5)).astype("f8")
K = np.arange(10) % 5


def assert_agrees(body, signature="(n),()->()"):
    source = "def f(x, k):\n" + "".join(f" {line}\n" for line in body.strip("\n").splitlines())
    exec(source, scope := {"np": np, "math": math})
    expected = np.array([*map(scope["f"], X, K.tolist())])
    np.testing.assert_array_equal(from_source(source, signature=signature)(X, K), expected)


@pytest.mark.parametrize(
    "body",
    [
        "w = [0] * 5\nw[k] = x[0] / 2\nalias = w\nalias[-1] += 1\nreturn sum(w)",
        "w = [1.5] * (k * 9)\nreturn len(w) + sum(w[k:])",
        "w = []\nfor i in range(k * 20):\n w.append(i * x[0])\nreturn np.sum(w) if w else -1",
        "w = [v for v in x if v > 0] + [k]\nw += [1, 2]\nreturn w[len(w) // 2]",
        "w = list(x)\nw.insert(k, 7)\nw.reverse()\nw.extend(w)\nreturn w.pop(k) - w.pop() + w[k]",
        "w = sorted(x, reverse=True)\nw.remove(x[0])\nreturn w.count(x[1]) + w.index(w[k - 1])",
        "m = [[0] * 5 for _ in range(2)]\nm[k % 2][k] = x[0]\nreturn m[0][k] - m[1][k] * 2",
        "w = [1, 2] if k else [3]\nw[0] = x[1]\nreturn sum(w)",
        "def bump(w):\n w[1] += k\nw = [0, 0]\nbump(w)\nbump(w)\nreturn w[1]",
        "a, b = [0] * 2, [1] * 2\nfor v in x[:k]:\n b[0] = a[0] + v\n a, b = b, a\nreturn sum(a)",
    ],
)
def test_lists(body):
    assert_agrees(body)


def test_the_items_of_a_list_stay_weak():
    def scaled(x):
        w = [0.0] * 2
        w[1] = 3.0
        return w[1] * x

    assert vectorize(scaled)(np.float32([2])).dtype == "f4"


@pytest.mark.parametrize(
    "body",
    [
        "a, b = x * 1, x * 0\nfor _ in range(k):\n b[:] = 2 * a[::-1]\n a, b = b, a\nreturn a - b",
        "a, b = x.copy(), x.copy()\nc = a\nfor _ in range(k):\n a += 1\n a, b = b, a\nreturn c",
        "y = x\nfor i in range(k):\n y = y[::-1] * 2 + i\nreturn y",
        "y = np.arange(5)\nwhile y.sum() < 20 * k:\n y = y * 1.5\n y[0] += 1\nreturn y",
        "a, b = x, x\nfor i in range(k):\n a, b = b, a + b\n if a[0] > 5: break\nreturn a",
        "z = None\nfor i in range(5):\n y = x * i\n if z is None or i == k: z = y\nreturn z",
        "y = x[:0]\nfor v in x:\n for _ in range(k + 1):\n  y = np.append(y, v)\nreturn y[-5:]",
        "y = x\nwhile len(y) > k + 1:\n y = y[1:]\nreturn x * y[0]",
    ],
)
def test_arrays_that_pass_from_turn_to_turn(body):
    assert_agrees(body, "(n),()->(n)")


@pytest.mark.parametrize(
    "loop",
    [
        "a = b = x * 1\nfor _ in range(k):\n a[0] += 1\n s = b[0]\n a = b = b + 1",
        "a = b = x * 1\nfor i in range(k):\n a[0] += b[0]\n b = a[i:]",
    ],
)
def test_a_copy_never_stands_in_for_an_alias_that_is_written(loop):
    with pytest.raises(CompileError, match="copy"):
        assert_agrees(f"{loop}\nreturn b[0]")


def test_scratch_sized_by_an_argument_grows_to_fit():
    @vectorize
    def triangle(n):
        return np.tril(np.ones((n, n))).sum() + np.ones(3 * n).sum()

    for n in (np.array([3, 0, 1]), np.array([2, 70, 1]), 33):
        assert np.array_equal(triangle(n), n * (n + 1) // 2 + 3 * n)


def test_a_launch_that_outgrows_its_scratch_leaves_no_trace_in_out():
    n = np.arange(100.0)
    vectorize(lambda n: np.ones(int(n)).sum() + 1)(n, out=n)
    assert n.tolist() == [*range(1, 101)]


def test_scratch_grows_for_tensors_too():
    torch = pytest.importorskip("torch")
    assert vectorize(lambda n: np.ones(n).sum())(torch.tensor([2, 50])).tolist() == [2, 50]


def test_a_result_sized_by_a_python_int():
    powers = vectorize(lambda x, count: x ** np.arange(count), signature="(),()->(m)")
    assert powers([2, 3], 3).tolist() == [[1, 2, 4], [1, 3, 9]]
    assert powers(2, 4).tolist() == [1, 2, 4, 8]
    with pytest.raises(CompileError, match="size of a result"):
        powers(2, [3, 3])


def test_a_result_must_have_the_size_that_the_signature_names():
    with pytest.raises(ValueError, match="signature"):
        vectorize(lambda x: x[x > 0], signature="(n)->(n)")([1, -1])


Root = collections.namedtuple("Root", "value steps", defaults=[0])


class Interval(typing.NamedTuple):
    low: float
    high: float

    def middle(self):
        return (self.low + self.high) / 2


def test_named_tuples_pass_through_branches_loops_and_calls():
    def root(x):
        span, found = Interval(0.0, high=x + 1), Root(x)
        while span.high - span.low > 1e-3:
            middle = span.middle()
            span = span._replace(low=middle) if middle**2 < x else Interval(span.low, middle)
            found = Root(middle, found.steps + 1)
        return found

    x = np.array([0.5, 2, 90])
    assert [*zip(*vectorize(root)(x), strict=True)] == [*map(root, x)]


def test_the_class_of_a_value():
    f = vectorize(lambda x, y: (type(x)(2.5), type(y)(2.5), isinstance(x, int | np.integer)))
    assert [repr(each) for each in f(np.int8(1), 1.0)] == [
        "np.int8(2)",
        "np.float64(2.5)",
        "np.True_",
    ]


@vectorize
def tail(x):
    return 1 - tail(-x) if x < 0 else 0.5 * math.exp(-x)


def factorial(n):
    if n < 2:
        return 1
    return n * factorial(n - 1)


def test_bounded_recursion():
    np.testing.assert_allclose(tail([-1.0, 1.0]), [1 - 0.5 / math.e, 0.5 / math.e])
    assert vectorize(factorial)(np.arange(10)).tolist() == [*map(math.factorial, range(10))]
    assert vectorize(lambda x: x * factorial(20))(1) == math.factorial(20)
    with pytest.raises(RecursionError, match="`factorial` can call itself only 8 deep"):
        vectorize(factorial)(np.arange(11))
