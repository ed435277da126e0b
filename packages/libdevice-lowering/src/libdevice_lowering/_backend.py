"""LLVM's optimiser and NVPTX back end, in this process or in one that may die.

The second runs this file as a script, so it imports nothing but llvmlite.
"""

from __future__ import annotations

import functools
import os
import subprocess
import sys

import llvmlite.binding as llvm

TRIPLE = "nvptx64-nvidia-cuda"

# One context that outlives every module. The garbage collector may free the objects of a cycle in
# any order, and LLVM crashes if a context goes before its modules.
CONTEXT = llvm.create_context()

# LLVM only warns of a name that it does not know, and then emits code for another GPU.
architectures = tuple(
    f"sm_{number}"
    for numbers in (
        "50 52 53 60 61 62 70 72 75 80 86 87 88 89 90 90a",
        "100 100a 100f 101 101a 101f 103 103a 103f 110 110a 110f 120 120a 120f 121 121a 121f",
    )
    for number in numbers.split()
)


class BackendError(Exception):
    """LLVM gave up on a module. The message is its last words."""


def capability(arch: str) -> int:
    """The number in an architecture's name: 90 for `sm_90a`."""
    return int(arch.removeprefix("sm_").rstrip("af"))


@functools.cache
def machine(arch: str) -> llvm.TargetMachine:
    """A code generator that writes the oldest PTX it can, since a driver refuses any too new."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # libdevice's `fast_tanhf` needs PTX 7.0, which is the oldest for sm_80 and later anyway.
    features = "+ptx70" if capability(arch) < 80 else ""
    return llvm.Target.from_triple(TRIPLE).create_target_machine(cpu=arch, features=features)


def emit(module: llvm.ModuleRef, arch: str) -> str:
    """Optimise `module` in place and return its PTX."""
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine(arch), options)
    builder.getModulePassManager().run(module, builder)
    return str(machine(arch).emit_assembly(module))


def emit_in_child(module: llvm.ModuleRef, arch: str) -> str:
    """`emit` in another process: LLVM ends its process when it meets what it cannot compile."""
    child = subprocess.run(
        [sys.executable, "-P", __file__, arch],
        input=module.as_bitcode(),
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        check=False,
    )
    if child.returncode:
        lines = child.stderr.decode(errors="replace").strip().splitlines()
        raise BackendError(lines[0] if lines else f"it stopped with status {child.returncode}")
    ptx: bytes = child.stdout
    return ptx.decode()


if __name__ == "__main__":
    sys.stdout.buffer.write(emit(llvm.parse_bitcode(sys.stdin.buffer.read()), sys.argv[1]).encode())
