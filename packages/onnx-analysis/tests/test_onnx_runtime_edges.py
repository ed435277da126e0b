"""Operands and attributes at the edges of what an operator takes, against ONNX Runtime."""

import gc
import tracemalloc

import numpy as np
import onnx
import pytest

import onnx_samples as samples
from graph_protocol import InputError
from onnx_analysis.runtime import InferenceSession
from onnx_analysis.runtime._import.ops import RULES
from onnx_runtime_checks import agreeing, assert_same, kernels, normal

MIB = 1 << 20


def model(text, opset=21, **weights):
    proto = samples.parse(text, opset=opset)
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items()
    )
    return proto


def held_and_peak(action):
    """The MiB that an action leaves allocated, and the most that it had."""
    tracemalloc.start()
    try:
        action()
        gc.collect()
        return [n / MIB for n in tracemalloc.get_traced_memory()]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("upper", [0, 1])
@pytest.mark.parametrize("k", [-9, -1, 0, 1])
def test_a_triangle_that_the_shapes_decide(upper, k):
    text = f"""g (float[N,N] x) => (y) {{ s = Shape(x)
        ones = ConstantOfShape<value=float[1] {{1}}>(s)
        mask = Trilu<upper={upper}>(ones, k)  y = Add(x, mask) }}"""
    agreeing(model(text, k=np.int64(k)), *({"x": normal(n, n)} for n in (4, 1, 7)))


def test_work_on_the_constant_of_a_branch_follows_the_condition():
    text = """g (bool flag) => (y) { picked = If(flag) <
        then_branch = a () => (float[2] p) { p = Constant<value = float[2] {1, 2}>() },
        else_branch = b () => (float[2] q) { q = Constant<value = float[2] {7, 8}>() }>
        y = Neg(picked) }"""
    agreeing(model(text), *({"flag": np.array(flag)} for flag in (True, False, True)))


def test_a_weight_that_a_branch_picks_is_packed_for_each():
    text = """g (float[N,32] x) => (y) { n = Size(x)  few = Less(n, limit)  w = If(few) <
        then_branch = a () => (p) { p = Neg(u) }, else_branch = b () => (q) { q = Identity(v) }>
        y = MatMul(x, w) }"""
    proto = model(text, limit=np.int64(200), u=normal(32, 32), v=normal(32, 32, seed=1))
    agreeing(proto, *({"x": normal(n, 32)} for n in (5, 9, 6)))


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        ("y, z = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", (1, 2, 5, 1)),
        ("y, z = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)", (1, 2, 1, 1)),
        ("y = MaxPool<kernel_shape=[3], strides=[2]>(x)  z = Neg(y)", (1, 1, 1)),
        ("y = MaxPool<kernel_shape=[3], strides=[2]>(x)  z = Neg(y)", (1, 1, 2)),
        ("y = AveragePool<kernel_shape=[3], strides=[2]>(x)  z = Neg(y)", (1, 1, 1)),
        ("y = AveragePool<kernel_shape=[3], strides=[2]>(x)  z = Neg(y)", (1, 1, 2)),
        ("y, z = MaxPool<kernel_shape=[99], pads=[90,60], strides=[20]>(x)", (1, 2, 7)),
        ("y = CumSum<exclusive=1>(x, axis)  z = Neg(y)", (0,)),
        ('y = Conv<auto_pad="">(x, x)  z = Neg(y)', (1, 1, 4)),
        ('y = Pad(x, none, "", none)  z = Neg(y)', (3,)),
        ("y = Squeeze(x, none)  z = Neg(y)", (1, 3)),
        ("y = Slice(x, last, int32_end, zero, last)  z = Slice(x, last, end, zero, last)", (4,)),
        ("y = MeanVarianceNormalization(x)  z = Neg(y)", (2, 3, 2, 2)),
    ],
)
def test_an_edge_of_an_operator(node, shape):
    constants = {"none": np.int64([]), "axis": np.int64(0), "zero": [0], "last": [-1]}
    constants |= {"int32_end": [2**31 - 1], "end": [2**63 - 1]}
    text = f"g (float[{','.join('?' * len(shape))}] x) => (y, z) {{ {node} }}"
    agreeing(model(text, **constants), {"x": normal(*shape)})


def test_mean_variance_normalization_survives_a_large_mean():
    x = normal(2, 2, 2, 2) + 30000
    wide = x.astype(float)
    expected = (wide - wide.mean((0, 2, 3), keepdims=True)) / wide.std((0, 2, 3), keepdims=True)
    session = InferenceSession(
        model("g (float[2,2,2,2] x) => (y) { y = MeanVarianceNormalization(x) }")
    )
    np.testing.assert_allclose(session.run(None, {"x": x})[0], expected, atol=0.02)


