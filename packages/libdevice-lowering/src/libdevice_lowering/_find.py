"""Finding libdevice and ptxas in NVIDIA's wheels, conda or a CUDA toolkit."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

_WHEELS = ("nvidia/cu13", "nvidia/cuda_nvcc")  # below a folder of packages
# Triton, which PyTorch's CUDA builds install, carries old copies. They are the last resort.
_TRITON = "triton/backends/nvidia"
_TOOLKITS = ("/usr/local/cuda", "/opt/cuda", "/usr/lib/cuda", "/usr/lib/nvidia-cuda-toolkit")
_VERSIONED_TOOLKITS = {
    "/usr/local": "cuda-*",
    "C:/Program Files/NVIDIA GPU Computing Toolkit/CUDA": "v*",
}


def find_libdevice() -> Path:
    """The path of libdevice. `FileNotFoundError` lists the places tried and what to install."""
    return _find("libdevice.10.bc", ("nvvm/libdevice", "libdevice", "lib"), "nvidia-nvvm")


def find_ptxas() -> Path:
    """The path of NVIDIA's assembler, which is looked for as libdevice is."""
    return _find("ptxas.exe" if os.name == "nt" else "ptxas", ("bin",), "nvidia-cuda-nvcc")


def _find(file: str, folders: tuple[str, ...], wheel: str) -> Path:
    roots = list(dict.fromkeys(_roots()))
    for root in roots:
        for folder in folders:
            if os.access(root / folder / file, os.R_OK):
                return root / folder / file
    places = "".join(f"\n  {root}" for root in roots)
    raise FileNotFoundError(
        f"{file} was not found. Run `pip install {wheel}` (CUDA 13) or "
        f"`pip install nvidia-cuda-nvcc-cu12` (CUDA 12), or set CUDA_HOME to a CUDA toolkit.\n"
        f"Looked in {', '.join(folders)} under:{places}"
    )


def _roots() -> Iterator[Path]:
    """Where CUDA may be installed: first what the user chose, then this environment's own."""
    yield from (Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.getenv(name))
    folders = [
        folder
        for folder in map(Path, sys.path)
        if folder.name.endswith("-packages") or os.access(folder / "nvidia", os.R_OK)
    ]
    yield from (folder / wheel for wheel in _WHEELS for folder in folders)
    for prefix in filter(None, (sys.prefix, os.getenv("CONDA_PREFIX"))):
        yield Path(prefix, "Library") if os.name == "nt" else Path(prefix)
    for program in filter(None, map(shutil.which, ("nvcc", "ptxas"))):
        yield Path(program).resolve().parent.parent
    yield from map(Path, _TOOLKITS)
    for parent, pattern in _VERSIONED_TOOLKITS.items():
        yield from sorted(Path(parent).glob(pattern), key=_version, reverse=True)
    yield from (folder / _TRITON for folder in folders)


def _version(toolkit: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", toolkit.name)]
