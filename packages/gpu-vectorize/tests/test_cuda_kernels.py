"""Device kernels against NumPy: on the emulator, and on a GPU where there is one."""

import functools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import test_cpu_ops
from cuda_emulator import Emulator, Gpu
from gpu_vectorize._ir import MATH, TYPES, ArrayType, bf16, f32, f64, i32, i64, u8
from gpu_vectorize._targets.cuda import cuda_target
from gpu_vectorize._targets.cuda.plan import Access, reciprocal
from gpu_vectorize._tensor.ir.layout import CoreDims, Layout
from graph_protocol import InputError
from ir_kernels import build, layout_of, reduce, run
from test_cpu_launch import SIZES, views

SHAPES = st.lists(SIZES, max_size=4).filter(lambda shape: np.prod(shape) <= 20_000).map(tuple)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(
    scope="module", params=[Emulator, pytest.param(Gpu, marks=pytest.mark.cuda(stand_in=True))]
)
def target(request):
    return request.param()


# The ops mean the same on both targets.
test_integer_ops = test_cpu_ops.test_integer_ops
test_float_ops = test_cpu_ops.test_float_ops_are_not_contracted_and_keep_nan
test_casts = test_cpu_ops.test_casts
test_float16 = test_cpu_ops.test_every_float16_and_every_tie_between_two
test_complex_parts = test_cpu_ops.test_complex_parts
test_lookup = test_cpu_ops.test_lookup
test_loops = test_cpu_ops.test_lanes_leave_a_loop_one_by_one_and_masked_lanes_never_enter
test_guarded_loads = test_cpu_ops.test_an_untaken_branch_neither_loads_nor_fails


@pytest.mark.parametrize("name", ["i64", "u64"])
def test_a_shift_uses_all_64_bits_of_its_count(target, name):
    type_ = TYPES[name]
    counts = np.array([1, 63, 64, 2**32, 2**32 + 1, 2**62], type_.dtype)
    x, counts = np.meshgrid(np.array([5, -5]).astype(type_.dtype), counts)
    kernel = build(lambda b, x, count: [x << count, x >> count], type_, type_)
    np.testing.assert_array_equal(run(kernel, x, counts, target=target), [x << counts, x >> counts])


@pytest.mark.parametrize("type_", [f32, f64], ids=str)
def test_each_math_op_calls_the_function_of_its_name(target, type_):
    names = {"tgamma": "gamma"}
    x = np.linspace(0.05, 0.95, 19, dtype=type_.dtype)

    def operands(name, x):
        return [x + 1] if name == "acosh" else [x, x * 0.25 + 0.375][: MATH[name].arity]

    kernel = build(lambda b, x: [b.op(name, *operands(name, x)) for name in MATH], type_)
    for name, actual in zip(MATH, run(kernel, x, target=target), strict=True):
        expected = list(map(getattr(math, names.get(name, name)), *operands(name, x)))
        np.testing.assert_allclose(actual, expected, rtol=64 * np.finfo(x.dtype).eps, err_msg=name)


def test_subnormals_are_kept(target):
    x = np.array([1e-45, 3e-39, 1.5e-38], np.float32)
    kernel = build(lambda b, x: [x * 0.5, x / 3, x + x, b.op("sqrt", x)], f32)
    np.testing.assert_array_equal(
        run(kernel, x, target=target), [x * 0.5, x / 3, x + x, np.sqrt(x)]
    )


def test_bfloat16(target):
    x = np.arange(0x7F00, dtype=np.uint16)
    doubled = run(build(lambda b, x: (x.cast(f32) * 2).cast(bf16), bf16), x, target=target)
    np.testing.assert_array_equal(doubled, np.where(x < 0x80, x * 2, x + 0x80))


@functools.cache
def copies(target, name):
    return target.compile(build(lambda b, x, y: [y, x], TYPES[name], u8))


@given(st.data(), SHAPES, st.sampled_from(["u8", "f16", "f64", "c64"]))
def test_any_layout(target, data, shape, name):
    dtypes = TYPES[name].dtype, np.uint8
    inputs = [data.draw(views(shape, dtype))[0] for dtype in dtypes]
    outputs = [data.draw(views(shape, dtype, broadcast=False))[0] for dtype in dtypes[::-1]]
    for output in outputs:
        output[...] = 0
    copies(target, name).bind(layout_of(shape, inputs + outputs))(*inputs, *outputs)
    for actual, expected in zip(outputs, inputs[::-1], strict=True):
        np.testing.assert_array_equal(actual, np.broadcast_to(expected, shape))


def aligned(count, dtype, past=0):
    """An array that starts `past` elements after a multiple of 16 bytes."""
    raw = np.empty((count + past) * np.dtype(dtype).itemsize + 16, np.uint8)
    array = raw[-raw.ctypes.data % 16 :][: -16 + -raw.ctypes.data % 16].view(dtype)[past:]
    array[:] = np.arange(count) % 100
    return array


