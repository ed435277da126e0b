"""Calls on NumPy arrays, against NumPy's own ufuncs."""

import copy
import inspect
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_array_equal

import gpu_vectorize
from gpu_vectorize import from_source, vectorize

K = 1
subtract = from_source("lambda a, b: a - b")
increment = from_source("lambda x: x + 1")
both = from_source("lambda a, b: (a + b, a < b)")
power = from_source("lambda x: 2 ** x")


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    assert_array_equal(actual, expected, strict=True)


def misaligned(array):
    moved = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


@st.composite
def laid_out(draw, shape):
    """Distinct numbers of this shape, with any order of axes, steps, alignment and byte order."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2, -1])) for _ in shape]
    sizes = [shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    base = np.arange(np.prod(sizes), dtype=draw(st.sampled_from(["=f8", "=f8", "=f8", ">f8"])))
    if draw(st.integers(0, 7)) == 7:
        base = misaligned(base)
    view = base.reshape(sizes)[..., *(slice(None, None, step) for step in steps)]
    return view.transpose(np.argsort(order))


SHAPES = hnp.mutually_broadcastable_shapes(num_shapes=3, min_side=0, max_side=4, max_dims=4)


def test_public_names():
    names = ["CompileError", "from_source", "get_num_threads", "set_num_threads", "vectorize"]
    assert sorted(gpu_vectorize.__all__) == names


@given(SHAPES, st.data())
def test_any_layouts_give_a_ufuncs_values_and_memory_order(shapes, data):
    a, b = (data.draw(laid_out(shape)) for shape in shapes.input_shapes[:2])
    expected = np.subtract(a, b)
    for actual in (subtract(a, b), subtract(a, b)):  # the second call takes the shortcut
        assert_same(actual, expected)
        if min(expected.shape, default=0) > 1:
            assert actual.strides == expected.strides


@given(SHAPES, st.data())
def test_out_and_where_in_any_layout(shapes, data):
    a, b = (data.draw(laid_out(shape)) for shape in shapes.input_shapes[:2])
    where = data.draw(st.just(True) | hnp.arrays(bool, shapes.input_shapes[2]))
    out = data.draw(laid_out(shapes.result_shape))
    expected = np.subtract(a, b, out=out.copy(), where=where)
    for _ in range(2):
        assert subtract(a, b, out=out, where=where) is out
        assert_array_equal(out, expected)


@given(st.lists(st.tuples(st.integers(0, 4), st.sampled_from([1, 2, -1])), min_size=3, max_size=3))
def test_overlap_reads_the_old_values(windows):
    actual, expected = np.arange(200.0) ** 2, np.arange(200.0) ** 2
    for function, base in ((subtract, actual), (np.subtract, expected)):
        a, b, out = (base[start:][::step][:90] for start, step in windows)
        function(a, b, out=out)
    assert_array_equal(actual, expected)


def test_overlap_with_a_transpose_after_a_call_that_looked_alike():
    add = from_source("lambda a, b: a + b")
    x = np.arange(10000).reshape(100, 100)
    add(x, x.copy().T, out=x.copy()[:])
    assert add(x, x.T, out=x).sum() == 99990000


def test_outputs_may_swap_the_inputs():
    a, b = np.arange(100.0), -np.arange(100.0)
    swap = from_source("lambda a, b: (b, a)")
    for sign in (-1, 1, -1):
        swap(a, b, out=(a, b))
        assert_array_equal([a, b], [sign * np.arange(100.0), -sign * np.arange(100.0)])


def test_empty_and_zero_dimensional():
    for _ in range(2):
        assert_same(increment(np.empty((5, 0), np.int8)), np.empty((5, 0), np.int8))
        assert_same(increment(np.array(2.0)), np.float64(3))
        assert_same(increment(2), np.int64(3))
        assert_same(increment(2.0, out=np.zeros(())), np.array(3.0))


@pytest.mark.parametrize(
    "b", [2, 2.5, True, 1j, np.float64(2), np.int8(2), np.array(2.0), [1, 2], (1.0, 2.0), range(2)]
)
def test_scalars_and_sequences_promote_as_in_numpy(b):
    for _ in range(2):
        assert_same(subtract(np.float32([1, 2]), b), np.subtract(np.float32([1, 2]), b))


def test_a_python_scalar_is_weak_and_is_not_compiled_in():
    scale = from_source("lambda x, h: x * (2.0 * h)")
    for h in (1.0, 3.0, 1.0):
        assert_same(scale(np.float32([1, 2]), h), np.float32([2 * h, 4 * h]))


def test_integers_beyond_int64():
    top = np.uint64([2**64 - 1])
    for b in (1, 2**63, 2**63 + 1, 1):
        assert_same(subtract(top, b), top - b)


def test_keywords_and_defaults():
    f = from_source("lambda x, y=10, *, self=1: (x - y) * self")
    x = np.arange(3)
    for _ in range(2):
        assert_same(f(x), x - 10)
        assert_same(f(y=x, x=2 * x), x)
        assert_same(f(x=x, y=2 * x), -x)
        assert_same(f(x, self=x), (x - 10) * x)
    with pytest.raises(TypeError, match="missing"):
        f(y=x)


def test_several_outputs():
    a, b, total = np.arange(3), np.ones(3), np.empty(3)
    for _ in range(2):
        assert_same(both(a, b)[1], a < b)
        result = both(a, b, out=(total, None))
        assert result[0] is total
        assert_same(result[1], a < b)
        assert from_source("lambda x: (x,)")(1) == (1,)


@pytest.mark.parametrize("to", ["i1", "f2", "f4", "c8", "c16"])
def test_out_of_another_dtype(to):
    a, where = np.arange(300), np.arange(300) % 3 == 0
    for options in ({}, {}, {"where": where}):
        expected = np.where(options.get("where", True), a - 7, 1).astype(to)
        assert_same(subtract(a, 7, out=np.ones(300, to), **options), expected)


def test_where_false_neither_fails_nor_loops():
    x = np.array([3, -2])
    assert_same(power(x, where=x > 0), np.array([8, 0]))
    endless = from_source("def f(x):\n    while x != 0:\n        x -= 1\n    return x")
    assert_same(endless(x * 0.5 + 0.5, where=[False, False], out=np.ones(2)), np.ones(2))
    assert_same(power(x, where=False), np.array([0, 0]))


X = np.ones(3)
READ_ONLY = np.frombuffer(bytes(24))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: power(np.array([3, -2])), ValueError, "negative"),
        (lambda: subtract(X, np.ones(2)), ValueError, r"broadcast.*\(3,\) \(2,\)"),
        (lambda: increment(X, out=np.ones(1)), ValueError, r"out has shape \(1,\)"),
        (lambda: increment(X, out=np.ones(3, int)), TypeError, "float64 to out's int64"),
        (lambda: increment(X, out=READ_ONLY), ValueError, "read-only"),
        (lambda: increment(X, out=np.ndarray(3, float, X, 0, 0)), ValueError, "share memory"),
        (lambda: increment(X, out=[0.0] * 3), TypeError, "not list"),
        (lambda: both(X, X, out=X.copy()), ValueError, "entry per output"),
        (lambda: both(X, X, out=(X.copy(),) * 2), ValueError, "share memory"),
        (lambda: increment(X, where=X), TypeError, "where must be boolean"),
        (lambda: increment(X, where=None), TypeError, "where must be boolean"),
        (lambda: increment(X.astype(object)), TypeError, "no dtype object"),
        (lambda: increment(np.array(["a"])), TypeError, "no dtype <U1"),
        (lambda: increment(np.datetime64("2020")), TypeError, "no dtype datetime64"),
        (lambda: from_source("lambda x, out: x")(X, out=X), TypeError, "by position"),
    ],
)
def test_bad_calls(call, error, message):
    increment(X, out=X.copy())
    for _ in range(2):
        with pytest.raises(error, match=message):
            call()


def test_a_changed_global_is_seen(monkeypatch):
    f, x = vectorize(lambda x: x + K), np.array([1])
    twin = copy.deepcopy(f)
    assert [f(x), f(x)] == [2, 2]
    monkeypatch.setitem(globals(), "K", 2)
    assert [f(x), f(x), twin(x)] == [3, 3, 3]
    monkeypatch.setitem(globals(), "K", 2.0)
    assert_same(f(x), np.array([3.0]))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_threads_and_then_fork():
    double, x = from_source("lambda x: x * 2"), np.arange(1e5)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: double(x).sum(), range(16))) == {9999900000}
    child = os.fork()
    if child == 0:
        try:
            os._exit(double(x).sum() != 9999900000 or double(np.int32([4])).item() != 8)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_no_floating_point_errors():
    divide = from_source("lambda a, b: 0.0 if b == 0 else a / b")
    with np.errstate(all="raise"):
        assert_same(divide(np.ones(64), np.zeros(64)), np.zeros(64))


def test_no_temporaries():
    a, out = np.ones((1 << 17, 2), np.float32), np.ones(1 << 17)
    where = out > 0

    def calls():
        subtract(a[:, 0], 1.0, out=out, where=where)
        subtract(a[:, 0], a[:, 1], out=a[:, 1])

    calls()
    tracemalloc.start()
    calls()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < a.nbytes / 20


def test_many_shapes_take_one_translation_and_bounded_memory():
    f = from_source("lambda x: x + 1")
    for size in range(1200):
        assert f(np.zeros((size, *[1] * (size % 3)))).sum() == size
    assert len(f._shortcuts) <= 512
    assert len(f._specializer._routines) == 1


def test_it_looks_like_the_function():
    @vectorize
    def halve(x, by=2):
        """Half of x."""
        return x / by

    assert (halve.__name__, halve.__doc__, halve.pyfunc(1)) == ("halve", "Half of x.", 0.5)
    assert list(inspect.signature(halve).parameters) == ["x", "by"]
    assert repr(halve) == "<vectorized halve(x, by=2)>"
    assert isinstance(halve, vectorize)


def test_methods_see_their_own_instance_as_it_is_now():
    class Line:
        def __init__(self, slope):
            self.slope = slope

        @vectorize
        def at(self, x):
            return self.slope * x

    first, second = Line(2), Line(3)
    assert (first.at([1]), second.at([1])) == (2, 3)
    first.slope = 5
    assert first.at([1]) == 5


def test_a_masked_array_passes_on_its_fill_value_and_hardness():
    x = np.ma.array([1.0, 2], mask=[0, 1], fill_value=-999, hard_mask=True)
    more, whole, flag = from_source("lambda x: (x + 1, np.int16(x), np.uint8(x))")(x)
    assert (more.filled().tolist(), whole.filled().tolist()) == ([2, -999], [1, -999])
    assert more.hardmask and flag.fill_value == np.ma.empty(0, "u1").fill_value
    assert from_source("lambda x: x / 2")(np.ma.array([1], mask=[1])).fill_value == 1e20


def test_masked_arrays_keep_their_mask_and_hide_what_is_under_it():
    x = np.ma.array([3, -2, 1], mask=[False, True, False])
    assert power(x).tolist() == [8, None, 2]
    assert subtract(x, [[1], [2]]).tolist() == [[2, None, 0], [1, None, -1]]
    assert power(np.ma.array(-1, mask=True)) is np.ma.masked
    out = np.ma.array([9, 9, 9], mask=[True, False, True])
    assert power(x, out=out, where=[True, True, False]) is out
    assert out.tolist() == [8, None, None]
    with pytest.raises(TypeError, match="out must be a masked array"):
        power(x, out=np.zeros(3, int))


def test_subclasses_wrap_the_result_unless_they_have_arithmetic_of_their_own():
    class Tagged(np.ndarray):
        pass

    class Quantity(np.ndarray):
        def __array_ufunc__(self, *args, **kwargs):
            return NotImplemented

    assert_same(increment(X.view(Tagged)), (X + 1).view(Tagged))
    with pytest.raises(TypeError, match="Quantity has arithmetic of its own"):
        increment(X.view(Quantity))
