"""Launching on the CPU: layouts, rows, threads and failures."""

import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_vectorize._ir import TYPES, ArrayType, f32, f64, i32, i64
from gpu_vectorize._targets.cpu import Cpu, get_num_threads, set_num_threads
from gpu_vectorize._tensor.ir.layout import CoreDims, Layout
from ir_kernels import build, layout_of, reduce, run

SIZES = st.sampled_from([1, 2, 3, 7, 31, 32, 33, 64, 70, 257, 1000, 5000])
SHAPES = st.lists(SIZES, max_size=4).filter(lambda shape: np.prod(shape) <= 400_000).map(tuple)
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")


@pytest.fixture
def restore_threads():
    before = get_num_threads()
    yield
    set_num_threads(before)


@st.composite
def views(draw, shape, dtype, broadcast=True):
    """A view of this shape with its axes permuted, stepped and reversed, and the array under it."""
    shape = [1 if broadcast and draw(st.integers(0, 3)) == 0 else size for size in shape]
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in shape]
    order = draw(st.permutations(range(len(shape))))
    whole = [shape[axis] * abs(steps[axis]) + draw(st.integers(0, 1)) for axis in order]
    base = np.random.default_rng(0).integers(1, 50, whole).astype(dtype)
    view = base.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)]
    return view[(*map(slice, shape), ...)], base


@functools.cache
def copy_and_add(name):
    def function(b, x, y):
        return [x, (b.op("real", x) if x.type.kind == "complex" else x).cast(f32) + y]

    return Cpu().compile(build(function, TYPES[name], f32))


@settings(max_examples=4 * settings().max_examples)
@given(st.data(), SHAPES, st.sampled_from(["u8", "i16", "f32", "f64", "c128"]))
def test_any_layout_and_no_write_outside_it(data, shape, name):
    dtype = TYPES[name].dtype
    (x, _), (y, _) = data.draw(views(shape, dtype)), data.draw(views(shape, np.float32))
    outputs = [data.draw(views(shape, kind, broadcast=False)) for kind in (dtype, np.float32)]
    for (view, base), expected in zip(outputs, (x, x.real + y), strict=True):
        base[...] = 0
        view[...] = expected
    wanted = [base.copy() for _, base in outputs]
    for _, base in outputs:
        base[...] = 0
    operands = [x, y, *(view for view, _ in outputs)]
    copy_and_add(name).bind(layout_of(shape, operands))(*operands)
    for (_, base), expected in zip(outputs, wanted, strict=True):
        np.testing.assert_array_equal(base, expected)


@functools.cache
def softmax_and_peak():
    def function(b, x, bias):
        peak = reduce("maximum", x + bias)
        e = b.op("exp", x + bias - peak)
        return [e / reduce("add", e), peak, reduce("add", x) / reduce("add", b.const(1, f32))]

    return Cpu().compile(build(function, f32, f32))


@given(st.data(), SHAPES.filter(len))
def test_rows_in_any_layout(data, shape):
    (x, _), (bias, _) = (data.draw(views(shape, np.float32)) for _ in range(2))
    soft, _ = data.draw(views(shape, np.float32, broadcast=False))
    peak, mean = np.empty((2, *shape[:-1], 1), np.float32)
    operands = [x, bias, soft, peak, mean]
    softmax_and_peak().bind(layout_of(shape, operands))(*operands)
    z = np.broadcast_to(x.astype(float) + bias, shape)
    e = np.exp(z - z.max(-1, keepdims=True))
    np.testing.assert_allclose(soft, e / e.sum(-1, keepdims=True), rtol=1e-5, atol=1e-37)
    np.testing.assert_array_equal(peak, z.max(-1, keepdims=True))
    np.testing.assert_allclose(mean, np.broadcast_to(x, shape).mean(-1, keepdims=True), rtol=1e-6)


def test_a_long_float32_sum_stays_accurate_and_a_maximum_keeps_nan():
    x = np.full((2, 3_000_001), 0.1, np.float32)
    x[1, 77] = np.nan
    kernel = build(lambda b, x: [reduce("add", x), reduce("maximum", x)], f32)
    total, peak = run(kernel, x, out=list(np.empty((2, 2, 1), np.float32)))
    np.testing.assert_allclose(total[:, 0], [300_000.1, np.nan], rtol=1e-6)
    np.testing.assert_array_equal(peak[:, 0], np.float32([0.1, np.nan]))


