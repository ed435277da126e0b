"""The `Target` for any device that can run a kernel's module: a GPU, or the tests' emulator."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeAlias

import numpy as np
from llvmlite import ir as ll

import libdevice_lowering
from gpu_vectorize._ir import ArrayType, IndexType, Kernel
from gpu_vectorize._passes.narrow import expand_narrow_casts
from gpu_vectorize._passes.simplify import simplify
from gpu_vectorize._targets.cuda.elements import ElementEmitter, TileEmitter
from gpu_vectorize._targets.cuda.emitter import failure_code, symbol
from gpu_vectorize._targets.cuda.host_checks import HostChecks, split_checks
from gpu_vectorize._targets.cuda.plan import WIDEST_ACCESS, Access, GridPlan, Variant, plan
from gpu_vectorize._targets.cuda.rows import RowEmitter
from gpu_vectorize._targets.llvm.signals import off_main_thread
from gpu_vectorize._tensor.ir.launches import (
    CodeCache,
    Command,
    Immediate,
    Launch,
    Linked,
    Place,
    no_cache,
)
from gpu_vectorize._tensor.ir.layout import CoreDims, Layout
from gpu_vectorize._tensor.ir.templates import template

if TYPE_CHECKING:
    from gpu_vectorize._tensor.ir.graph import TensorGraph
from graph_protocol import InputError

_TYPICAL_LENGTH = 1024

# Each is passed with the size of its own type, whatever the kernel expects. An `int` has 64 bits.
Arguments: TypeAlias = tuple[np.generic | int, ...]
# Takes the arguments for the operands, and returns the status, which is 0 unless a check failed.
Launcher: TypeAlias = Callable[[Arguments], int]


class Device(Protocol):
    """What runs a device function."""

    @property
    def arch(self) -> str:
        """The architecture to compile for, such as `sm_90`."""

    @property
    def max_blocks(self) -> int:
        """The largest grid to launch. Beyond it each thread loops over several elements."""

    def load(self, module: ll.Module, name: str, cache: CodeCache) -> Any:
        """Make the function `name` ready for `launcher`."""

    def launcher(self, function: Any, plan: GridPlan, can_fail: bool) -> Launcher:
        """What launches on the operands, a zeroed uint64 if `can_fail`, and the plan's numbers.

        It returns that uint64 once the function has finished. Without one, it does not wait.
        """


def emit(kernel: Kernel, plan: GridPlan, asserts: bool = False) -> ll.Module:
    """The module for every plan with this one's variant."""
    if kernel.has_rows:
        return RowEmitter(kernel, plan, asserts).module()
    is_tiled = Access.TILED in plan.variant.accesses
    return (TileEmitter if is_tiled else ElementEmitter)(kernel, plan, asserts).module()


@dataclass(frozen=True)
class CudaTarget:
    """Compiles kernels for one device.

    A launch of a kernel with checks waits, so that it can raise. With `asserts` no launch waits: a
    check that fails is a device-side assertion, as in torch's own kernels.
    """

    device: Device
    asserts: bool = False
    is_gpu = True

    def compile(self, kernel: Kernel, cache: CodeCache = no_cache) -> _CudaKernel:
        return _CudaKernel(expand_narrow_casts(simplify(kernel), native_f16=True), self, cache)

    def lower(self, graph: TensorGraph, *, speculate: bool) -> TensorGraph:
        """There are no kernels for matmuls, so front ends leave those to their libraries."""
        return graph

    def link(self, commands: Sequence[Command], arguments: int) -> Linked:
        """A launch's variant depends on its sizes, so each set of those is bound afresh."""
        if any(command.kernel is None for command in commands):
            raise ValueError("the CUDA target cannot run a command that has no kernel")
        fill = template(list(commands))
        return lambda numbers: _in_sequence(fill(numbers))


def _in_sequence(commands: Sequence[Command]) -> Launch:
    launches = []
    for kernel, layout, operands in commands:
        assert kernel is not None
        values = [np.int64(x.size) if type(x) is Immediate else x for x in operands]
        launches.append((kernel.bind(layout), values))

    def run(*addresses: int) -> None:
        for launch, operands in launches:
            launch(*[addresses[x[0]] + x[1] if type(x) is Place else x for x in operands])

    return run


@dataclass(frozen=True)
class _NoDevice:
    arch: str
    max_blocks: int = 1

    def load(self, *_: Any) -> NoReturn:
        raise RuntimeError("this target is for inspecting code, and has no GPU")

    launcher = load


def ptx_target(arch: str) -> CudaTarget:
    """A target whose programs can be inspected but not launched. It needs no GPU."""
    return CudaTarget(_NoDevice(arch))


