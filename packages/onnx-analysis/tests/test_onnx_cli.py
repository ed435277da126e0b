import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import onnx_samples as samples
from onnx_analysis._cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder of sample models, and gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    for name in ("CAPTURES", "BY_BATCH", "UNSORTED", "UNDEFINED_NAME", "SHADOWED_INITIALIZER"):
        Path(f"{name.lower()}.onnxtxt").write_text(samples.source(getattr(samples, name)))
    return lambda line: (main(line.split()), *capsys.readouterr())


@pytest.mark.parametrize("shape", ["x=3,4", "x=3x4", "x=[3,4]", "x=(3,?)", "N=3"])
def test_analyze_shapes(command, shape):
    status, out, _ = command(f"analyze by_batch.onnxtxt --shape {shape} --json")
    assert (status, json.loads(out)["macs"]) == (0, 96)


@pytest.mark.parametrize("values", ["c=true", "c=1 --value x=1,-2.5", "c=True --value x=[1,2]"])
def test_analyze_values(command, values):
    status, out, _ = command(f"analyze captures.onnxtxt --value {values} --html r.html --dot r.dot")
    assert status == 0
    assert "branch, taken" in out
    assert "then_branch" in Path("r.html").read_text(encoding="utf-8")
    assert Path("r.dot").read_text().startswith("digraph")


def test_check(command):
    assert command("check captures.onnxtxt") == (0, "no findings\n", "")
    status, out, _ = command("check undefined_name.onnxtxt --json")
    assert status == 1
    assert "undefined-name" in json.dumps(json.loads(out))


def test_fix_says_what_it_changed_and_what_remains(command):
    status, out, _ = command("check unsorted.onnxtxt --fix")
    assert status == 0
    assert "fixed: sorted the nodes" in out
    assert command("check unsorted.fixed.onnx")[0] == 0
    assert "chose the inner" in command("check shadowed_initializer.onnxtxt --fix -o a.onnxtxt")[1]
    assert command("check undefined_name.onnxtxt --fix")[0] == 1
    _, out, err = command("check unsorted.onnxtxt --fix --force --json")
    json.loads(out)
    assert "sorted the nodes" in err


@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ("--inputs c x --outputs z", ["c", "x"]),
        ("--inputs c,x --outputs z", ["c", "x"]),
        ("--inputs c --inputs x --outputs z", ["c", "x"]),
        ("--outputs k", ["x"]),
    ],
)
def test_extract(command, options, inputs):
    status, out, _ = command(f"extract captures.onnxtxt {options} -o part.onnx --json")
    assert status == 0
    assert [row["name"] for row in json.loads(out)["inputs"]] == inputs
    assert [value.name for value in samples.session("part.onnx").get_inputs()] == inputs


def test_specialize(command):
    status, out, _ = command("specialize captures.onnxtxt --value c=false -o out.onnx")
    assert (status, out.splitlines()[0]) == (0, "Wrote out.onnx: 2 nodes, 0 Ifs.")
    assert samples.run("out.onnx", x=samples.X)[0].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("analyze absent.onnx", "absent.onnx: " + ("" if os.name == "nt" else "No such file")),
        ("check .", "denied" if os.name == "nt" else "directory"),
        ("analyze by_batch.onnxtxt --shape 3,4", "write it like input=1,576"),
        ("analyze by_batch.onnxtxt --shape x=a,b", "cannot read --shape"),
        ("analyze by_batch.onnxtxt --shape x=3,4 --shape x=2,4", "twice"),
        ("analyze captures.onnxtxt --value c=maybe", "cannot read --value"),
        ("analyze captures.onnxtxt --value c=2", "holds bool"),
        ("analyze captures.onnxtxt --html captures.onnxtxt --force", "same file"),
        ("check captures.onnxtxt -o out.onnx", "needs --fix"),
        ("check unsorted.onnxtxt --fix -o unsorted.onnxtxt --force", "same file"),
        ("extract captures.onnxtxt --inputs c --outputs z -o out.onnx", "also need 'x'"),
        ("specialize captures.onnxtxt -o unsorted.onnxtxt", "--force"),
        ("specialize captures.onnxtxt -o absent/out.onnx", "no folder"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(command, line, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, out, err = command(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_help_imports_nothing_heavy():
    script = """
import sys
from onnx_analysis._cli import main
try:
    main(["analyze", "--help"])
except SystemExit:
    assert not {"numpy", "onnx", "onnx_ir"} & set(sys.modules)
"""
    assert "--shape" in subprocess.check_output([sys.executable, "-c", script], text=True)
