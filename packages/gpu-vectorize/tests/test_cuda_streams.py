"""What waits for a stream and what can be captured in a graph, on the stand-in and on a GPU."""

import gc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import libdevice_lowering as ld
import test_call_cupy
from cuda_emulator import Emulator
from cuda_machine import DeviceAssertion
from gpu_vectorize import from_source, vectorize
from gpu_vectorize._ir import TYPES, i32
from gpu_vectorize._targets.cuda.host_checks import split_checks
from gpu_vectorize._tensor.ir.layout import Layout
from ir_kernels import build, run
from libdevice_modules import needs_ptxas
from test_cpu_ops import edge_values
from test_cuda_launch import decrement

cupy, emulated = test_call_cupy.cupy, test_call_cupy.emulated
X = np.arange(1, 41, dtype=np.int32)
take = from_source("lambda i, t: t[i]", excluded=["t"])


def captured(cupy, call):
    """A graph of what the call launches, and its result. A wait would break the capture."""
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        call()
        stream.synchronize()
        stream.begin_capture()
        try:
            result = call()
        finally:
            graph = stream.end_capture()
    return graph, result


@pytest.mark.parametrize(
    ("source", "n"),
    [
        ("lambda x, n: x + n", 7),
        ("lambda x, n: x ** n", 3),
        ("lambda x, n: x // n + x % n", 7),
        ("lambda x, n: x * (n + 1) if x > 3 else x - n", -2),
    ],
)
def test_checks_of_scalars_are_made_on_the_host(cupy, source, n):
    f, x = from_source(source), cupy.asarray(X)
    graph, result = captured(cupy, lambda: f(x, n))
    x.set(X[::-1].copy())
    graph.launch()
    assert_array_equal(result.get(), f(X[::-1], n), strict=True)


def test_a_scalar_that_fails_its_check_raises_only_if_an_element_gets_there(cupy):
    f = from_source("lambda x, n: x + n if x < 0 else x")
    assert_array_equal(f(cupy.asarray(X), 2**40).get(), X)
    with pytest.raises(OverflowError):
        f(cupy.asarray(-X), 2**40)


@settings(max_examples=settings().max_examples // 2)
@given(
    st.sampled_from(["i8", "u8", "i64", "u64"]).map(TYPES.get),
    st.sampled_from(["add", "sub", "mul", "quot", "rem", "shl", "shr", "minimum", "xor"]),
    st.data(),
)
def test_the_host_computes_a_condition_as_a_kernel_does(type_, opcode, data):
    x, y = (data.draw(st.sampled_from(list(edge_values(type_)))) for _ in range(2))
    value = run(build(lambda b, x, y: b.op(opcode, x, y), type_, type_), x[None], y[None])[0]

    def checked(b, x, y, expected):
        b.check(b.op(opcode, x, y).eq(expected), ValueError, "differs")
        return x

    checks, rest = split_checks(build(checked, type_, type_, type_), [True] * 3)
    hold = checks.bind(Layout((1,), (None, None, None, (0,))))
    assert (hold(x, y, value), hold(x, y, ~value), rest.failures) == (True, False, ())


def test_a_kernel_that_can_raise_refuses_to_be_captured(cupy):
    indices, table = cupy.asarray([2, 0]), cupy.asarray(X)
    with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
        captured(cupy, lambda: take(indices, table))


def test_a_launch_that_waits_leaves_the_current_stream_alone(cupy):
    stream = cupy.cuda.Stream().use()
    try:
        take(cupy.asarray([2, 0]), cupy.asarray(X))
        assert cupy.cuda.get_current_stream() is stream
    finally:
        cupy.cuda.Stream.null.use()


def test_a_graph_outlives_the_function_that_it_launches(cupy):
    scale, x = 2, cupy.asarray(X)
    functions = [vectorize(lambda x: x * scale)]
    graph, result = captured(cupy, lambda: functions[0](x))
    scale = 3
    assert_array_equal(functions.pop()(x).get(), X * 3)
    gc.collect()
    graph.launch()
    assert_array_equal(result.get(), X * 2)


def test_an_assertion_takes_the_place_of_a_wait():
    target, kernel = Emulator(asserts=True), build(decrement, i32)
    assert_array_equal(run(kernel, X, target=target), X - 1)
    with pytest.raises(DeviceAssertion, match="not positive"):
        run(kernel, X - 20, target=target)
    assert (len(target.plans), target.waits) == (2, 0)


@needs_ptxas
def test_an_assertion_assembles():
    ptx = Emulator(asserts=True).compile(build(decrement, i32)).inspect("ptx")
    assert "__assertfail" in ptx
    assert ld.assemble(ptx).kernels["irloom_kernel"].spill_bytes == 0
