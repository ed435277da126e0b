"""`irloom analyze` and `irloom check` on both formats, and what all commands have in common."""

import argparse
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn

from command_tree import commands_of
from irloom import _cli

PERCEPTRON = """
<ir_version: 9, opset_import: ["": 18]>
perceptron (float[batch, 2] x) => (float[batch, 3] y) <float[2, 3] w = {1, 2, 3, 4, 5, 6}> {
    product = MatMul(x, w)
    unused = Neg(x)
    y = Relu(product)
}
"""
COMMANDS = commands_of(_cli)


class Perceptron(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(2, 3))

    def forward(self, x):
        x.neg()
        return (x @ self.w).relu()


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    """One model, with one dead node, in each format."""
    path = tmp_path_factory.mktemp("models") / "model.pt2"
    torch.export.save(torch.export.export(Perceptron(), (torch.ones(5, 2),)), path)
    return {
        "model.pt2": path.read_bytes(),
        "model.onnx": onnx.parser.parse_model(PERCEPTRON).SerializeToString(),
        "model.onnxtxt": PERCEPTRON.encode(),
    }


@pytest.fixture
def irloom(contents, tmp_path, monkeypatch, capsys):
    """Run a command line in a folder that holds the models. Gives the status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    for name, data in contents.items():
        Path(name).write_bytes(data)
    return lambda line: (_cli.main(line.split()), *capsys.readouterr())


def refusal(irloom, line):
    """The one line with which a command refuses its input, having written nothing."""
    before = sorted(Path().iterdir())
    status, out, err = irloom(line)
    assert (status, out, sorted(Path().iterdir())) == (2, "", before)
    *progress, message = err.splitlines()
    assert all(line.startswith(("Analysing", "Checking")) for line in progress)
    assert message.startswith("irloom: ")
    return message


@pytest.mark.parametrize(
    "model", ["model.pt2", "model.onnx --shape x=5,2", "model.onnxtxt --shape batch=5"]
)
def test_analyze_gives_every_form_of_the_report(irloom, model):
    name = model.split()[0]
    status, out, _ = irloom(f"analyze {model} --json --html page.html --dot graph.dot")
    report = json.loads(out)
    assert (status, report["title"]) == (0, name)
    assert (report["macs"], report["parameter_bytes"]) == (5 * 2 * 3, 2 * 3 * 4)
    assert f"<title>{name} · irloom report</title>" in Path("page.html").read_text("utf-8")
    assert Path("graph.dot").read_text("utf-8").startswith("digraph")
    status, out, _ = irloom(f"analyze {model}")
    assert (status, out.split()[0]) == (0, name)
    assert ["MACs", "30"] in [line.split() for line in out.splitlines()]


def test_an_open_shape_is_unknown_and_says_why(irloom):
    status, out, _ = irloom("analyze model.onnx --json")
    report = json.loads(out)
    assert (status, report["macs"]) == (0, None)
    assert "'x'" in report["unknown"]["macs"]


@pytest.mark.parametrize("model", ["model.pt2", "model.onnx"])
def test_a_warning_fails_only_a_strict_check(irloom, model):
    status, out, _ = irloom(f"check {model} --json")
    assert (status, [f["code"] for f in json.loads(out)["findings"]]) == (0, ["dead-node"])
    status, out, _ = irloom(f"check {model} --strict")
    assert (status, out.splitlines()[-1]) == (1, "1 warning")


def test_an_error_fails_a_check(irloom):
    Path("broken.onnxtxt").write_text(PERCEPTRON.replace("Relu(product)", "Relu(prodcut)"))
    status, out, _ = irloom("check broken.onnxtxt")
    assert status == 1
    assert "prodcut" in out


def test_check_mends_a_copy(irloom, contents):
    assert irloom("check model.onnx --fix --strict")[0] == 0
    assert [node.op_type for node in onnx.load("model.fixed.onnx").graph.node] == ["MatMul", "Relu"]
    assert Path("model.onnx").read_bytes() == contents["model.onnx"]


@pytest.mark.parametrize(("model", "form"), [("model.pt2", "fx"), ("model.onnx", "onnx")])
@pytest.mark.parametrize("name", ["model", "model.pt"])
def test_the_content_decides_the_format(irloom, model, form, name):
    Path(model).rename(name)
    assert json.loads(irloom(f"analyze {name} --json")[1])["format"] == form


@pytest.mark.parametrize("command", ["analyze", "check", "fuse"])
@pytest.mark.parametrize(
    "name", ["a.onnx", "A.ONNX", ".onnx", "a.onnx.bak", "a.onnxtxt", "a.textproto", "a.pb", "a.ort"]
)
def test_a_file_that_is_called_onnx_never_reaches_torch(irloom, monkeypatch, command, name):
    monkeypatch.setattr("fx_analysis.load", lambda path, trust: pytest.fail(f"torch loaded {path}"))
    Path("model.pt2").rename(name)
    assert "not an ONNX model" in refusal(irloom, f"{command} {name}")


OPERATOR = """
import torch

@torch.library.custom_op("{0}::twice", mutates_args=(), tags=[torch.Tag.pointwise])
def twice(self: torch.Tensor) -> torch.Tensor:
    return self * 2

