"""Shape arithmetic: followed as formulas by `analyze`, and folded by `specialize`."""

import numpy as np
import pytest

import onnx_analysis as oa
import onnx_samples as samples

X = np.random.default_rng(0).normal(size=(2, 3, 8)).astype(np.float32)


def split_heads(opset):
    """`x.reshape(B, S, 2, -1)`, as torch's older exporter writes it."""
    unsqueeze = "Unsqueeze({}, first)" if opset >= 13 else "Unsqueeze<axes=[0]>({})"
    return f"""g (float[B,S,8] x, float[4,5] w) => (float[?,?,?,?] y)
        <int64 zero = {{0}}, int64 one = {{1}}, int64[1] first = {{0}}, int64[2] k = {{2, -1}}> {{
      shape = Shape(x)  b = Gather(shape, zero)  s = Gather(shape, one)
      b1 = {unsqueeze.format("b")}  s1 = {unsqueeze.format("s")}
      target = Concat<axis=0>(b1, s1, k)  heads = Reshape(x, target)  y = MatMul(heads, w) }}"""


def specialized(text, opset=18, weights=None, **feeds):
    """The operators that are left for these inputs' shapes, once the results are seen to hold."""
    proto = samples.with_weights(samples.parse(text, opset), **weights or {})
    shapes = {name: np.shape(array) for name, array in feeds.items()}
    result = samples.valid(oa.specialize(oa.load(proto), shapes))
    pairs = zip(samples.run(result, **feeds), samples.run(proto, **feeds), strict=True)
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, strict=True)
    return samples.operators(result)


@pytest.mark.parametrize("opset", [9, 11, 13, 14, 23])
def test_named_sizes_survive_a_reshape_at_every_opset(opset):
    model = samples.model(split_heads(opset), opset)
    assert oa.analyze(model).outputs[0].shape == ("B", "S", 2, 5)
    assert samples.costs(model)[0] == "40*B*S"
    feeds = {"x": X, "w": np.ones((4, 5), np.float32)}
    assert specialized(split_heads(opset), opset, **feeds) == ["Reshape", "MatMul"]


def test_costs_of_strided_convolutions_and_a_scan_are_formulas():
    model = samples.model("""g (float[N,3,H,W] x, float[3,3,3,3] w, float[3,3] m) => (y) {
      a = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w)  b = Conv<strides=[2,2], pads=[1,1,1,1]>(a, w)
      t = Transpose<perm=[2,0,3,1]>(b)
      y = Scan(t) <num_scan_inputs=1, body = row (r) => (o) { o = MatMul(r, m) }> }""")
    assert oa.analyze(model).outputs[0].shape == ("(H + 3)//4", "N", "(W + 3)//4", 3)
    formulas = samples.costs(model)
    for sizes in [{"N": 1, "H": 1, "W": 1}, {"N": 2, "H": 17, "W": 6}, {"N": 3, "H": 4, "W": 99}]:
        report = oa.analyze(model, sizes)
        assert [eval(formula, {}, sizes) for formula in formulas] == [
            report.macs,
            report.peak_bytes,
        ]


def test_a_size_that_depends_on_data_has_no_formula():
    model = samples.model("""g (float[N,4] x, bool[N] keep, float[4,4] w) => (y) {
      rows = Compress<axis=0>(x, keep)  y = MatMul(rows, w) }""")
    assert samples.costs(model) == [None, None]


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("t = Transpose(w)  y = MatMul(x, t)", ["MatMul"]),
        ("a = Cast<to=1>(x)  s = Shape(x)  b = Expand(a, s)  y = Relu(b)", ["Relu"]),
        ("a = Relu(x)  b = Relu(x)  y = Add(a, b)", ["Relu", "Add"]),
        ("a = Flatten(x)  b = Unsqueeze(a, first)  y = Flatten<axis=3>(b)", ["Reshape"]),
        ("n = Size(x)  y = Cast<to=1>(n)", ["Identity"]),
        # These would be a megabyte, other numbers in each run, and no longer quantised.
        ("z = ConstantOfShape(large)  y = Add(z, z)", ["ConstantOfShape", "Add"]),
        ("r = RandomUniformLike<seed=1.>(w)  y = Neg(r)", ["RandomUniformLike", "Neg"]),
        ("d = DequantizeLinear(q, scale)  y = Add(x, d)", ["DequantizeLinear", "Add"]),
    ],
)
def test_what_is_folded(body, left):
    weights = {"w": np.arange(2400, dtype=np.float32).reshape(300, 8), "first": [0]}
    weights |= {"large": [512, 512], "q": np.int8([3]), "scale": np.float32(0.5)}
    text = f"g (float[A,B,8] x) => (y) {{ {body} }}"
    assert specialized(text, weights=weights, x=X) == left


