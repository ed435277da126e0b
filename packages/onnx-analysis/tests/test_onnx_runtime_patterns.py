"""What an exporter wrote out op by op gets the single operator's kernels, and only then."""

from collections import Counter

import pytest

import onnx_samples as samples
from onnx_runtime_checks import agreeing, kernels, normal

CONSTANTS = """<float half = {0.5}, float one = {1}, float two = {2}, float three = {3},
    float root = {1.4142135}, float eps = {1e-5}, float cubic = {0.044715}, float k = {0.7978846},
    float zero = {0}, float[4] w = {1, 2, 3, 4}, float[4] b = {4, 3, 2, 1}, int64[1] last = {-1},
    int64[1] first = {0}>"""
CENTRED = "m = ReduceMean(x, last)  d = Sub(x, m)  "
VARIANCE = "v = ReduceMean(s, last)  e = Add(v, eps)  r = Sqrt(e)  "
ERF = "u = Div(x, root)  e = Erf(u)  g = Add(e, one)  "
SHIFTED = "m = ReduceMax(x, last)  s = Sub(x, m)  e = Exp(s)  t = ReduceSum(e, last)  "
SCORES = "kt = Transpose<perm=[0,1,3,2]>(x)  p = MatMul(x, kt)  "
TWINS = {
    "y = LayerNormalization(x, w, b)": [
        CENTRED + "s = Pow(d, two)" + VARIANCE + "n = Div(d, r)  a = Mul(n, w)  y = Add(a, b)",
        CENTRED
        + "s = Mul(d, d)"
        + VARIANCE
        + "i = Reciprocal(r)  n = Mul(i, d)  a = Mul(w, n)  y = Add(b, a)",
    ],
    "y = RMSNormalization(x, w)": [
        "s = Pow(x, two)" + VARIANCE + "i = Div(one, r)  n = Mul(x, i)  y = Mul(w, n)"
    ],
    "y = Gelu(x)": [
        ERF + "a = Mul(x, g)  y = Mul(a, half)",
        ERF + "a = Mul(half, x)  y = Mul(g, a)",
    ],
    'y = Gelu<approximate="tanh">(x)': [
        """c = Pow(x, three)  d = Mul(c, cubic)  s = Add(x, d)  u = Mul(s, k)  t = Tanh(u)
        g = Add(t, one)  h = Mul(x, half)  y = Mul(h, g)"""
    ],
    "y = Softmax(x)": [SHIFTED + "y = Div(e, t)"],
    "y = LogSoftmax(x)": [SHIFTED + "l = Log(t)  y = Sub(s, l)"],
}


def compiled(body, x=None):
    model = samples.parse(f"g (float[a,b,c,4] x) => (y) {CONSTANTS} {{ {body} }}", opset=23)
    return kernels(agreeing(model, {"x": normal(2, 3, 9, 4) if x is None else x}))


@pytest.mark.parametrize(("single", "long"), [(k, x) for k in TWINS for x in TWINS[k]])
def test_the_same_kernels(single, long):
    """A scale and a bias that are written out take one rounding more."""

    def opcodes(body):
        found = (op.opcode for kernel in compiled(body) for op in kernel.ops if op.operands)
        return Counter(x for name in found for x in (["mul", "add"] if name == "fma" else [name]))

    assert opcodes(long) == opcodes(single)


@pytest.mark.parametrize(
    "edits",
    [
        "l = Div(p, two)",
        "s = Mul(p, half)  m = ReduceMax(x, last)  u = Transpose<perm=[0,1,3,2]>(m)  l = Add(u, s)",
        "c = Greater(p, zero)  l = Where(c, p, one)",
    ],
)
def test_attention_is_fused(edits):
    body = f"{SCORES} {edits}  a = Softmax(l)  y = MatMul(a, x)"
    assert "attention" in [kernel.name for kernel in compiled(body)]


@pytest.mark.parametrize("guard", ["z = Identity(a)", "n = IsNaN(a)  z = Where(n, zero, a)"])
def test_a_row_without_keys_is_nan_unless_guarded(guard):
    body = f"""{SCORES} r = ReduceMax(x, last)  m = Relu(r)  mask = Log(m)  l = Add(p, mask)
        a = Softmax(l)  {guard}  y = MatMul(z, x)"""
    x = normal(2, 3, 9, 4)
    x[0, 0, 0] = -1
    assert "attention" in [kernel.name for kernel in compiled(body, x)]


@pytest.mark.parametrize(
    "body",
    [
        "u = Div(x, two)  e = Erf(u)  g = Add(e, one)  a = Mul(x, g)  y = Mul(a, half)",
        "m = ReduceMean(x, first)  d = Sub(x, m)  s = Mul(d, d)" + VARIANCE + "y = Div(d, r)",
        "q = Mul(x, w)  s = Mul(q, q)" + VARIANCE + "y = Div(x, r)",
        SCORES + "a = Softmax<axis=2>(p)  y = MatMul(a, x)",
    ],
)
def test_a_near_miss_keeps_its_own_meaning(body):
    names = " ".join(kernel.name for kernel in compiled(body))
    assert names
    assert not any(name in names for name in ("gelu", "layer_norm", "attention"))
