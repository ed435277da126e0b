"""Symbolic sizes against Python's ints."""

import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_vectorize._tensor.ir import sizes
from gpu_vectorize._tensor.ir.sizes import SizeClass
from gpu_vectorize._tensor.ir.templates import membership, template
from gpu_vectorize._tensor.ir.tensor import sliced

# Each step takes two earlier sizes and a small number.
STEPS = [
    lambda a, b, k: a + b,
    lambda a, b, k: a - b,
    lambda a, b, k: a * b,
    lambda a, b, k: k - a,
    lambda a, b, k: a * k + 1,
    lambda a, b, k: a // (k or 7),
    lambda a, b, k: a % (k or 7),
    lambda a, b, k: a // b if b else a,
    lambda a, b, k: a * b // b if b else a,
    lambda a, b, k: sizes.ceildiv(a, abs(k) + 1),
    lambda a, b, k: sizes.minimum(a, b),
    lambda a, b, k: sizes.maximum(a, b, k),
    lambda a, b, k: min(a, b),
    lambda a, b, k: abs(a),
    lambda a, b, k: a if a == b else k,
    lambda a, b, k: a if a >= k + 0.5 else b,
    lambda a, b, k: len(range(a)) if 0 <= a < 9 else a,
    lambda a, b, k: sum(sliced(abs(a), b, None if k < 0 else k, k or 1)),
    lambda a, b, k: operator.add(*(lambda q, r: (q * b, r))(*sizes.divide(a, b))) if b else a,
]
numbers = st.tuples(*[st.integers(0, 12) | st.integers(0, 600)] * 3)
steps = st.tuples(st.sampled_from(STEPS), st.integers(1, 4), st.integers(1, 9), st.integers(-4, 6))


def run(program, inputs):
    values = list(inputs)
    for step, a, b, k in program:
        values.append(step(values[-a % len(values)], values[-b % len(values)], k))
    return values


@settings(max_examples=settings().max_examples * 10)
@given(st.lists(steps, max_size=7), numbers, st.lists(numbers, min_size=8, max_size=8))
def test_a_trace_is_right_for_all_numbers_that_meet_its_guards(program, hints, others):
    traced = SizeClass(hints, ["n", "n", None])
    run(program, traced.inputs)
    results = run(program, traced.inputs)  # now with what the first run has found to be equal
    admits, fill = membership(traced.guards), template(results)
    assert admits(hints)
    for each in filter(admits, [hints, *others]):
        assert fill(each) == run(program, each)
        for size, value in zip(results, fill(each), strict=True):
            assert (sizes.lower_bound(size) or value) <= value


def test_what_holds_for_the_whole_class_needs_no_guard():
    traced = SizeClass([7, 30], ["b", "n"])
    (b, n), before = traced.inputs, dict(traced.guards)
    assert repr(b * n * 384 // (n * 32)) == "12*b"
    assert b * n > n > 1
    assert sizes.same(-(-n // 2), (n - 1) // 2 + 1)
    assert not sizes.same(n, 30) and not sizes.generally_at_most(n, 100)
    assert traced.guards == before


def test_a_size_that_follows_from_others_loses_its_symbol():
    traced = SizeClass([5, 9, 4], ["past", "total", "new"])
    past, total, new = traced.inputs
    assert past + new == total
    assert list(map(repr, traced.inputs)) == ["past", "past + new", "new"]


@pytest.mark.parametrize("read", [int, float, range, lambda n: [0, 1, 2, 3][n]])
def test_reading_a_size_as_a_number_fixes_it(read):
    traced = SizeClass([3])
    read(*traced.inputs)
    assert [n for n in range(9) if membership(traced.guards)([n])] == [3]