def test_a_loop_body_is_folded_only_where_all_iterations_agree():
    text = """g (float[A,B,8] x) => (float[?,?,?] y) <int64 n = {3}> {
      y = Loop(n, "", x) <body = b (int64 i, bool go, float[?,?,8] s) => (bool go, float[?,?,8] r) {
        fixed = Size(x)  growing = Size(s)  sum = Add(fixed, growing)  k = Cast<to=1>(sum)
        longer = Concat<axis=0>(s, x)  r = Add(longer, k) }> }"""
    assert specialized(text, x=X).count("Size") == 1


def test_a_branch_for_other_shapes_does_not_stop_the_model_from_loading():
    text = """g (float[A,B,8] x, bool c) => (float[?,?,?] y) <int64[1] first = {0}> {
      s = Shape(x)  n = Neg(s)  same = Abs(n)  zeros = ConstantOfShape(same)
      y = If(c) <then_branch = t () => (p) { p = Add(x, zeros) },
                 else_branch = e () => (o) { q = Squeeze(zeros, first)  o = Neg(q) }> }"""
    assert "Squeeze" in specialized(text, x=X, c=True)


def test_specialize_keeps_the_branch_that_a_resize_leads_to():
    text = """g (float[1,1,1,W] x) => (y) <float[4] s = {1, 1, 1, 0.7}, int64[1] seven = {7}> {
      r = Resize(x, "", s)  width = Shape<start=3>(r)  fits = Equal(width, seven)
      y = If(fits) <then_branch = t () => (a) { a = Neg(r) },
                    else_branch = e () => (b) { b = Abs(r) }> }"""
    kept = specialized(text, x=np.ones((1, 1, 1, 10), np.float32))
    # The Reshape states the width for those versions of onnx that infer 6.
    assert kept in (["Resize", "Neg"], ["Resize", "Reshape", "Neg"])


def test_static_shapes_load_where_onnx_infers_them_wrongly():
    text = """g (float[1,3,H,W] x, float[27,4] w) => (y) {
      p = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)
      f = Flatten(p)  y = MatMul(f, w) }"""
    feeds = {"x": np.ones((1, 3, 5, 5), np.float32), "w": np.ones((27, 4), np.float32)}
    assert specialized(text, 17, **feeds) == ["MaxPool", "Reshape", "MatMul"]


def test_a_pad_whose_int32_axes_become_constants_still_runs():
    model = samples.model("""g (float[2,3] x, int32[1] axes) => (y) <int64[2] pads = {1, 1}> {
      y = Pad(x, pads, "", axes) }""")
    result = samples.valid(oa.specialize(model, values={"axes": [1]}))
    assert samples.run(result, x=X[..., 0])[0].shape == (2, 5)


def test_parts_that_end_at_open_sizes_are_valid():
    model = samples.model("""g (float[3,2] x, int64[1] axes) => (y) {
      s = ReduceSum(x, axes)  y = Sqrt(s) }""")
    samples.valid(oa.extract(model, ["x", "axes"], ["s"]))
    text = """g (float[1,2,4,8] q, float[1,2,T,8] k) => (y, z) {
      y, "", "", scores = Attention(q, k, k)  z = Relu(scores) }"""
    part = samples.valid(oa.extract(samples.model(text, 23), ["scores"], ["z"]))
    assert samples.run(part, scores=np.ones((1, 2, 4, 6), np.float32))[0].shape == (1, 2, 4, 6)
