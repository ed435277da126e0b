"""Cost rules, against counts that ONNX Runtime makes for us.

With every operand filled with ones, each output of a sum of products is its number of terms.
"""

import pytest

import onnx_analysis as oa
import onnx_samples as samples

ONE = "<float s = {1}, uint8 z = {0}>"
SUMS_OF_PRODUCTS = [
    ("float[2,1,3,4] a, float[5,4,6] b", "MatMul(a, b)"),
    ("float[4] a, float[5,4,6] b", "MatMul(a, b)"),
    ("float[3,4] a, float[4] b", "MatMul(a, b)"),
    ("float[4,3] a, float[5,4] b", "Gemm<transA=1, transB=1>(a, b)"),
    ("float[2,6,9,8] a, float[4,3,3,2] b", "Conv<group=2, strides=[2,1], dilations=[1,2]>(a, b)"),
    ("float[1,2,5,5,5] a, float[3,2,2,2,2] b", "Conv(a, b)"),
    ("float[2,4,5] a, float[4,3,3] b", "ConvTranspose<group=2, strides=[2]>(a, b)"),
    ("float[2,3,4] a, float[2,4,5] b", 'Einsum<equation="bij, bjk -> bik">(a, b)'),
    ("float[7,1,3,4] a, float[7,2,5,4] b", 'Einsum<equation="...id,...jd->...ij">(a, b)'),
    ("float[3,4] a, float[4,5] b", 'Einsum<equation="ij,jk">(a, b)'),
    ("uint8[3,4] a, uint8[4,5] b", "MatMulInteger(a, b)"),
    ("uint8[1,2,5,5] a, uint8[3,2,2,2] b", "ConvInteger(a, b)"),
    ("uint8[3,4] a, uint8[4,5] b", "QLinearMatMul(a, s, z, b, s, z, s, z)"),
    ("uint8[1,2,5,5] a, uint8[3,2,2,2] b", "QLinearConv(a, s, z, b, s, z, s, z)"),
    ("float[2,4,3] a, float[5,4] b", "com.microsoft.FusedMatMul<transA=1, transB=1>(a, b)"),
    ("float[3,2,4] a, float[2,4,5] b", "com.microsoft.FusedMatMul<transBatchA=1>(a, b)"),
    ("uint8[3,4] a, uint8[5,4] b", "com.microsoft.QGemm<transB=1>(a, s, z, b, s, z)"),
    ("uint8[2,3,4] a, uint8[4,5] b", "com.microsoft.MatMulIntegerToFloat(a, b, s, s)"),
    ("float[3,4] a, uint8[4,5] b", "com.microsoft.DynamicQuantizeMatMul(a, b, s)"),
]

MS, ML = "com.microsoft.", "ai.onnx.ml."
# A batch of 2, with 5 steps or queries, 7 keys and 4 heads.
FORMULAS = [
    ("float[3,4] a", 'Einsum<equation="ij->j">(a)', 0),
    ("float[2,3] a, float[3,4] b, float[4,5] c", 'Einsum<equation="ij,jk,kl">(a, b, c)', 24 + 40),
    ("float[5,2,3] x, float[1,4,3] w, float[1,4,4] r", "RNN<hidden_size=4>(x, w, r)", 10 * 4 * 7),
    (
        "float[5,2,3] x, float[1,12,3] w, float[1,12,4] r",
        "GRU<hidden_size=4>(x, w, r)",
        10 * 12 * 7,
    ),
    (
        "float[5,2,3] x, float[2,16,3] w, float[2,16,4] r",
        'LSTM<hidden_size=4, direction="bidirectional">(x, w, r)',
        2 * 10 * 16 * 7,
    ),
    (
        "float[5,2,3] x, int8[1,3,16] w, int8[1,4,16] r, float[1] k, int8[1] p",
        MS + 'DynamicQuantizeLSTM<hidden_size=4>(x, w, r, "", "", "", "", "", k, p, k, p)',
        10 * 16 * 7,
    ),
    (
        "float[2,4,5,8] q, float[2,2,7,8] k, float[2,2,7,6] v",
        "Attention(q, k, v)",
        2 * 4 * 5 * 7 * (8 + 6),
    ),
    (
        "float[2,5,32] q, float[2,7,32] k, float[2,7,24] v",
        "Attention<q_num_heads=4, kv_num_heads=4>(q, k, v)",
        2 * 4 * 5 * 7 * (8 + 6),
    ),
    (
        "float[2,5,32] q, float[2,4,32] k, float[2,4,3,8] past",
        MS + 'MultiHeadAttention<num_heads=4>(q, k, k, "", "", "", past, past)',
        2 * 4 * 5 * 7 * 16,
    ),
    (
        "float[2,5,32] q, float[2,4,7,8] k, float[2,4,7,8] v",
        MS + "MultiHeadAttention<num_heads=4>(q, k, v)",
        2 * 4 * 5 * 7 * 16,
    ),
    ("float[4,2] x", ML + "LinearRegressor<coefficients=[1., 2.], intercepts=[0.]>(x)", 8),
    ("float[4,2] x", ML + "Scaler<offset=[0., 0.], scale=[1., 2.]>(x)", 0),
    ("float[4,2] x", ML + 'Normalizer<norm="L1">(x)', 0),
    ("float[4,2] x", ML + "Imputer<imputed_value_floats=[1.]>(x)", 0),
    ("float[4,2] x, int64[3] i", ML + "ArrayFeatureExtractor(x, i)", 0),
    ("float[4,2] x", ML + "FeatureVectorizer<inputdimensions=[2, 2]>(x, x)", 0),
    ("uint8[1,2,4,4] x", MS + "QLinearGlobalAveragePool(x, s, z, s, z)", 0),
    ("uint8[1,2,5,5] x", MS + "QLinearAveragePool<kernel_shape=[2,3]>(x, s, z, s, z)", 0),
    ("uint8[2,8] x", MS + "QLinearConcat<axis=1>(s, z, x, s, z, x, s, z)", 0),
    ("uint8[2,1] a, uint8[3] b", MS + "QLinearAdd(a, s, z, b, s, z, s, z)", 0),
    ("float[1,2,8,8] x, float[2,2,3,3] w", MS + 'FusedConv<activation="Relu">(x, w)', 36 * 36),
    (
        "float[2,5,6] x, float[6,96] w, float[96] b",
        MS + "Attention<num_heads=4>(x, w, b)",
        10 * 6 * 96 + 2 * 4 * 5 * 5 * 16,
    ),
    (
        "float[2,5,32] x, uint8[6,1,16] w, float[6] k",
        MS + "MatMulNBits<K=32, N=6, bits=4, block_size=32>(x, w, k)",
        10 * 32 * 6,
    ),
]


