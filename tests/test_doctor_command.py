"""`irloom doctor`, on machines that lack one thing or another."""

import json
import sys
from unittest.mock import Mock

import pytest
from cuda import pathfinder
from cuda.pathfinder import BitcodeLibNotFoundError as NotFound

import fake_cupy
from irloom._cli import main
from libdevice_lowering import _find
from libdevice_modules import needs_libdevice

pytest.importorskip("yaml")


def doctor(capsys):
    status = main(["doctor", "--json"])
    return status, {row["name"]: row for row in json.loads(capsys.readouterr().out)}


def test_cuda_is_optional_and_the_remedy_is_given(capsys, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(pathfinder, "find_bitcode_lib", Mock(side_effect=NotFound))
    monkeypatch.setattr(_find, "_DEFAULT_TOOLKIT", str(tmp_path))
    for name in ("CUDA_HOME", "CUDA_PATH", "PATH"):
        monkeypatch.setenv(name, "")
    status, rows = doctor(capsys)
    statuses = [rows[name]["status"] for name in ("CPU kernel", "libdevice", "CuPy", "CUDA kernel")]
    assert (status, statuses) == (0, ["ok", "missing", "missing", "not tried"])
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert "pip install nvidia-nvvm" in text
    assert str(tmp_path) in text


def test_a_missing_requirement_fails(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx_ir", None)
    status, rows = doctor(capsys)
    assert (status, rows["onnx-ir"]["status"], rows["torch"]["status"]) == (1, "failed", "ok")


@needs_libdevice
def test_a_kernel_is_launched_where_there_is_a_device(capsys):
    with fake_cupy.installed() as cupy:
        status, rows = doctor(capsys)
    assert (status, rows["CUDA kernel"]["status"], len(cupy.launches)) == (0, "ok", 1)
    assert "(sm_90)" in rows["GPU"]["detail"]


def test_cupy_without_nvrtc_or_beside_another_cuda_is_noticed(capsys, monkeypatch):
    monkeypatch.setattr("torch.version.cuda", "12.8")
    with fake_cupy.installed() as cupy:
        assert doctor(capsys)[1]["torch and CuPy"]["detail"].endswith("12.8, and CuPy for CUDA 13")
        del cupy.cuda.nvrtc.getVersion
        assert doctor(capsys)[1]["NVRTC"]["status"] == "missing"


@pytest.mark.cuda
def test_on_a_gpu(capsys):
    assert doctor(capsys)[1]["CUDA kernel"]["status"] == "ok"