@pytest.mark.parametrize("name", ["bool", "i8", "f16", "f32", "i64", "c64", "c128"])
def test_every_tail_and_alignment(target, name):
    type_ = TYPES[name]
    program = target.compile(build(lambda b, x: x, type_))
    for count in (*range(18), 4096, 13_001):
        launch = program.bind(Layout((count,), ((type_.itemsize,),) * 2))
        for offsets in ((0, 0), (1, 0), (0, 1), (3, 3)):
            x, out = (aligned(count, type_.dtype, past) for past in offsets)
            out[:] = 0
            launch(x, out)
            np.testing.assert_array_equal(out, x)


def test_wide_accesses_are_used_wherever_alignment_allows():
    emulator, kernel = Emulator(), build(lambda b, x, y: x + y, f32, f32)

    def variant(x, y):
        out = aligned(np.broadcast(x, y).size, np.float32).reshape(np.broadcast(x, y).shape)
        np.testing.assert_array_equal(run(kernel, x, y, target=emulator, out=[out]), x + y)
        last = emulator.plans[-1].variant
        return last.lanes, last.axes, last.accesses[1]

    x = aligned(2 * 6 * 8, np.float32).reshape(2, 6, 8)
    assert variant(x, x) == (4, 1, Access.PACKED)
    assert variant(x, x[0, 0]) == (4, 2, Access.PACKED)
    assert variant(x, x[..., :1]) == (4, 2, Access.FIXED)
    assert variant(x, aligned(8, np.float32, 1)) == (4, 2, Access.STRIDED)
    assert variant(x.reshape(16, 6), x[0, 0, :6]) == (2, 2, Access.PACKED)
    assert variant(x.ravel()[:93].reshape(31, 3), x[0, 0, :3]) == (4, 2, Access.GATHERED)


@given(st.data(), SHAPES)
def test_dense_results_of_broadcast_bytes(target, data, shape):
    x, out = aligned(math.prod(shape), np.uint8).reshape(shape), np.empty((2, *shape), np.uint8)
    operands = [x, data.draw(views(shape, np.uint8))[0], out[0, ...], out[1, ...]]
    copies(target, "u8").bind(layout_of(shape, operands))(*operands)
    np.testing.assert_array_equal(out, np.broadcast_arrays(operands[1], x))


@pytest.mark.parametrize("name", ["bool", "i8", "u64", "f16", "bf16", "f32", "c64", "c128"])
def test_scalars_are_passed_by_value(target, name):
    type_ = TYPES[name]
    scalar = np.array(3 - 2j if type_.kind == "complex" else 3, type_.dtype)[()]
    out = np.zeros(37, type_.dtype)
    layout = Layout(out.shape, (None, out.strides))
    target.compile(build(lambda b, x: x, type_)).bind(layout)(scalar, out)
    np.testing.assert_array_equal(out, scalar)


def test_results_may_replace_parameters(target):
    x, y = aligned(3001, np.int32), aligned(3001, np.int32, 1)
    expected = [x * y, x + 1]
    run(build(lambda b, x, y: [x + 1, x * y], i32, i32), x, y, target=target, out=[y, x])
    np.testing.assert_array_equal([x, y], expected)


def test_each_element_may_have_arrays_of_its_own(target):
    def reverse(b, x, out):
        def step(i):
            b.store(out, [b.dim(x, 0) - 1 - i], b.load(x, [i]))
            return [i + 1]

        return b.while_([b.const(0, i64)], lambda i: i < b.dim(x, 0), step)

    x, out, counts = np.arange(27.0).reshape(3, 9).T, np.empty((9, 3)), np.empty(9, np.int64)
    layout = Layout((9,), ((8,), (24,), (8,)), (CoreDims((3,), (72,)), CoreDims((3,), (8,))))
    target.compile(build(reverse, *[ArrayType(f64, 1, False)] * 2)).bind(layout)(x, out, counts)
    np.testing.assert_array_equal(out, x[:, ::-1])
    np.testing.assert_array_equal(counts, 3)


@pytest.mark.parametrize("first", [0, 5, 4000, 9001])
def test_the_first_failure_wins(target, first):
    def checked(b, x):
        b.check(x.ne(1), ValueError, "one")
        b.check(x.ne(2), KeyError, "two")
        return x

    x = np.zeros(9003, np.int32)
    x[first], x[first + 1 :] = 2, 1
    with pytest.raises(KeyError, match="two"):
        run(build(checked, i32), x, target=target)


def test_an_array_that_is_not_aligned_for_its_type_is_refused(target):
    x = np.zeros(41, np.uint8)[1:].view(np.float32)
    with pytest.raises(InputError, match="float32 array is not aligned"):
        run(build(lambda b, x: x, f32), x, target=target)