twice.register_fake(lambda self: torch.empty_like(self))
"""


@pytest.mark.parametrize("command", ["analyze", "check", "fuse", "compare custom.pt2"])
def test_only_trust_imports_an_operators_package(irloom, monkeypatch, command):
    namespace = f"trusted_{command.split()[0]}"
    package = f"{namespace}_ops" if command == "check" else namespace  # kernel-codegen has both
    Path(f"{package}.py").write_text(OPERATOR.format(namespace))
    monkeypatch.syspath_prepend(Path.cwd())
    with zipfile.ZipFile("model.pt2") as old, zipfile.ZipFile("custom.pt2", "w") as new:
        for name in old.namelist():
            data = old.read(name).replace(b"ops.aten.relu.", f"ops.{namespace}.twice.".encode())
            new.writestr(name, data)
    status, out, err = irloom(f"{command} custom.pt2")
    assert (status, out, package in sys.modules) == (2, "", False)
    assert f"custom operator 'torch.ops.{namespace}.twice.default'" in err and "--trust" in err
    assert (irloom(f"{command} custom.pt2 --trust")[0], package in sys.modules) == (0, True)


def _oversized(path, valid):
    path.touch()
    os.truncate(path, 2**31 + 1)  # sparse, so it takes no room


BAD_FILES = {
    "missing": (lambda path, valid: None, "No such file", "No such file"),
    "folder": (lambda path, valid: path.mkdir(), "Is a directory", "Is a directory"),
    "empty": (lambda path, valid: path.touch(), "is empty", "is empty"),
    "prose": (
        lambda path, valid: path.write_text("Dear reader,\n"),
        "not an exported program",
        "not an ONNX model",
    ),
    "truncated": (
        lambda path, valid: path.write_bytes(valid[: len(valid) // 2]),
        "truncated",
        "truncated",
    ),
    "checkpoint": (
        lambda path, valid: torch.save({"w": torch.ones(2)}, path),
        "torch.export.save",
        "PyTorch checkpoint",
    ),
    "pointer": (
        lambda path, valid: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
        "git lfs pull",
        "git lfs pull",
    ),
    "oversized": (_oversized, "not an exported program", "over 2 GiB"),
}


@pytest.mark.parametrize("command", ["analyze --html page.html", "check"])
@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_refused_in_one_line(irloom, contents, command, suffix, kind):
    write, *causes = BAD_FILES[kind]
    write(Path(f"bad{suffix}"), contents[f"model{suffix}"])
    message = refusal(irloom, f"{command} bad{suffix}")
    assert f"bad{suffix}" in message
    assert causes[suffix == ".onnx"] in message


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("analyze model.pt2 --shape x=1,2", "exported with the fixed size 5"),
        ("analyze model.pt2 --value x=1", "--value is for ONNX"),
        ("analyze model.onnx --profile", "give --shape or --inputs"),
        ("analyze model.onnx --inputs x.npz", "x.npz: No such file"),
        ("check model.pt2 --fix", "--fix is for ONNX"),
        ("check model.pt2 -o out.pt2", "--output is for ONNX"),
        ("check model.onnx -o out.onnx", "needs --fix"),
        ("analyze model.onnx --shape x=five", "cannot read --shape"),
        ("analyze model.onnx --shape z=5,2", "'z'"),
        ("analyze model.pt2 --html nowhere/page.html", "nowhere"),
        ("extract model.pt2 --outputs y -o out.onnx", "not an ONNX model"),
    ],
)
def test_a_wrong_option_is_refused(irloom, line, cause):
    assert cause in refusal(irloom, line)


@pytest.mark.parametrize("model", ["model.pt2", "model.onnx"])
def test_only_force_replaces_a_file_and_never_the_model(irloom, contents, model):
    Path("page.html").write_text("mine")
    assert "--force" in refusal(irloom, f"analyze {model} --html page.html")
    assert Path("page.html").read_text() == "mine"
    assert irloom(f"analyze {model} --html page.html --force")[0] == 0
    assert Path("page.html").read_text("utf-8").startswith("<!doctype html>")
    assert model in refusal(irloom, f"analyze {model} --html {model} --force")
    assert Path(model).read_bytes() == contents[model]


def test_the_operator_commands_are_mounted(irloom, repository):
    Path("ops.yaml").write_bytes((repository / "examples/operators/swiglu.yaml").read_bytes())
    assert irloom("ops check ops.yaml")[:2] == (0, "no findings\n")
    assert "missing.yaml" in refusal(irloom, "ops signatures missing.yaml")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_describes_every_argument(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        _cli.main([*command.split(), "--help"])
    assert capsys.readouterr().out.startswith(f"usage: irloom {command}")
    parser = COMMANDS[command]
    arguments = [a for a in parser._actions if not isinstance(a, argparse._SubParsersAction)]
    assert parser.description
    assert [argument.dest for argument in arguments if not argument.help] == []


@pytest.mark.parametrize("line", ["", "ops", "analyze", "analyse model.onnx"])
def test_an_incomplete_command_line_shows_the_usage(line):
    command = [sys.executable, "-m", "irloom", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("usage: irloom")
