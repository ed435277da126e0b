"""CuPy arrays. A call runs on their device, in CuPy's current stream."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_vectorize._ir import Type, bf16
from gpu_vectorize._targets.cuda import cuda_target
from gpu_vectorize._vectorize.calls.call import Call
from gpu_vectorize._vectorize.calls.geometry import Geometry
from gpu_vectorize._vectorize.calls.libraries import (
    NUMPY,
    mixed_devices,
    type_of_dtype,
)
from gpu_vectorize._vectorize.calls.specializer import Specializer
from gpu_vectorize._vectorize.calls.templates import ARRAY_CLASSES, ArrayClass, Templates

_layout = operator.attrgetter("dtype", "shape", "strides", "data.device_id")


def handle(function: Callable[..., Any], specializer: Specializer, call: Call) -> Any:
    cupy = sys.modules["cupy"]
    ARRAY_CLASSES[cupy.ndarray] = ArrayClass(_layout, _templates)
    device = _device_of(cupy, call)
    with device:  # where new arrays and copies go
        return call.result(call.execute(specializer, CuPy(cupy, device.id)))


def _device_of(cupy: Any, call: Call) -> Any:
    return next(x.device for x in call.operands if isinstance(x, cupy.ndarray))


def _templates(call: Call) -> Templates | None:
    """For arrays on the current device. A launch itself refuses an address that is not aligned."""
    cupy = sys.modules["cupy"]
    index, current = _device_of(cupy, call).id, cupy.cuda.runtime.getDevice
    if current() != index:
        return None
    allocator = functools.partial(_allocator, cupy)
    return Templates(CuPy(cupy, index), "{0}.data.ptr", allocator, guard=lambda: current() == index)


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
