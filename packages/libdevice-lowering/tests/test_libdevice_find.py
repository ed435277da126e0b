"""Finding libdevice, on installations made of empty files."""

import os
import subprocess
import sys

import pytest

# cuda-pathfinder remembers what it finds, so each search takes a process.
SEARCH = """
import os, site, sys
import libdevice_lowering as ld
site.getsitepackages, site.ENABLE_USER_SITE = lambda: [sys.argv[1] + "/site-packages"], False
ld._find._DEFAULT_TOOLKIT = os.path.join(sys.argv[1], "cuda")
print(ld.find_libdevice(), ld.find_ptxas(), sep="\\n")
"""


def search(machine):
    """As if all that the machine has lay under this folder."""
    places = {"CUDA_HOME": "home", "CUDA_PATH": "home", "CONDA_PREFIX": "conda", "PATH": "path/bin"}
    settings = os.environ | {name: str(machine / place) for name, place in places.items()}
    command = [sys.executable, "-c", SEARCH, machine]
    return subprocess.run(command, env=settings, capture_output=True, text=True)


def install(root):
    files = root / "nvvm/libdevice/libdevice.10.bc", root / "bin/ptxas", root / "bin/nvcc"
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(0o755)
    return list(map(str, files[:2]))


@pytest.mark.skipif(os.name == "nt", reason="these are the layouts on Linux")
def test_each_place_is_found_and_beats_those_before_it(tmp_path):
    wheels = "site-packages/nvidia/cuda_nvcc", "site-packages/nvidia/cu13"
    for root in ("cuda", "path", "conda", *wheels, "home"):
        libdevice, ptxas = install(tmp_path / root)
        found = search(tmp_path).stdout.splitlines()
        assert found[0] == libdevice
        # For ptxas, cuda-pathfinder also asks the system's loader, which a test cannot hide.
        assert found[1] == ptxas or root in ("cuda", "path")


def test_the_error_says_where_it_looked_and_what_to_run(tmp_path):
    install(tmp_path / "site-packages/triton/backends/nvidia")  # whose copies are too old
    error = search(tmp_path).stderr
    for text in ("pip install nvidia-nvvm", str(tmp_path / "home"), str(tmp_path / "cuda")):
        assert text in error
