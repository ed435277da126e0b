"""`irloom fuse` and `irloom demo`."""

import json
import os
import subprocess
import sys

import pytest
import torch

from fuser_checks import Function
from irloom._cli import main
from irloom._fuser import ops


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.setattr("irloom._fuser.trial._TIMING_SECONDS", 0)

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
    for words in ("silu mul", "Left to torch", "compile time", "(matches eager)"):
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
