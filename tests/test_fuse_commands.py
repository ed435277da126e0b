"""`irloom fuse` and `irloom demo`."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

from fuser_checks import Function
from irloom._cli import main
from irloom._torch import aten as ops
from onnx_analysis.runtime._import import ops as onnx_ops


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.setattr("irloom._commands.trials.racing._TIMING_SECONDS", 0)

    def save(function, *inputs):
        path = tmp_path / "model.pt2"
        torch.export.save(torch.export.export(Function(function), inputs), path)
        return path

    return save


def test_the_demo_needs_no_compiler(tmp_path):
    environment = {**os.environ, "PATH": str(tmp_path), "CC": "none", "CXX": "none"}
    command = [sys.executable, "-m", "irloom", "demo"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    for words in ("x linear", "distinct kernels", "compile time", "(matches eager)"):
        assert words in done.stdout


def test_a_program_that_writes_and_draws_random_numbers(save, capsys):
    path = save(lambda x: (x.mul_(2).exp() + 1) * torch.rand(5), torch.randn(5))
    assert main(["fuse", str(path), "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert record["matches"]
    assert record["largest_error"] < 1e-4
    assert [entry["op"] for entry in record["unfused"]] == ["rand"]
    assert len(record["kernels"]) == 1


def test_a_wrong_kernel_is_a_mismatch(save, capsys, monkeypatch):
    monkeypatch.setitem(ops.RULES, "sin.default", ops.RULES["cos.default"])
    assert main(["fuse", str(save(lambda x: x.sin() + 1, torch.randn(5)))]) == 1
    assert "DOES NOT MATCH" in capsys.readouterr().out


@pytest.mark.parametrize("damage", ["missing", "truncated", "text", "failing"])
def test_a_bad_file_gets_one_line(save, capsys, damage):
    path = save(lambda x: x // x, torch.tensor([0]))
    if damage == "missing":
        path.unlink()
    elif damage != "failing":
        path.write_bytes(path.read_bytes()[:900] if damage == "truncated" else b"hello")
    assert main(["fuse", str(path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert str(path) in line


def test_text_dictionaries_and_nans(save):
    def function(x, name):
        return {name: x.log() + 1, "size": 3, "none": None}

    assert main(["fuse", str(save(function, torch.tensor([-1.0, 0.0, 2.0]), "log"))]) == 0


def test_every_run_starts_from_the_saved_state(save):
    class Cache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.position = torch.nn.Buffer(torch.tensor([0]))
            self.ones = torch.nn.Buffer(torch.ones(1).expand(3))
            self.scale = torch.nn.Parameter(torch.ones(3), requires_grad=False)
            self.norm = torch.nn.BatchNorm1d(3)

        def forward(self, x, row):
            picked = self.norm(x)[self.position] + x[row]
            self.position.add_(1)
            row.add_(1)
            return (picked * self.scale.mul_(2) + self.ones).tanh()

    assert main(["fuse", str(save(Cache(), torch.randn(2, 3), torch.tensor([1])))]) == 0


def test_a_program_without_example_inputs(tmp_path, capsys):
    program = torch.export.export(Function(torch.sin), (torch.randn(3),))
    program.example_inputs = None
    torch.export.save(program, tmp_path / "model.pt2")
    assert main(["fuse", str(tmp_path / "model.pt2")]) == 2
    assert "without example inputs" in capsys.readouterr().err


@pytest.fixture
def embedding(tmp_path, monkeypatch):
    """An ONNX model with a named dimension, which looks its input up in a table of three."""
    monkeypatch.setattr("irloom._commands.trials.racing._TIMING_SECONDS", 0)
    text = """<ir_version: 10, opset_import: ["": 18]>
        g (int64[n] ids, float[n] x) => (float[n] y) <float[3] table = {1, 2, 3}> {
        row = Gather(table, ids)  sum = Add(row, x)  y = Sin(sum) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    return str(tmp_path / "model.onnx")


def test_an_onnx_model_on_made_up_inputs(embedding, capsys):
    assert main(["fuse", embedding, "--shape", "n=40"]) == 0
    printed = capsys.readouterr().out
    for words in ("Gather_Add_Sin", "compile time", "(matches ONNX Runtime)"):
        assert words in printed


def test_an_onnx_model_on_given_inputs(embedding, tmp_path, capsys):
    np.savez(tmp_path / "in.npz", ids=np.array([2, 0]))
    assert main(["fuse", embedding, "--inputs", str(tmp_path / "in.npz"), "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert record["matches"]
    assert record["largest_error"] < 1e-6 < record["onnxruntime_seconds"]


def test_a_wrong_onnx_kernel_is_a_mismatch(embedding, capsys, monkeypatch):
    monkeypatch.setitem(onnx_ops.RULES, "Sin", onnx_ops.RULES["Cos"])
    assert main(["fuse", embedding, "--shape", "n=4"]) == 1
    assert "DOES NOT MATCH" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({}, "'ids' has the open shape [n]; give --shape"),
        ({"ids": np.array([3])}, "an index in 'ids' is out of range"),
        ({"ids": np.array([1.5])}, "'ids' takes int64"),
        ({"idz": np.array([1])}, "did you mean 'ids'"),
        ({"ids": np.array([None])}, "not an .npz file of plain arrays"),
        (b"hello", "not an .npz file"),
    ],
)
def test_bad_onnx_inputs_get_one_line(embedding, tmp_path, capsys, arrays, words):
    path = tmp_path / "in.npz"
    path.write_bytes(arrays) if isinstance(arrays, bytes) else np.savez(path, **arrays)
    assert main(["fuse", embedding, "--inputs", str(path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
