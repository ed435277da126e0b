"""The operators of ONNX Runtime's own domain, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

from graph_protocol import InputError
from onnx_analysis.runtime import InferenceSession
from onnx_runtime_checks import agreeing, kernels, normal

X = normal(2, 5, 16)
SEEN = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
COS, SIN = np.cos(normal(32, 4)), np.sin(normal(32, 4))


def node(op, operands, outputs="y", opset=17, **attributes):
    """One node and its feed. Only last axes are fixed. A dot marks the default domain."""
    feed = {f"x{n}": np.asarray(x) for n, x in enumerate(operands) if x is not None}
    helper, names = onnx.helper, [name.strip("_") for name in outputs.split()]
    domain = "" if op.startswith(".") else "com.microsoft"
    inputs = [f"x{n}" if x is not None else "" for n, x in enumerate(operands)]
    graph = helper.make_graph(
        [helper.make_node(op.lstrip("."), inputs, names, domain=domain, **attributes)],
        "g",
        [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(x.dtype),
                [*[None] * (x.ndim - 1), *x.shape[-1:]],
            )
            for name, x in feed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in names if name],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), feed


def check(op, operands, outputs="y", tolerance=2e-5, **attributes):
    model, feed = node(op, operands, outputs, **attributes)
    assert kernels(agreeing(model, feed, tolerance=tolerance))


def many(*shapes):
    return [shape and normal(*shape, seed=n) for n, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    ("op", "operands", "attributes"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, normal(16)], {}),
        ("FastGelu", [X, normal(16)], {}),
        ("QuickGelu", [X], {}),
        ("FusedMatMul", many((2, 4, 3), (5, 4)), {"transA": 1, "transB": 1, "alpha": 0.5}),
        (
            "FusedMatMul",
            many((3, 2, 4), (5, 2, 4)),
            {"transBatchA": 1, "transBatchB": 1, "transB": 1},
        ),
        ("FusedMatMul", many((4,), (2, 4, 3)), {"transA": 1}),
        ("FusedGemm", many((3, 4), (5, 4), (5,)), {"transB": 1, "activation": "Relu"}),
        ("FusedGemm", many((3, 4), (4, 5)), {"activation": "LeakyRelu", "activation_alpha": 0.25}),
        (".LayerNormalization", [X, *many((16,), (16,))], {"opset": 11}),
    ],
)
def test_fused_activations_and_matmuls(op, operands, attributes):
    check(op, operands, **attributes)


@pytest.mark.parametrize(
    "attributes",
    [
        {"activation": "Clip", "activation_params": [0.0, 6.0]},
        {"activation": "HardSigmoid", "activation_params": [0.25, 0.4]},
    ],
)
def test_a_fused_convolution_adds_its_residual_before_the_activation(attributes):
    operands = many((1, 4, 6, 6), (6, 2, 3, 3), (6,), (1, 6, 3, 3))
    check("FusedConv", operands, group=2, pads=[1] * 4, strides=[2, 2], **attributes)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float16, 2e-3)])
def test_norms_with_a_skip(dtype, tolerance):
    operands = [x.astype(dtype) for x in (X, *many((5, 16), (16,), (16,), (16,)))]
    check("SkipLayerNormalization", operands, "y _ _ sum", tolerance, epsilon=0.5)
    check("SkipSimplifiedLayerNormalization", operands[:4], "y _ _ sum", tolerance, epsilon=0.5)
    check(".SimplifiedLayerNormalization", operands[::3], "y rstd", tolerance)


def test_embeddings():
    words = np.int32([[3, 1, 4, 1, 5], [9, 2, 6, 0, 0]])
    word_table, position_table, segment_table, *affine = many((10, 8), (7, 8), (2, 8), (8,), (8,))
    operands = [words, words % 2, word_table, position_table, segment_table, *affine, SEEN]
    check("EmbedLayerNormalization", operands, "y lengths sum")
    operands = [words, None, word_table, position_table, None, *affine, None, words[:1]]
    check("EmbedLayerNormalization", operands, "y lengths")
    model, feed = node("EmbedLayerNormalization", [words - 1, *operands[1:]])
    with pytest.raises(IndexError, match="a word's id is out of range"):
        InferenceSession(model).run(None, feed)


def test_quantised_embeddings():
    words = np.int32([[3, 1, 4, 1, 5], [9, 2, 6, 0, 0]])
    codes = [(x * 30 + 128).astype("u1") for x in many((10, 8), (7, 8), (2, 8), (8,), (8,))]
    scales, zeros = np.float32([1, 2, 3, 4, 5]) / 100, np.uint8([120, 124, 128, 132, 136])
    check("QEmbedLayerNormalization", [words, words % 2, *codes, SEEN, *scales, *zeros], "y counts")


@pytest.mark.parametrize(
    ("mask", "attributes"),
    [
        (None, {"unidirectional": 1}),
        (SEEN, {"qkv_hidden_sizes": [12, 12, 24], "scale": 0.125}),
        (np.int32([5, 3]), {"mask_filter_value": -2.0}),
        (np.int32([5, 4, 0, 2]), {}),
        (np.int32(normal(2, 5, 5) > -0.5), {}),
    ],
)
def test_attention_with_its_projections(mask, attributes):
    check("Attention", [X, normal(16, 48) / 4, normal(48), mask], num_heads=2, **attributes)


def test_attention_with_a_cache_or_a_bias_of_the_scores():
    weight, bias, past, score_bias = many((16, 48), (48,), (2, 2, 2, 3, 8), (1, 2, 5, 5))
    operands = [X, weight / 4, bias, None]
    check("Attention", [*operands, past], "y present", num_heads=2, unidirectional=1)
    check("Attention", [*operands, None, score_bias], num_heads=2)


def test_attention_with_quantised_projections():
    x, weight = (X * 20 + 128).astype("u1"), (normal(16, 48) * 15).astype("i1")
    scales, zeros = (np.float32(0.05), abs(normal(48)) / 50), (np.uint8(128), np.zeros(48, "i1"))
    check("QAttention", [x, weight, normal(48), *scales, SEEN, *zeros], num_heads=2)


@pytest.mark.parametrize(
    ("operands", "outputs", "attributes"),
    [
        ([*many((2, 3, 16), (2, 5, 16), (2, 5, 8), (40,)), SEEN], "y", {}),
        (many((2, 3, 16), (2, 2, 5, 8), (2, 2, 5, 8), (48,)), "y", {}),
        (many((2, 1, 16), (2, 5, 16), (2, 5, 16)), "y", {"unidirectional": 1}),
        (
            many(*[(2, 3, 16)] * 3, None, None, (2, 1, 3, 7), *[(2, 2, 4, 8)] * 2),
            "y keys values",
            {"unidirectional": 1},
        ),
    ],
    ids=["cross", "cached keys", "one query", "past"],
)
def test_multi_head_attention(operands, outputs, attributes):
    check("MultiHeadAttention", operands, outputs, num_heads=2, **attributes)


@pytest.mark.parametrize(
    ("x", "positions", "attributes"),
    [
        (X, [7], {}),
        (X, SEEN * 9, {"interleaved": 1, "num_heads": 1, "rotary_embedding_dim": 8}),
        (normal(2, 3, 5, 8), SEEN * 9, {}),
    ],
)
def test_rotary_embedding(x, positions, attributes):
    check("RotaryEmbedding", [x, np.int64(positions), COS, SIN], **attributes)


def grouped(length, totals, capacity, *, is_packed=False, positions=None, **attributes):
    """Four heads of queries on two of keys. `totals` are the texts' lengths after this step."""
    batch = len(totals)
    widths = (128, None, None) if is_packed else (64, 32, 32)
    operands = many(*(n and (batch, length, n) for n in widths), *[(batch, 2, capacity, 16)] * 2)
    operands += [np.int32(totals) - 1, np.int32(max(totals))]
    if "do_rotary" in attributes:
        operands += [np.cos(normal(32, 8)), np.sin(normal(32, 8)), positions]
    attributes |= {"num_heads": 4, "kv_num_heads": 2}
    return node("GroupQueryAttention", operands, "y keys values", **attributes)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(
            grouped(5, [5, 3], 0, do_rotary=1, positions=np.int64(SEEN * 3)), id="padded prompts"
        ),
        pytest.param(
            grouped(5, [5], 9, is_packed=True, local_window_size=2, scale=0.5), id="packed"
        ),
        pytest.param(grouped(1, [7, 4], 6, do_rotary=1, rotary_interleaved=1), id="tokens"),
        pytest.param(grouped(1, [7], 12, local_window_size=3, softcap=2.0), id="long cache"),
        pytest.param(
            grouped(3, [9], 6, do_rotary=1, positions=np.int64([[4, 2, 8]])), id="more of a prompt"
        ),
    ],
)
def test_group_query_attention(case):
    assert kernels(agreeing(*case))


def test_a_length_beyond_the_cache_is_refused():
    model, feed = grouped(1, [9], 4)
    with pytest.raises(IndexError, match="seqlens_k does not fit the cache"):
        InferenceSession(model).run(None, feed)


def test_what_has_no_kernel_goes_to_the_runtime():
    model, feed = grouped(1, [5], 4, smooth_softmax=1)
    assert "only for plain causal attention" in agreeing(model, feed, fallback=True).explain()


def test_heads_that_do_not_fit_are_named():
    model, feed = node("MultiHeadAttention", [X, X, X], num_heads=3)
    with pytest.raises(InputError, match="does not fall into 3 heads"):
        InferenceSession(model).run(None, feed)
