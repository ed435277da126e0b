"""Finding libdevice and ptxas.

cuda-pathfinder knows NVIDIA's wheels and conda. A toolkit that the user names comes before those,
and the machine's own toolkit, which it overlooks, after them.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from pathlib import Path

_DEFAULT_TOOLKIT = "/usr/local/cuda"


def find_libdevice() -> Path:
    """The path of libdevice. `FileNotFoundError` lists the places tried and what to install."""
    from cuda import pathfinder

    def installed() -> str | None:
        try:
            return str(pathfinder.find_bitcode_lib("device"))
        except pathfinder.BitcodeLibNotFoundError:
            return None

    return _find("nvvm/libdevice/libdevice.10.bc", installed, "nvidia-nvvm")


def find_ptxas() -> Path:
    """The path of NVIDIA's assembler, which is looked for as libdevice is."""
    from cuda import pathfinder

    def installed() -> str | None:
        # A bare checkout may meet the older release that CuPy brings.
        is_known = "ptxas" in pathfinder.SUPPORTED_BINARY_UTILITIES
        return pathfinder.find_nvidia_binary_utility("ptxas") if is_known else None

    return _find("bin/ptxas.exe" if os.name == "nt" else "bin/ptxas", installed, "nvidia-cuda-nvcc")


def _find(in_toolkit: str, installed: Callable[[], str | None], wheel: str) -> Path:
    named = [root for name in ("CUDA_HOME", "CUDA_PATH") if (root := os.getenv(name))]
    nvcc = shutil.which("nvcc")
    usual = [str(Path(nvcc).resolve().parents[1]), _DEFAULT_TOOLKIT] if nvcc else [_DEFAULT_TOOLKIT]

    def under(roots: list[str]) -> Path | None:
        return next(filter(Path.is_file, (Path(root, in_toolkit) for root in roots)), None)

    if found := under(named) or installed() or under(usual):
        return Path(found)
    raise FileNotFoundError(
        f"{Path(in_toolkit).name} was not found. Run `pip install {wheel}` (CUDA 13) or "
        f"`pip install nvidia-cuda-nvcc-cu12` (CUDA 12), or set CUDA_HOME to a CUDA toolkit.\n"
        f"Looked in NVIDIA's wheels, in CONDA_PREFIX and under {', '.join(named + usual)}"
    )
