"""Loops over one large array give Python's answers once they are split, shared and vectorized.

`pytest --hypothesis-profile=long` runs many more generated ones.
"""

import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from gpu_vectorize import from_source, set_num_threads, vectorize
from loop_programs import loop_programs
from row_schedules import Schedules

RANDOM = np.random.default_rng(0)


pytestmark = pytest.mark.usefixtures("several_threads")


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except IndexError:
        return "IndexError"


@settings(max_examples=settings.default.max_examples // 25)
@given(loop_programs(), st.sampled_from(["int64", "float64", "int32"]), st.integers(0, 2**16))
def test_a_generated_nest(source, dtype, seed):
    note(source)
    exec(source, scope := {})
    random = np.random.default_rng(seed)
    with pytest.MonkeyPatch.context() as monkeypatch:
        (schedules := Schedules(monkeypatch)).force("loops")
        function = from_source(source, signature="(n,m),()->(n,m),()")
        for k in (1, 0, 2, -1, 6):
            a = random.integers(0, 9, (random.integers(5, 12), random.integers(5, 40))).astype(
                dtype
            )
            note(f"{k=} {a.shape=}")
            np.testing.assert_equal(outcome(function, a, k), outcome(scope["f"], a, k))
    assert schedules.taken == {"loops"}


def heat(start, steps):
    old, new, n = start.copy(), start.copy(), len(start)
    for _ in range(steps):
        for i in range(n):
            new[i] = (old[max(i - 1, 0)] + old[i] + old[(i + 1) % n]) / 3
        old, new = new, old
    return old


def test_a_stencil_with_swapped_buffers_is_split_and_shared():
    f, x = vectorize(heat, signature="(n),()->(n)"), RANDOM.random(100_003)
    expected = x
    for _ in range(3):
        expected = (np.append(expected[0], expected[:-1]) + expected + np.roll(expected, -1)) / 3
    assert_array_equal(f(x, 3), expected)
    plan, line = f.inspect(x, 3, stage="plan"), heat.__code__.co_firstlineno
    assert plan.startswith("heat runs as one row at a time")
    assert f"line {line + 2}: a loop runs in order" in plan
    assert f"line {line + 3}: a loop is shared among the threads" in plan
    assert f"line {line + 3}: a loop's interior is split from its edges" in plan


def test_a_shared_loop_raises_its_first_error_and_adds_alike_on_any_threads():
    source = """def f(a):
        total = 0.0
        for x in a:
            if x < 0: raise ValueError("negative")
            if x > 1: raise KeyError("large")
            total += x
        return total"""
    f, x = from_source(source, signature="(n)->()", fastmath=True), RANDOM.random(1_000_000)
    assert "shared among the threads" in f.inspect(x, stage="plan")
    together = f(x)
    set_num_threads(1)
    alone = f(x)
    set_num_threads(3)
    assert together == alone == pytest.approx(x.sum(), rel=1e-13)
    x[300_000], x[400_000:] = -1, 2
    with pytest.raises(ValueError, match="negative"):
        f(x)


def test_loops_that_end_early():
    source = """def f(a, level):
        out = a.copy()
        for i in range(1, len(out)):
            x, j = out[i], i - 1
            while j >= 0 and out[j] > x:
                out[j + 1] = out[j]
                j -= 1
            out[j + 1] = x
        for i in range(len(out)):
            if out[i] > level: return out, i
        return out, -1"""
    f, x = from_source(source, signature="(n),()->(n),()"), RANDOM.permutation(1001)
    assert "not optimized" not in f.inspect(x, 0, stage="plan")
    assert_array_equal(f(x, 0)[0], np.arange(1001))
    assert [f(x, level)[1] for level in (-1, 0, 1, 2, 3, 999, 1000)] == [0, 1, 2, 3, 4, 1000, -1]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-11), ("float32", 1e-3)])
