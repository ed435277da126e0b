"""Calls on CuPy arrays: on a stand-in that emulates two GPUs, and on a real one if there is one."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import fake_cupy
from gpu_vectorize import from_source

subtract = from_source("lambda a, b: a - b")
X = np.arange(120, dtype=np.float32).reshape(4, 5, 6)


@pytest.fixture
def emulated():
    with fake_cupy.installed() as module:
        yield module


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.cuda(stand_in=True))])
def cupy(request):
    if request.param == "real":
        return pytest.importorskip("cupy")
    return request.getfixturevalue("emulated")


def test_device_arrays_in_and_out(cupy):
    x = cupy.asarray(X)
    result = subtract(x.transpose(2, 0, 1), x[0, :, 0])
    expected = X.transpose(2, 0, 1) - X[0, :, 0]
    assert isinstance(result, cupy.ndarray)
    assert result.strides == expected.strides
    assert_array_equal(result.get(), expected, strict=True)
    for scalar in (1.5, np.float32(1.5), np.array(1.5, np.float32)):
        assert_array_equal(subtract(x, scalar).get(), X - 1.5, strict=True)
    assert subtract(x[:0], 1.5).shape == (0, 5, 6)
    assert isinstance(subtract(x[0, 0, 0], 1.5), cupy.ndarray)


def test_bfloat16(cupy):
    host = X.astype(pytest.importorskip("ml_dtypes").bfloat16)
    for _ in range(2):
        result = subtract(cupy.asarray(host), cupy.asarray(host[0] / 7))
        assert_array_equal(result.get(), host - host[0] / 7, strict=True)


def test_out_with_overlap_and_where(cupy):
    x = cupy.asarray(X)
    assert subtract(x, x[::-1], out=x, where=cupy.asarray(X % 2 == 0)) is x
    assert_array_equal(x.get(), np.where(X % 2 == 0, X - X[::-1], X))


@settings(max_examples=settings().max_examples // 2)
@given(st.lists(st.tuples(st.integers(0, 40), st.sampled_from([1, 2, -1])), min_size=3, max_size=3))
def test_overlap_reads_the_old_values_after_a_call_that_looked_alike(cupy, windows):
    def cut(bases):
        pairs = zip(bases, windows, strict=True)
        return [base[start:][::step][:20] for base, (start, step) in pairs]

    expected = np.arange(80.0) ** 2
    *apart, actual = (cupy.asarray(expected) for _ in range(4))
    for bases in (apart, apart, [actual] * 3, [expected] * 3):
        a, b, out = cut(bases)
        (np.subtract if bases[0] is expected else subtract)(a, b, out=out)
    assert_array_equal(actual.get(), expected)


def test_a_repeated_call_skips_the_general_path(cupy, monkeypatch):
    f, x, out = from_source("lambda a, n: a - n"), cupy.asarray(X), cupy.asarray(X)
    for _ in range(2):
        f(x, 1), f(x, x, out=out)
    monkeypatch.setattr(f, "_bundle", None)
    assert_array_equal(f(x, 5).get(), X - 5)
    assert_array_equal(f(out, x, out=out).get(), -X)


def test_an_excluded_table_is_bounds_checked(cupy):
    take, table = from_source("lambda i, t: t[i]", excluded=["t"]), cupy.asarray([5, 6, 7])
    assert take(cupy.asarray([2, -3]), table).get().tolist() == [7, 5]
    with pytest.raises(IndexError):
        take(cupy.asarray([3]), table)


def test_host_and_device_arrays_do_not_mix(cupy):
    x = cupy.asarray(X)
    for b, options in [(X, {}), ([1.0], {}), (x, {"out": X}), (x, {"where": X > 0})]:
        with pytest.raises(TypeError, match="cannot mix arrays on cuda:0 and on the host"):
            subtract(x, b, **options)


def test_the_arrays_device_and_its_current_stream(emulated):
    with emulated.cuda.Device(1):
        x, stream = emulated.asarray(X), emulated.cuda.Stream()
        with stream:
            subtract(x, x), subtract(x, x)
    assert subtract(x, x).device.id == 1
    assert emulated.launches == [(1, stream.ptr), (1, stream.ptr), (1, 0)]
    with pytest.raises(TypeError, match="on cuda:1 and on cuda:0"):
        subtract(x, emulated.asarray(X))
