"""CuPy arrays. A call runs on their device, in CuPy's current stream."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpu_vectorize._ir import Type
from gpu_vectorize._targets.cuda import cuda_target
from gpu_vectorize._targets.protocol import Launch
from gpu_vectorize._vectorize.calls.call import Call
from gpu_vectorize._vectorize.calls.execute import Outcome
from gpu_vectorize._vectorize.calls.geometry import Geometry
from gpu_vectorize._vectorize.calls.libraries import (
    NUMPY,
    dtype_of_type,
    mixed_devices,
    type_of_dtype,
)
from gpu_vectorize._vectorize.calls.routine import Routine
from gpu_vectorize._vectorize.calls.specializer import SCALARS, Specializer, is_int64


def handle(function: Callable[..., Any], specializer: Specializer, call: Call) -> Any:
    import cupy

    key = _describe(cupy, call)
    repeat: _Repeat | None = specializer.tensor_steps.get(key)
    if repeat is not None and repeat.routine.is_current():
        routine, outputs = repeat.routine, repeat.run(call.values)
    else:
        device = next(x.device for x in call.operands if isinstance(x, cupy.ndarray))
        library = CuPy(cupy, device.id)
        with device:  # where new arrays and copies go
            outcome = call.execute(specializer, library)
        routine, outputs = outcome.routine, outcome.outputs
        if key is not None:
            specializer.tensor_steps.keep(key, _Repeat.of(outcome, cupy, device))
    return tuple(outputs) if routine.is_tuple else outputs[0]


def _describe(cupy: Any, call: Call) -> Hashable | None:
    """All that planning looks at, for a call on plain arrays and scalars with new outputs."""
    if call.out is not None or call.where is not True:
        return None
    key: list[Any] = [cupy, call.names]
    for x in call.values:
        if type(x) is cupy.ndarray:
            key += x.dtype, x.shape, x.strides, x.data.device_id
        elif type(x) in SCALARS and (type(x) is not int or is_int64(x)):
            key.append(SCALARS[type(x)])
        else:
            return None
    return tuple(key)


class _Repeat(NamedTuple):
    """What one call decided, for the next like it. Deciding takes longer than a small kernel."""

    routine: Routine
    launch: Launch
    device: Any
    allocators: list[Callable[[], Any]]

    @classmethod
    def of(cls, outcome: Outcome, cupy: Any, device: Any) -> _Repeat:
        routine, plan = outcome.routine, outcome.plan
        allocators = [
            _allocator(cupy, output_buffer.type, geometry)
            for output_buffer, geometry in zip(
                routine.output_buffers, plan.output_buffers, strict=True
            )
        ]
        return cls(routine, plan.launch, device, allocators)

    def run(self, values: Sequence[Any]) -> list[Any]:
        with self.device:
            arrays = [allocate() for allocate in self.allocators]
        # A launch converts scalars, and refuses an address that is not aligned.
        self.launch(
            *[x if type(x) in SCALARS else x.data.ptr for x in values],
            *[arrays[position].data.ptr for position in self.routine.launch_order],
        )
        return arrays[: self.routine.output_count]


def _allocator(cupy: Any, type_: Type, geometry: Geometry) -> Callable[[], Any]:
    shape, strides = geometry
    return functools.partial(cupy.ndarray, shape, dtype_of_type(type_), strides=strides)


class CuPy:
    """The CuPy arrays of the current device."""

    def __init__(self, cupy: Any, index: int) -> None:
        self.target = cuda_target("cupy", index)
        self._cupy, self._index = cupy, index

    def owns(self, value: Any) -> bool:
        return isinstance(value, self._cupy.ndarray)

    def adopt(self, value: Any) -> Any:
        if not self.owns(value):
            if not hasattr(value, "__cuda_array_interface__"):
                if np.ndim(value) == 0:
                    return NUMPY.adopt(value)[()]
                raise mixed_devices(f"cuda:{self._index}", "the host")
            value = self._cupy.asarray(value)
        if value.device.id != self._index:
            raise mixed_devices(f"cuda:{self._index}", f"cuda:{value.device.id}")
        if any(offset % value.dtype.alignment for offset in (value.data.ptr, *value.strides)):
            raise ValueError("a CuPy array is not aligned to its dtype")
        return value

    def type_of(self, array: Any) -> Type:
        return type_of_dtype(array.dtype)

    def geometry(self, array: Any) -> Geometry:
        return Geometry(array.shape, array.strides)

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def empty(self, type_: Type, geometry: Geometry) -> Any:
        return _allocator(self._cupy, type_, geometry)()

    def copy(self, array: Any) -> Any:
        return array.copy()

    def claim(self, out: Any) -> None:
        """CuPy has no read-only arrays."""