def test_a_matmul_reaches_the_microkernel(dtype, tolerance):
    f = from_source("lambda a, b: (a @ b, a[0] @ b)", signature="(n,k),(k,m)->(n,m),(m)")
    for n, k, m in (131, 301, 277), (65, 4203, 70):
        a, b = (RANDOM.normal(size=shape).astype(dtype) for shape in [(n, k), (k, m)])
        for left, right in (a, np.asfortranarray(b)), (np.asfortranarray(a), b):
            assert "a matmul, by the microkernel" in f.inspect(left, right, stage="plan")
            for found, expected in zip(f(left, right), (a @ b, a[0] @ b), strict=True):
                assert_allclose(found, expected, atol=tolerance)


@pytest.mark.parametrize(
    ("body", "checks"),
    [
        ("for i in range(1, len(a) - 1): s += a[i - 1] * b[i + 1]", 0),
        ("for i in range(len(a)): s += a[min(i + 1, len(a) - 1)] if i > 0 else b[i]", 0),
        ("for i in range(len(a)): s += a[i + 1]", 1),
        ("j = len(a) - 2\n while j >= 0 and a[j] > 0: s += a[j + 1]; j -= 1", 0),
        ("j = len(a) - 1\n while j >= 0 and a[j] > 0: s += a[j + 1]; j -= 1", 1),
        ("j = len(a) - 1\n while j < 0 or a[j] > 0: s += b[j]; j -= 1", 2),
        ("j = 0\n for i in range(1, len(a)): j = i if a[i] > b[j] else j; s += j", 0),
        ("j = 2\n for i in range(1, len(a)): j = i if a[i] > b[j] else j; s += j", 1),
        ("j = 0\n for i in range(len(a)): j = i + 2 if a[i] > b[j] else j; s += j", 1),
    ],
)
def test_only_the_checks_that_the_bounds_prove_are_removed(body, checks):
    f = from_source(f"def f(a, b):\n s = 0.0\n {body}\n return s", signature="(n),(n)->()")
    assert f.inspect("f8", "f8").count("IndexError") == checks


@pytest.mark.parametrize(("reset", "is_checked"), [("1", False), ("2**63 - 3", True)])
def test_a_counter_that_is_reset_is_checked_only_if_it_can_overflow(reset, is_checked):
    source = f"""def f(a):
        best = run = 1
        for x in a:
            run = run + 1 if x else {reset}
            best = max(best, run)
        return best"""
    exec(source, scope := {})
    f, x = from_source(source, signature="(n)->()"), np.tile([True, True, False], 10_000)
    assert ("OverflowError" in f.inspect(x)) == is_checked
    assert f(x) == scope["f"](x)
    x[-4] = True
    if is_checked:
        with pytest.raises(OverflowError):
            f(x)


def test_remainders_keep_pythons_sign_where_it_is_not_proved():
    source = """def f(n):
        total = 0
        for i in range(-n, n):
            total += i % 7 + i // 10 + (i % -3 + i // -5 + 100 % i if i > 0 else 0)
        return total"""
    exec(source, scope := {})
    f = from_source(source)
    assert "not optimized" not in f.inspect(5000, stage="plan")
    assert f(5000) == scope["f"](5000)


def test_a_check_fails_only_on_the_side_that_is_taken():
    source = """def f(a):
        total = 0
        for item in a:
            x = int(item)
            total ^= x // 2 if x % 2 == 0 else 3 * x + 1
        return total"""
    exec(source, scope := {})
    f, x = from_source(source, signature="(n)->()"), RANDOM.integers(0, 99, 20_001)
    x[7] = 2**62
    assert "not optimized" not in f.inspect(x, stage="plan")
    assert f(x) == scope["f"](x)
    x[-1] = 2**62 + 1
    with pytest.raises(OverflowError):
        f(x)


def test_a_repeated_call_can_still_outgrow_its_scratch():
    f = from_source("lambda a: np.ones(a[0]).sum()", signature="(n)->()")
    assert [f(np.array([n])) for n in (3, 3, 500, 500, 7)] == [3, 3, 500, 500, 7]


def test_inspect_says_how_a_call_runs():
    f = from_source("lambda a: a.max()", signature="(n)->()")
    assert "runs as a tensor program" in f.inspect(np.ones((40, 9000)), stage="plan")
    assert "the call is small" in f.inspect(np.ones(3), stage="plan")
    with pytest.raises(TypeError, match="depends on its shapes"):
        f.inspect("float32", stage="plan")
