"""Functions of rows give Python's answers as scalar code, in lanes, and as tensor programs."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fake_cupy
from gpu_vectorize import from_source, get_num_threads, numba_compat, set_num_threads, vectorize
from gpu_vectorize._targets.cpu import PROCESSORS, Cpu
from gpu_vectorize._vectorize.calls.libraries import NUMPY
from row_schedules import LAYOUTS, Schedules

RANDOM = np.random.default_rng(0)


@pytest.fixture
def schedules(monkeypatch):
    return Schedules(monkeypatch)


@pytest.fixture(params=["host", "x86-64-v3", "x86-64-v2"])
def processor(request, monkeypatch):
    if request.param != "host":
        if not Cpu().processor.has("avx2"):
            pytest.skip("needs AVX2")
        monkeypatch.setattr(NUMPY, "target", Cpu(PROCESSORS[request.param]))


def softmax(a):
    e = np.exp(a - a.max())
    return e / e.sum()


def standardised(a):
    return (a - a.mean()) / a.std() if a.std() > 0.25 else np.zeros_like(a)


def differences(a):
    out = np.empty_like(a)
    out[0] = 0
    for i in range(1, len(a)):
        out[i] = a[i] - a[i - 1]
    return out[::-1]


def windows(a):
    out = np.zeros_like(a)
    for i in range(len(a) - 4):
        out[i + 2] = a[i : i + 5].mean()
    return out


def counts(a):
    above = 0
    for i, x in enumerate(a):
        if x > 0.5:
            above += i
    return a * above + (a > 0.97).any() + (a > 0.01).all() + a @ a


def table_of_products(a):
    products = np.outer(a, a[:3])
    for row in products:
        row /= row.sum()
    return products.max(axis=1) + products.sum()


def smoothed(a):
    out, level = np.empty_like(a), a[0]
    for i in range(len(a)):
        level += (a[i] - level) / 4
        out[i] = level
    return out


def tridiagonal(a):
    carry, out = np.empty_like(a), a.copy()
    carry[0] = 0.25
    for i in range(1, len(a)):
        carry[i] = 1 / (4 - carry[i - 1])
        out[i] = (a[i] - out[i - 1]) * carry[i]
    for i in range(len(a) - 2, -1, -1):
        out[i] -= carry[i] * out[i + 1]
    return out


def ragged(a):
    out = -a
    for i in range(len(a)):
        if a[i] > 0.98:
            break
        if a[i] > 0.3:
            out[i] = a[int(a[i] * len(a))]
    return out


def histogram(a):
    out = np.zeros_like(a)
    for x in a:
        out[int(x * len(a))] += 1
    return out


EXPRESSIONS = [softmax, standardised, differences, windows, counts, table_of_products]
LOOPS = [smoothed, tridiagonal, ragged]


def by_python(function, x):
    return np.apply_along_axis(function, -1, x)


@pytest.mark.parametrize("function", EXPRESSIONS)
def test_expressions_become_tensor_programs(function, schedules):
    schedules.force("tensor")
    f, x = vectorize(function, signature="(n)->(n)"), RANDOM.random((2, 19, 45), "f4")
    for arrange in LAYOUTS["rows"], LAYOUTS["columns"], LAYOUTS["reversed"]:
        assert_allclose(f(arrange(x)), by_python(function, x), rtol=2e-6, atol=2e-6)
    assert schedules.taken == {"tensor"}


@pytest.mark.parametrize("function", LOOPS)
def test_loops_keep_their_order_in_lanes(function, schedules, processor):
    schedules.force("tensor")
    f, x = vectorize(function, signature="(n)->(n)"), RANDOM.random((2, 77, 21))
    for arrange in LAYOUTS.values():
        assert_array_equal(f(arrange(x)), by_python(function, x))
    assert schedules.taken == {"lanes"}


def test_a_store_that_depends_on_the_data_stays_scalar(schedules):
    schedules.force("tensor")
    x = RANDOM.random((40, 9))
    assert_array_equal(vectorize(histogram, signature="(n)->(n)")(x), by_python(histogram, x))
    assert schedules.taken == {"scalar"}


@pytest.mark.parametrize("fastmath", [False, True])
def test_a_users_float_sum_is_reordered_only_under_fastmath(fastmath, schedules):
    source = "def f(a):\n s = 0.0\n for x in a: s += x\n return s"
    x = RANDOM.random((16, 3000), "f4")
    got = from_source(source, signature="(n)->()", fastmath=fastmath)(x)
    assert_allclose(got, x.cumsum(1)[:, -1], rtol=1e-5 if fastmath else 0)
    assert schedules.taken == {"tensor" if fastmath else "lanes"}


def test_one_long_row_is_accurate_whatever_the_threads(schedules):
    f = from_source("lambda a: (a.mean(), a.sum(dtype=np.float64))", signature="(n)->(),()")
    x, before = RANDOM.random(1_000_003, "f4") + 1000, get_num_threads()
    results = []
    try:
        for count in 1, 3:
            set_num_threads(count)
            results.append(f(x))
    finally:
        set_num_threads(before)
    assert results[0] == results[1]
    assert results[0][0] == pytest.approx(x.mean(dtype="f8"), rel=2e-7)
    assert results[0][1] == pytest.approx(x.sum(dtype="f8"), rel=1e-14)
    assert schedules.taken == {"tensor"}


@pytest.mark.parametrize("way", ["scalar", "lanes", "tensor"])
def test_what_is_not_written_stays_in_out(way, schedules):
    schedules.force(way)
    source = "def f(a):\n out = np.empty_like(a)\n out[1:] = a[1:] * 2\n return out"
    f, x = from_source(source, signature="(n)->(n)"), RANDOM.random((37, 6))
    for order in "CF":
        whole = np.full((39, 6), 7.0, order=order)
        f(x, out=whole[1:-1])
        assert_array_equal(whole, np.pad(x[:, 1:] * 2, ((1, 1), (1, 0)), constant_values=7))


@pytest.mark.parametrize("way", ["lanes", "tensor"])
def test_only_a_real_row_can_raise(way, schedules):
    schedules.force(way)
    source = "def f(a):\n for x in a:\n  if not x: raise ValueError('zero')\n return a.sum()"
    f, x = from_source(source, signature="(n)->()"), np.ones((5, 21), "i4")
    assert f(x, axis=0).tolist() == f(x.T.copy()).tolist() == [5] * 21
    x[3, 20] = 0
    with pytest.raises(ValueError, match="zero"):
        f(x, axis=0)
    with pytest.raises(IndexError):
        from_source("lambda a: sum(a[i + 1] for i in range(len(a)))", signature="(n)->()")(x.T)


@pytest.mark.parametrize("way", ["scalar", "lanes"])
def test_scratch_belongs_to_a_thread(way, schedules):
    schedules.force(way)
    f, x = from_source("lambda x: (np.ones(500) * x).cumsum()[-1]"), np.arange(20_000.0)
    f(x[:100])
    tracemalloc.start()
    got, peak = f(x), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(got, x * 500)
    assert peak < 10 * x.nbytes
    assert schedules.taken == {way}


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "f4", "f8"])
def test_short_rows_and_channels(dtype, schedules):
    schedules.force("lanes")
    flip, choose = from_source("lambda p: p[::-1]", signature="(n)->(n)"), vectorize(np.where)
    for channels in {"u1": (2, 3, 4), "f4": (1, 3, 5, 8, 9, 17)}.get(dtype, (3, 11)):
        image = RANDOM.integers(0, 2 if dtype == "?" else 200, (3, 67, channels)).astype(dtype)
        assert_array_equal(flip(image), image[..., ::-1])
        for operands in (image[0, 0], image[..., :1].copy()), (image[..., ::-1], image.T.copy().T):
            assert_array_equal(choose(image % 2 > 0, *operands), np.where(image % 2, *operands))
        planes = image[..., 0] > 0, image[..., -1], image[..., 0]
        assert_array_equal(choose(*planes), np.where(*planes))
    assert schedules.taken == {"lanes"}


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8"])
def test_tables(dtype, processor):
    take = from_source("lambda i, t: t[i]", excluded=["t"])
    for size, step in (3, 1), (70, 1), (256 // np.dtype(dtype).itemsize, 1), (301, -2):
        table = RANDOM.integers(0, 250, size * 2 + 1).astype(dtype)[1:][::step][:size]
        index = RANDOM.integers(-size, size, 150, dtype="i2")
        assert_array_equal(take(index, table), table[index])
        assert_array_equal(vectorize(lambda i: table[i])(index), table[index])  # noqa: B023
    with pytest.raises(IndexError):
        take(index + 2 * size, table)


def test_a_tensor_program_makes_its_checks_in_order(schedules):
    schedules.force("tensor")
    source = "def f(a, k):\n s = (a * k).sum()\n if s < 0: raise ValueError('minus')\n return s"
    f, x = from_source(source, signature="(n),()->()"), np.ones((3, 50), "i2")
    assert f(x, 2).tolist() == [100] * 3
    x[2] = -1
    with pytest.raises(ValueError, match="minus"):
        f(x, 2)
    with pytest.raises(OverflowError):
        f(x, 2**20 + 2)
    assert schedules.taken == {"tensor"}


def test_short_float32_sums_in_lanes_are_as_accurate_as_numpys(schedules):
    schedules.force("lanes")
    x = RANDOM.random((500, 203), "f4")
    got, exact = from_source("lambda a: a.sum()", signature="(n)->()")(x), x.sum(1, dtype="f8")
    assert abs(got - exact).mean() <= abs(x.sum(1) - exact).mean()
    assert schedules.taken == {"lanes"}


def test_a_tensor_program_on_the_emulated_gpu(schedules):
    schedules.force("tensor")
    x = RANDOM.random((3, 70), "f4")
    with fake_cupy.installed() as cupy:
        got = vectorize(softmax, signature="(n)->(n)")(cupy.asarray(x)).get()
    assert_allclose(got, by_python(softmax, x), rtol=2e-6)
    assert schedules.taken == {"tensor"}


@pytest.mark.parametrize("way", ["scalar", "lanes", "tensor"])
def test_a_gufunc_fills_scalar_outputs(way, schedules):
    @numba_compat.guvectorize(["void(f8[:], f8[:], i2[:])"], "(n)->(),()")
    def totals(row, total, count):
        total[0] = row.sum()
        count[0] = 0
        count[0] += (row > 4).sum()

    schedules.force(way)
    x = RANDOM.integers(0, 9, (100, 10)).astype("f8")
    assert_array_equal(totals(x), [x.sum(1), (x > 4).sum(1)])
    assert schedules.taken == {way}


@pytest.mark.parametrize(("way", "dtype"), [("lanes", "f8"), ("lanes", "f2"), ("scalar", "c16")])
def test_an_out_of_another_type_keeps_what_is_not_written(way, dtype, schedules):
    @numba_compat.guvectorize(["void(f4[:], f4[:], f4[:])"], "(n)->(n),(n)")
    def mark(row, written, updated):
        for i in range(0, len(row), 2):
            written[i] = row[i]
            updated[i] += row[i]
            updated[i] -= row[i] / 2

    schedules.force(way)
    x, outs = RANDOM.random((30, 6), "f4"), RANDOM.random((2, 30, 6)).astype(dtype)
    expected, used = outs.copy(), x[:, ::2]
    expected[:, :, ::2] = used, outs[1, :, ::2].real.astype("f4") + used - used / 2
    mark(x, *outs)
    assert_array_equal(outs, expected)
    assert schedules.taken == {way}