def analyze_and_run(inputs, call, results="y", constants=ONE):
    proto = samples.parse(f"g ({inputs}) => ({results}) {constants} {{ {results} = {call} }}", 23)
    feeds = samples.ones_for(proto)
    feeds.update({name: 0 * array for name, array in feeds.items() if name == "p"})
    report, outputs = oa.analyze(oa.load(proto)), samples.run(proto, **feeds)
    found = [(row.dtype, row.shape) for row in report.outputs]
    assert found == [(output.dtype.name, output.shape) for output in outputs]
    return report, outputs[0]


@pytest.mark.parametrize(("inputs", "call"), SUMS_OF_PRODUCTS)
def test_sums_of_products(inputs, call):
    report, terms = analyze_and_run(inputs, call)
    assert report.macs == round(terms.sum(dtype=float)) > 0


@pytest.mark.parametrize(("inputs", "call", "macs"), FORMULAS)
def test_formulas(inputs, call, macs):
    assert analyze_and_run(inputs, call)[0].macs == macs


def test_stft_of_a_signal_without_its_last_axis_as_torch_exports_it():
    constants = "<int64 step = {4}, int64 length = {8}>"
    report, _ = analyze_and_run(
        "float[1,32] x, float[8] w", "STFT<onesided=1>(x, step, w, length)", constants=constants
    )
    assert (report.macs, report.findings) == (0, ())


def test_attention_counts_its_cache():
    inputs = "float[2,4,1,8] q, float[2,4,6,8] past"
    report, _ = analyze_and_run(inputs, 'Attention(q, q, q, "", past, past)', "y, k, v")
    assert report.macs == 2 * 4 * 7 * 16


def test_group_query_attention():
    report, _ = analyze_and_run(
        "float[1,1,32] q, float[1,1,16] k, float[1,2,6,8] past",
        MS + "GroupQueryAttention<num_heads=4, kv_num_heads=2>(q, k, k, past, past, last, total)",
        "y, keys, values",
        "<int32[1] last = {6}, int32 total = {7}>",
    )
    assert report.macs == 4 * 7 * 16


@pytest.mark.parametrize(
    ("inputs", "operands", "keys"),
    [("float[2,5,32] q, float[2,7,4,2,8] kv", "q, kv", 7), ("float[2,5,4,3,8] qkv", "qkv", 5)],
)
def test_multi_head_attention_with_packed_operands(inputs, operands, keys):
    """Only the runtime's GPU kernels take these, so the sizes are from its manual."""
    text = f"g ({inputs}) => (y) {{ y = {MS}MultiHeadAttention<num_heads=4>({operands}) }}"
    report = oa.analyze(samples.model(text))
    assert (report.macs, report.outputs[0].shape) == (2 * 4 * 5 * keys * 16, (2, 5, 32))


def test_a_forest_has_its_trees_as_parameters():
    integers = {"treeids": [0, 0, 0], "nodeids": [0, 1, 2], "featureids": [1, 0, 0]}
    integers |= {"truenodeids": [1, 0, 0], "falsenodeids": [2, 0, 0]}
    tree = ", ".join(f"nodes_{name}={numbers}" for name, numbers in integers.items())
    call = f"""{ML}TreeEnsembleRegressor<n_targets=1, {tree}, nodes_values=[0.5, 0., 0.],
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"], target_treeids=[0, 0], target_nodeids=[1, 2],
        target_ids=[0, 0], target_weights=[1., 2.]>(x)"""
    report, _ = analyze_and_run("float[4,2] x", call, constants="")
    stored = 8 * (15 + 6) + 4 * (3 + 2) + len("BRANCH_LEQLEAFLEAF")
    assert (report.macs, report.parameter_bytes, report.nodes[0].parameter_bytes) == (
        0,
        stored,
        stored,
    )
