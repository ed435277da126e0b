"""One `--inputs` file serves every command, and both formats."""

import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_samples as samples
from irloom import _cli

pytest.importorskip("onnxruntime")

TEXT = "g (float[N,4] x, int64[N] ids) => (float[N,4] y) { e = Gather(x, ids)  y = Tanh(e) }"
X, IDS = np.arange(20.0).reshape(5, 4), np.int32([0, 2, 1, 4, 4])


class Gather(nn.Module):
    def forward(self, x, *, ids):
        return x[ids].tanh()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("models"), {0: torch.export.Dim("rows")}
    onnx.save(samples.parse(TEXT), folder / "m.onnx")
    examples = (torch.ones(3, 4),), {"ids": torch.arange(3)}
    program = torch.export.export(Gather(), *examples, dynamic_shapes={"x": rows, "ids": rows})
    torch.export.save(program, folder / "m.pt2")
    program.example_inputs = None
    torch.export.save(program, folder / "bare.pt2")
    return folder


@pytest.fixture
def run(folder, capsys, monkeypatch):
    """Gives the exit status, and the JSON or the complaint."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr("gpu_vectorize._runtime.profiling._TIMING_SECONDS", 0)
    monkeypatch.setattr("irloom._commands.trials.racing._TIMING_SECONDS", 0)

    def run(command, *unnamed, **named):
        np.savez("in.npz", *unnamed, **named)
        status = _cli.main([*command.split(), "--inputs", "in.npz", "--json"])
        out, error = capsys.readouterr()
        return status, error if status == 2 else json.loads(out)

    return run


@pytest.mark.parametrize("model", ["m.onnx", "m.pt2", "bare.pt2"])
def test_every_command_converts_the_types_and_takes_the_shapes(run, model):
    assert run(f"fuse {model}", x=X, ids=IDS)[0] == 0
    for options in "", "--profile":
        status, report = run(f"analyze {model} {options}", X, IDS)
        assert (status, report["outputs"][0]["shape"]) == (0, [5, 4])
    status, record = run(f"compare {model} m.onnx", x=X, ids=IDS)
    assert (status, record["inputs"][0][1]) == (0, {"name": "ids", "dtype": "int64", "shape": [5]})


def test_an_example_is_resized_to_fit_the_inputs_that_are_given(run):
    status, record = run("compare m.pt2 m.onnx", x=X)
    assert (status, record["inputs"][1][1]["shape"]) == (0, [5])


@pytest.mark.parametrize("command", ["fuse {}", "analyze {} --profile", "compare {0} {0}"])
@pytest.mark.parametrize("model", ["m.onnx", "m.pt2"])
def test_arrays_that_do_not_fit(run, command, model):
    for arrays, complaint in [
        ({"x": X, "ids": IDS + 0.5}, "'ids' takes int64, which cannot hold its float64 value 0.5"),
        ({"x": X * 1e300, "ids": IDS}, "'x' takes float32"),
        ({"x": X, "idz": IDS}, "'idz'"),
        ({"x": X[:, :3], "ids": IDS}, "4"),
        ({"x": X, "ids": IDS + 9}, "out of"),
    ]:
        status, error = run(command.format(model), **arrays)
        assert status == 2 and complaint in error
