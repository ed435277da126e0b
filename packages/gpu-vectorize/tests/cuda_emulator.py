"""The CUDA target on an emulated GPU, and on a real one behind the same interface.

    Emulator().compile(kernel).bind(layout)(*operands)

Operands are NumPy arrays or host addresses. A launch raises `EmulatorFault` unless every access is
aligned and falls on an element of an operand, and each element of each result is written once.
"""

import functools
import threading

import numpy as np

from cuda_machine import compile_for_emulator
from cuda_memory import READ, WRITE_OFTEN, WRITE_ONCE, merged_extents, view
from gpu_vectorize._ir import IndexType
from gpu_vectorize._targets.cuda import cuda_target
from gpu_vectorize._targets.cuda.target import CudaTarget
from gpu_vectorize._tensor.ir.launches import no_cache


class Emulator:
    """A `Target`, and the `Device` behind it. The grid is small so that threads take turns."""

    arch, is_gpu = "sm_90", True

    def __init__(self, max_blocks=3, asserts=False):
        self.max_blocks, self._target = max_blocks, CudaTarget(self, asserts)
        self.plans = []  # of each launch so far
        self.waits = 0  # how many of them would have waited for the stream
        self._current = threading.local()

    def compile(self, kernel, cache=no_cache):
        return _Program(kernel, self._target.compile(kernel, cache), self._launch)

    lower, link = CudaTarget.lower, CudaTarget.link

    def _launch(self, launch, operands, areas):
        self._current.areas = areas.values()
        launch(*operands)

    def load(self, module, name, cache):
        return compile_for_emulator(module, name, self.arch)

    def launcher(self, function, plan, can_fail):
        return functools.partial(self._run, function, plan, can_fail)

    def _run(self, function, plan, can_fail, operands):
        self.plans.append(plan)
        self.waits += can_fail
        status = np.zeros(1, np.uint64)
        areas = [*self._current.areas, (status.ctypes.data, (), (), 8, READ | WRITE_OFTEN)]
        pointer = [np.uint64(status.ctypes.data)] if can_fail else []
        arguments = [*operands, *pointer, *plan.numbers.values()]
        memory = function.run(plan.blocks, plan.threads, arguments, areas)
        if not status[0]:
            memory.check_written()
        return int(status[0])


class _Program:
    def __init__(self, kernel, program, launch):
        self._kernel, self._program, self._launch = kernel, program, launch
        self.inspect = program.inspect

    def bind(self, layout):
        launch = self._program.bind(layout)

        def checked(*operands):
            passed = [x.ctypes.data if isinstance(x, np.ndarray) else x for x in operands]
            self._launch(launch, passed, dict(_areas(self._kernel, layout, passed)))

        return checked


class Gpu:
    """A `Target` that takes the same host operands, and copies them to a real GPU and back."""

    is_gpu = True

    def __init__(self):
        self._device, self.plans = cuda_target("cupy", 0).device, []
        self.arch, self.max_blocks = self._device.arch, self._device.max_blocks
        self.load = self._device.load

    def compile(self, kernel, cache=no_cache):
        return _Program(kernel, CudaTarget(self).compile(kernel, cache), self._launch)

    lower, link = CudaTarget.lower, CudaTarget.link

    def launcher(self, function, plan, can_fail):
        launch = self._device.launcher(function, plan, can_fail)
        return lambda operands: self.plans.append(plan) or launch(operands)

    def _launch(self, launch, operands, areas):
        import cupy

        moved, copies = list(operands), []
        for low, high in merged_extents(areas.values()):
            host = view(low, np.uint8, high - low)
            device = cupy.empty(high - low + 16, np.uint8)[low % 16 :][: high - low]
            device.set(host)
            inside = [position for position in areas if low <= operands[position] < high]
            for position in inside:
                moved[position] += device.data.ptr - low
            copies.append((host, device, any(areas[position][-1] != READ for position in inside)))
        launch(*moved)
        for host, device, is_written in copies:
            if is_written:
                host[:] = device.get()


def _areas(kernel, layout, operands):
    cores = iter(layout.cores)
    stored = {op.operands[0] for op in kernel.walk() if op.opcode == "store"}
    for position, value in enumerate(kernel.operands):
        shape, strides = layout.shape, layout.strides[position]
        may = READ if position < len(kernel.arguments) else WRITE_ONCE
        if value.has_core:
            core = next(cores)
            shape, strides = shape + core.shape, (strides or (0,) * len(shape)) + core.strides
            may |= WRITE_OFTEN if value in stored else 0
        if strides is not None and not isinstance(value.declared, IndexType):
            yield position, (operands[position], shape, strides, value.type.itemsize, may)
