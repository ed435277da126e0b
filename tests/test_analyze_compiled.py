"""`irloom analyze` shows what the compilers really make, and `--profile` times it."""

import json
from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import irloom
from irloom import _cli
from onnx_analysis.runtime import InferenceSession

pytest.importorskip("onnxruntime")


@pytest.fixture
def analyze(capsys):
    def run(path, options=""):
        assert _cli.main(["analyze", str(path), "--json", *options.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def ops(report, row):
    return [report["nodes"][node]["op"] for node in row["nodes"]]


def kernels(report, runner="irloom"):
    return [kernel for kernel in report["compilation"]["kernels"] if kernel["runner"] == runner]


def assert_accounts_for_everything(report):
    steps = report["compilation"]["kernels"]
    assert sum(step["macs"] * step["launches"] for step in steps) == report["macs"]
    assert report["compilation"]["seconds"] > 0
    assert sum(step["seconds"] for step in steps) == pytest.approx(report["scopes"][0]["seconds"])
    assert (
        min(report["compilation"]["reference_seconds"], report["scopes"][0]["reference_seconds"])
        > 0
    )
    assert all(step["reference_seconds"] > 0 for step in steps if step["macs"])


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr("gpu_vectorize._runtime.profiling._TIMING_SECONDS", 0)


class Interrupted(nn.Module):
    """Two regions of equal structure, on either side of an op that has no kernel."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        x = torch.special.airy_ai(self.first(x).tanh())
        return self.second(x).tanh()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("programs") / "interrupted.pt2"
    shapes = ({0: torch.export.Dim("rows")},)
    program = torch.export.export(Interrupted(), (torch.randn(16, 32),), dynamic_shapes=shapes)
    torch.export.save(program, path)
    return path, program


def test_a_program_has_the_regions_and_kernels_of_the_fuser(analyze, saved):
    path, program = saved
    report, fused = analyze(path), irloom.fuse(program)
    expected = {region.ops: region.copies for region in fused.regions}
    assert Counter(tuple(ops(report, region)) for region in report["regions"]) == expected
    left = [(node["name"], node["fallback"]) for node in report["nodes"] if node["fallback"]]
    assert left == [(entry.node, entry.reason) for entry in fused.unfused] != []
    names = {kernel["name"] for kernel in kernels(report)} - {"pack"}
    assert names == {kernel.name for kernel in fused.kernels}
    assert report["compilation"]["seconds"] is None


def test_a_program_is_profiled_at_a_new_shape(analyze, saved):
    planned, report = (analyze(saved[0], f"--shape x=40,? {more}") for more in ("", "--profile"))
    assert report["macs"] == 2 * 40 * 32 * 32
    assert_accounts_for_everything(report)
    assert [(k["nodes"], k["nbytes"]) for k in kernels(report)] == [
        (k["nodes"], k["nbytes"]) for k in kernels(planned)
    ]
    (left,) = kernels(report, "torch")
    assert (ops(report, left), left["nbytes"]) == (["special_airy_ai"], 40 * 32 * (4 + 4))
    layers = {scope["name"]: scope["seconds"] for scope in report["scopes"]}
    assert min(layers["first"], layers["second"]) > 0


def test_a_product_keeps_its_macs_when_a_later_one_adds_its_bias(analyze, tmp_path):
    class PreNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.project, self.norm = nn.Linear(64, 64), nn.LayerNorm(64)
            self.mlp = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))

        def forward(self, x):
            x = x + self.project(x)
            return x + self.mlp(self.norm(x))

    program = torch.export.export(PreNorm(), (torch.ones(32, 64),))
    torch.export.save(program, path := tmp_path / "a.pt2")
    macs = [kernel["macs"] for kernel in kernels(analyze(path)) if kernel["macs"]]
    assert macs == [32 * 64 * 64, 32 * 64 * 256, 32 * 64 * 256]


def test_a_profile_follows_a_program_into_its_branch(analyze, tmp_path):
    class Branch(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: x.exp() * 2, lambda x: x.sin() + 1, (x,))

    torch.export.save(torch.export.export(Branch(), (torch.ones(64),)), path := tmp_path / "a.pt2")
    report = analyze(path, "--profile")
    regions = [ops(report, region) for region in report["regions"]]
    assert all(body in regions for body in (["exp", "mul"], ["sin", "add"]))
    ran = {tuple(ops(report, kernel)): kernel["nbytes"] for kernel in kernels(report)}
    assert ran["exp", "mul"] == 2 * 64 * 4
    assert ("sin", "add") not in ran
    (owner,) = {scope["owner"] for scope in report["scopes"]} - {None}
    branches = [scope["seconds"] for scope in report["scopes"] if scope["owner"] == owner]
    assert report["nodes"][owner]["seconds"] == pytest.approx(sum(branches)) and sum(branches) > 0


@pytest.fixture
def model(tmp_path):
    def write(text):
        header = '<ir_version: 10, opset_import: ["": 18, "own": 1]> model '
        onnx.save(onnx.parser.parse_model(header + text), tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return write


CUT = """(float[N, N] x, float[1, 2, 2] m) => (float[N, N] y) {
    p = MatMul(x, x)  a = Relu(p)  d = Det(m)  y = Mul(a, d) }"""


def test_a_model_is_cut_as_a_session_cuts_it(analyze, model):
    for size, compiled in [(8, []), (400, [["MatMul", "Relu", "Mul"]])]:
        path = model(CUT.replace("N, N", f"{size}, {size}"))
        report, session = analyze(path), InferenceSession(path)
        session.run(None, {"x": np.ones((size, size), "f"), "m": np.ones((1, 2, 2), "f")})
        inside = [op for region in report["regions"] for op in ops(report, region)]
        assert sorted(inside) == sorted(op for region in compiled for op in region)
        explanation = session.explain()
        assert explanation.startswith(f"Compiled: {len(inside)} nodes.")
        assert explanation.count(", compiled:") == len(report["regions"])
        assert all(node["fallback"] in explanation for node in report["nodes"] if node["fallback"])
    assert "--shape" in analyze(model(CUT))["compilation"]["unknown"]


def test_a_profile_times_both_sides_of_a_cut(analyze, model):
    report = analyze(model(CUT.replace("N, N", "400, 400")), "--profile")
    assert_accounts_for_everything(report)
    assert [ops(report, step) for step in kernels(report, "onnxruntime")] == [["Det"]]
    (product,) = (kernel for kernel in kernels(report) if kernel["macs"])
    assert ops(report, product)[:2] == ["MatMul", "Relu"]


def test_a_pattern_and_each_call_of_a_function_have_their_own_kernels(analyze, model):
    path = model("""(float[2, 64, 32] x) => (float[2, 64, 32] y) {
        h = own.attend(x)  y = own.attend(h) }
        <domain: "own", opset_import: ["": 18]> attend (q) => (r) {
            k = Transpose<perm=[0, 2, 1]>(q)  s = MatMul(q, k)
            w = Softmax(s)  r = MatMul(w, q) }""")
    report = analyze(path)
    first, second = (kernel for kernel in kernels(report) if kernel["macs"])
    assert ops(report, first) == ops(report, second) == ["Transpose", "MatMul", "Softmax", "MatMul"]
    assert set(first["nodes"]).isdisjoint(second["nodes"])
    assert first["macs"] == second["macs"] == report["macs"] // 2


def test_a_branch_needs_a_value_or_a_run(analyze, model, tmp_path):
    path = model("""(float[64] x, bool flag) => (float[64] y) { y = If(flag) <
        then_branch = yes () => (float[64] a) { a = Exp(x) },
        else_branch = no () => (float[64] b) { b = Sin(x) }> }""")
    assert "--profile" in analyze(path)["compilation"]["unknown"]
    np.savez(tmp_path / "feed.npz", flag=np.array(False))
    for options in ("--value flag=false", f"--profile --inputs {tmp_path}/feed.npz"):
        report = analyze(path, options)
        assert [ops(report, kernel) for kernel in kernels(report)] == [["Sin"]]
        assert report["compilation"]["unknown"] is None


LOOP = """(float[8, 8] x, int64 n) => (float[8, 8] y) { y = Loop(n, , x) <body =
    step (int64 i, bool go, float[8, 8] a) => (bool again, float[8, 8] b) {
        again = Identity(go)  b = MatMul(a, x) }> }"""


def test_only_a_profile_runs_a_loop_and_counts_its_launches(analyze, model):
    assert "--profile" in analyze(model(LOOP), f"--value n={10**15}")["compilation"]["unknown"]
    report = analyze(model(LOOP), "--value n=7 --profile")
    assert_accounts_for_everything(report)
    assert (kernels(report)[-1]["name"], kernels(report)[-1]["macs"]) == ("Loop", 7 * 8**3)
    handed = LOOP.replace("b = MatMul(a, x)", "m = MatMul(a, x)  d = Det(x)  b = Add(m, d)")
    report = analyze(model(handed), "--value n=7 --profile")
    assert_accounts_for_everything(report)
    assert {k["name"]: k["launches"] for k in kernels(report, "onnxruntime")}["MatMul"] == 7


def test_each_call_of_a_function_in_onnx_runtime_has_its_own_time(analyze, model):
    path = model("""(float[4, 4] x) => (float[4, 4] y) { h = own.step(x)  y = own.step(h) }
        <domain: "own", opset_import: ["": 18]> step (a) => (b) {
            p = MatMul(a, a)  d = Det(p)  b = Mul(p, d) }""")
    report = analyze(path, "--profile")
    assert_accounts_for_everything(report)
    products = [k for k in kernels(report, "onnxruntime") if k["name"] == "MatMul"]
    assert [kernel["macs"] for kernel in products] == [64, 64]


def test_a_huge_constant_is_not_folded(analyze, model):
    path = model("""(float[1] x) => (float[?] y) <int64[1] size = {1000000000000}> {
        big = ConstantOfShape(size)  y = Add(big, x) }""")
    report = analyze(path)
    assert (len(report["regions"]), kernels(report)) == (1, [])
    assert "GiB" in report["compilation"]["unknown"]
