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

_LINUX = sys.platform == "linux"
# The loops of formulas must be vectorised, and must round as the formula is written.
_LOOP_FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
# Most of a build goes to parsing PyTorch's headers, which is a fifth quicker as C++17. They are
# known to allow that up to 2.13.
_ALLOWS_17 = torch.__version__ < "2.14.0.dev0"
_LIBRARY_FLAGS = ["-O1", "-std=c++17"] if _ALLOWS_17 else ["-O1"]
_FLAGS = {"csrc/library.cpp": _LIBRARY_FLAGS, "csrc/formulas_cpu.cpp": _LOOP_FLAGS}
_KERNEL_FLAGS = ["-O3", "-fopenmp"] if _LINUX else ["-O3"]


class BuildError(ImportError):
    """The library could not be compiled or loaded."""


def cache_folder() -> Path:
    """Where PyTorch keeps the extensions that it compiles on demand."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("TORCH_EXTENSIONS_DIR") or Path(home, "torch_extensions")).resolve()


def fingerprint(package: Path) -> str:
    """A digest of everything that a compiled library must match."""
    return _digest(package, _native_files(package))


def find_or_build(package: Path) -> Path:
    """The library for these sources and this PyTorch."""
    shipped = sorted(package.glob(f"native-{fingerprint(package)}-*.so"))
    cache = cache_folder()
    return shipped[-1] if shipped else build(package, cache / "libraries", cache / "objects")


def build(package: Path, folder: Path, objects: Path) -> Path:
    """Compile the library into `folder`, unless it is there. So too with its object files."""
    sources = [path for path in _native_files(package) if path.suffix in (".cpp", ".cu")]
    nvcc = find_nvcc() if torch.version.cuda and any(s.suffix == ".cu" for s in sources) else None
    devices = "sm" + "_".join(_architectures()) if nvcc else "cpu"

    def compiled(source: Path) -> str:
        name = f"{source.stem}-{_digest(package, _included(package, source))}-{devices}.o"
        return str(_make(objects / name, compile_command(package, source, nvcc)))

    library = folder / f"native-{fingerprint(package)}-{devices}.so"
    if _is_whole(library):
        return library
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
        parts = list(pool.map(compiled, (s for s in sources if nvcc or s.suffix == ".cpp")))
    return _make(library, _link_command(parts, nvcc))


def find_nvcc() -> Path | None:
    """nvcc from `CUDA_HOME`, the search path, NVIDIA's wheel or the toolkit's usual folder."""
    homes = [
        os.environ.get("CUDA_HOME"),
        *sorted(Path(torch.__file__).parents[1].glob("nvidia/cu*")),
    ]
    chosen, *wheels = (home and shutil.which("nvcc", path=Path(home, "bin")) for home in homes)
    places = [chosen, shutil.which("nvcc"), *wheels, shutil.which("/usr/local/cuda/bin/nvcc")]
    return next((Path(place).resolve() for place in places if place), None)


def compile_command(package: Path, source: Path, nvcc: Path | None) -> list[str]:
    """The command that compiles one source, without the name of its output."""
    from torch.utils import cpp_extension  # which imports setuptools, and so is slow to load

    common = [
        "-std=c++20",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(["-DWITH_CUDA"] if nvcc else []),
        f"-I{package / 'csrc'}",
        *(word for path in cpp_extension.include_paths() for word in ("-isystem", path)),
        *("-c", str(source)),
    ]
    if source.suffix == ".cpp":
        flags = _FLAGS.get(source.relative_to(package).as_posix(), _KERNEL_FLAGS)
        return [*_compiler(), "-fPIC", "-fvisibility=hidden", *common, *flags]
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


def _included(package: Path, source: Path) -> list[Path]:
    """A source, and the package's files that it includes at any depth."""
    found = [source]
    for file in found:
        for name in re.findall(r'#\s*include\s*["<](.+?)[">]', file.read_text("latin-1")):
            places = (Path(os.path.normpath(at / name)) for at in (file.parent, package / "csrc"))
            found += (p for p in places if package in p.parents and p.is_file() and p not in found)
    return found


def _digest(package: Path, files: list[Path]) -> str:
    digest = hashlib.sha256(f"{torch.__version__} {sys.platform} {platform.machine()}".encode())
    for path in [package / "_native.py", *files]:
        digest.update(f"\0{path.relative_to(package).as_posix()}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def _architectures() -> list[str]:
    """Those that `TORCH_CUDA_ARCH_LIST` names, or else those of this machine's GPUs."""
    wanted = re.findall(r"(\d+)\.(\d)", os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    found = wanted or map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return sorted({f"{major}{minor}" for major, minor in found}, key=int) or ["80"]


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def _link_command(objects: list[str], nvcc: Path | None) -> list[str]:
    from torch.utils import cpp_extension

    folders = [f"-L{path}" for path in cpp_extension.library_paths()]
    flags = ["-shared", *objects, *folders, "-lc10", "-ltorch_cpu"]
    if _LINUX:
        # The linker names a body that was left out more clearly than the loader does.
        flags += ["-lgomp", "-Xlinker", "--no-undefined"]
    if not nvcc:
        return [*_compiler(), *flags]
    # nvcc adds CUDA's runtime. It knows where a toolkit keeps that, but not where a wheel does.
    return [str(nvcc), *flags, f"-L{nvcc.parent.parent / 'lib'}", "-lc10_cuda", "-ltorch_cuda"]


def _make(output: Path, command: list[str]) -> Path:
    """Run a compiler, unless its output is there. That appears whole or not at all."""
    if _is_whole(output):
        return output
    if not shutil.which(command[0]):
        raise BuildError(f"there is no C++ compiler named {command[0]!r}; install one, or set CXX")
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        command = [*command, "-o", str(Path(scratch, output.name))]
        done = subprocess.run(command, capture_output=True, errors="replace", check=False)
        if done.returncode:
            raise BuildError(f"{command[0]} failed:\n{(done.stdout + done.stderr).rstrip()}")
        _checksum_file(output).write_bytes(_checksum(Path(scratch, output.name)))
        Path(scratch, output.name).replace(output)
    return output


def _is_whole(path: Path) -> bool:
    """Whether a file is as the compiler wrote it. Loading a truncated library kills the process."""
    recorded = _checksum_file(path)
    return path.is_file() and recorded.is_file() and recorded.read_bytes() == _checksum(path)


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _checksum_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")
