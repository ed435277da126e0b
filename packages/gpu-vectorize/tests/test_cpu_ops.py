"""Each IR op on the CPU target against NumPy, with three kinds of vector and mask."""

import itertools
from dataclasses import astuple

import numpy as np
import pytest

from gpu_vectorize._ir import (
    TYPES,
    ArrayType,
    bf16,
    boolean,
    c64,
    c128,
    f16,
    f32,
    f64,
    i32,
    i64,
    u16,
    u32,
)
from gpu_vectorize._targets.cpu import PROCESSORS, Cpu
from gpu_vectorize._targets.cpu.processor import Processor, host
from gpu_vectorize._tensor.ir.layout import CoreDims, Layout
from ir_kernels import build, reduce, run

INTEGERS = [type_ for type_ in TYPES.values() if type_.is_integer]
REALS = [boolean, *INTEGERS, f16, f32, f64]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class LikeAvx512(Processor):
    """Gets the LLVM IR of AVX-512, which LLVM then fits to the host's instructions."""

    vector_bits, has_mask_registers = 512, True


RUNNABLE = {"host": host(), "like-avx512": LikeAvx512(*astuple(host()))}
if not host().is_arm:
    RUNNABLE["x86-64-v2"] = PROCESSORS["x86-64-v2"]


@pytest.fixture(params=RUNNABLE)
def target(request):
    return Cpu(RUNNABLE[request.param])


