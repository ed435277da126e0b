"""Shapes and refusals for generated attributes, against ONNX Runtime.

Each generator gives the shapes of a node's inputs, its call, and the constants that it reads.
"""

import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

import onnx_analysis as oa
import onnx_samples as samples


def ints(random, count, low, high):
    return [random.randint(low, high) for _ in range(count)]


def nearly(random, size):
    """Mostly `size`, and now and then one that does not fit."""
    return size + (random.randrange(12) == 11)


def call(op, operands, **attributes):
    given = (f"{name}={value!r}" for name, value in attributes.items() if value is not None)
    return f"{op}<{', '.join(given)}>({operands})".replace("<>", "").replace("'", '"')


def placement(random, rank):
    chosen = {"strides": ints(random, rank, 1, 3)}
    if random.random() < 0.3:
        return chosen | {"auto_pad": random.choice(["SAME_UPPER", "SAME_LOWER"])}
    chosen["dilations"] = ints(random, rank, 1, 2)
    if random.random() < 0.2:
        return chosen | {"auto_pad": "VALID"}
    return chosen | {"pads": ints(random, 2 * rank, 0, random.choice([1, 1, 2]))}


def pooling(random):
    rank, op = random.randint(1, 2), random.choice(["MaxPool", "AveragePool", "LpPool"])
    attributes = placement(random, rank)
    # ONNX Runtime cannot pad for SAME if a stride is over the kernel's size.
    kernel = ints(random, rank, 2 if "dilations" in attributes else 3, 3)
    attributes |= {"kernel_shape": kernel, "ceil_mode": random.randint(0, 1)}
    return {"x": [1, 2, *ints(random, rank, 1, 9)]}, call(op, "x", **attributes), {}


def convolution(random):
    rank, group = random.randint(1, 2), random.randint(1, 2)
    attributes = placement(random, rank)
    shapes = {
        "x": [2, nearly(random, 2 * group), *ints(random, rank, 1, 9)],
        "w": [nearly(random, 3 * group), 2, *ints(random, rank, 1, 3)],
        "b": [nearly(random, 3 * group)],
    }
    return shapes, call("Conv", "x, w, b", group=group, **attributes), {}


def transposed_convolution(random):
    rank, group = random.randint(1, 2), random.randint(1, 2)
    attributes, lengths = placement(random, rank), ints(random, rank, 1, 6)
    if random.random() < 0.5:
        attributes["output_padding"] = [random.randrange(n) for n in attributes["strides"]]
    if random.random() < 0.3:
        pairs = zip(lengths, attributes["strides"], strict=True)
        attributes["output_shape"] = [max(n * step + random.randint(-2, 1), 1) for n, step in pairs]
    shapes = {
        "x": [2, nearly(random, 2 * group), *lengths],
        "w": [2 * group, 3, *ints(random, rank, 1, 3)],
    }
    return shapes, call("ConvTranspose", "x, w", group=group, **attributes), {}


def resize(random):
    shapes = {"x": [1, 1, *(random.choice([3, 5, 10, 30, 90, 640]) for _ in range(2))]}
    axes = random.choice([[2, 3], [3, 2], [2]])
    if random.random() < 0.6:
        scales = [random.choice([0.1, 0.35, 0.5, 0.7, 0.9, 1 / 3, 1.1, 1.4, 2.0]) for _ in axes]
        return shapes, call("Resize", 'x, "", s', axes=axes), {"s": np.float32(scales)}
    policy = random.choice(["stretch", "not_larger", "not_smaller"])
    text = call("Resize", 'x, "", "", s', axes=axes, keep_aspect_ratio_policy=policy)
    return shapes, text, {"s": np.int64(ints(random, len(axes), 1, 20))}


def einsum(random):
    sizes, shapes, terms = {"i": 2, "j": 3, "k": 4, "l": 5}, {}, []
    ellipsis = random.choice(["", "..."])
    for name in "abc"[: random.randint(1, 3)]:
        letters = random.sample(sorted(sizes), random.randint(1, 3))
        shape = [6] * bool(ellipsis) + [sizes[letter] for letter in letters]
        shapes[name] = [1 if random.random() < 0.25 else nearly(random, size) for size in shape]
        terms.append(ellipsis + "".join(letters))
    used = sorted(set("".join(terms)) - {"."})
    result = "->" + ellipsis + "".join(random.sample(used, random.randint(0, len(used))))
    equation = ",".join(terms) + random.choice([result, ""])
    return shapes, call("Einsum", ", ".join(shapes), equation=equation), {}


