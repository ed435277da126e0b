"""CuPy arrays. A call runs on their device, in CuPy's current stream."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_vectorize._call.call import Call
from gpu_vectorize._call.geometry import Geometry
from gpu_vectorize._call.libraries import NUMPY, dtype_of_type, mixed_devices, type_of_dtype
from gpu_vectorize._call.specializer import Specializer
from gpu_vectorize._cuda import cuda_target
from gpu_vectorize._ir import Type


def handle(function: Callable[..., Any], specializer: Specializer, call: Call) -> Any:
    import cupy

    device = next(x.device for x in call.operands if isinstance(x, cupy.ndarray))
    with cupy.cuda.Device(device.id):  # where new arrays and copies go
        outcome = call.execute(specializer, CuPy(cupy, device.id))
    return tuple(outcome.outputs) if outcome.routine.is_tuple else outcome.outputs[0]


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
        shape, strides = geometry
        axes = list(range(len(shape)))
        order = sorted(axes, key=lambda axis: -strides[axis])
        array = self._cupy.empty(tuple(shape[axis] for axis in order), dtype_of_type(type_))
        return array if order == axes else array.transpose([order.index(axis) for axis in axes])

    def copy(self, array: Any) -> Any:
        return array.copy()

    def claim(self, out: Any) -> None:
        """CuPy has no read-only arrays."""
