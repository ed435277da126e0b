"""`irloom doctor`: what was found on this machine, and what is missing."""

from __future__ import annotations

import argparse
import functools
import importlib
import json
import os
import platform
import shlex
import shutil
from collections.abc import Callable
from typing import Any, NamedTuple

from graph_protocol._cli import Commands
from graph_protocol._support import format_table, printable

_DESCRIPTION = """
Look for each thing that irloom uses, and try a small kernel on each target. Exits with 1 if a
required part is missing or a kernel does not work; CUDA and the C++ compiler are optional.
"""
_REINSTALL = "Install irloom again, with its dependencies."
_CUDA_EXTRA = "Install the cuda13 or cuda12 extra, to match the driver."
_SAME_CUDA = (
    "Install a CUDA build of torch and the extra of its version. PyPI's torch needs cuda13."
)


class _Part(NamedTuple):
    """`probe` describes what it found, or raises. It runs only if all of `needs` were found."""

    name: str
    purpose: str
    probe: Callable[[], str]
    remedy: str | None = None
    required: bool = True
    needs: tuple[str, ...] = ()


class _Row(NamedTuple):
    name: str
    status: str
    detail: str
    purpose: str
    remedy: str | None = None


def add_command(commands: Commands) -> None:
    parser = commands.add_parser(
        "doctor", help="say what was found and what is missing", description=_DESCRIPTION
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    rows: dict[str, _Row] = {}
    for part in _PARTS:
        rows[part.name] = _examine(part, rows)
    if arguments.json:
        print(json.dumps([row._asdict() for row in rows.values()], indent=2))
    else:
        lines = [(r.name, r.status, r.purpose, r.detail.partition("\n")[0]) for r in rows.values()]
        print(format_table(lines, header=("part", "status", "used for", "detail")))
        for row in rows.values():
            if row.remedy:
                advice = [row.remedy, *row.detail.splitlines()[1:]]
                print(printable(f"\n{row.name}: " + "\n".join(advice), keep="\n"))
    return int(any(row.status == "failed" for row in rows.values()))


def _examine(part: _Part, earlier: dict[str, _Row]) -> _Row:
    if lacking := [name for name in part.needs if earlier[name].status != "ok"]:
        return _Row(part.name, "not tried", f"needs {' and '.join(lacking)}", part.purpose)
    try:
        return _Row(part.name, "ok", part.probe(), part.purpose)
    except Exception as error:  # a broken installation can raise anything
        status = "failed" if part.required else "missing"
        detail = str(error).strip() or type(error).__name__
        return _Row(part.name, status, detail, part.purpose, part.remedy)


def _version(module: str) -> Callable[[], str]:
    return lambda: str(importlib.import_module(module).__version__)


def _libdevice_file(finder: str) -> str:
    return str(getattr(importlib.import_module("libdevice_lowering"), finder)())


def _kernel() -> Any:
    from gpu_vectorize import from_source

    return from_source("lambda x: np.exp(x) + 1")


def _check_kernel(to_device: Callable[[Any], Any], to_host: Callable[[Any], Any]) -> None:
    import numpy as np

    x = np.linspace(-3, 3, 1001, dtype=np.float32)
    if not np.allclose(to_host(_kernel()(to_device(x))), np.exp(x) + 1):
        raise RuntimeError("a kernel gave wrong results")


def _cpu_kernel() -> str:
    import llvmlite.binding as llvm

    from gpu_vectorize import get_num_threads

    _check_kernel(lambda x: x, lambda x: x)
    return f"ran on {llvm.get_host_cpu_name()}; threads: {get_num_threads()}"


def _ptx() -> str:
    _kernel().inspect("float32", stage="ptx", arch="sm_90")
    return "compiled a kernel for sm_90"


def _gpu() -> str:
    import cupy

    runtime = cupy.cuda.runtime
    devices = map(runtime.getDeviceProperties, range(runtime.getDeviceCount()))
    names = [f"{each['name'].decode()} (sm_{each['major']}{each['minor']})" for each in devices]
    if not names:
        raise RuntimeError("the driver reports no device")
    major, minor = divmod(runtime.driverGetVersion() // 10, 100)
    return f"{', '.join(names)}; the driver supports CUDA {major}.{minor}"


def _nvrtc() -> str:
    import cupy

    return ".".join(map(str, cupy.cuda.nvrtc.getVersion()))


def _same_cuda() -> str:
    """CuPy and torch share a process, and must load the same major version of CUDA's libraries."""
    import cupy
    import torch

    own, theirs = str(cupy.cuda.nvrtc.getVersion()[0]), torch.version.cuda
    if theirs is None:
        raise RuntimeError("this build of torch has no CUDA")
    if theirs.partition(".")[0] != own:
        raise RuntimeError(f"torch is built for CUDA {theirs}, and CuPy for CUDA {own}")
    return f"both use CUDA {own}"


def _cuda_kernel() -> str:
    import cupy

    _check_kernel(cupy.asarray, cupy.asnumpy)
    return "ran on the GPU"


def _compiler() -> str:
    command = os.environ.get("CXX") or ("cl" if os.name == "nt" else "c++")
    path = shutil.which(command) or shutil.which(shlex.split(command)[0])
    if path is None:
        raise FileNotFoundError(f"{command} is not on the PATH")
    return path


_optional = functools.partial(_Part, required=False)

_PARTS = (
    _Part("Python", "everything", platform.python_version),
    _Part("NumPy", "kernels", _version("numpy"), _REINSTALL),
    _Part("llvmlite", "kernels", _version("llvmlite"), _REINSTALL),
    _Part("torch", "PyTorch models", _version("torch"), _REINSTALL),
    _Part("onnx-ir", "ONNX models", _version("onnx_ir"), _REINSTALL),
    _Part("PyYAML", "custom operators", _version("yaml"), _REINSTALL),
    _Part("CPU kernel", "CPU arrays", _cpu_kernel, needs=("NumPy", "llvmlite")),
    _optional("C++ compiler", "building operators", _compiler, "Install g++ or clang, or set CXX."),
    _optional("libdevice", "CUDA math", lambda: _libdevice_file("find_libdevice"), _CUDA_EXTRA),
    _optional("ptxas", "checking PTX", lambda: _libdevice_file("find_ptxas"), _CUDA_EXTRA),
    _Part("PTX", "CUDA kernels", _ptx, needs=("NumPy", "libdevice")),
    _optional("CuPy", "CUDA launches", _version("cupy"), _CUDA_EXTRA),
    _optional("NVRTC", "CuPy's own kernels", _nvrtc, _CUDA_EXTRA, needs=("CuPy",)),
    _optional("torch and CuPy", "CUDA tensors", _same_cuda, _SAME_CUDA, needs=("torch", "NVRTC")),
    _optional("GPU", "CUDA launches", _gpu, "Check the driver with nvidia-smi.", needs=("CuPy",)),
    _Part("CUDA kernel", "GPU arrays", _cuda_kernel, needs=("PTX", "GPU")),
    _optional("numba", "libdevice in numba.cuda", _version("numba"), "Install the numba extra."),
)
