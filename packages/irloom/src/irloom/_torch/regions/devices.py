"""What differs from one kind of device to another."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

import libdevice_lowering
from gpu_vectorize._internal import (
    HOST_ARENAS,
    Arena,
    Arenas,
    Compiler,
    Cpu,
    FusedKernel,
    Ints,
    Target,
    advise_huge_pages,
    cuda_target,
    disk_cache,
    ir,
)
from graph_protocol import InputError
from irloom._torch.aten.elementwise.arithmetic import DIVISION_BY_ZERO
from irloom._torch.private import empty_strided_cpu

Allocate = Callable[[Ints, Ints, torch.dtype], torch.Tensor]

_HUGE_BYTES = 1 << 22


@functools.cache
def refusal(device: torch.device) -> str | None:
    """Why kernels cannot run on a device, if they cannot."""
    if device.type not in ("cpu", "cuda"):
        return f"there are no kernels for {device.type}"
    try:
        target_for(device)
        if device.type == "cuda":
            libdevice_lowering.find_libdevice()
    except (ImportError, OSError, RuntimeError, InputError) as error:
        return str(error).partition("\n")[0]
    return None


@functools.cache
def target_for(device: torch.device) -> Target:
    return (
        Cpu(openmp=True)
        if device.type == "cpu"
        else cuda_target("torch", device.index or 0, asserts=True)
    )


class CudaCompiler(Compiler):
    """Leaves out the check of an integer divisor, which torch makes only on the CPU."""

    def kernel(self, code: ir.Kernel, names: tuple[str, ...]) -> FusedKernel:
        def rule(builder: ir.Builder, op: ir.Op, _: Sequence[ir.Value]) -> list[ir.Value] | None:
            return [] if op.opcode == "check" and op.attribute == DIVISION_BY_ZERO else None

        return super().kernel(ir.rewrite(code, rule), names)


@functools.cache
def compiler_for(device: torch.device) -> Compiler:
    compiler = CudaCompiler if device.type == "cuda" else Compiler
    return compiler(target_for(device), disk_cache)


def allocator(device: torch.device, *, is_training: bool = False) -> Allocate:
    """A function from a shape, strides and a dtype to a new tensor."""
    if device.type == "cpu":
        return _on_huge_pages if is_training else empty_strided_cpu
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


def _on_huge_pages(shape: Ints, strides: Ints, dtype: torch.dtype) -> torch.Tensor:
    """Each step of training frees so much that the next gets new pages, one fault at a time."""
    tensor = empty_strided_cpu(shape, strides, dtype)
    if tensor.nbytes >= _HUGE_BYTES:
        advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


class _TorchArenas:
    """Each call's comes from torch's allocator, which knows the stream that has used it."""

    def __init__(self, device: torch.device) -> None:
        self._allocate = allocator(device, is_training=True)

    def take(self, nbytes: int) -> Arena:
        memory = self._allocate((nbytes,), (1,), torch.uint8)
        return Arena(memory.data_ptr(), memory)

    def give_back(self, arena: Arena) -> None:
        pass


def arenas(device: torch.device, *, is_training: bool) -> Arenas:
    return HOST_ARENAS if device.type == "cpu" and not is_training else _TorchArenas(device)
