"""The microkernels of every format, against NumPy. Integer results must be exact."""

import dataclasses
import functools
import re
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

from gpu_vectorize._ir import bf16, f16, f32, i8, type_named, u8
from gpu_vectorize._targets.cpu import PROCESSORS, Cpu
from gpu_vectorize._targets.cpu.gemm import multiply
from gpu_vectorize._targets.cpu.gemm.formats import FLOAT32, Format
from gpu_vectorize._targets.cpu.gemm.microkernels import dots
from gpu_vectorize._targets.cpu.gemm.microkernels.integers import BOUNDS
from gpu_vectorize._targets.cpu.gemm.operations import DepthwiseLaunch, GemmLaunch
from gpu_vectorize._targets.cpu.native import jit
from gpu_vectorize._targets.cpu.processor import Processor, host
from gpu_vectorize._tensor.ir import interpreter, ops
from gpu_vectorize._tensor.ir.nodes import Window
from gpu_vectorize._tensor.library.arrays.matmul import matmul
from gpu_vectorize._tensor.library.layers import convolution, quantization
from gpu_vectorize._tensor.schedule.codegen import Compiler
from processors import integer_processors
from tensor_runs import Compiled

FEWER = settings(max_examples=settings().max_examples // 3)  # each compiles new microkernels
PROCESSOR = st.sampled_from(integer_processors())
RANDOM = st.integers(0, 2**16).map(np.random.default_rng)
BYTES = st.sampled_from([np.uint8, np.int8])
ROWS, COLUMNS = st.sampled_from([7, 1, 2, 3, 4, 23, 70]), st.sampled_from([16, 4, 5, 40, 70, 130])


@pytest.fixture(autouse=True, scope="module")
def _no_folding():
    """Weights as small as these would otherwise be widened once and for all."""
    with mock.patch.object(interpreter, "MOST_ELEMENTS", 0):
        yield


@functools.cache
def compiler(processor):
    return Compiler(Cpu(processor))


def frozen(array, type_=None):
    return ops.constant(array, type_ or type_named(array.dtype.name), is_frozen=True)


def run(function, *arrays, processor=None, dims=None):
    """The result, and the launches that multiply."""
    compiled = Compiled(function, dims, compiler(processor or host()))
    operations = (x.layout.operation for x in compiled.bound(*arrays)[0].plan.commands)
    return compiled(*arrays), [x for x in operations if isinstance(x, GemmLaunch | DepthwiseLaunch)]


def integers(random, dtype, *shape):
    """Of the whole range, of only its ends, or around a middle with a few that are far from it."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    spread = random.choice([0, 0, 1, 3, 8, 16, 30, 300])
    if not spread:
        return random.choice([[low, high], [low], [high]][random.integers(3)], shape).astype(dtype)
    near = random.standard_t(4, shape) * spread + (low + high + 1) // 2
    return near.clip(low, high).astype(dtype)


def zero_points(random, dtype, *shape):
    return integers(random, dtype, *(shape if random.integers(2) else ()))[...]


@FEWER
@given(RANDOM, PROCESSOR, BYTES, BYTES, ROWS, st.sampled_from([64, 1, 3, 4, 37, 300]), COLUMNS)
def test_a_matmul_of_bytes_is_exact(random, processor, left, right, rows, depth, columns):
    batches = [((), ()), ((), ()), ((2,), ()), ((3,), (3,)), ((), (2,))][random.integers(5)]
    a = integers(random, left, *batches[0], rows, depth)
    b = integers(random, right, *batches[1], depth, columns)
    a_zero, b_zero = zero_points(random, left, rows, 1), zero_points(random, right, columns)
    constant = random.integers(4)

    def function(*given):
        a, b = (
            quantization.centre(*(map(frozen, arrays) if constant & side else tensors))
            for side, arrays, tensors in ((2, arrays_of_a, given[:2]), (1, arrays_of_b, given[2:]))
        )
        return matmul(a, b)

    arrays_of_a, arrays_of_b = (a, a_zero), (b, b_zero)
    actual, launches = run(function, a, a_zero, b, b_zero, processor=processor)
    assert_array_equal(actual, (a - a_zero.astype(int)) @ (b - b_zero.astype(int)))
    assert constant == 3 or [x.format.kind for x in launches] == ["exact"]


@pytest.mark.parametrize("processor", integer_processors(), ids=lambda x: x.name)
@pytest.mark.parametrize("bound", BOUNDS)
def test_operands_on_both_sides_of_saturation(processor, bound):
    """In each matrix, some lines share about the most weight that one 16-bit sum can take."""
    b, most = np.zeros((160, 20, 2, 64), np.int8), (2**15 - 1) // bound
    for number in range(len(b)):
        lines, excess, is_negative = np.unravel_index(number, (20, 4, 2))
        shares = list(map(sum, np.array_split(np.ones(most - 1 + excess, int), 2 * lines + 2)))
        shares = np.clip(np.multiply(shares, -1 if is_negative else 1), -128, 127)
        b[number, : lines + 1, :, number % 64] = shares.reshape(-1, 2)
    b, zero = np.concatenate([b, np.zeros_like(b)], 2).reshape(len(b), -1, 64), ops.scalar(0, u8)
    b[-8:] = b[-8:, ::-1]  # in the last bytes of a row too

    def function(a):
        return matmul(quantization.centre(a, zero), quantization.centre(frozen(b), zero))

    compiled = Compiled(function, None, compiler(processor))
    for place in np.s_[:0], np.s_[:], np.s_[5, :4], np.s_[2, -4:]:
        a = np.full((6, b.shape[1]), bound, np.uint8)
        a[place] = min(2 * bound + 1, 255)
        assert_array_equal(compiled(a), a.astype(int) @ b)


def by_windows(x, weight, windows, groups):
    """A convolution in the type of its operands."""
    rank = len(windows)
    x = np.pad(x, [(0, 0), (0, 0), *((each.before, each.reach) for each in windows)])
    reaches = [(each.size - 1) * each.dilation + 1 for each in windows]
    spread = sliding_window_view(x, reaches, range(2, 2 + rank))
    places = (slice(0, each.count * each.step, each.step) for each in windows)
    spread = spread[:, :, *places, *(slice(None, None, each.dilation) for each in windows)]
    spread = spread.reshape(len(x), groups, -1, *spread.shape[2:])
    weight, taps, pixels = weight.reshape(groups, -1, *weight.shape[1:]), "uv"[:rank], "yx"[:rank]
    result = np.einsum(f"bgc{pixels}{taps},gfc{taps}->bgf{pixels}", spread, weight)
    return result.reshape(len(x), -1, *result.shape[3:])


def convolution_case(random, *, is_depthwise):
    """The shapes of an image and its filters, the windows, and the number of groups."""
    groups = random.choice([2, 8, 19, 40, 104] if is_depthwise else [1, 1, 2]).item()
    channels = 1 if is_depthwise else random.choice([1, 3, 4, 16, 18]).item()
    filters = random.choice([1, 1, 1, 2] if is_depthwise else [4, 16, 21]).item()
    space, windows = random.choice([1, 6, 9, 23], random.integers(1, 3)).tolist(), []
    if len(space) == 1 and random.integers(2):
        space = [900]
    for length in space:
        size, step, dilation = (
            random.choice(x).item() for x in ([1, 3, 3, 5, 9], [1, 1, 2], [1, 1, 2])
        )
        before, reach = random.integers(size).item(), (size - 1) * dilation + 1
        count = max(length + 2 * before - reach, 0) // step + 1
        windows.append(Window(size, step, dilation, before, count))
    image = random.integers(1, 3).item(), groups * channels, *space
    return image, (groups * filters, channels, *(x.size for x in windows)), windows, groups


@FEWER
@given(RANDOM, PROCESSOR, BYTES, BYTES, st.booleans())
def test_a_convolution_of_bytes_is_exact(random, processor, left, right, is_depthwise):
    image, filters, windows, groups = convolution_case(random, is_depthwise=is_depthwise)
    x, weight = integers(random, left, *image), integers(random, right, *filters)
    x_zero = zero_points(random, left)
    zero = zero_points(random, right, len(weight), *[1] * (weight.ndim - 1))

    def function(x, x_zero):
        weights = quantization.centre(frozen(weight), frozen(zero))
        return convolution.convolve(quantization.centre(x, x_zero), weights, windows, groups)

    actual, (launch, *_) = run(function, x, x_zero, processor=processor)
    expected = by_windows(x - x_zero.astype(int), weight - zero.astype(int), windows, groups)
    assert_array_equal(actual, expected)
    assert isinstance(launch, DepthwiseLaunch) if is_depthwise else launch.format.kind == "exact"


@FEWER
@given(RANDOM, PROCESSOR, st.booleans(), st.sampled_from([np.float32, np.float16, np.int8]))
def test_a_convolution_of_floats(random, processor, is_depthwise, stored):
    image, filters, windows, groups = convolution_case(random, is_depthwise=is_depthwise)
    x, weight = (
        random.standard_normal(image, np.float32),
        random.normal(0, 20, filters).astype(stored),
    )
    scale = (
        random.random((len(weight), *[1] * (weight.ndim - 1)), np.float32)
        if stored is np.int8
        else 1
    )

    def function(x):
        weights = frozen(weight)
        if stored is np.int8:
            weights = quantization.dequantize(weights, ops.scalar(0, i8), frozen(scale))
        return convolution.convolve(x, weights, windows, groups)

    actual, (launch, *_) = run(function, x, processor=processor)
    expected = by_windows(x.astype(float), weight.astype(float) * scale, windows, groups)
    assert_allclose(actual, expected, atol=1e-6 * abs(expected).max() + 1e-5)
    if not is_depthwise and (stored is not np.float16 or processor.has_f16_casts):
        assert launch.format.stored.dtype == stored


@FEWER
@given(
    RANDOM,
    PROCESSOR,
    st.sampled_from([f16, bf16, i8, u8]),
    ROWS,
    st.sampled_from([64, 1, 7, 130]),
    COLUMNS,
)
def test_narrow_weights_give_the_bits_of_their_float32_values(
    random, processor, type_, rows, depth, columns
):
    x, wide = (
        random.standard_normal((rows, depth), np.float32),
        random.normal(0, 30, (columns, depth)),
    )
    if type_ == bf16:
        stored = (wide.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
        wide = (stored.astype(np.uint32) << 16).view(np.float32)
    else:
        wide = (
            stored := wide.astype(np.int16 if type_.is_integer else float).astype(type_.dtype)
        ).astype(np.float32)
    stored = np.asfortranarray(stored) if random.integers(2) else stored
    narrow, plain = (
        run(lambda x, w=w: matmul(x, w.transpose(0, 1)), x, processor=processor)
        for w in (frozen(stored, type_), frozen(wide))
    )
    assert_array_equal(narrow[0], plain[0])
    if type_ != f16 or processor.has_f16_casts:
        assert [x.format.stored for x in narrow[1]] == [type_]


def block_weights(random, bits, depth, columns, block):
    """A function that gives the matrix, and its values."""
    shape = columns, depth // block, 1
    q = random.choice(
        [random.integers(0, 1 << bits, 99), [(1 << bits) - 1] * 99][random.integers(4) // 3],
        (*shape[:2], block),
    ).astype(np.uint8)
    zero = random.integers(0, 1 << bits, shape if random.integers(2) else (), np.uint8)[...]
    scale = random.normal(0, 0.1, shape).astype(random.choice([np.float32, np.float16]))

    def matrix():
        values = frozen(q)
        if bits == 4:
            values = quantization.unpack(frozen(q[..., ::2] | q[..., 1::2] << 4), 4)
        weights = quantization.dequantize(values, frozen(zero), frozen(scale), bits)
        return ops.reshape(weights, (columns, depth)).transpose(0, 1)

    values = (q.astype(np.float32) - zero) * scale.astype(np.float32)
    return matrix, values.reshape(columns, depth).T


BLOCKS = st.sampled_from([(32, 3), (16, 1), (16, 5), (32, 1), (128, 2)])


@FEWER
@given(RANDOM, PROCESSOR, st.sampled_from([4, 8]), ROWS, BLOCKS, COLUMNS)
def test_weights_in_blocks_give_the_bits_of_their_values(
    random, processor, bits, rows, blocks, columns
):
    (block, count), dims = blocks, ["n."] if random.integers(2) else None
    matrix, values = block_weights(random, bits, block * count, columns, block)
    x = random.standard_normal((rows, block * count), np.float32)
    actual, (launch,) = run(lambda x: matmul(x, matrix()), x, processor=processor, dims=dims)
    expected, _ = run(lambda x: matmul(x, frozen(values)), x, processor=processor)
    assert_array_equal(actual, expected)
    assert (launch.format.kind, launch.format.bits) == ("floats", bits)


@FEWER
@given(RANDOM, PROCESSOR, st.sampled_from([4, 8]), ROWS, BLOCKS, COLUMNS)
def test_both_operands_in_blocks(random, processor, bits, rows, blocks, columns):
    (block, count), dims = blocks, ["n."] if random.integers(2) else None
    matrix, values = block_weights(random, bits, block * count, columns, block)
    x = random.standard_normal((rows, block * count), np.float32)
    x = np.sign(x) ** 2 if random.integers(4) == 0 else x  # the greatest sums

    def function(x):
        rounded = quantization.rounded_in_blocks(x, min(block, 32))
        return [matmul(rounded, matrix()), rounded]

    (actual, rounded), (launch,) = run(function, x, processor=processor, dims=dims)
    peaks = abs(x).reshape(rows, -1, min(block, 32)).max(2).repeat(min(block, 32), 1)
    assert (abs(rounded - x) <= peaks / 253.9).all()
    assert_allclose(
        actual, rounded.astype(float) @ values, atol=2e-6 * (abs(x) @ abs(values)).max() + 1e-4
    )
    assert launch.format.kind == "blocks" or (count == 1 and launch.format.kind == "exact")


def test_a_block_that_is_not_finite_spoils_only_its_row():
    matrix, _ = block_weights(random := np.random.default_rng(0), 4, 64, 16, 32)
    x = random.standard_normal((5, 64), np.float32)
    x[0, 3], x[1, 40], x[2], x[3] = np.nan, np.inf, 0, 1e-42
    actual, _ = run(lambda x: matmul(quantization.rounded_in_blocks(x, 32), matrix()), x)
    assert np.isnan(actual[:2]).all()
    assert np.isfinite(actual[2:]).all()
    assert abs(actual[2:4]).max() < 1e-35


@dataclasses.dataclass(frozen=True)
class WithDotProducts(Processor):
    has_dot_products = True


@pytest.mark.skipif(
    host().has_dot_products or host().is_arm, reason="the other tests run the real one"
)
@pytest.mark.parametrize("test", [test_a_matmul_of_bytes_is_exact, test_both_operands_in_blocks])
def test_the_microkernels_of_vnni_with_its_instruction_written_out(test):
    def add_quads(self, total, first, second):
        plain = dots.Dots(self._b, host())
        for n in plain.parts:
            parts = plain.part(first, n, is_first=True), plain.part(second, n, is_first=False)
            total = plain.add_products(total, *parts)
        return total

    processor = WithDotProducts(*dataclasses.astuple(host()))
    others = [(np.uint8, np.int8, 7, 37, 40)] * 4
    if test is test_both_operands_in_blocks:
        others = [(bits, rows, (64, 2), 40) for bits in (4, 8) for rows in (1, 7)]
    with mock.patch.object(dots.Dots, "add_quads", add_quads):
        for seed, arguments in enumerate(others):
            test.hypothesis.inner_test(np.random.default_rng(seed), processor, *arguments)


def with_features(name, *features):
    processor = PROCESSORS[name]
    return dataclasses.replace(processor, features=",".join([processor.features, *features]))


EXACT, FOUR_BITS = Format("exact", i8, 8), Format("blocks", u8, 4, f32, 0, 32)


@pytest.mark.parametrize(
    ("processor", "form", "instruction"),
    [
        (PROCESSORS["x86-64-v3"], FLOAT32, "vfmadd231ps.*ymm"),
        (PROCESSORS["x86-64-v4"], FLOAT32, "vfmadd231ps.*zmm"),
        (PROCESSORS["aarch64"], FLOAT32, "fmla"),
        (PROCESSORS["x86-64-v3"], EXACT, "vpmaddubsw.*ymm"),
        (PROCESSORS["x86-64-v3"], FOUR_BITS, "vpmaddubsw.*ymm"),
        (PROCESSORS["x86-64-v4"], EXACT, "vpmaddubsw.*zmm"),
        (with_features("x86-64-v3", "+avxvnni"), EXACT, "vpdpbusd.*ymm"),
        (with_features("x86-64-v4", "+avx512vnni"), EXACT, "vpdpbusd.*zmm"),
        (with_features("x86-64-v4", "+avx512vnni"), FOUR_BITS, "vpdpbusd.*zmm"),
        (PROCESSORS["aarch64"], EXACT, "s?addlp|sadalp"),
        (with_features("aarch64", "+dotprod"), EXACT, "sdot"),
        (with_features("aarch64", "+dotprod"), FOUR_BITS, "sdot"),
    ],
)
def test_a_microkernel_keeps_its_sums_in_registers(processor, form, instruction):
    width, rows = max(form.register_tiles(processor).items())
    vectors = width // processor.float_lanes
    module = multiply.write_multiply(multiply.Variant(form, width, rows, (vectors,)), processor)
    text = jit.assembly(module, processor)
    body = text.partition(f"microkernel{rows}x{vectors}:")[2].partition(".Lfunc_end")[0]
    loop = max(re.split(r"\n\.LBB", body), key=lambda block: len(re.findall(instruction, block)))
    count = len(re.findall(instruction, loop))
    assert count and count % (rows * vectors) == 0
    assert not re.search(r"mm\d+, .*\(%rsp|str\tq\d+, \[sp", loop)
