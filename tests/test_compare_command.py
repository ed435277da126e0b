"""`irloom compare`, on models whose one difference is known."""

import json
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_samples as samples
from irloom import _cli

quantization = pytest.importorskip("onnxruntime.quantization")
pytestmark = pytest.mark.filterwarnings("ignore")

CHAIN = """g (float[N,4] x) => (float[N,4] y) <float k = {2}> {
  a = Relu(x)  b = Mul(a, k)  c = Sin(b)  y = Add(c, x) }"""
NESTED = (
    """g (float[N,4] x) => (float[N,4] y) <float zero = {0}> {
  top = ReduceMax<keepdims=0>(x)  positive = Greater(top, zero)
  r = If(positive) <then_branch = t () => (p) { h = l.F(x)  p = Abs(h) },
                    else_branch = e () => (o) { o = Cos(x) }>
  y = Neg(r) }"""
    + samples.FUNCTION
    + "F (a) => (b) { inner = Sin(a)  b = Exp(inner) }"
)


@pytest.fixture
def compare(tmp_path, capsys, monkeypatch):
    """Gives the exit status and the JSON, for two files or texts of models."""
    monkeypatch.chdir(tmp_path)

    def run(first, second, *options):
        paths = []
        for name, model in ("a.onnx", first), ("b.onnx", second):
            if "=>" in model:
                onnx.save(samples.parse(model), name)
            paths.append(name if "=>" in model else model)
        capsys.readouterr()
        status = _cli.main(["compare", *paths, *options, "--json"])
        out, error = capsys.readouterr()
        return status, error if status == 2 else json.loads(out)

    return run


def diverging(record):
    return [tensor["name"] for tensor in record["tensors"] if not tensor["matches"]]


def test_the_first_tensor_that_diverges_is_named(compare, capsys):
    assert compare(CHAIN, CHAIN)[0] == 0
    status, record = compare(CHAIN, CHAIN.replace("{2}", "{2.1}"))
    assert (status, diverging(record)) == (1, ["b", "c", "y"])
    assert record["first_divergence"]["relative_error"] == pytest.approx(0.1 / 2.1, rel=1e-4)
    assert _cli.main(["compare", "a.onnx", "b.onnx", "--all"]) == 1
    assert "The first to diverge is 'b', from Mul(b)" in capsys.readouterr().out
    assert compare("a.onnx", "b.onnx", "--tolerance", "0.5")[0] == 0


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("Sin(b)", "Log(b)", "a NaN or an infinity is in only one"),
        ("Sin(b)", "ReduceSum(b)", "[4, 4] against [1, 1]"),
    ],
)
def test_a_difference_that_is_no_number(compare, old, new, reason):
    status, record = compare(CHAIN, CHAIN.replace(old, new))
    assert (status, record["first_divergence"]["reason"]) == (1, reason)


def test_inside_the_branch_that_runs_and_a_function(compare):
    assert diverging(compare(NESTED, NESTED.replace("Sin", "Tan"))[1])[0] == "inner"
    assert compare(NESTED, NESTED.replace("Cos", "Tan"))[0] == 0
    np.savez("negative.npz", x=-np.ones((2, 4)))
    assert compare("a.onnx", "b.onnx", "--inputs", "negative.npz")[0] == 1


def test_a_specialized_model_chooses_the_shapes(compare):
    compare(samples.BY_BATCH, samples.BY_BATCH)
    assert _cli.main(["specialize", "a.onnx", "--shape", "x=7,4", "-o", "fixed.onnx"]) == 0
    status, record = compare("a.onnx", "fixed.onnx")
    assert (status, record["inputs"][0][0]["shape"], diverging(record)) == (0, [7, 4], [])
    assert "h" in [tensor["name"] for tensor in record["tensors"]]


def test_renamed_inputs_and_outputs_go_by_position(compare):
    renamed = CHAIN.replace("x", "image").replace("y", "scores")
    assert compare(CHAIN, renamed, "--shape", "image=2,4")[0] == 0
    status, record = compare(CHAIN.replace("4] y", "4] y, float[N,4] a"), renamed)
    assert (status, record["outputs"][1]["reason"]) == (1, "only in a.onnx")


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_quantised_tensors_are_compared_as_the_floats_they_stand_for(compare, form):
    random = np.random.default_rng(0)
    x, w, v = (random.normal(size=(16, 16)).astype(np.float32) for _ in range(3))
    # One huge weight, on a feature that is always 0, leaves the others no precision.
    w[:, 0], v[0, 0] = 0, 1000
    text = "g (float[16,16] x) => (float[16,16] y) "
    text += "{ a = MatMul(x, w)  r = Relu(a)  b = MatMul(r, v)  y = Add(b, x) }"
    onnx.save(samples.with_weights(samples.parse(text), w=w, v=v), "float.onnx")
    np.savez("inputs.npz", x=x)
    batches = iter([{"x": x}])
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    quantization.quantize_static(
        "float.onnx", "int8.onnx", reader, quant_format=quantization.QuantFormat[form]
    )
    options = "--inputs", "inputs.npz", "--tolerance", "0.05"
    status, record = compare("float.onnx", "int8.onnx", *options)
    assert (status, record["first_divergence"]["name"]) == (1, "b")
    assert record["tensors"][0]["name"] in ("a", "r") and record["tensors"][0]["relative_error"] > 0


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, *, gate):
        hidden = self.first(x).relu_()
        return {"mixed": self.second(hidden) * gate, "hidden": hidden}


