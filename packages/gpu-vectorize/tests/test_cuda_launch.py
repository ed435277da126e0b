"""Launching through CuPy, against a stand-in that is backed by the emulator."""

import sys

import numpy as np
import pytest

import fake_cupy
from cuda_emulator import Gpu
from gpu_vectorize import vectorize
from gpu_vectorize._ir import TYPES, i32
from gpu_vectorize._targets.cuda import cuda_target, cupy_device
from gpu_vectorize._tensor.ir.layout import Layout
from ir_kernels import build, layout_of, reduce, run


@pytest.fixture
def cupy():
    with fake_cupy.installed() as module:
        yield module


def decrement(b, x):
    b.check(x > 0, ValueError, "not positive")
    return x - 1


def bound(library, device, function, x):
    launch = (
        cuda_target(library, device).compile(build(function, i32)).bind(layout_of(x.shape, [x, x]))
    )
    return lambda: launch(x.data.ptr, x.data.ptr)


@pytest.mark.parametrize("function", [decrement, lambda b, x: x - 1])
def test_each_launch_uses_its_device_and_the_stream_that_is_current(cupy, function):
    with cupy.cuda.Device(1):
        x, stream = cupy.asarray(np.full(9, 5, np.int32)), cupy.cuda.Stream()
    launch = bound("cupy", 1, function, x)
    with cupy.cuda.Stream():  # a stream of the other device
        launch()
    assert cupy.cuda.Device().id == 0
    with cupy.cuda.Device(1), stream:
        launch()
    assert cupy.launches == [(1, 0), (1, stream.ptr)]
    np.testing.assert_array_equal(x.get(), 3)


@pytest.mark.parametrize("function", [decrement, lambda b, x: x - 1])
def test_a_launch_for_torch_uses_torchs_stream(cupy, monkeypatch, function):
    torch = pytest.importorskip("torch")
    streams = {0: 77}
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", streams.get, raising=False)
    launch = bound("torch", 0, function, cupy.asarray(np.full(9, 5, np.int32)))
    with cupy.cuda.Stream():
        launch()
        streams[0] = 0
        launch()
    assert cupy.launches == [(0, 77), (0, 0)]


@pytest.mark.parametrize("function", [decrement, lambda b, x: x - 1])
@pytest.mark.parametrize("in_use", [{1}, {0, 1}])
def test_a_launch_for_torch_makes_no_context_on_another_gpu(cupy, monkeypatch, function, in_use):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)
    monkeypatch.setattr(torch.cuda, "device", fake_cupy.torch_device)
    with cupy.cuda.Device(1):
        x = cupy.asarray(np.full(9, 5, np.int32))
    launch = bound("torch", 1, function, x)
    for _ in range(2):  # the first call also loads the code
        with cupy.cuda.Device(0):  # which is current in every new thread
            cupy.contexts.intersection_update(in_use)
            launch()
            assert cupy.contexts == in_use
    assert cupy.launches == [(1, 0), (1, 0)]
    np.testing.assert_array_equal(x.get(), 3)


def test_a_failure_is_raised_and_then_forgotten(cupy):
    x = cupy.asarray(np.arange(9, dtype=np.int32))
    launch = bound("cupy", 0, decrement, x)
    with pytest.raises(ValueError, match="not positive"):
        launch()
    x[...] = 1
    launch()
    np.testing.assert_array_equal(x.get(), 0)


def test_nothing_is_launched_for_no_elements(cupy):
    bound("cupy", 0, decrement, cupy.empty((3, 0), np.int32))()
    assert cupy.launches == []


@pytest.mark.parametrize("name", TYPES)
def test_scalars_have_the_sizes_that_the_ptx_declares(cupy, name):
    type_, out = TYPES[name], np.zeros(5, TYPES[name].dtype)
    launch = Gpu().compile(build(lambda b, x: x, type_)).bind(Layout((5,), (None, out.strides)))
    launch(type_.dtype.type(1), out)
    np.testing.assert_array_equal(out, 1)


def test_views_keep_their_layout_on_the_way_to_the_device(cupy):
    x = np.arange(1, 61, dtype=np.int32).reshape(6, 10)[::-2, 1:]
    np.testing.assert_array_equal(run(build(decrement, i32), x, target=Gpu()), x - 1)


def test_shapes_share_code_and_the_cache_holds_ptx(cupy):
    entries = []

    def cache(key, compile_):
        entries.append((key, compile_()))
        return entries[-1][1]

    program = cuda_target("cupy", 0).compile(build(lambda b, x: reduce("add", x), i32), cache)
    for shape in ((1, 4000), (7, 3600), (3, 4096)):
        x = cupy.asarray(np.ones(shape, np.int32))
        program.bind(Layout(shape, (x.strides,) * 2))(x.data.ptr, x.data.ptr)
        np.testing.assert_array_equal(x.get(), shape[1])
    ((key, ptx),) = entries
    assert "sm_90" in key
    assert b".target sm_90" in ptx


def test_ptx_is_compiled_again_when_the_compiler_changes(cupy, monkeypatch):
    keys, x = [], cupy.asarray(np.ones(9, np.int32))

    def cache(key, compile_):
        keys.append(key)
        return compile_()

    for version in ("old", "old", "new"):
        monkeypatch.setattr(cupy_device, "SOURCE_VERSION", version)
        cuda_target.cache_clear()
        program = cuda_target("cupy", 0).compile(build(lambda b, x: x - 1, i32), cache)
        program.bind(layout_of(x.shape, [x, x]))(x.data.ptr, x.data.ptr)
    assert keys[0] == keys[1] != keys[2]


def test_a_repeated_call_sees_new_values_addresses_and_globals(cupy):
    scale = 2

    @vectorize
    def f(x, y):
        return x * scale + y, x - y

    host = np.arange(40, dtype=np.float32).reshape(4, 10)
    x = cupy.asarray(host)
    for start, y, scale in ((0, 1, 2), (1, 5, 2), (2, 0.5, 2), (2, 1.5, 3)):
        total, difference = f(x[:, start : start + 8].T, y)
        expected = host[:, start : start + 8].T
        np.testing.assert_array_equal(total.get(), expected * scale + y, strict=True)
        np.testing.assert_array_equal(difference.get(), expected - y, strict=True)


def test_without_cupy_the_error_says_what_to_install(cupy, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match="pip install cupy-cuda13x"):
        cuda_target("cupy", 0)
    monkeypatch.undo()


def test_an_old_cupy_is_refused(cupy):
    cupy.__version__ = "13.6.0"
    with pytest.raises(ImportError, match=r"CuPy 13\.6\.0 is too old.*CuPy 14 or later"):
        vectorize(lambda x: x + 1)(cupy.asarray([1, 2]))
