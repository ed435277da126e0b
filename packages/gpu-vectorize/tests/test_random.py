"""Random draws have SciPy's distributions, and depend only on NumPy's seed and on the element."""

import pickle
import random

import numpy as np
import pytest
from numpy.random import normal
from numpy.testing import assert_allclose, assert_array_equal

import fake_cupy
from gpu_vectorize import (
    CompileError,
    from_source,
    get_num_threads,
    numba_compat,
    set_num_threads,
    vectorize,
)
from gpu_vectorize._python.syntax.text import parse_source
from long_runs import long_cases, long_only
from row_schedules import Schedules

stats = pytest.importorskip("scipy.stats")


@pytest.fixture(autouse=True)
def seed():
    before = np.random.get_state()
    np.random.seed(0)
    yield
    np.random.set_state(before)


def seeded(function, *arguments, **keywords):
    np.random.seed(1)
    return function(*arguments, **keywords)


def p_value(sample, distribution):
    """Of Kolmogorov and Smirnov's test. A whole number is spread evenly over its step."""
    levels = distribution.cdf(sample)
    if sample.dtype.kind == "i":
        steps = levels - distribution.cdf(sample - 1)
        levels -= steps * np.random.default_rng(0).random(sample.shape)
    return stats.kstest(levels.ravel(), "uniform").pvalue


@pytest.mark.parametrize(
    ("draw", "values", "distribution"),
    [
        ("np.random.uniform(-1, x)", [2.0], lambda x: stats.uniform(-1, x + 1)),
        ("np.random.normal(1, x)", [3.0], lambda x: stats.norm(1, x)),
        ("np.random.randint(-2, x)", [5, 3 << 50], lambda x: stats.randint(-2, x)),
        ("random.expovariate(x)", [4.0], lambda x: stats.expon(0, 1 / x)),
        ("np.random.gamma(x, 2)", [0.1, 1.0, 7.5, 1e6], lambda x: stats.gamma(x, 0, 2)),
        ("np.random.poisson(x)", [0.3, 9.9, 10.0, 77.0, 1e6], stats.poisson),
        *long_cases(
            ("np.random.rand() + random.random()", [0], lambda x: stats.triang(0.5, 0, 2)),
            ("np.random.randn(3).sum()", [0], lambda x: stats.norm(0, 3**0.5)),
            ("np.random.standard_normal((2, 2))[1, 0]", [0], lambda x: stats.norm()),
            ("np.random.normal([0, x])[1]", [5.0], stats.norm),
            ("np.random.exponential(x, 2)[1]", [3.0], lambda x: stats.expon(0, x)),
            ("np.random.standard_exponential()", [0], lambda x: stats.expon()),
            ("np.random.standard_gamma(x)", [2], stats.gamma),
            ("np.random.lognormal(0, x)", [0.5], stats.lognorm),
            ("np.random.randint(x, size=2, dtype=np.int8)[0]", [99], lambda x: stats.randint(0, x)),
            ("np.random.poisson(x, 2).sum()", [6], lambda x: stats.poisson(2 * x)),
            ("random.randint(1, x)", [6], lambda x: stats.randint(1, x + 1)),
            ("random.randrange(0, x, 3) // 3", [20], lambda x: stats.randint(0, 7)),
            ("random.gauss(x, 2)", [1], lambda x: stats.norm(x, 2)),
            ("random.gammavariate(x, 2)", [3], lambda x: stats.gamma(x, 0, 2)),
            ("random.uniform(x, 0)", [3], lambda x: stats.uniform(0, x)),
            ("sum([random.gauss() for _ in range(x)])", [4], lambda x: stats.norm(0, 2)),
        ),
    ],
)
def test_a_distribution(draw, values, distribution):
    f = from_source(f"import random\nlambda x: {draw}")
    for x in values:
        assert p_value(f(np.full(40_000, x)), distribution(x)) > 1e-3


def walk(scale):
    """It draws in a branch, in a loop and in the loop's test."""
    steps, total = np.random.normal(0, scale, 3), 0.0
    while random.random() < 0.5:
        total += normal() if total > 0 else 1
    return total + steps.sum() - steps[1]


def test_draws_depend_only_on_the_seed_and_the_element(monkeypatch):
    f, x, before = vectorize(walk), np.ones((60, 500)), get_num_threads()
    expected = seeded(f, x)
    assert len(np.unique([expected, f(x)])) == 2 * x.size
    assert_array_equal(seeded(f, x.T.copy().T), expected)
    assert_array_equal(seeded(f, 1.0, out=np.empty_like(x)), expected)
    assert_array_equal(seeded(f, x, where=expected > 0), np.maximum(expected, 0))
    try:
        set_num_threads(3)
        assert_array_equal(seeded(f, x), expected)
    finally:
        set_num_threads(before)
    (schedules := Schedules(monkeypatch)).force("loops")
    assert_array_equal(seeded(pickle.loads(pickle.dumps(f)), x), expected)
    assert schedules.taken == {"loops"}


