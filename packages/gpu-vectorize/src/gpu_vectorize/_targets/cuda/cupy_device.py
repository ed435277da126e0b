"""A real GPU, reached through CuPy."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple

import numpy as np
from llvmlite import binding
from llvmlite import ir as ll

import libdevice_lowering
from gpu_vectorize._targets.cuda.plan import GridPlan
from gpu_vectorize._targets.cuda.target import Arguments, CudaTarget, Launcher
from gpu_vectorize._targets.disk_cache import SOURCE_VERSION
from gpu_vectorize._targets.llvm.signals import off_main_thread
from gpu_vectorize._tensor.ir.launches import CodeCache, Target

Library = Literal["cupy", "torch"]

# A multiprocessor holds up to 8 blocks at once. With many more to come, none ends up idle.
_BLOCKS_PER_MULTIPROCESSOR = 256
_OLDEST = 70  # before this, shuffles and barriers could not be used in divergent code
_MOST_STREAMS = 256
_OLDEST_CUPY = 14
_NEEDS_CUPY = (
    f"CUDA kernels are launched through CuPy {_OLDEST_CUPY} or later: "
    "run `pip install cupy-cuda13x[ctk] --upgrade`, or for CUDA 12 `cupy-cuda12x[ctk]`"
)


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


def _import_cupy() -> Any:
    """The `cupy` module. If it is missing or too old, `ImportError` says what to install."""
    try:
        import cupy
    except ImportError as error:
        raise ImportError(_NEEDS_CUPY) from error
    if int(cupy.__version__.partition(".")[0]) < _OLDEST_CUPY:
        raise ImportError(f"CuPy {cupy.__version__} is too old. {_NEEDS_CUPY}")
    return cupy


class _ForeignStream(NamedTuple):
    """Another library's stream, in the CUDA stream protocol."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class _CupyDevice:
    def __init__(self, library: Library, index: int) -> None:
        cupy = _import_cupy()
        self._cuda, self._index = cupy.cuda, index
        device = cupy.cuda.Device(index)
        self.arch = architecture(int(device.compute_capability))
        multiprocessors: int = device.attributes["MultiProcessorCount"]
        self.max_blocks = multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
        self._current_stream: Callable[[], Any] = cupy.cuda.get_current_stream
        self._device_guard: Callable[[int], AbstractContextManager[Any]] = cupy.cuda.Device
        if library == "torch":
            import torch

            self._current_stream = _torch_stream(cupy.cuda, index)
            # On its way out CuPy's guard selects the previous device, by default GPU 0, and that
            # creates a context there. torch's puts it off until the device is used.
            self._device_guard = torch.cuda.device
        # A module is never unloaded: a CUDA graph may still launch it, and unloading waits.
        self._functions: dict[str, Any] = {}
        self._per_thread = threading.local()

    def load(self, module: ll.Module, name: str, cache: CodeCache) -> Any:
        text = str(module)
        key = f"{SOURCE_VERSION} {binding.llvm_version_info} {self.arch}\n{text}"
        if "__nv_" in text:
            path = libdevice_lowering.find_libdevice()
            status = path.stat()
            key += f"\n{path!a} {status.st_size} {status.st_mtime_ns}"
        if key not in self._functions:
            compile_ptx = off_main_thread(libdevice_lowering.compile_ptx)
            ptx = cache(key, lambda: compile_ptx(text, self.arch).encode())
            with self._selected():  # a module belongs to the current context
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
                with self._device_guard(index):
                    return launch(operands)
            if can_fail:
                return self._launch_and_wait(
                    functools.partial(function, grid, block), operands, numbers
                )
            function(grid, block, operands + numbers, stream=current_stream())
            return 0

        return launch

    def _selected(self) -> AbstractContextManager[Any]:
        """A context in which this is the current device."""
        is_current = self._cuda.runtime.getDevice() == self._index
        return nullcontext() if is_current else self._device_guard(self._index)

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