def pad(random):
    axes = random.sample([0, -2, 2], random.randint(1, 3))
    pads = np.int64(ints(random, nearly(random, 2 * len(axes)), -1, 3))
    return {"x": ints(random, 3, 3, 5)}, 'Pad(x, p, "", a)', {"p": pads, "a": np.int64(axes)}


def attention(random):
    kv_heads, keys = random.randint(1, 2), random.randint(1, 5)
    heads, past = kv_heads * random.randint(1, 2), random.randint(1, 3)
    shapes = {"q": [2, heads, 3, 8], "k": [2, kv_heads, keys, nearly(random, 8)]}
    shapes["v"], counts = [2, kv_heads, nearly(random, keys), 4], {}
    if random.random() < 0.5:
        shapes = {name: [b, n, h * d] for name, (b, h, n, d) in shapes.items()}
        counts = {"q_num_heads": heads, "kv_num_heads": kv_heads}
    operands = "q, k, v"
    if random.random() < 0.5:
        shapes |= {"pk": [2, kv_heads, past, 8], "pv": [2, kv_heads, past, 4]}
        operands += ', "", pk, pv'
    return shapes, "keys, values, scores = " + call("Attention", operands, **counts), {}


def slicing(random):
    bounds = [*range(-7, 8), 2**63 - 1, -(2**63), 2**31 - 1]
    constants = {name: np.int64([random.choice(bounds)]) for name in ("s", "e")}
    constants |= {"a": np.int64([-1]), "t": np.int64([random.choice([1, 1, 2, 3, -1, -2])])}
    return {"x": ints(random, 2, 0, 6)}, "Slice(x, s, e, a, t)", constants


def layout(random):
    shape = [random.choice([1, 2, 4, 6]) for _ in range(4)]
    text, constant = random.choice(
        [
            ("Reshape(x, k)", [0, -1, random.randint(1, 4)]),
            ("Tile(x, k)", ints(random, 4, 1, 3)),
            ("Expand(x, k)", [3, 1, 1, 1, 4]),
            ("Squeeze(x, k)", [random.randint(-4, 3)]),
            ("Gather<axis=1>(x, k)", [random.randint(-3, 2)]),
            (f"Flatten<axis={random.randint(-4, 4)}>(x)", [0]),
            ("Concat<axis=2>(x, x, x)", [0]),
            ("z = Split<axis=3, num_outputs=2>(x)", [0]),
            ("DepthToSpace<blocksize=2>(x)", [0]),
            ("SpaceToDepth<blocksize=2>(x)", [0]),
        ]
    )
    return {"x": [*shape[:3], shape[3] + 1]}, text, {"k": np.int64(constant)}


GENERATORS = [
    *(pooling, convolution, transposed_convolution, resize),
    *(einsum, pad, attention, slicing, layout),
]


def one_node(shapes, text, constants, opset):
    """A model whose every dimension has a name, as `x_0`. Its first result is `y`."""
    inputs = (
        f"float[{','.join(f'{name}_{axis}' for axis in range(len(shape)))}] {name}"
        for name, shape in shapes.items()
    )
    others, _, text = text.rpartition(" = ")
    results = f"y, {others}" if others else "y"
    proto = samples.parse(f"g ({', '.join(inputs)}) => ({results}) {{ {results} = {text} }}", opset)
    return samples.with_weights(proto, **constants)


@pytest.mark.parametrize("generator", GENERATORS)
@given(random=st.randoms(use_true_random=False), opset=st.sampled_from([19, 23]))
def test_shapes_and_refusals_are_the_runtimes(generator, random, opset):
    shapes, text, constants = generator(random)
    proto = one_node(shapes, text, constants, 23 if generator is attention else opset)
    model = oa.load(proto)
    feeds = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    report = oa.analyze(model, shapes)
    errors = [finding.message for finding in report.findings if finding.severity == "error"]
    try:
        expected = [output.shape for output in samples.run(proto, **feeds)]
    except samples.refusals() as refusal:
        assert errors, (shapes, text, constants, refusal)
        return
    assert ([row.shape for row in report.outputs], errors) == (expected, []), (shapes, text)

    if generator is pooling and min(shapes["x"][2:]) < 5:
        return  # A formula is for inputs that are no shorter than a window.
    sizes = {f"{name}_{i}": n for name, shape in shapes.items() for i, n in enumerate(shape)}
    for row, shape in zip(oa.analyze(model).outputs, expected, strict=True):
        for formula, size in zip(row.shape, shape, strict=True):
            assert formula is None or eval(str(formula), {}, sizes) == size, (shapes, text, formula)