@pytest.mark.parametrize("function", [lambda x: x * normal(), *long_cases(walk)])
def test_the_emulated_gpu_has_the_same_draws(function):
    f, x = vectorize(function), np.ones((5, 9))
    with fake_cupy.installed() as cupy:
        assert_allclose(seeded(f, cupy.asarray(x)).get(), seeded(f, x), atol=1e-13)


def test_draws_are_independent():
    source = """def f(x):
        count, first = 0, np.random.random()
        while np.random.random() < 0.75: count += 1
        return first, np.random.random(), count"""
    first, second, count = from_source(source)(np.ones(100_000))
    assert p_value(count, stats.geom(0.25, -1)) > 1e-3
    columns = [first[1:], first[:-1], second[1:], second[:-1], count[1:]]
    assert abs(np.corrcoef(columns) - np.eye(5)).max() < 0.015


def test_a_draw_is_a_python_number_except_to_numba():
    x = np.ones(3, "f4")
    assert vectorize(lambda x: x * random.random())(x).dtype == "f4"
    assert numba_compat.vectorize(lambda x: x * np.random.rand())(x).dtype == "f8"


def test_an_array_of_draws_keeps_its_values():
    noisy = numba_compat.vectorize(lambda x: x + np.random.rand())

    @vectorize(signature="(n)->(n),(n)")
    def twice(row):
        drawn = noisy(row)
        return drawn, drawn + 0

    first, second = twice(np.zeros(9))
    assert_array_equal(first, second)
    assert len(set(first)) == 9


def test_a_seed_inside_the_function():
    found = from_source("def f(n):\n np.random.seed(n)\n return np.random.rand()")([1, 2, 1])
    assert found[0] == found[2] != found[1]


def test_dask_chunks_have_streams_of_their_own():
    da = pytest.importorskip("dask.array")
    f, ones = vectorize(lambda x, y: x * normal()), da.ones((8, 6), chunks=(2, 3))
    first, second = seeded(f, ones, np.ones(6)), f(ones, 1.0)
    values = first.compute()
    assert len(np.unique([values, second.compute()])) == 96
    assert_array_equal(first.compute(scheduler="synchronous"), values)
    assert_array_equal(seeded(f, ones, np.ones(6)).compute(), values)
    assert len(np.unique(f(ones[ones > 0], 1.0).compute())) == 48
    rows = from_source("lambda a: a * np.random.rand(len(a))", signature="(n)->(n)")
    assert len(np.unique(rows(ones).compute())) == 48


@long_only
def test_a_gradient_replays_the_draws():
    torch = pytest.importorskip("torch")
    f, x = vectorize(lambda x: x * normal()), torch.ones(3, 4, dtype=torch.float64)
    (y := f(x.requires_grad_())).sum().backward()
    assert torch.equal(x.grad, y)
    slopes, y = torch.func.jacrev(lambda x: (f(x),) * 2, has_aux=True)(x[0])
    assert torch.equal(slopes, y.diag())
    assert len(torch.func.vmap(f, randomness="different")(x).unique()) == 12
    with pytest.raises(RuntimeError, match="randomness="):
        torch.func.vmap(f)(x)
    with pytest.raises(NotImplementedError, match="a graph cannot hold it"):
        f(x.to("meta"))


@pytest.mark.parametrize(
    ("draw", "error"),
    [
        ("np.random.normal(0, x)", ValueError),
        ("np.random.randint(x)", ValueError),
        ("np.random.default_rng(x).normal()", CompileError),
        ("rng.normal()", CompileError),
        ("noise(np.ones(3)).sum()", CompileError),
        *long_cases(
            ("np.random.poisson(x * np.nan)", ValueError),
            ("np.random.gamma(x)", ValueError),
            ("np.random.uniform(x, np.inf)", OverflowError),
            ("np.random.randint(x, 300, dtype=np.int8)", ValueError),
            ("np.random.randint(x * 0.5, 3)", TypeError),
        ),
    ],
)
def test_a_bad_draw_raises(draw, error):
    scope = {"rng": np.random.default_rng(0), "noise": vectorize(lambda x: x + normal())}
    with pytest.raises(error) as raised:
        vectorize(parse_source(f"lambda x: {draw}", scope))(-1)
    assert isinstance(raised.value, CompileError) == (error is CompileError)


@long_only
def test_a_gamma_draw_ends_for_any_shape():
    found = from_source("lambda k: np.random.gamma(k)")([0, np.inf, np.nan, 1e-300])
    assert_array_equal(found, [0, np.inf, np.nan, 0])