def test_each_element_may_have_an_array_of_its_own():
    def reverse(b, x, out):
        def step(i):
            b.store(out, [b.dim(x, 0) - 1 - i], b.load(x, [i]))
            return [i + 1]

        return b.while_([b.const(0, i64)], lambda i: i < b.dim(x, 0), step)

    x, out, counts = np.arange(15.0).reshape(5, 3), np.empty((5, 3)), np.empty(5, np.int64)
    layout = Layout((5,), ((24,), (24,), (8,)), (CoreDims((3,), (8,)),) * 2)
    Cpu().compile(build(reverse, *[ArrayType(f64, 1, False)] * 2)).bind(layout)(x, out, counts)
    np.testing.assert_array_equal(out, x[:, ::-1])
    assert counts.tolist() == [3] * 5


def test_operands_are_addresses_arrays_or_scalars_and_may_be_in_place():
    x = np.arange(101.0)
    launch = (
        Cpu()
        .compile(build(lambda b, x, k: x * k, f64, f64))
        .bind(Layout((101,), ((8,), None, (8,))))
    )
    launch(x.ctypes.data, np.float64(3), x)
    np.testing.assert_array_equal(x, np.arange(101) * 3)
    with pytest.raises(TypeError, match="takes 3 operands"):
        launch(x)
    with pytest.raises(TypeError):
        launch(x, None, x)


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.usefixtures("restore_threads")
def test_the_first_failure_wins_on_any_number_of_threads(threads):
    def checked(b, x):
        b.check(x.ne(1), ValueError, "one")
        b.check(x.ne(2), KeyError, "two")
        return x

    set_num_threads(threads)
    x = np.zeros(1 << 20, np.int32)
    x[400_000], x[600_000:] = 2, 1
    with pytest.raises(KeyError, match="two"):
        run(build(checked, i32), x)


@pytest.mark.parametrize("count", [0, -1, 257])
def test_a_wrong_number_of_threads(count):
    with pytest.raises(ValueError, match="from 1 to 256"):
        set_num_threads(count)


@pytest.mark.usefixtures("restore_threads")
def test_concurrent_callers():
    set_num_threads(3)
    x = np.arange(300_000.0)
    launch = Cpu().compile(build(lambda b, x: x * 2, f64)).bind(layout_of(x.shape, [x, x]))

    def total(_):
        out = np.zeros_like(x)
        launch(x, out)
        return out.sum()

    with ThreadPoolExecutor(4) as callers:
        assert set(callers.map(total, range(200))) == {x.sum() * 2}


@pytest.mark.usefixtures("restore_threads")
def test_workers_treat_subnormals_as_their_caller_does():
    torch = pytest.importorskip("torch")
    set_num_threads(3)
    x, kernel = np.full(1 << 21, 3e-39, np.float32), build(lambda b, x: x / 3, f32)
    launch, out = Cpu().compile(kernel).bind(layout_of(x.shape, [x, x])), np.empty_like(x)
    for flush in (True, False) * 4:
        assert torch.set_flush_denormal(flush)
        try:
            launch(x, out)
            expected = x / 3
        finally:
            torch.set_flush_denormal(False)
        assert expected.any() != flush
        np.testing.assert_array_equal(out, expected)


FORK = """
import os, numpy as np
{prelude}
from ir_kernels import build, layout_of
from gpu_vectorize._targets.cpu import Cpu, set_num_threads
from gpu_vectorize._ir import f64
set_num_threads(2)
x, out = np.arange(1e6), np.empty(10**6)
launch = Cpu(openmp=True).compile(build(lambda b, x: x * 2, f64)).bind(layout_of(x.shape, [x, x]))
launch(x, out)
out[:] = 0
child = os.fork()
launch(x, out)
if child:
    os.waitpid(child, 0)
print(int(out.sum()), flush=True)
"""


@needs_fork
@pytest.mark.parametrize("prelude", ["", "import torch; torch.set_num_threads(2)"])
def test_threads_survive_a_fork(prelude):
    if prelude:
        pytest.importorskip("torch")
    command = [sys.executable, "-c", FORK.format(prelude=prelude)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
    assert done.stdout.split() == ["999999000000"] * 2


FORK_WHILE_COMPILING = """
import os, signal, threading, time
from llvmlite import binding
from gpu_vectorize import from_source
from_source("lambda x: x - 1")(1)
inside = threading.Event()
def stay_in_llvm():
    with binding.ffi.lib._lock:
        inside.set()
        time.sleep(0.3)
threading.Thread(target=stay_in_llvm).start()
inside.wait()
if os.fork():
    os.wait()
else:
    signal.alarm(120)
    print(from_source("lambda x: x + 1")(1))
"""


@needs_fork
def test_a_child_compiles_though_its_parent_was_compiling():
    assert subprocess.check_output([sys.executable, "-c", FORK_WHILE_COMPILING], text=True) == "2\n"
