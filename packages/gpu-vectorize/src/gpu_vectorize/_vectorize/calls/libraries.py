"""What a call needs of an array library, and NumPy's answers to it."""

from __future__ import annotations

import functools
from typing import Any, Protocol

import numpy as np

from gpu_vectorize._ir import TYPES, Type, bf16
from gpu_vectorize._tensor.ir.launches import Target
from gpu_vectorize._vectorize.calls.geometry import Geometry

_BY_DTYPE = {type_.dtype: type_ for type_ in TYPES.values() if type_ != bf16}


class Library(Protocol):
    """The arrays of one library on one device."""

    @property
    def target(self) -> Target:
        """Where kernels run. It is the same object each time."""

    def owns(self, value: Any) -> bool:
        """Whether this is one of the library's arrays."""

    def adopt(self, value: Any) -> Any:
        """An array that a kernel can address, copied only if need be, or else a NumPy scalar."""

    def type_of(self, array: Any) -> Type: ...

    def geometry(self, array: Any) -> Geometry: ...

    def address(self, array: Any) -> int: ...

    def empty(self, type_: Type, geometry: Geometry) -> Any: ...

    def copy(self, array: Any) -> Any: ...

    def claim(self, out: Any) -> None:
        """Prepare an array of the caller's to be written, or raise."""


def type_of_dtype(dtype: np.dtype[Any]) -> Type:
    type_ = _BY_DTYPE.get(dtype)
    if type_ is None:
        raise TypeError(
            f"kernels have no dtype {dtype}; convert to bool, an integer type, float16, float32, "
            "float64, complex64 or complex128"
        )
    return type_


def dtype_of_type(type_: Type) -> np.dtype[Any]:
    if type_ == bf16:
        raise TypeError("only torch tensors can hold a bfloat16 result")
    return type_.dtype


def mixed_devices(first: str, second: str) -> TypeError:
    return TypeError(
        f"cannot mix arrays on {first} and on {second} in one call; move them to one device first, "
        "with cupy.asarray or Tensor.to"
    )


class NumPy:
    """NumPy arrays, and whatever converts to one."""

    @functools.cached_property
    def target(self) -> Target:
        from gpu_vectorize._targets.cpu import Cpu

        return Cpu()

    def owns(self, value: Any) -> bool:
        return isinstance(value, np.ndarray)

    def adopt(self, value: Any) -> Any:
        array = np.asarray(value)
        if array.flags.aligned and array.dtype.isnative:
            return array
        return array.astype(array.dtype.newbyteorder("="))

    def type_of(self, array: Any) -> Type:
        return type_of_dtype(array.dtype)

    def geometry(self, array: Any) -> Geometry:
        return Geometry(array.shape, array.strides)

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def empty(self, type_: Type, geometry: Geometry) -> Any:
        return np.ndarray(geometry.shape, dtype_of_type(type_), strides=geometry.strides)

    def copy(self, array: Any) -> Any:
        return array.copy("K")

    def claim(self, out: Any) -> None:
        if not out.flags.writeable:
            raise ValueError("out is read-only")


NUMPY = NumPy()