@functools.cache
def softmax(target):
    def function(b, x):
        peak = reduce("maximum", x)
        e = b.op("exp", x - peak)
        return [e / reduce("add", e), peak, reduce("add", x) / reduce("add", b.const(1, f32))]

    return target.compile(build(function, f32))


def check_softmax(target, x, out):
    z = np.broadcast_to(x.astype(float), out.shape)
    peak, mean = np.empty((2, *out.shape[:-1], 1), np.float32)
    softmax(target).bind(layout_of(out.shape, [x, out, peak, mean]))(x, out, peak, mean)
    e = np.exp(z - z.max(-1, keepdims=True))
    np.testing.assert_allclose(out, e / e.sum(-1, keepdims=True), rtol=1e-5, atol=1e-37)
    np.testing.assert_array_equal(peak, z.max(-1, keepdims=True))
    np.testing.assert_allclose(mean, z.mean(-1, keepdims=True), rtol=1e-6)


@given(st.data(), SHAPES.filter(len))
def test_rows_in_any_layout(target, data, shape):
    x, out = (data.draw(views(shape, np.float32, broadcast=n == 0))[0] for n in range(2))
    check_softmax(target, x, out)


@pytest.mark.parametrize("length", [1, 2, 5, 12, 128, 129, 768, 2048, 4096, 20_002])
def test_rows_of_each_group_size_in_place(target, length):
    x = np.random.default_rng(length).uniform(1, 9, (min(800, 150_000 // length), length))
    x = x.astype(np.float32)
    check_softmax(target, x, x)


@pytest.mark.parametrize("name", ["i8", "u16", "i64", "f64"])
@pytest.mark.parametrize("length", [7, 1025])
def test_reductions_of_each_width(target, name, length):
    type_ = TYPES[name]
    x = np.random.default_rng(0).integers(-(2**40), 2**40, (5, length)).astype(type_.dtype)
    kernel = build(lambda b, x: [reduce(op, x) for op in ("add", "minimum", "maximum")], type_)
    out = run(kernel, x, target=target, out=list(np.empty((3, 5, 1), type_.dtype)))
    np.testing.assert_array_equal(np.squeeze(out), [x.sum(1, type_.dtype), x.min(1), x.max(1)])


def test_a_whole_row_gets_the_same_zero_and_keeps_a_nan(target):
    x = np.random.default_rng(0).choice(np.float32([0.0, -0.0]), (9, 4100))
    x[3, 4000] = np.nan
    out = run(build(lambda b, x: reduce("maximum", x), f32), x, target=target)
    assert np.isnan(out).any(1).tolist() == [row == 3 for row in range(9)]
    assert (out.view(np.uint32) == out.view(np.uint32)[:, :1]).all()


def test_a_long_sum_stays_accurate(target):
    x, out = np.full((1, 1_000_000), 0.1, np.float32), np.empty((1, 1), np.float32)
    run(build(lambda b, x: reduce("add", x), f32), x, target=target, out=[out])
    np.testing.assert_allclose(out, 100_000, rtol=2e-5)


@pytest.mark.parametrize("length", [6, 5000])
def test_a_failure_in_a_row_does_not_hang_its_partners(target, length):
    def checked(b, x):
        b.check(x < 5, ValueError, "too large")
        (y,) = b.if_(x > 0, lambda: b.check(x.ne(3), KeyError, "three") or [x], lambda: [-x])
        return x - reduce("add", y)

    x = np.zeros((20, length), np.int32)
    x[7, 4] = 3
    with pytest.raises(KeyError, match="three"):
        run(build(checked, i32), x, target=target)


@given(st.sampled_from([32, 64]), st.data())
def test_division_by_a_reciprocal(bits, data):
    below = st.integers(1, 2 ** (bits - 1) - 1)
    divisor = data.draw(below | st.integers(1, 100))
    multiplier, shift = reciprocal(divisor, bits)
    top = 2 ** (bits - 1) - 1
    for n in (0, divisor - 1, divisor, top, top - top % divisor - 1, data.draw(below)):
        total = (n * multiplier >> bits) + n
        assert max(total, multiplier) < 2**bits
        assert total >> shift == n // divisor


@pytest.mark.cuda
def test_more_elements_than_32_bits_count():
    import cupy

    count = 2**32 + 5
    if cupy.cuda.Device().mem_info[0] < 2 * count:
        pytest.skip("needs 9 GB of GPU memory")
    x = cupy.zeros(count, np.uint8)
    launch = cuda_target("cupy", 0).compile(build(lambda b, x: x + 1, u8))
    launch.bind(Layout((count,), ((1,), (1,))))(x.data.ptr, x.data.ptr)
    assert (int(x.min()), int(x.max())) == (1, 1)
