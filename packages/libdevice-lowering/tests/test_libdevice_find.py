"""Finding libdevice, on installations made of empty files."""

import sys

import pytest

import libdevice_lowering as ld
from libdevice_lowering import _find


@pytest.fixture
def bare(monkeypatch, tmp_path):
    """A machine with no CUDA anywhere, on which everything lies under `tmp_path`."""
    for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site-packages")])
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "prefix"))
    monkeypatch.setattr(_find, "_TOOLKITS", [tmp_path / "cuda"])
    monkeypatch.setattr(_find, "_VERSIONED_TOOLKITS", {tmp_path: "cuda-*"})
    return tmp_path


def install(root):
    files = root / "nvvm/libdevice/libdevice.10.bc", root / "bin/ptxas"
    for file in files:
        file.parent.mkdir(parents=True)
        file.touch()
    return files


def test_each_place_is_found_and_beats_those_before_it(bare):
    wheels = "site-packages/nvidia/cuda_nvcc", "site-packages/nvidia/cu13"
    toolkits = "site-packages/triton/backends/nvidia", "cuda-9.2", "cuda-12.9", "cuda"
    for root in (*toolkits, "CONDA_PREFIX", *wheels, "CUDA_HOME"):
        assert install(bare / root) == (ld.find_libdevice(), ld.find_ptxas())


def test_the_error_says_where_it_looked_and_what_to_run(bare):
    with pytest.raises(FileNotFoundError, match="pip install nvidia-nvvm") as error:
        ld.find_libdevice()
    for root in ("site-packages/nvidia/cu13", "CONDA_PREFIX", "CUDA_HOME", "cuda"):
        assert str(bare / root) in str(error.value)
