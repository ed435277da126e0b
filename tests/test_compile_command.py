"""`irloom compile`."""

import sys

import pytest

from irloom._cli import main
from libdevice_modules import needs_libdevice

SOURCE = """\
import math

from gpu_vectorize import vectorize
from compile_neighbour import SCALE

print("loading")


def wave(x, y):
    return SCALE * math.sin(x) + y


@vectorize(otypes=["float16"])
def narrow(x):
    return x + 1


def unsupported(x):
    return {x: 1}


if __name__ == "__main__":
    raise SystemExit("not as a script")
"""


@pytest.fixture
def compile_(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "my kernels.py").write_text(SOURCE)
    (tmp_path / "compile_neighbour.py").write_text("SCALE = 2.5\n")

    def run(function, types, *options):
        status = main(["compile", function, "--types", types, *options])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("ir", "sin"),
        ("llvm", "x float>"),
        ("asm", ".text"),
        pytest.param("ptx", ".target sm_80", marks=needs_libdevice),
    ],
)
def test_each_stage(compile_, stage, expected):
    options = "--emit", stage, "--arch", "sm_80"
    status, out, err = compile_("my kernels.py:wave", "f32, float32", *options)
    assert (status, err) == (0, "loading\n")
    assert expected in out
    assert "loading" not in out


def test_a_vectorized_function_keeps_its_options_and_i8_has_8_bits(compile_):
    _, out, _ = compile_("my kernels.py:narrow", "i8")
    assert "f16" in out
    assert "i8" in out


def test_a_file_with_a_bom_and_crlf(compile_, tmp_path):
    (tmp_path / "saved.py").write_bytes(SOURCE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert compile_("saved.py:wave", "f64,f64") == compile_("my kernels.py:wave", "f64,f64")


def test_an_output_is_not_overwritten(compile_, tmp_path):
    arguments = "my kernels.py:narrow", "f32", "-o"
    assert compile_(*arguments, "out.txt")[:2] == (0, "")
    assert (tmp_path / "out.txt").read_text() == compile_(*arguments[:2])[1]
    assert compile_(*arguments, "out.txt")[0] == 2
    assert compile_(*arguments, "out.txt", "--force")[0] == 0
    assert compile_(*arguments, "my kernels.py", "--force")[0] == 2
    assert (tmp_path / "my kernels.py").read_text() == SOURCE


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["my kernels.py", "f32"], "name a file and a function"),
        (["absent.py:f", "f32"], "absent.py: No such file"),
        (["my kernels.py:wav", "f32"], "did you mean 'wave'"),
        (["my kernels.py:SCALE", "f32"], "is a float, not a function"),
        (["my kernels.py:wave", "f32,f33"], "'f33' is not one of"),
        (["my kernels.py:wave", "f32"], "'y'"),
        (["my kernels.py:unsupported", "f32"], "return {x: 1}"),
        (["my kernels.py:narrow", "f32", "--emit", "ptx", "--arch", "sm_9"], "'sm_9'"),
    ],
)
def test_bad_arguments(compile_, arguments, message):
    status, out, err = compile_(*arguments)
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\ndef f(:\n", "bad.py:2: invalid syntax"),
        (b"\n\nimport no_such_module\n", "bad.py:3: ModuleNotFoundError"),
        (b"raise SystemExit(0)", "bad.py:1: SystemExit"),
        (b"\x00\xff\xfe", "bad.py"),
    ],
)
def test_a_file_that_does_not_run(compile_, tmp_path, content, message):
    (tmp_path / "bad.py").write_bytes(content)
    status, _, err = compile_("bad.py:f", "f32")
    assert (status, err.count("\n")) == (2, 1)
    assert message in err
