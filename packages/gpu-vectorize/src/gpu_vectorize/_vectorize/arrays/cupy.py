"""CuPy arrays. A call runs on their device, in CuPy's current stream."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpu_vectorize._ir import Type, bf16
from gpu_vectorize._targets.cuda import cuda_target
from gpu_vectorize._vectorize.calls.call import Call
from gpu_vectorize._vectorize.calls.execute import Outcome
from gpu_vectorize._vectorize.calls.geometry import Geometry
from gpu_vectorize._vectorize.calls.libraries import (
    NUMPY,
    mixed_devices,
    type_of_dtype,
)
from gpu_vectorize._vectorize.calls.specializer import SCALARS, Specializer, is_int64

# Takes the arguments. It returns None, having done nothing, if it no longer applies.
_Repeat = Callable[[Sequence[Any]], Any]
_address = operator.attrgetter("data.ptr")


def handle(function: Callable[..., Any], specializer: Specializer, call: Call) -> Any:
    cupy = sys.modules["cupy"]
    key = _describe(cupy, call)
    repeat: _Repeat | None = specializer.tensor_steps.get(key)
    if repeat is not None and (result := repeat(call.values)) is not None:
        return result
    device = next(x.device for x in call.operands if isinstance(x, cupy.ndarray))
    with device:  # where new arrays and copies go
        outcome = call.execute(specializer, CuPy(cupy, device.id))
    if key is not None:
        specializer.tensor_steps.keep(key, _repeater(outcome, call, cupy, device.id))
    return tuple(outcome.outputs) if outcome.routine.is_tuple else outcome.outputs[0]


def _describe(cupy: Any, call: Call) -> tuple[Any, ...] | None:
    """All that planning looks at, for a call on plain arrays and scalars with new outputs."""
    if call.out is not None or call.where is not True:
        return None
    key: tuple[Any, ...] = cupy, call.names
    for x in call.values:
        if type(x) is cupy.ndarray:
            key += x.dtype, x.shape, x.strides, x.data.device_id
        elif type(x) in SCALARS and (type(x) is not int or is_int64(x)):
            key += (SCALARS[type(x)],)
        else:
            return None
    return key


def _repeater(outcome: Outcome, call: Call, cupy: Any, index: int) -> _Repeat:
    """What one call decided, for the next like it. Deciding takes longer than a small kernel."""
    routine, (launch, geometries) = outcome.routine, outcome.plan
    is_current, current_device = routine.is_current, cupy.cuda.runtime.getDevice
    # A launch converts scalars, and refuses an address that is not aligned.
    getters = [(lambda x: x) if type(x) in SCALARS else _address for x in call.values]
    allocators = [
        _allocator(cupy, buffer.type, geometry)
        for buffer, geometry in zip(routine.output_buffers, geometries, strict=True)
    ]
    only = allocators[0] if len(allocators) == 1 and not routine.is_tuple else None

    def repeat(values: Sequence[Any]) -> Any:
        if not is_current():
            return None
        if current_device() != index:
            with cupy.cuda.Device(index):
                return repeat(values)
        if only:
            result = only()
            launch(*map(operator.call, getters, values), result.data.ptr)
            return result
        arrays = [allocate() for allocate in allocators]
        launch(
            *map(operator.call, getters, values),
            *[arrays[n].data.ptr for n in routine.launch_order],
        )
        return tuple(arrays[: routine.output_count]) if routine.is_tuple else arrays[0]

    return repeat


def _allocator(cupy: Any, type_: Type, geometry: Geometry) -> Callable[[], Any]:
    shape, strides = geometry
    return functools.partial(cupy.ndarray, shape, _dtype(type_), None, strides)


def _dtype(type_: Type) -> Any:
    if type_ != bf16:
        return type_.dtype
    import ml_dtypes  # which CuPy's own bfloat16 arrays need too

    return np.dtype(ml_dtypes.bfloat16)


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
        return bf16 if array.dtype.name == "bfloat16" else type_of_dtype(array.dtype)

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