class _CudaKernel:
    def __init__(self, kernel: Kernel, target: CudaTarget, cache: CodeCache) -> None:
        self.kernel, self.device = kernel, target.device
        self.failures = () if target.asserts else kernel.failures  # those that a launch raises
        self._target, self._cache = target, cache
        self._functions: dict[Variant, Any] = {}
        self._splits: dict[tuple[bool, ...], tuple[HostChecks, _CudaKernel] | None] = {}
        self._lock = threading.Lock()

    def bind(self, layout: Layout) -> Launch:
        if not layout.size:
            return lambda *operands: None
        split = self._split(tuple(strides is None for strides in layout.strides))
        checked = _bind(self, layout)
        if split is None:
            return checked
        hold, inputs, unchecked = split[0].bind(layout), split[0].inputs, _bind(split[1], layout)

        def launch(*operands: Any) -> None:
            # Where a condition is false, only the device knows whether any element gets to it.
            (unchecked if hold(*compress(operands, inputs)) else checked)(*operands)

        return launch

    def _split(self, by_value: tuple[bool, ...]) -> tuple[HostChecks, _CudaKernel] | None:
        """The checks that the host can make, if there are any, and this kernel without them."""
        if by_value not in self._splits:
            found = split_checks(self.kernel, by_value) if self.failures else None
            self._splits[by_value] = found and (
                found[0],
                _CudaKernel(simplify(found[1]), self._target, self._cache),
            )
        return self._splits[by_value]

    def inspect(self, stage: str, layout: Layout | None = None) -> str:
        if stage not in ("llvm", "ptx"):
            raise InputError(f"the CUDA target has the stages 'llvm' and 'ptx', not {stage!r}")
        aligned = [0] * len(self.kernel.operands)
        planned = plan(self.kernel, layout or _contiguous(self.kernel), aligned, 1)
        module = emit(self.kernel, planned, self._target.asserts)
        if stage == "llvm":
            return str(module)
        return off_main_thread(libdevice_lowering.compile_ptx)(module, self.device.arch)

    def explain(self, layout: Layout) -> list[str]:
        return ["one element for each thread of the GPU"]

    def function(self, plan: GridPlan) -> Any:
        with self._lock:
            if plan.variant not in self._functions:
                module, name = emit(self.kernel, plan, self._target.asserts), symbol(self.kernel)
                self._functions[plan.variant] = self.device.load(module, name, self._cache)
            return self._functions[plan.variant]


def _bind(program: _CudaKernel, layout: Layout) -> Launch:
    kernel, device, failures = program.kernel, program.device, program.failures
    by_value = [
        strides is None and not isinstance(operand.declared, ArrayType)
        for operand, strides in zip(kernel.operands, layout.strides, strict=True)
    ]
    pairs = list(zip(kernel.operands, by_value, strict=True))
    in_memory = [not (is_value or isinstance(x.declared, IndexType)) for x, is_value in pairs]
    complexes = [
        n for n, (x, is_value) in enumerate(pairs) if is_value and x.type.kind == "complex"
    ]

    @functools.cache
    def launcher(*misalignments: int) -> Launcher:
        misalignments = misalignments or (0,) * len(pairs)
        # A misaligned access would be fatal to the process's whole CUDA context.
        for operand, extra in zip(kernel.operands, misalignments, strict=True):
            if extra % operand.type.part.itemsize:
                raise InputError(f"a {operand.type.dtype} array is not aligned for its type")
        planned = plan(kernel, layout, misalignments, device.max_blocks)
        return device.launcher(program.function(planned), planned, bool(failures))

    def launch(*operands: Any) -> None:
        # This runs on every call, so the usual case has no loop in Python.
        if math.gcd(WIDEST_ACCESS, *compress(operands, in_memory)) == WIDEST_ACCESS:
            start = launcher()
        else:
            placed = zip(operands, in_memory, strict=True)
            start = launcher(*[x % WIDEST_ACCESS if has else 0 for x, has in placed])
        status = start(_in_parts(operands, complexes) if complexes else operands)
        if status:
            failure = failures[failure_code(status) - 1]
            raise failure.exception(failure.message)

    return launch


def _in_parts(operands: Sequence[Any], complexes: Sequence[int]) -> Arguments:
    """The real parts stay in their places, and the imaginary parts follow all operands."""
    real = (x.real if position in complexes else x for position, x in enumerate(operands))
    return *real, *(operands[position].imag for position in complexes)


def _contiguous(kernel: Kernel) -> Layout:
    strides, cores = [], []
    for operand in kernel.operands:
        size, declared = operand.type.itemsize, operand.declared
        if operand.has_core:
            ndim = declared.ndim if isinstance(declared, ArrayType) else 1
            cores.append(CoreDims((1,) * ndim, (size,) * ndim))
        strides.append((0 if isinstance(declared, ArrayType) and declared.shared else size,))
    return Layout((_TYPICAL_LENGTH,), tuple(strides), tuple(cores))
