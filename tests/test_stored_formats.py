"""What earlier releases wrote, in `stored/`, still opens. gpu-vectorize tests its own pickles."""

import json
import lzma
import pickle
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

import graph_protocol as gp
import kernel_codegen as kc
from capture_checks import run_fused
from irloom._cli import main
from irloom._pickles import load_fused_model
from onnx_runtime_checks import kernels
from operator_builds import cache_in, needs_compiler

STORED = Path(__file__).with_name("stored")
ROWS = {
    "findings": gp.Finding,
    "nodes": gp.NodeRow,
    "scopes": gp.ScopeRow,
    "edges": gp.EdgeRow,
    "regions": gp.RegionRow,
    **dict.fromkeys(("inputs", "outputs", "peak_tensors"), gp.TensorRow),
}


def stored(name):
    return json.loads((STORED / name).read_text(encoding="utf-8"))


def as_seen_by(old, new):
    """A document without the keys that an older one lacks."""
    if isinstance(old, dict):
        return {key: as_seen_by(old[key], new[key]) for key in old}
    if isinstance(old, list):
        return [as_seen_by(*pair) for pair in zip(old, new, strict=True)]
    return new


def constructed(kind, fields):
    def value(key, x):
        is_rows = key in ROWS and x and isinstance(x[0], dict)
        return tuple(constructed(ROWS[key], row) for row in x) if is_rows else x

    return kind(**{key: value(key, x) for key, x in fields.items() if not key.startswith("schema")})


def test_a_report_opens_in_every_form():
    document = stored("report_v1.json")
    report = constructed(gp.Report, document)
    assert as_seen_by(document, json.loads(report.to_json())) == document
    for text in str(report), report.to_html(), report.to_dot():
        assert "MatMul" in text


@pytest.mark.parametrize(
    ("name", "command"),
    [("report_v1.json", ["analyze", "--shape", "x=8,4"]), ("findings_v1.json", ["check"])],
)
def test_a_reader_of_version_1_finds_the_same_values(name, command, capsys):
    main([*command, str(STORED / "gate.onnxtxt"), "--json"])
    document, today = stored(name), json.loads(capsys.readouterr().out)
    document.pop("regions", None)  # that release knew none in an ONNX model
    assert as_seen_by(document, today) == document


@pytest.mark.parametrize("kind", ["module", "program"])
def test_a_fused_model_opens_and_is_saved_again_under_the_stable_loader(kind):
    fused = pickle.loads(lzma.decompress((STORED / "fused_v0.pickle.xz").read_bytes()))[kind]
    saved = pickle.dumps(fused)
    assert b"irloom._pickles" in saved
    assert b"irloom._torch" not in saved
    with torch.no_grad():
        for each in fused, pickle.loads(saved):
            expected = torch.nn.functional.gelu(torch.tensor([3.5, 6.5])).repeat(3, 1)
            torch.testing.assert_close(run_fused(each, torch.ones(3, 2)), expected)


def test_a_fused_model_from_a_later_release_is_refused():
    with pytest.raises(ValueError, match="newer irloom"):
        load_fused_model(2, None)


def test_quantised_weights_open_and_are_saved_again_under_the_stable_loader():
    weights = pickle.loads((STORED / "quantized_weights_v1.pickle").read_bytes())
    saved, numbers = pickle.dumps(weights), torch.arange(64).reshape(2, 32)
    assert b"irloom._torch" not in saved
    scales = torch.tensor([[0.5], [2.0]])
    for eight_bits, four_bits in weights, pickle.loads(saved):
        assert isinstance(eight_bits, torch.nn.Parameter)
        assert torch.equal(eight_bits, (numbers - 32) * scales)
        assert torch.equal(four_bits, ((numbers % 16 - 8) * scales).T)


def test_a_session_opens_and_is_saved_again_under_the_stable_loader():
    session = pickle.loads((STORED / "session_v1.pickle").read_bytes())
    saved, x = pickle.dumps(session), np.arange(-4, 12, dtype=np.float32).reshape(4, 4)
    assert b"load_session" in saved
    for each in session, pickle.loads(saved):
        np.testing.assert_array_equal(each.run(None, {"x": x, "w": x})[0], x.clip(0) @ x @ x)
        assert kernels(each)


@pytest.fixture
def project(tmp_path):
    with tarfile.open(STORED / "project_v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "project"


def contents(folder):
    return {x.relative_to(folder): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def test_a_project_is_generated_again_without_force(project, tmp_path):
    for folder in project, tmp_path / "new":
        kc.generate(tmp_path / "swiglu.yaml", folder)
    assert contents(project) == contents(tmp_path / "new")


USE = """
import torch, irloom, mylib

class Model(torch.nn.Module):
    def forward(self, x):
        return mylib.swiglu(x.exp() + 1, x)

x = torch.randn(4, 8)
torch.testing.assert_close(irloom.fuse(Model(), (x,))(x), (x.exp() + 1) * x * x.sigmoid())
"""


@needs_compiler
def test_a_project_builds_and_runs_in_a_fused_model(project, tmp_path):
    with cache_in(tmp_path / "cache"):
        command = [sys.executable, "-c", USE]
        done = subprocess.run(command, cwd=project, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