def test_attention_of_opset_23_broadcasts_its_mask_along_the_keys():
    feed = {"q": normal(1, 2, 5, 4), "k": normal(1, 2, 6, 4), "zeros": np.zeros((1, 1, 5, 1), "f")}
    inputs = "float[1,2,5,4] q, float[1,2,6,4] k, float[1,1,5,1] zeros"
    masked, plain = (
        InferenceSession(model(f"g ({inputs}) => (y) {{ y = Attention({operands}) }}", 23))
        for operands in ("q, k, k, zeros", "q, k, k")
    )
    assert_same(masked.run(None, feed), plain.run(None, feed))


def test_scales_that_keep_the_scores_finite_stay_before_the_product():
    text = """g (float[8,8] q, float[8,8] k) => (y) { a = Mul(q, scale)  b = Mul(k, scale)
        scores = MatMul(a, b)  weights = Softmax(scores)  y = MatMul(weights, b) }"""
    feed = {"q": normal(8, 8) * np.float32(1e20), "k": normal(8, 8, seed=1) * np.float32(1e20)}
    session = agreeing(model(text, scale=np.float32(1e-20)), feed)
    assert "attention" in [kernel.name for kernel in kernels(session)]


def test_a_zero_with_more_axes_gives_them_to_the_attention():
    text = """g (float[8,8] x) => (y) { scores = MatMul(x, x)  weights = Softmax(scores)
        bad = IsNaN(weights)  clean = Where(bad, zero, weights)  y = MatMul(clean, x) }"""
    agreeing(model(text, zero=np.zeros((1, 1, 1, 1), "f")), {"x": normal(8, 8)})


def test_constant_strings_come_out_as_text():
    text = """g (float[2] x) => (y, labels)
        { y = Neg(x)  labels = Constant<value = string[2] {"cat", "dög"}>() }"""
    assert InferenceSession(model(text)).run(None, {"x": normal(2)})[1].tolist() == ["cat", "dög"]


def test_a_chain_deeper_than_pythons_stack_before_a_product():
    chain = " ".join(f"x{n + 1} = Neg(x{n})" for n in range(1101))
    text = f"g (float[8,8] x0) => (y) {{ {chain} y = MatMul(x1101, x0) }}"
    agreeing(model(text), {"x0": normal(8, 8)})


def test_work_on_constants_keeps_only_its_result():
    chain = " ".join(f"c{n + 1} = Add(c{n}, one)" for n in range(20))
    body = f"c0 = ConstantOfShape(size) {chain} top = ReduceMax(c20) y = Add(x, top)"
    text = f"g (float[1] x) => (y) {{ {body} }}"
    session, results = InferenceSession(model(text, size=[MIB], one=np.float32(1))), []
    held, _ = held_and_peak(lambda: results.extend(session.run(None, {"x": np.float32([2])})))
    assert results == [22]
    assert held < 12  # each step has 4


def test_a_view_of_a_weight_is_packed_once_for_all_sizes():
    text = "g (float[N,512] x) => (y) { v = Slice(w, back, end, axis, back) y = MatMul(x, v) }"
    reversed_ = model(text, w=normal(512, 512), back=[-1], end=[-999], axis=[0])  # 1 MiB
    session = agreeing(reversed_, {"x": normal(4, 512)})
    held, _ = held_and_peak(
        lambda: [session.run(None, {"x": normal(n, 512)}) for n in range(1, 20)]
    )
    assert held < 1


@pytest.mark.parametrize(("filters", "groups"), [(3, 1), (4, 2), (64, 32)])
def test_a_convolution_to_few_channels_makes_no_copy_for_each_tap(filters, groups):
    text = f"g (float[1,32,H,W] x) => (y) {{ y = Conv<pads=[4,4,4,4], group={groups}>(x, w) }}"
    session = agreeing(
        model(text, w=normal(filters, 32 // groups, 9, 9)), {"x": normal(1, 32, 16, 16)}
    )
    x = normal(1, 32, 128, 128)  # 2 MiB
    assert (
        held_and_peak(lambda: session.run(None, {"x": x}))[1] < 40
    )  # a copy for each tap takes 162


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ("y = Add(x)", "it has 1 operand"),
        ('y = Add(x, "")', "its operand 1 is missing"),
        ("y = Cast(x)", "its attribute 'to' is missing"),
        ('y = Softmax<axis="last">(x)', "its attribute 'axis' is STRING, not INT"),
    ],
)
def test_a_malformed_node_is_named(node, words):
    with pytest.raises(InputError, match=words):
        InferenceSession(model(f"g (float[2] x) => (y) {{ {node} }}")).run(None, {"x": normal(2)})


@pytest.mark.parametrize("fault", [TypeError, AttributeError])
def test_a_fault_in_a_rule_is_not_blamed_on_the_model(fault, monkeypatch):
    def broken(*operands, **attributes):
        raise fault("a slip of ours")

    monkeypatch.setattr(RULES["Neg"], "function", broken)
    with pytest.raises(fault, match="a slip of ours"):
        InferenceSession(model("g (float[2] x) => (y) { y = Neg(x) }")).run(None, {"x": normal(2)})
