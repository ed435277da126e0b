"""Generated functions of rows give Python's answers, whichever way a threshold sends them.

`pytest --hypothesis-profile=long` runs many more of them.
"""

import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from array_programs import array_programs
from gpu_vectorize import from_source, numba_compat
from gpu_vectorize._python.syntax.text import parse_source
from long_runs import long_cases
from row_programs import row_programs
from row_schedules import LAYOUTS, Schedules

DISTINCT = 5  # Python computes this many rows, and a call has them in a random order

# The rows of a call and their length, on each side of each threshold. Two sizes for the rows mean
# that each row of `a` meets each of `b`, as for pairwise distances.
SHAPES = {
    "small calls": [((1,), 4), ((7,), 5), ((8,), 9)],
    "lanes": [((7,), 330), ((9,), 330), ((33,), 47), ((700,), 4), ((4100,), 17)],
    "tensor programs": [((15,), 700), ((17,), 48), ((300,), 49), ((40,), 1100)],
    "pairs": [((3, 9), 6), ((20, 17), 50), ((18, 33), 250)],
    "long rows": [((2,), 17_000), ((33,), 9000)],
}


def with_signatures(source, dtype):
    """The program as a function that returns its results, and as a gufunc that fills them."""
    function = from_source(source, signature="(n),(n),(),(m)->(n),()")
    target = parse_source(
        "def g(a, b, k, t, row, number):\n row[:], number[0] = f(a, b, k, t)", {"f": function}
    ).target
    types = f"void({dtype}[:], {dtype}[:], {dtype}, {dtype}[:], {dtype}[:], {dtype}[:])"
    return function, numba_compat.guvectorize([types], "(n),(n),(),(m)->(n),()")(target)


def check(function, python, rows, length, dtype, layout, random):
    """Call it twice, since a repeated call takes a shortcut, and then into an `out`."""
    few = DISTINCT if length < 100 else 2
    a, b = random.integers(0, 9, (2, few, length)).astype(dtype)
    is_k_shared = random.integers(2)
    k = np.resize(random.integers(0, 6, 1 if is_k_shared else few), few).astype(dtype)
    t = random.integers(0, 9, random.choice([7, 300])).astype(dtype)
    i = random.integers(0, few, rows[0]).reshape(-1, *[1] * (len(rows) - 1))
    j = random.integers(0, few, rows[1]) if rows[1:] else i
    pairs = set(zip(*map(np.ravel, np.broadcast_arrays(i, j)), strict=True))
    row, number = np.zeros((few, few, length), dtype), np.zeros((few, few), dtype)
    with np.errstate(all="ignore"):
        for p, q in pairs:
            row[p, q], number[p, q] = python(a[p], b[q], k[p], t)

    arguments = LAYOUTS[layout](a[i]), LAYOUTS[layout](b[j]), k[0] if is_k_shared else k[i], t
    outs = LAYOUTS[layout](np.zeros_like(row[i, j])), np.zeros_like(number[i, j])
    for out in None, None, outs:
        found = function(*arguments, out=out)
        assert_array_equal(found[0], row[i, j], strict=True)
        assert_array_equal(found[1], number[i, j], strict=True)


pytestmark = pytest.mark.usefixtures("several_threads")


def python_of(source):
    note(source)
    exec(source, scope := {"np": np})
    return scope["f"]


DTYPES = st.sampled_from(["float32", "int64", "float64", "uint8", "int16"])


@settings(max_examples=settings.default.max_examples // 8)
@given(row_programs(), DTYPES, st.booleans(), st.integers(0, 2**16))
def test_a_program_on_both_sides_of_the_thresholds(source, dtype, is_gufunc, seed):
    python, random = python_of(source), np.random.default_rng(seed)
    function = with_signatures(source, dtype)[is_gufunc]
    for group, shapes in SHAPES.items():
        # Python takes too long on a long row if it evaluates an array for each element.
        if group != "long rows" or "for" not in source:
            rows, length = shapes[random.integers(len(shapes))]
            layout = random.choice([*LAYOUTS])
            note(f"{rows=} {length=} {layout=}")
            check(function, python, rows, length, dtype, layout, random)


@pytest.mark.parametrize("ways", ["scalar lanes tensor", *long_cases("loops")])
@settings(max_examples=settings.default.max_examples // 5)
@given(row_programs(), DTYPES, st.booleans(), st.integers(0, 2**16))
def test_a_program_in_each_way(ways, source, dtype, is_gufunc, seed):
    python, random = python_of(source), np.random.default_rng(seed)
    for way in ways.split():
        rows, layout = [(19,), (3, 11)][random.integers(2)], random.choice([*LAYOUTS])
        note(f"{way=} {rows=} {layout=}")
        with pytest.MonkeyPatch.context() as monkeypatch:
            Schedules(monkeypatch).force(way)
            function = with_signatures(source, dtype)[is_gufunc]
            check(function, python, rows, random.integers(4, 20), dtype, layout, random)


def test_the_shapes_lie_on_both_sides_of_the_thresholds(monkeypatch):
    source = "def f(a, b, k, t): return a + b[::-1] + t[1], (a * b).max() + k"
    exec(source, scope := {})
    schedules, random, ways = Schedules(monkeypatch), np.random.default_rng(0), {}
    for group, shapes in SHAPES.items():
        function, schedules.taken = with_signatures(source, "float32")[0], set()
        for rows, length in shapes:
            check(function, scope["f"], rows, length, "float32", "rows", random)
        ways[group] = schedules.taken
    assert ways["small calls"] == {"scalar"}
    assert ways["lanes"] >= {"loops", "lanes"}
    assert ways["tensor programs"] >= {"tensor"} and ways["pairs"] >= {"lanes", "tensor"}
    assert ways["long rows"] >= {"tensor"}


@settings(max_examples=settings.default.max_examples // 6)
@given(
    array_programs("i"), st.integers(0, 3), st.sampled_from([*LAYOUTS]), st.sampled_from([4, 10])
)
def test_a_program_of_views_and_writes_in_each_way(source, k, layout, length):
    """`k` is compiled in, so that most indices are the same in every row."""
    python, x = python_of(source), np.arange(19 * length).reshape(19, -1) * 7 % 11 - 5
    with np.errstate(all="ignore"):
        expected = [*zip(*(python(row, k) for row in x.copy()), strict=True)]
    for way in ("lanes", "tensor"):
        with pytest.MonkeyPatch.context() as monkeypatch:
            Schedules(monkeypatch).force(way)
            text = f"{source}\ndef g(x): return f(x, {k})\n"
            found = from_source(text, signature="(n)->(n),(n),(2,n),()")(LAYOUTS[layout](x))
        for output, rows in zip(found, expected, strict=True):
            assert_array_equal(output, rows)
