"""Quantised operators, against ONNX's NumPy reference and against ONNX Runtime.

ONNX Runtime's integer sums can saturate, so the weights that it judges have only 7 bits.
"""

import tracemalloc
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization

from gpu_vectorize._targets.cpu.gemm.operations import DepthwiseLaunch, GemmLaunch
from gpu_vectorize._targets.cpu.target import Cpu
from onnx_analysis.runtime import InferenceSession
from onnx_runtime_checks import assert_same, normal, reference

RANDOM = np.random.default_rng(0)
F = np.float32


def model(body, feed, weights, results="y", opset=21):
    """All the sizes of its inputs are fixed, but for a first axis that has two or more."""
    inputs = [
        onnx.helper.make_tensor_value_info(
            name,
            onnx.helper.np_dtype_to_tensor_dtype(x.dtype),
            [
                f"n{size}" if not axis and size > 1 and x.ndim > 1 else size
                for axis, size in enumerate(x.shape)
            ],
        )
        for name, x in feed.items()
    ]
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    made = onnx.parser.parse_model(f"{header} g () => ({results}) {{ {body} }}")
    made.graph.input.extend(inputs)
    made.graph.initializer.extend(
        ir.to_proto(ir.Tensor(np.asarray(x), name=name)) for name, x in weights.items()
    )
    return made


def run(made, feed):
    """The results, and the formats that were multiplied in."""
    with mock.patch.object(Cpu, "link", autospec=True, side_effect=Cpu.link) as link:
        results = InferenceSession(made.SerializeToString(), fallback=False).run(None, feed)
    operations = [x.layout.operation for call in link.call_args_list for x in call.args[1]]
    products = (x for x in operations if isinstance(x, GemmLaunch | DepthwiseLaunch))
    return results, [
        "depthwise" if isinstance(x, DepthwiseLaunch) else str(x.format) for x in products
    ]


def integers(dtype, *shape, bits=8):
    middle = 0 if dtype in (np.int8, ml_dtypes.int4) else 1 << bits - 1
    return (RANDOM.integers(-(1 << bits - 1), 1 << bits - 1, shape) + middle).astype(dtype)


def scales(*shape, around=0.02):
    return np.asarray(RANDOM.uniform(0.5, 1.5, shape) * around, F)


