"""Compiling this package's C++ and CUDA sources into one shared library.

`setup.py` puts the library in the wheel. If there is none for the installed version of PyTorch,
the first import compiles one into PyTorch's folder for extensions.
"""

from __future__ import annotations

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

_TORCH = Path(torch.__file__).parent
_LINUX = sys.platform == "linux"
# The loops of formulas must be vectorised, and must round as the formula is written.
_LOOP_FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
# The registrations are quick to run and slow to optimise.
_OPTIMISATION = {"csrc/library.cpp": ["-O1"], "csrc/formulas_cpu.cpp": _LOOP_FLAGS}
_KERNEL_FLAGS = ["-O3", "-fopenmp"] if _LINUX else ["-O3"]


class BuildError(ImportError):
    """The library could not be compiled or loaded."""


def cache_folder() -> Path:
    """Where PyTorch keeps the extensions that it compiles on demand."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("TORCH_EXTENSIONS_DIR") or Path(home, "torch_extensions")).absolute()


def fingerprint(package: Path) -> str:
    """A digest of everything that a compiled library must match."""
    digest = hashlib.sha256(f"{torch.__version__} {sys.platform} {platform.machine()}".encode())
    for path in [package / "_native.py", *_native_files(package)]:
        digest.update(f"\0{path.relative_to(package).as_posix()}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def find_or_build(package: Path) -> Path:
    """The library for these sources and this PyTorch."""
    shipped = sorted(package.glob(f"native-{fingerprint(package)}-*.so"))
    return shipped[-1] if shipped else build(package, cache_folder() / "libraries")


def build(package: Path, folder: Path) -> Path:
    """Compile the library into `folder`, unless it is there. It appears whole or not at all."""
    sources = [path for path in _native_files(package) if path.suffix in (".cpp", ".cu")]
    nvcc = find_nvcc() if torch.version.cuda and any(s.suffix == ".cu" for s in sources) else None
    devices = "sm" + "_".join(_architectures()) if nvcc else "cpu"
    library = folder / f"native-{fingerprint(package)}-{devices}.so"
    if library.exists():
        return library
    folder.mkdir(parents=True, exist_ok=True)
    sources = [source for source in sources if nvcc or source.suffix == ".cpp"]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        objects = [str(Path(scratch, f"{number}.o")) for number in range(len(sources))]
        commands = [
            [*compile_command(package, source, nvcc), "-o", output]
            for source, output in zip(sources, objects, strict=True)
        ]
        with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
            list(pool.map(_run, commands))
        _run([*_compiler(), *objects, *_link_flags(nvcc), "-o", str(Path(scratch, library.name))])
        Path(scratch, library.name).replace(library)
    return library


def find_nvcc() -> Path | None:
    """nvcc from `CUDA_HOME`, the search path, NVIDIA's wheel or the toolkit's usual folder."""
    homes = [os.environ.get("CUDA_HOME"), *sorted(_TORCH.parent.glob("nvidia/cu*"))]
    chosen, *wheels = (home and shutil.which("nvcc", path=Path(home, "bin")) for home in homes)
    places = [chosen, shutil.which("nvcc"), *wheels, shutil.which("/usr/local/cuda/bin/nvcc")]
    return next((Path(place).resolve() for place in places if place), None)


def compile_command(package: Path, source: Path, nvcc: Path | None) -> list[str]:
    """The command that compiles one source, without the name of its output."""
    common = [
        "-std=c++20",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(["-DWITH_CUDA"] if nvcc else []),
        f"-I{package / 'csrc'}",
        *("-isystem", str(_TORCH / "include")),
        *("-isystem", str(_TORCH / "include/torch/csrc/api/include")),
        *("-c", str(source)),
    ]
    if source.suffix == ".cpp":
        flags = _OPTIMISATION.get(source.relative_to(package).as_posix(), _KERNEL_FLAGS)
        return [*_compiler(), *flags, "-fPIC", "-fvisibility=hidden", *common]
    *older, newest = _architectures()
    return [
        str(nvcc),
        *("-O3", "--fmad=false", "--expt-relaxed-constexpr"),
        "-Xcompiler=-fPIC,-fvisibility=hidden",
        *(f"-gencode=arch=compute_{number},code=sm_{number}" for number in [*older, newest]),
        f"-gencode=arch=compute_{newest},code=compute_{newest}",
        *common,
    ]


def _native_files(package: Path) -> list[Path]:
    paths = [*package.glob("csrc/*"), *package.glob("kernels/**/*")]
    return sorted(path for path in paths if path.is_file() and path.suffix not in (".py", ".pyc"))


def _architectures() -> list[str]:
    """Those that `TORCH_CUDA_ARCH_LIST` names, or else those of this machine's GPUs."""
    wanted = re.findall(r"(\d+)\.(\d)", os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    found = wanted or map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return sorted({f"{major}{minor}" for major, minor in found}, key=int) or ["80"]


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def _link_flags(nvcc: Path | None) -> list[str]:
    flags = ["-shared", f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
    if nvcc:
        flags += [f"-L{nvcc.parent.parent / name}" for name in ("lib64", "lib")]
        flags += ["-lc10_cuda", "-ltorch_cuda", "-lcudart_static", "-ldl", "-lrt"]
    # The linker names a body that was left out more clearly than the loader does.
    return [*flags, "-fopenmp", "-Wl,--no-undefined"] if _LINUX else flags


def _run(command: list[str]) -> None:
    if not shutil.which(command[0]):
        raise BuildError(f"there is no C++ compiler named {command[0]!r}; install one, or set CXX")
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise BuildError(f"{command[0]} failed:\n{(done.stdout + done.stderr).rstrip()}")
