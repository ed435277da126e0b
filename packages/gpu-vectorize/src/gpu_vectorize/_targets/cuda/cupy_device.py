"""A real GPU, reached through CuPy."""

from __future__ import annotations

import functools
from typing import Any, Literal, NamedTuple

import numpy as np
from llvmlite import ir as ll

import libdevice_lowering
from gpu_vectorize._targets.cuda.plan import GridPlan
from gpu_vectorize._targets.cuda.target import CudaTarget
from gpu_vectorize._targets.protocol import CodeCache, Target

Library = Literal["cupy", "torch"]

# A multiprocessor holds up to 8 blocks at once. With many more to come, none ends up idle.
_BLOCKS_PER_MULTIPROCESSOR = 256
_OLDEST = 70  # before this, shuffles and barriers could not be used in divergent code


@functools.cache
def cuda_target(library: Library, index: int) -> Target:
    """The target for one GPU. Each launch goes to the stream that is then current in `library`."""
    return CudaTarget(_CupyDevice(library, index))


def architecture(capability: int) -> str:
    """The newest architecture whose PTX runs on a GPU with this compute capability, such as 89."""
    if capability < _OLDEST:
        raise RuntimeError(f"kernels need compute capability 7.0 or more, not {capability / 10}")
    numbers = (name.removeprefix("sm_") for name in libdevice_lowering.architectures)
    return f"sm_{max(int(n) for n in numbers if n.isdigit() and int(n) <= capability)}"


class _ForeignStream(NamedTuple):
    """Another library's stream, in the CUDA stream protocol."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class _CupyDevice:
    def __init__(self, library: Library, index: int) -> None:
        try:
            import cupy
        except ImportError as error:
            raise ImportError(
                "CUDA kernels are launched through CuPy 14 or later: "
                "run `pip install cupy-cuda13x` (CUDA 13) or `pip install cupy-cuda12x` (CUDA 12)"
            ) from error
        self._cupy, self._library, self._index = cupy, library, index
        self._device = cupy.cuda.Device(index)
        self.arch = architecture(int(self._device.compute_capability))
        multiprocessors: int = self._device.attributes["MultiProcessorCount"]
        self.max_blocks = multiprocessors * _BLOCKS_PER_MULTIPROCESSOR

    def load(self, module: ll.Module, name: str, cache: CodeCache) -> Any:
        text = str(module)
        key = f"{self.arch}\n{text}"
        if "__nv_" in text:
            path = libdevice_lowering.find_libdevice()
            key += f"\n{path} {path.stat().st_mtime_ns}"
        ptx = cache(key, lambda: libdevice_lowering.compile_ptx(text, self.arch).encode())
        with self._device:  # a module belongs to the context that is current when it is loaded
            loaded = self._cupy.cuda.Module()
            loaded.load(ptx)
            return loaded.get_function(name)

    def run(self, function: Any, plan: GridPlan, operands: list[Any], can_fail: bool) -> int:
        sizes, numbers = ((plan.blocks,), (plan.threads,)), plan.numbers.values()
        with self._device:
            stream = self._current_stream()
            if not can_fail:
                function(*sizes, (*operands, *numbers), stream=stream)
                return 0
            with stream:
                status = self._cupy.zeros(1, np.uint64)
                function(*sizes, (*operands, np.uint64(status.data.ptr), *numbers), stream=stream)
                return int(status.get()[0])

    def _current_stream(self) -> Any:
        if self._library == "cupy":
            return self._cupy.cuda.get_current_stream()
        import torch

        handle = torch.cuda.current_stream(self._index).cuda_stream
        return self._cupy.cuda.Stream.from_external(_ForeignStream(handle))
