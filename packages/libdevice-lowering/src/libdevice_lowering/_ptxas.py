"""Assembling PTX with NVIDIA's ptxas, which needs no GPU."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from graph_protocol import InputError
from libdevice_lowering._find import find_ptxas


@dataclass(frozen=True)
class Resources:
    """What each thread of a kernel uses. `spill_bytes` counts stores and loads together."""

    registers: int
    stack_bytes: int
    spill_bytes: int


@dataclass(frozen=True)
class Assembly:
    """Machine code, and the resources of each kernel in it by name."""

    cubin: bytes = field(repr=False)
    kernels: Mapping[str, Resources]


def assemble(ptx: str, arch: str | None = None) -> Assembly:
    """Run ptxas, by default for the PTX's own target. What it rejects raises `InputError`."""
    if arch is None:
        target = re.search(r"^\s*\.target\s+(\w+)", ptx, re.MULTILINE)
        if not target:
            raise InputError("this is not PTX: it has no .target line")
        arch = target[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "module.ptx").write_text(ptx, encoding="utf-8")
        command = [str(find_ptxas().absolute()), "-v", f"-arch={arch}", "module.ptx", "-o", "cubin"]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        report = run.stdout + run.stderr
        if run.returncode:
            raise InputError(report.strip())
        cubin = Path(folder, "cubin").read_bytes()
    sections = report.split("Compiling entry function '")[1:]
    return Assembly(cubin, {each.partition("'")[0]: _resources(each) for each in sections})


def _resources(section: str) -> Resources:
    def numbers(unit: str) -> list[int]:
        return [int(number) for number in re.findall(rf"(\d+) {unit}", section)]

    stack = numbers("bytes (?:stack frame|cumulative stack size)")
    return Resources(numbers("registers")[0], max(stack), sum(numbers("bytes spill")))