def assert_within_a_step(actual, expected):
    """Engines round a product of scales in different orders, so a tie may go either way."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    gaps = abs(actual.astype(int) - expected)
    assert gaps.max() <= 1
    assert gaps.mean() < 0.02
    assert len(np.unique(expected)) > 8, "the case saturates"


@pytest.mark.parametrize(
    ("dtype", "bits", "shape", "attributes"),
    [
        (np.uint8, 8, (), ""),
        (np.int8, 8, (6,), "<axis = 0>"),
        (np.int16, 8, (70,), "<axis = -1>"),
        (np.uint8, 8, (6, 3), "<axis = 1, block_size = 32>"),
        (ml_dtypes.int4, 4, (6, 5), "<axis = 1, block_size = 16>"),
        (ml_dtypes.uint4, 4, (2, 70), "<axis = 0, block_size = 4>"),
    ],
)
def test_quantising_and_back(dtype, bits, shape, attributes):
    if bits == 4 and onnx.__version__.startswith("1.18."):
        pytest.skip("the reference of onnx 1.18 cannot read back the 4 bits that it wrote")
    weights = {"s": scales(*shape, around=4 / 2**bits), "z": integers(dtype, *shape, bits=bits)}
    feed = {"x": normal(6, 70) * 3}
    feed["x"][0, :4] = weights["s"].flat[0] * np.array([0.5, 1.5, -2.5, 1e6])
    body = f"q = QuantizeLinear{attributes}(x, s, z)\ny = DequantizeLinear{attributes}(q, s, z)"
    made = model(body, feed, weights)
    assert_array_equal(run(made, feed)[0], ReferenceEvaluator(made).run(None, feed))


@pytest.mark.parametrize(
    "x", [normal(5, 33), abs(normal(5, 33)), -abs(normal(5, 33)), 0 * normal(5, 33)]
)
def test_dynamic_quantisation(x):
    made = model("y, s, z = DynamicQuantizeLinear(x)", {"x": x}, {}, "y, s, z")
    assert_same(run(made, {"x": x})[0], reference(made).run(None, {"x": x}), tolerance=0)


@pytest.mark.parametrize("left", [np.uint8, np.int8])
@pytest.mark.parametrize("right", [np.uint8, np.int8])
def test_integer_sums_never_saturate(left, right):
    ends = [[np.iinfo(x).min, np.iinfo(x).max] for x in (left, right)]
    a, b = (
        RANDOM.choice(ends[0], (2, 7, 131)).astype(left),
        RANDOM.choice(ends[1], (131, 37)).astype(right),
    )
    weights = {"b": b, "u": left(3), "v": integers(right, 37)}
    (actual,), formats = run(model("y = MatMulInteger(a, b, u, v)", {"a": a}, weights), {"a": a})
    assert_array_equal(actual, (a.astype(int) - 3) @ (b.astype(int) - weights["v"]))
    assert formats == ["exact of i8"]


@pytest.mark.parametrize(("group", "expected"), [(1, "exact of i8"), (12, "depthwise")])
def test_an_integer_convolution_pads_with_its_zero_point(group, expected):
    feed = {"x": integers(np.uint8, 2, 12, 9, 11)}
    weights = {"w": integers(np.int8, 12, 12 // group, 3, 3), "u": np.uint8(77), "v": np.int8(-5)}
    made = model(
        f"y = ConvInteger<pads = [1, 2, 0, 1], group = {group}>(x, w, u, v)", feed, weights
    )
    actual, formats = run(made, feed)
    assert_array_equal(actual, ReferenceEvaluator(made).run(None, feed))
    assert formats == [expected]


QUANTITIES = {"s": F(0.021), "z": np.uint8(120), "t": F(0.033), "u": np.uint8(131), "r": F(0.2)}
QUANTITIES |= {"m": integers(np.int8, 10, 24, bits=7), "f": integers(np.int8, 24, 8, 3, 3, bits=7)}
QUANTITIES |= {"c": scales(24, around=0.004), "o": np.zeros(24, np.int8), "p": F(1 / 256)}
QUANTITIES |= {"b": RANDOM.integers(-9999, 9999, 24, np.int32), "n": np.uint8(0)}
QUANTITIES |= {"k": integers(np.uint8, 8, 1, 10), "i": RANDOM.integers(0, 2, (8, 1, 10)) > 0}


@pytest.mark.parametrize(
    "body",
    [
        "y = QLinearMatMul(x, s, z, m, c, o, t, u)",
        "y = QLinearConv<pads = [1, 1, 1, 1], strides = [2, 1]>(x, s, z, f, c, o, t, u, b)",
        "v = Flatten<axis = 3>(x)\ny = com.microsoft.QGemm<alpha = 0.5>(v, s, z, m, c, o, b, t, u)",
        "y = com.microsoft.QLinearAdd(x, s, z, k, t, u, t, z)",
        "y = com.microsoft.QLinearMul(x, s, z, k, t, u, r, z)",
        "y = com.microsoft.QLinearSigmoid(x, s, z, p, n)",
        "y = com.microsoft.QLinearLeakyRelu<alpha = 0.2>(x, s, z, t, u)",
        "y = com.microsoft.QLinearSoftmax<opset = 13, axis = -1>(x, s, z, p, n)",
        "y = com.microsoft.QLinearAveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>"
        "(x, s, z, t, u)",
        "y = com.microsoft.QLinearGlobalAveragePool<channels_last = 0>(x, s, z, p, u)",
        "y = com.microsoft.QLinearConcat<axis = 1>(t, u, x, s, z, x, t, u)",
        "y = com.microsoft.QLinearWhere(i, x, s, z, k, t, u, t, z)",
    ],
    ids=lambda body: body.rpartition("y = ")[2].partition("(")[0].partition("<")[0],
)
def test_the_qlinear_family(body):
    feed = {"x": integers(np.uint8, 3, 8, 7, 10)}
    made = model(body, feed, QUANTITIES)
    assert_within_a_step(run(made, feed)[0][0], reference(made).run(None, feed)[0])


@pytest.mark.parametrize(
    "body",
    [
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, c, o, b)",
        "q, s, z = DynamicQuantizeLinear(x)\n"
        "y = com.microsoft.MatMulIntegerToFloat(q, w, s, c, z, o, b)",
    ],
)
def test_dynamic_products(body):
    feed = {"x": normal(2, 5, 70)}
    weights = {"w": integers(np.int8, 70, 24, bits=7), "c": scales(24), "b": normal(24)}
    made = model(body, feed, weights | {"o": integers(np.int8, 24, bits=3)})
    actual, formats = run(made, feed)
    assert_same(actual, reference(made).run(None, feed))
    assert formats == ["exact of i8"]


@pytest.mark.parametrize(
    ("rows", "depth", "block", "bits", "zeros", "level"),
    [
        (1, 128, 32, 4, "", 0),
        (9, 100, 16, 4, "z", 0),
        (2, 256, 128, 8, "z", 4),
        (9, 96, 32, 4, "", 4),
    ],
)
def test_matmul_n_bits(rows, depth, block, bits, zeros, level):
    blocks, columns, feed = -(-depth // block), 70, {"x": normal(rows, depth)}
    weights = {"w": integers(np.uint8, columns, blocks, block * bits // 8), "b": normal(columns)}
    weights |= {
        "s": scales(columns * blocks),
        "z": integers(np.uint8, columns * -(-blocks * bits // 8)),
    }

    def at(level):
        sizes = f"K = {depth}, N = {columns}, bits = {bits}, block_size = {block}"
        operator = f"com.microsoft.MatMulNBits<{sizes}, accuracy_level = {level}>"
        return model(f'y = {operator}(x, w, s, "{zeros}", "", b)', feed, weights)

    actual, formats = run(at(level), feed)
    assert_same(actual, reference(at(1)).run(None, feed), 1e-2 if level else 1e-5)
    assert [x[:6] + x[-1] for x in formats] == [f"{'blocks' if level else 'floats'}{bits}"]


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_gathering_rows_of_four_bits(dtype):
    feed = {"i": np.array([[0, 49, -1], [7, 7, -50]])}
    weights = {
        "w": integers(dtype, 50, 64, bits=4),
        "s": scales(50, 2),
        "z": integers(dtype, 50, 2, bits=4),
    }
    made = model(
        "y = com.microsoft.GatherBlockQuantized<block_size = 32>(w, i, s, z)", feed, weights
    )
    assert_same(run(made, feed)[0], reference(made).run(None, feed), tolerance=0)


@pytest.mark.parametrize(
    ("dtype", "bits", "shape", "attributes", "expected"),
    [
        (np.int8, 8, (1024,), "<axis = 1>", "floats of i8"),
        (ml_dtypes.int4, 4, (32, 1024), "<axis = 0, block_size = 32>", "floats of u4"),
        (ml_dtypes.int4, 4, (11, 1024), "<axis = 0, block_size = 96>", "floats of u4"),
        (np.int8, 8, (1024,), "<axis = 0>", "floats of i8"),
        (np.float16, 16, None, None, "floats of f16"),
    ],
)
def test_a_weight_is_never_expanded(dtype, bits, shape, attributes, expected):
    feed, weights = {"x": normal(5, 1024)}, {"w": integers(dtype, 1024, 1024, bits=min(bits, 8))}
    widened = f"DequantizeLinear{attributes}(w, s)" if shape else "Cast<to = 1>(w)"
    made = model(f"v = {widened}\ny = MatMul(x, v)", feed, weights | {"s": scales(*shape or ())})
    actual, formats = run(made, feed)
    assert_same(actual, ReferenceEvaluator(made).run(None, feed))
    assert formats == [expected]

    data = made.SerializeToString()
    tracemalloc.start()
    InferenceSession(data, fallback=False).run(None, feed)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1024**2 * bits / 8 * 3 + 1e6


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits", "block", "expected"),
    [
        (np.uint8, 8, 0, "floats of bf16"),
        (ml_dtypes.uint4, 4, 0, "floats of i8"),
        (ml_dtypes.int4, 4, 20, "floats of u4"),
    ],
)
def test_zero_points_along_the_sum(dtype, bits, block, expected, is_first):
    """One for each step of the sum, or for each block, of which the last is partial."""
    shape, axis = ((4, 70) if block else (70,)), 0
    weights = {"w": integers(dtype, 70, 70, bits=bits), "s": scales(*shape)}
    weights["z"] = integers(dtype, *shape, bits=bits)
    if is_first:
        weights, axis = {name: x.T.copy() for name, x in weights.items()}, 1
    feed = {"x": normal(70, 70)}
    body = f"""v = DequantizeLinear<axis = {axis}, block_size = {block}>(w, s, z)
        y = MatMul({"v, x" if is_first else "x, v"})"""
    actual, formats = run(made := model(body, feed, weights), feed)
    assert_same(actual, ReferenceEvaluator(made).run(None, feed))
    assert formats == [expected]


FILTERS = {
    "float16": (np.float16, None, 0, "f16"),
    "one scale": (np.uint8, None, 0, "u8"),
    "by filter": (np.int8, "filters", 0, "i8"),
    "by channel": (np.int8, "channels", 0, "bf16"),
    "four bits by channel": (ml_dtypes.int4, "channels", 0, "i8"),
    "by tap": (np.int8, "taps", 0, "i8"),
    "blocks": (ml_dtypes.uint4, "channels", 12, "u4"),
    "a partial block": (ml_dtypes.int4, "channels", 20, "u4"),
}


@pytest.mark.parametrize(
    ("operator", "taps", "groups"),
    [
        ("Conv<pads = [1, 0, 1, 2], strides = [1, 2]>", (3, 3), 1),
        ("Conv<group = 2, dilations = [2]>", (3,), 2),
        ("Conv<pads = [1, 1, 1, 1, 1, 1]>", (2, 3, 2), 1),
        ("ConvTranspose<pads = [1, 1, 1, 1], strides = [2, 2]>", (4, 3), 1),
        ("ConvTranspose<group = 2, strides = [3]>", (7,), 2),
        ("ConvTranspose", (3, 2), 1),
        ("ConvTranspose<strides = [4]>", (8,), 1),  # whose taps outnumber the pixels
    ],
)
@pytest.mark.parametrize("kind", FILTERS)
def test_filters_are_never_expanded(kind, operator, taps, groups):
    """They are too many for constant folding, which would widen them."""
    dtype, along, block, expected = FILTERS[kind]
    bits = 4 if "4" in np.dtype(dtype).name else 8
    is_transposed = "Transpose" in operator
    shape = (96, 260 // groups, *taps) if is_transposed else (260, 96 // groups, *taps)
    axis = {"filters": int(is_transposed), "channels": int(not is_transposed)}.get(along, 2)
    each = [shape[axis]] if along else []
    if block:
        each = [-(-size // block) if n == axis else size for n, size in enumerate(shape)]
    weights = {"w": integers(dtype, *shape, bits=bits), "s": scales(*each)}
    weights["z"] = integers(dtype, *each, bits=bits)
    widened = f"DequantizeLinear<axis = {axis}, block_size = {block}>(w, s, z)"
    widened = "Cast<to = 1>(w)" if dtype == np.float16 else widened
    feed = {"x": normal(2, 96, *[7] * len(taps)) / 8}
    actual, formats = run(model(f"v = {widened}\ny = {operator}(x, v)", feed, weights), feed)

    (floats,) = ReferenceEvaluator(model(f"y = {widened}", {}, weights)).run(None, {})
    assert_same(
        actual, reference(model(f"y = {operator}(x, v)", feed, {"v": floats})).run(None, feed)
    )
    straddles_groups = is_transposed and groups > 1 and block and 96 // groups % block
    assert set(formats) == {f"floats of {'f32' if straddles_groups else expected}"}


@pytest.mark.parametrize("strides", [1, 2])
def test_a_transposed_convolution_multiplies_integers(strides):
    feed = {"x": integers(np.uint8, 2, 96, 7, 6)}
    weights = {"w": integers(np.int8, 96, 176, 4, 3), "s": scales(176), "t": scales()}
    body = f"""u = DequantizeLinear(x, t, z)
        v = DequantizeLinear<axis = 1>(w, s)
        y = ConvTranspose<pads = [1, 0, 1, 1], strides = [{strides}, {strides}]>(u, v)"""
    actual, formats = run(made := model(body, feed, weights | {"z": np.uint8(100)}), feed)
    assert_same(actual, reference(made).run(None, feed))
    assert set(formats) == {"exact of i8"}


class Requests(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("form", [quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator])
def test_a_network_from_onnx_runtimes_quantiser(form, tmp_path):
    body = """
        a = Conv<pads = [1, 1, 1, 1]>(x, f, b)
        r = Relu(a)
        d = Conv<pads = [1, 1, 1, 1], group = 16>(r, g)
        s = Add(d, r)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(s)
        q = GlobalAveragePool(p)
        v = Flatten(q)
        y = Gemm<transB = 1>(v, w)
    """
    feed = {"x": normal(2, 3, 12, 12)}
    weights = {
        "f": normal(16, 3, 3, 3),
        "b": normal(16),
        "g": normal(16, 1, 3, 3),
        "w": normal(40, 16),
    }
    path, made = tmp_path / "model.onnx", model(body, feed, weights, "float[n2, 40] y")
    options = {
        "per_channel": True,
        "reduce_range": True,
        "activation_type": quantization.QuantType.QUInt8,
    }
    quantization.quantize_static(made, path, Requests(feed), form, **options)
    made = onnx.load(path)
    ((actual,), formats), (expected,) = run(made, feed), reference(made).run(None, feed)
    assert_allclose(actual, expected, atol=np.ptp(expected) / 250)
    assert formats == ["exact of i8", "depthwise", "exact of i8"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = com.microsoft.MatMulNBits<K = 64, N = 9, block_size = 32>(x, w, s)", "MatMulNBits"),
        (
            "y = com.microsoft.MatMulNBits<K = 32, N = 8, block_size = 32>(x, w, s)",
            "last axis of 32",
        ),
        ("y = QuantizeLinear<axis = 1>(x, s)", "does not fit axis 1"),
    ],
)
def test_parameters_that_do_not_fit_are_refused(body, message):
    feed, weights = {"x": normal(1, 64)}, {"w": integers(np.uint8, 8, 2, 16), "s": scales(16)}
    with pytest.raises(ValueError, match=message):
        run(model(body, feed, weights), feed)
