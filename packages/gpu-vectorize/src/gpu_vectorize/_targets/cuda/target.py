"""The `Target` for any device that can run a kernel's module: a GPU, or the tests' emulator."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import numpy as np
from llvmlite import ir as ll

import libdevice_lowering
from gpu_vectorize._ir import ArrayType, IndexType, Kernel
from gpu_vectorize._passes.narrow import expand_narrow_casts
from gpu_vectorize._passes.simplify import simplify
from gpu_vectorize._targets.cuda.emitter import emit, failure_code, symbol
from gpu_vectorize._targets.cuda.plan import WIDEST_ACCESS, Access, GridPlan, Variant, plan
from gpu_vectorize._targets.layout import Core, Layout
from gpu_vectorize._targets.protocol import CodeCache, Command, Launch, Place, no_cache
from graph_protocol import InputError

_TYPICAL_LENGTH = 1024


class Device(Protocol):
    """What runs a device function."""

    @property
    def arch(self) -> str:
        """The architecture to compile for, such as `sm_90`."""

    @property
    def max_blocks(self) -> int:
        """The largest grid to launch. Beyond it each thread takes several turns."""

    def load(self, module: ll.Module, name: str, cache: CodeCache) -> Any:
        """Make the function `name` ready for `run`."""

    def run(self, function: Any, plan: GridPlan, operands: list[Any], can_fail: bool) -> int:
        """Launch on `operands`, the address of a zeroed uint64 if `can_fail`, and the numbers.

        Return that uint64 once the function has finished. Without one, return 0 and do not wait.
        """


@dataclass(frozen=True)
class CudaTarget:
    """Compiles kernels for one device."""

    device: Device

    def compile(self, kernel: Kernel, cache: CodeCache = no_cache) -> _CudaKernel:
        return _CudaKernel(
            expand_narrow_casts(simplify(kernel), native_f16=True), self.device, cache
        )

    def link(self, commands: Sequence[Command], arguments: int) -> Launch:
        launches = [
            (kernel.bind(layout), operands) for kernel, layout, operands in commands if kernel
        ]

        def run(*addresses: int) -> None:
            for launch, operands in launches:
                launch(*(addresses[x[0]] + x[1] if isinstance(x, Place) else x for x in operands))

        return run


@dataclass(frozen=True)
class _NoDevice:
    arch: str
    max_blocks: int = 1

    def load(self, *_: Any) -> NoReturn:
        raise RuntimeError("this target is for inspecting code, and has no GPU")

    run = load


def ptx_target(arch: str) -> CudaTarget:
    """A target whose programs can be inspected but not launched. It needs no GPU."""
    return CudaTarget(_NoDevice(arch))


class _CudaKernel:
    def __init__(self, kernel: Kernel, device: Device, cache: CodeCache) -> None:
        self.kernel, self.device, self.failures = kernel, device, kernel.failures
        self._cache = cache
        self._functions: dict[Variant, Any] = {}
        self._lock = threading.Lock()

    def bind(self, layout: Layout) -> Launch:
        return _Launch(self, layout) if layout.size else lambda *operands: None

    def inspect(self, stage: str, layout: Layout | None = None) -> str:
        if stage not in ("llvm", "ptx"):
            raise InputError(f"the CUDA target has the stages 'llvm' and 'ptx', not {stage!r}")
        aligned = [0] * len(self.kernel.operands)
        module = emit(
            self.kernel, plan(self.kernel, layout or _contiguous(self.kernel), aligned, 1)
        )
        if stage == "llvm":
            return str(module)
        return libdevice_lowering.compile_ptx(module, self.device.arch)

    def function(self, plan: GridPlan) -> Any:
        with self._lock:
            if plan.variant not in self._functions:
                module, name = emit(self.kernel, plan), symbol(self.kernel)
                self._functions[plan.variant] = self.device.load(module, name, self._cache)
            return self._functions[plan.variant]


class _Launch:
    def __init__(self, program: _CudaKernel, layout: Layout) -> None:
        self._program, self._layout = program, layout
        self._prepared = functools.cache(self._prepare)
        accesses = self._plan([0] * len(layout.strides)).variant.accesses
        pairs = list(zip(program.kernel.operands, accesses, strict=True))
        self._in_memory = [
            access != Access.VALUE and not isinstance(operand.declared, IndexType)
            for operand, access in pairs
        ]
        self._encoders = [
            _encoder(operand.type.dtype) if access == Access.VALUE else _address
            for operand, access in pairs
        ]

    def __call__(self, *operands: Any) -> None:
        arguments: list[Any] = []
        misalignments = []
        for operand, encode, in_memory in zip(
            operands, self._encoders, self._in_memory, strict=True
        ):
            arguments += encode(operand)
            misalignments.append(operand % WIDEST_ACCESS if in_memory else 0)
        function, planned = self._prepared(*misalignments)
        failures = self._program.failures
        if status := self._program.device.run(function, planned, arguments, bool(failures)):
            failure = failures[failure_code(status) - 1]
            raise failure.exception(failure.message)

    def _plan(self, misalignments: Sequence[int]) -> GridPlan:
        program = self._program
        return plan(program.kernel, self._layout, misalignments, program.device.max_blocks)

    def _prepare(self, *misalignments: int) -> tuple[Any, GridPlan]:
        # A misaligned access would be fatal to the process's whole CUDA context.
        for operand, extra in zip(self._program.kernel.operands, misalignments, strict=True):
            if extra % operand.type.part.itemsize:
                raise InputError(f"a {operand.type.dtype} array is not aligned for its type")
        planned = self._plan(misalignments)
        return self._program.function(planned), planned


def _address(address: int) -> Sequence[Any]:
    return (np.uint64(address % 2**64),)


def _encoder(dtype: np.dtype[Any]) -> Callable[[Any], Sequence[Any]]:
    """CuPy passes each argument with the size of its own type, whatever the kernel expects."""
    if dtype.kind == "c":
        return lambda number: (dtype.type(number).real, dtype.type(number).imag)
    return lambda number: (dtype.type(number),)


def _contiguous(kernel: Kernel) -> Layout:
    strides, cores = [], []
    for operand in kernel.operands:
        size, declared = operand.type.itemsize, operand.declared
        if operand.has_core:
            ndim = declared.ndim if isinstance(declared, ArrayType) else 1
            cores.append(Core((1,) * ndim, (size,) * ndim))
        strides.append((0 if isinstance(declared, ArrayType) and declared.shared else size,))
    return Layout((_TYPICAL_LENGTH,), tuple(strides), tuple(cores))