IMAGE = "float[1,4,5,5] x"
STEPS = "float[5,2,3] x"


@pytest.mark.parametrize(
    ("inputs", "text"),
    [
        (f"{IMAGE}, float[4,4,3,3] w", "Conv<kernel_shape=[2,2]>(x, w)"),
        (f"{IMAGE}, float[4,4,3,3] w", 'Conv<auto_pad="VALID", pads=[1,1,1,1]>(x, w)'),
        (f"{IMAGE}, float[4,4,3] w", "Conv(x, w)"),
        (f"{IMAGE}, float[4,2,3,3] w", 'com.microsoft.FusedConv<activation="Relu">(x, w)'),
        ("uint8[1,4,5,5] x, uint8[4,2,3,3] w", "ConvInteger(x, w)"),
        ("float[2,3] a, float[3,5] b, float[4] c", "Gemm(a, b, c)"),
        ("float[2,3] a, float[4,5] b", "com.microsoft.FusedMatMul(a, b)"),
        (f"{IMAGE}, float[3] c", "InstanceNormalization(x, c, c)"),
        (f"{IMAGE}, float[3] c", "LayerNormalization(x, c, c)"),
        (f"{IMAGE}, float[3] c", "PRelu(x, c)"),
        (f"{IMAGE}, float[3] c", "QuantizeLinear(x, c)"),
        (f"{IMAGE}, float[3] c", "Clip(x, c)"),
        (f"{IMAGE}, int64[1,1,6,1] i", "GatherElements<axis=1>(x, i)"),
        (IMAGE, "GatherND(x, k)"),
        (IMAGE, "CumSum(x, k)"),
        (IMAGE, "Transpose<perm=[1,0]>(x)"),
        ("int64[1] x", "Div(x, zero)"),
        ("float[3,3] x, int64[2,2] i, float[2,3] u", "ScatterElements(x, i, u)"),
        ("float[3,3] x, int64[2,1] i, float[2,2] u", "ScatterND(x, i, u)"),
        (f"{STEPS}, float[1,16,4] w, float[1,16,4] r", "LSTM<hidden_size=4>(x, w, r)"),
        (f"{STEPS}, float[1,12,3] w, float[1,12,5] r", "GRU<hidden_size=4>(x, w, r)"),
        ("float[1,3] x", 'Einsum<equation="ii->i">(x)'),
        ("float[2,3,4] x, float[4] w", 'Einsum<equation="...i,...i->...">(x, w)'),
        ("float[2,3,4] x", 'Einsum<equation="...i->i">(x)'),
        (f"{IMAGE}, float[2] c, int64[8] p", "Pad(x, p, c)"),
        (f"{IMAGE}, int64[2] d", "Trilu(x, d)"),
        (IMAGE, "ReduceSum(x, zero)"),
        ("float[2,3] x", "GlobalMaxPool(x)"),
        ("float[2] x", "LpNormalization<axis=1>(x)"),
        (f"{IMAGE}, float[4,4,2,2] w, float[1,8,4,3] o", "DeformConv(x, w, o)"),
        ("float[1,1,2] x, int64[1,1,3] i", "MaxUnpool<kernel_shape=[2]>(x, i)"),
        ("float[1,2,4] b, float[1,1,3] s", "NonMaxSuppression(b, s)"),
        (f"{STEPS}, int64[3] n", "ReverseSequence(x, n)"),
        ("float[1,2,3,8] x, float[9,4] c, int64[1,4] p", "RotaryEmbedding(x, c, c, p)"),
        ("float[3,5] x, int64[4] t", "SoftmaxCrossEntropyLoss(x, t)"),
        (
            "uint8[2,4] a, uint8[4,3] b, float s, uint8 z, float[2] t",
            "QLinearMatMul(a, s, z, b, t, z, s, z)",
        ),
        (
            "float[2] s, float[3,3] x",
            "Scan(s, x) <num_scan_inputs=1, body = b (old, row) => (new) { new = Add(old, row) }>",
        ),
        ("float[1,2,4,8] q, float[4,7] m", "Attention(q, q, q, m)"),
    ],
)
def test_check_refuses_what_the_runtime_refuses(inputs, text):
    constants = "<int64[1] k = {4}, int64 zero = {0}>"
    proto = samples.parse(f"g ({inputs}) => (y) {constants} {{ y = {text} }}", 23)
    with pytest.raises(samples.refusals()):
        samples.run(proto, **samples.ones_for(proto))
    errors = [f.code for f in oa.check(oa.load(proto)) if f.severity == "error"]
    assert errors == ["shape-mismatch"]