def edge_values(type_):
    if type_ == boolean:
        return np.array([False, True])
    if type_.is_integer:
        low, high = np.iinfo(type_.dtype).min, np.iinfo(type_.dtype).max
        small = [n for n in (-65, -7, -1, 0, 1, 2, 7, 8, 31, 32, 63, 64, 100) if n >= low]
        return np.array([low, low + 1, high // 3, high - 1, high, *small], type_.dtype)
    sizes = [0.0, 1e-42, 6e-8, 0.5, 1.5, 2.5, 100.75, 65519.99, 1e9, np.inf]
    return np.array([np.nan, *sizes, *(-size for size in sizes)]).astype(type_.dtype)


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
    if expected.dtype.kind == "f":
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize("type_", INTEGERS, ids=str)
def test_integer_ops(type_, target):
    x, y = np.meshgrid(edge_values(type_), edge_values(type_))
    expected = {
        "mul": x * y,
        "minimum": np.minimum(x, y),
        "lt": x < y,
        "shl": x << y,
        "shr": x >> y,
        "rem": np.fmod(x, y),
        "quot": (x - np.fmod(x, y)) // y,
    }
    kernel = build(lambda b, x, y: [b.op(name, x, y) for name in expected], type_, type_)
    for actual, wanted in zip(run(kernel, x, y, target=target), expected.values(), strict=True):
        assert_same_bits(actual, wanted)


@pytest.mark.parametrize("type_", [f32, f64], ids=str)
def test_float_ops_are_not_contracted_and_keep_nan(type_, target):
    values = np.concatenate([edge_values(type_), np.linspace(0.1, 3, 20, dtype=type_.dtype)])
    x, y = np.meshgrid(values, values)

    def ops(b, x, y):
        return [x * y - x, x / y, b.op("rint", x), b.op("maximum", x, y), b.op("minimum", x, 1.0)]

    larger = np.where(np.isnan(x) | (x > y), x, y)
    expected = [x * y - x, x / y, np.rint(x), larger, np.minimum(x, 1)]
    actual = run(build(ops, type_, type_), x, y, target=target)
    for pair in zip(actual, expected, strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("source", REALS, ids=str)
def test_casts(source, target):
    x = edge_values(source)
    results = run(build(lambda b, x: [x.cast(to) for to in REALS], source), x, target=target)
    for to, actual in zip(REALS, results, strict=True):
        defined = np.full(x.shape, True)
        if source.kind == "float" and to.is_integer:
            defined = (np.iinfo(to.dtype).min <= x.astype(float)) & (
                x.astype(float) < np.iinfo(to.dtype).max
            )
        assert_same_bits(actual[defined], x.astype(to.dtype)[defined])


def test_every_float16_and_every_tie_between_two(target):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    assert_same_bits(
        run(build(lambda b, x: x.cast(f32), f16), halves, target=target), halves.astype(np.float32)
    )
    ties = (halves[:-1].astype(float) + halves[1:]) / 2
    x = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    assert_same_bits(
        run(build(lambda b, x: x.cast(f16), f64), x, target=target), x.astype(np.float16)
    )


def test_bfloat16_rounds_as_torch_does():
    torch = pytest.importorskip("torch")
    upper = np.arange(1 << 16, dtype=np.uint32) << 16
    x = (upper[:, None] + np.array([0, 0x7FFF, 0x8000, 0x8001], np.uint32)).view(np.float32)
    expected = torch.from_numpy(x).bfloat16().float().numpy()
    assert_same_bits(run(build(lambda b, x: x.cast(bf16).cast(f32), f32), x), expected)
    stored = run(build(lambda b, x: x.cast(bf16), f32), x)
    assert_same_bits(run(build(lambda b, x: x.cast(f32), bf16), stored), expected)


@pytest.mark.parametrize("type_", [c64, c128], ids=str)
def test_complex_parts(type_, target):
    z = (np.arange(37) + 1j * np.arange(37, 74)).astype(type_.dtype)
    kernel = build(
        lambda b, z, w: [b.op("complex", b.op("imag", z), b.op("real", w)), w], type_, type_
    )
    for w in (z[::-1], z[3:4]):
        mixed, copied = run(kernel, z, w, target=target)
        np.testing.assert_array_equal(mixed, z.imag + 1j * w.real)
        np.testing.assert_array_equal(copied, np.broadcast_to(w, z.shape))


@pytest.mark.parametrize(("type_", "size"), list(itertools.product([f32, f64, u16], [3, 8, 20])))
def test_lookup(type_, size, target):
    table, index = np.arange(size) ** 2 + 1, np.arange(100, dtype=np.int32) * 7 % size
    kernel = build(lambda b, i: b.lookup(table.tolist(), i, type_), i32)
    np.testing.assert_array_equal(run(kernel, index, target=target), table[index])


def collatz_steps(b, n):
    def step(n, count):
        (following,) = b.if_((n & 1).eq(1), lambda: [n * 3 + 1], lambda: [b.op("quot", n, 2)])
        return [following, count + 1]

    def count():
        return [b.while_([n, b.const(0, i64)], lambda n, _: n.ne(1), step)[1]]

    return b.if_(n > 0, count, lambda: [b.const(-1, i64)])


def test_lanes_leave_a_loop_one_by_one_and_masked_lanes_never_enter(target):
    def steps(n):
        return -1 if n <= 0 else 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    n = np.arange(-5, 200)
    assert run(build(collatz_steps, i64), n, target=target).tolist() == list(map(steps, n))


def test_an_untaken_branch_neither_loads_nor_fails(target):
    def guarded(b, table, i):
        def read():
            b.check(i < b.dim(table, 0), IndexError, "past the end")
            return [b.load(table, [i])]

        return b.if_(i >= 0, read, lambda: [b.const(-1, f64)])

    table, out = np.array([10.0, 0, 20, 0])[::2], np.empty(3)
    layout = Layout((3,), ((0,), (8,), (8,)), (CoreDims(table.shape, table.strides),))
    launch = target.compile(build(guarded, ArrayType(f64, 1, True), i64)).bind(layout)
    launch(table, np.array([1, -(2**50), 0]), out)
    assert out.tolist() == [20, -1, 10]
    with pytest.raises(IndexError, match="past the end"):
        launch(table, np.array([1, 2**50, 0]), out)


@pytest.mark.parametrize(
    ("name", "register"), [("x86-64-v3", "%ymm"), ("x86-64-v4", "%zmm"), ("aarch64", ".4s")]
)
def test_other_processors_get_their_own_vectors(name, register):
    def mixed(b, x, n):
        wave = b.op("sin", x.cast(f32)) * b.op("exp", x.cast(f32))
        total = reduce("add", wave) + collatz_steps(b, n.cast(i64))[0].cast(f32)
        return (wave / total).cast(f16)

    assert register in Cpu(PROCESSORS[name]).compile(build(mixed, f16, u32)).inspect("asm")


@pytest.mark.parametrize("type_", [f32, f64], ids=str)
def test_a_long_rare_branch_changes_only_its_own_lanes(type_, target):
    def function(b, x):
        is_even = (x.cast(i32) & 1).eq(0)

        def long_way():
            return [sum([x] * 40), ~is_even, x.cast(i64)]

        usual = [-x, is_even, b.const(7, i64)]
        return b.if_(b.op("rem", x.cast(i32), 13).eq(0), long_way, lambda: usual, rare=True)

    n = np.arange(200)
    rare = n % 13 == 0
    results = run(build(function, type_), n.astype(type_.dtype), target=target)
    expected = np.where(rare, 40 * n, -n), (n % 2 == 0) ^ rare, np.where(rare, n, 7)
    for pair in zip(results, expected, strict=True):
        np.testing.assert_array_equal(*pair)