def test_programs_against_each_other_and_against_their_export(compare):
    pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    model, inputs = Layers().eval(), ((torch.randn(3, 4),), {"gate": torch.randn(4)})
    program = torch.export.export(model, *inputs)
    torch.export.save(program, "old.pt2")
    torch.onnx.export(program, f="old.onnx", input_names=["a", "b"], verbose=False)
    model.second.bias.data += 1
    torch.export.save(torch.export.export(model, *inputs), "new.pt2")

    assert compare("old.pt2", "old.onnx")[0] == 0
    status, record = compare("old.onnx", "new.pt2")
    assert (status, [output["matches"] for output in record["outputs"]]) == (1, [False, True])
    assert record["first_divergence"]["node"].endswith(" in second")
    status, record = compare("old.pt2", "new.pt2")
    assert (status, record["first_divergence"]["node"]) == (1, "linear.default in second")
    assert "for ONNX models" in compare("old.pt2", "new.pt2", "--shape", "x=3,4")[1]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(4))
        self.layers = nn.ModuleList(blocks)

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


class Adapted(nn.Module):
    """It changes nothing but the numbers of the nodes after it."""

    def __init__(self, base):
        super().__init__()
        self.base, self.delta = base, nn.Parameter(torch.zeros(8, 8))

    def forward(self, x):
        return self.base(x) + nn.functional.linear(x, self.delta)


def test_the_layer_that_differs_is_named_when_node_names_shift(compare):
    pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    model, inputs = Residual().eval(), (torch.randn(4, 8),)
    program = torch.export.export(model, inputs)
    torch.export.save(program, "old.pt2")
    torch.onnx.export(program, f="old.onnx", verbose=False)
    model.layers[0][0], model.layers[2][1].eps = Adapted(model.layers[0][0]), 0.1
    torch.export.save(torch.export.export(nn.Sequential(model), inputs), "new.pt2")

    for paths in ("old.pt2", "new.pt2"), ("new.pt2", "old.onnx"), ("old.onnx", "new.pt2"):
        status, record = compare(*paths)
        assert status == 1 and record["first_divergence"]["node"].endswith("layers.2.1")
    assert compare("old.pt2", "old.onnx")[1]["first_divergence"] is None


def test_tensors_are_paired_by_structure_and_not_by_their_numbers(compare):
    text = "g (float[4,4] x) => (float[4,4] y) {{ {} }}"
    first = "v0 = Sin(x)  v1 = Exp(v0)  v2 = Mul(v1, x)  v3 = Tanh(v2)  y = Add(v3, x)"
    second = """v0 = Neg(x)  v1 = Neg(v0)  v2 = Sin(v1)  v3 = Exp(v2)  v4 = Mul(v3, x)
        v5 = Erf(v4)  y = Add(v5, x)"""
    found = compare(text.format(first), text.format(second))[1]["first_divergence"]
    assert (found["name"], found["partner"]) == ("v3", "v5")


def test_a_difference_that_is_gone_further_on_is_not_blamed(compare):
    text = """g (float[4,4] x) => (float[4,4] y) <float k = {{{}}}, float m = {{{}}}> {{
        a = Mul(x, k)  b = Div(a, k)  c = Add(b, m)  y = Sin(c) }}"""
    record = compare(text.format(2, 1), text.format(4, 2))[1]
    assert (diverging(record)[0], record["first_divergence"]["name"]) == ("a", "c")


@pytest.mark.parametrize(
    ("second", "options", "complaint"),
    [
        ("missing.onnx", [], "missing.onnx"),
        (CHAIN, ["--shape", "xx=1,4"], "neither model has an input 'xx'"),
        (CHAIN, ["--tolerance", "nan"], "--tolerance must be"),
        (CHAIN.replace("N,4", "2,5"), [], "a.onnx: 'x' has the shape [N, 4]"),
        (CHAIN.replace("Sin(b)", "l.Unknown(b)"), [], "b.onnx: ONNX Runtime cannot load the model"),
        (CHAIN.replace("Sin(b)", "Sin(nope)"), [], "b.onnx: g/Sin(c): 'nope'"),
    ],
)
def test_bad_input(compare, second, options, complaint):
    status, error = compare(CHAIN, second, *options)
    assert status == 2 and complaint in error