@pytest.mark.parametrize(
    ("inputs", "text"),
    [
        ("float[7] x", "y, i = TopK(x, zeros)"),
        ("float[2,0] x", "y, i = TopK(x, zeros)"),
        ("float[0,3] x", "y, i = TopK(x, ones)"),
        ("float[1,3] x", "y, i = TopK<axis=0>(x, ones)"),
        ("float x", "y = HannWindow(zero)"),
        ("float x", "y = HammingWindow(ones)"),
        ("float[1,4,1] x", "y = DFT(x, ones)"),
        ("float[1,4,1] x", 'y = STFT(x, ones, "", ones)'),
        ("float[2,3] x, float[0,5] w", "y = Concat<axis=0>(x, w)"),
        ("float[0] x", "s = SplitToSequence(x, none)  y = SequenceLength(s)"),
        ("float[3] x", "y = Tile(x, zeros)"),
        ("float[0] x", "y = Gather(x, none)"),
        ("float[1,1] x", "y = Reshape(x, none)"),
        ("float[2,0] x, float[0,3] w", "y = Gemm(x, w)"),
        ("float[0,2,3] x, float[1,2,3] w", "y = Conv(x, w)"),
        ("float[1,0,4] x, float[1,1,0] s", "y = NonMaxSuppression(x, s, zeros)"),
    ],
)
def test_check_accepts_the_edge_values_that_the_runtime_accepts(inputs, text):
    constants = {"zero": np.array(0), "zeros": np.int64([0]), "ones": np.int64([1])}
    constants["none"] = np.int64([])
    proto = samples.parse(f"g ({inputs}) => (y) {{ {text} }}", 23)
    feeds = samples.ones_for(proto) | constants
    report = oa.analyze(oa.load(samples.with_weights(copy.deepcopy(proto), **constants)))
    assert [finding for finding in report.findings if finding.severity == "error"] == []

    # The runtime would apply ONNX's inference to any size or value that it knew beforehand.
    proto.graph.ClearField("input")
    for name, x in feeds.items():
        dtype = helper.np_dtype_to_tensor_dtype(x.dtype)
        proto.graph.input.append(helper.make_tensor_value_info(name, dtype, [None] * x.ndim))
    (y,) = samples.run(proto, **feeds)
    is_open = "Suppression" in text or "Sequence" in text
    assert is_open or report.outputs[0].shape == y.shape


@pytest.mark.parametrize("k", [-1, 8])
def test_top_k_of_more_than_there_are_or_of_fewer_than_none_is_an_error(k):
    proto = samples.parse(f"g (float[7] x) => (y) <int64[1] k = {{{k}}}> {{ y, i = TopK(x, k) }}")
    assert [finding.code for finding in oa.check(oa.load(proto))] == ["shape-mismatch"]


@pytest.mark.parametrize(("op", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_scales_are_float32_in_old_opsets_too(op, opset):
    text = f"g ({IMAGE}) => (y) <float[4] s = {{1, 1, 1.4, 2.6}}> {{ y = {op}(x, s) }}"
    proto = samples.parse(text, opset)
    (y,) = samples.run(proto, **samples.ones_for(proto))
    assert oa.analyze(oa.load(proto)).outputs[0].shape == y.shape == (1, 4, 7, 13)


@pytest.mark.parametrize("dims", ["", "[3]", "[2,3]"])
def test_nonzero_has_a_row_for_each_axis_and_one_for_a_scalar(dims):
    proto = samples.parse(f"g (float{dims} x) => (y) {{ y = NonZero(x) }}")
    (y,) = samples.run(proto, **samples.ones_for(proto))
    assert oa.analyze(oa.load(proto)).outputs[0].shape[0] == len(y)
