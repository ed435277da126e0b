"""A real GPU, reached through CuPy."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from llvmlite import ir as ll

import libdevice_lowering
from gpu_vectorize._targets.cuda.plan import GridPlan
from gpu_vectorize._targets.cuda.target import Arguments, CudaTarget, Launcher
from gpu_vectorize._targets.llvm.signals import off_main_thread
from gpu_vectorize._targets.protocol import CodeCache, Target

Library = Literal["cupy", "torch"]

# A multiprocessor holds up to 8 blocks at once. With many more to come, none ends up idle.
_BLOCKS_PER_MULTIPROCESSOR = 256
_OLDEST = 70  # before this, shuffles and barriers could not be used in divergent code
_MOST_STREAMS = 256


@functools.cache
def cuda_target(library: Library, index: int, *, asserts: bool = False) -> Target:
    """The target for one GPU. Each launch goes to the stream that is then current in `library`."""
    return CudaTarget(_CupyDevice(library, index), asserts)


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
                "run `pip install cupy-cuda13x[ctk]`, or for CUDA 12 `cupy-cuda12x[ctk]`"
            ) from error
        self._cuda, self._index = cupy.cuda, index
        device = cupy.cuda.Device(index)
        self.arch = architecture(int(device.compute_capability))
        multiprocessors: int = device.attributes["MultiProcessorCount"]
        self.max_blocks = multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
        self._current_stream: Callable[[], Any] = (
            cupy.cuda.get_current_stream if library == "cupy" else _torch_stream(cupy.cuda, index)
        )
        # A module is never unloaded: a CUDA graph may still launch it, and unloading waits.
        self._functions: dict[str, Any] = {}
        self._per_thread = threading.local()

    def load(self, module: ll.Module, name: str, cache: CodeCache) -> Any:
        text = str(module)
        key = f"{self.arch}\n{text}"
        if "__nv_" in text:
            path = libdevice_lowering.find_libdevice()
            key += f"\n{path} {path.stat().st_mtime_ns}"
        if key not in self._functions:
            compile_ptx = off_main_thread(libdevice_lowering.compile_ptx)
            ptx = cache(key, lambda: compile_ptx(text, self.arch).encode())
            with self._cuda.Device(self._index):  # a module belongs to the current context
                loaded = self._cuda.Module()
                loaded.load(ptx)
                self._functions.setdefault(key, loaded.get_function(name))
        return self._functions[key]

    def launcher(self, function: Any, plan: GridPlan, can_fail: bool) -> Launcher:
        grid, block = (plan.blocks,), (plan.threads,)
        numbers, index = tuple(plan.numbers.values()), self._index
        current_device, current_stream = self._cuda.runtime.getDevice, self._current_stream

        def launch(operands: Arguments) -> int:
            if current_device() != index:
                with self._cuda.Device(index):
                    return launch(operands)
            if can_fail:
                return self._launch_and_wait(
                    functools.partial(function, grid, block), operands, numbers
                )
            function(grid, block, operands + numbers, stream=current_stream())
            return 0

        return launch

    def _launch_and_wait(
        self, start: Callable[..., None], operands: Arguments, numbers: Arguments
    ) -> int:
        """Every step names its stream. `with stream:` would undo the user's `Stream.use()`."""
        runtime, stream = self._cuda.runtime, self._current_stream()
        if stream.ptr and runtime.streamIsCapturing(stream.ptr):
            raise RuntimeError(
                "a kernel that can raise, as for an index out of range, waits for its stream, so "
                "it cannot be captured in a CUDA graph"
            )
        if not hasattr(self._per_thread, "status"):
            self._per_thread.status = self._cuda.Memory(8)  # not from a pool, which follows streams
        address, status = self._per_thread.status.ptr, np.zeros(1, np.uint64)
        runtime.memsetAsync(address, 0, 8, stream.ptr)
        start((*operands, address, *numbers), stream=stream)
        runtime.memcpyAsync(status.ctypes.data, address, 8, runtime.memcpyDeviceToHost, stream.ptr)
        runtime.streamSynchronize(stream.ptr)
        return int(status[0])


def _torch_stream(cuda: Any, index: int) -> Callable[[], Any]:
    """A function that gives torch's current stream as one of CuPy's."""
    import torch

    wrap = functools.lru_cache(_MOST_STREAMS)(
        lambda n: cuda.Stream.from_external(_ForeignStream(n))
    )
    # As in Inductor's launches: `torch.cuda.current_stream` takes longer than a launch.
    return lambda: wrap(torch._C._cuda_getCurrentRawStream(index))  # noqa: TID251
