"""`OrtValue`, and the arrays behind ours, ONNX Runtime's own and raw addresses."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from onnx_analysis.runtime import _onnxruntime
from onnx_analysis.runtime._api.devices import OrtMemoryInfo, require_cpu
from onnx_analysis.runtime._errors import InvalidArgument, translated
from onnx_analysis.runtime._import.caches import Roomy, dense
from onnx_analysis.runtime._model import types
from onnx_analysis.runtime._model.weights import Array

_DLPACK_CPU = 1, 0


def refusal(message: str) -> Exception:
    """For values and bindings, ONNX Runtime raises `RuntimeError`."""
    return translated(InvalidArgument(message), RuntimeError)


class OrtValue:
    """An input or output: a tensor, which shares its array's memory, or a sequence or map."""

    def __init__(self, contents: Any) -> None:
        self._held = contents

    @property
    def _contents(self) -> Any:
        """Whoever sees the elements may write to them, so a `Roomy` becomes a copy of its own."""
        self._held = contents = dense(self._held)
        return contents

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """An array that is not contiguous is copied."""
        require_cpu(device_type)
        if not isinstance(numpy_obj, np.ndarray) or not _is_numeric(numpy_obj):
            found = getattr(numpy_obj, "dtype", type(numpy_obj).__name__)
            raise refusal(f"an OrtValue is made from an array of numbers, not {found}")
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> Self:
        """The array's bits as another type of the same width, such as bfloat16."""
        if (dtype := dtype_from(onnx_element_type)).itemsize != data.itemsize:
            raise refusal(f"an array of {data.dtype} cannot be viewed as {dtype}")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> Self:
        """Zeros. The type is NumPy's, or the number of ONNX's."""
        return cls.ortvalue_from_numpy(np.zeros(shape, dtype_from(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        """Share the memory of a tensor of another library, or of a DLPack capsule."""
        array = np.from_dlpack(data if hasattr(data, "__dlpack__") else _Capsule(data))
        if not array.flags.c_contiguous:
            raise refusal("an OrtValue cannot share the memory of a tensor that is not contiguous")
        return cls.ortvalue_from_numpy(array)

    def numpy(self) -> Array:
        """The tensor, not a copy."""
        if not self.is_tensor():
            raise refusal("this OrtValue holds no tensor")
        array: Array = self._contents.view()
        return array

    def update_inplace(self, data: Array | OrtValue) -> None:
        """Overwrite the tensor with as many elements of the same type."""
        new, own = unwrapped(data), self.numpy()
        if not isinstance(new, np.ndarray):
            raise TypeError(f"the data must be an array or an OrtValue, not {type(data).__name__}")
        if (new.dtype, new.size) != (own.dtype, own.size):
            raise refusal(f"{describe(new)} cannot be written over {describe(own)}")
        own[...] = new.reshape(own.shape)

    def shape(self) -> list[int]:
        return list((self._held if type(self._held) is Roomy else self.numpy()).shape)

    def element_type(self) -> int:
        """The number of ONNX's type."""
        return types.code_of(self.numpy().dtype)

    def data_type(self) -> str:
        """Such as `tensor(float)`."""
        return _type_name(self._contents)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._held is not None

    def is_tensor(self) -> bool:
        return isinstance(self._held, np.ndarray | Roomy)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        is_list = isinstance(self._contents, list)
        return is_list and all(isinstance(item, np.ndarray) for item in self._contents)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def _get_c_value(self) -> Any:
        """ONNX Runtime's sessions, bindings and options ask a value for this, or `_ortvalue`."""
        if "_native" not in vars(self):
            native = _onnxruntime.load().native.OrtValue
            self._native = native.ortvalue_from_numpy_with_onnx_type(
                self.numpy(), self.element_type()
            )
        return self._native

    _ortvalue = property(_get_c_value)
    _session, _is_webgpu_buffer = None, False


class OrtValueVector(list[Any]):
    """The values of `run_with_ortvaluevector`."""

    def push_back(self, value: Any) -> None:
        self.append(value)

    def reserve(self, count: int) -> None:
        """A list grows as it must."""


class _Capsule:
    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    """Write each source over its destination."""
    for source, destination in zip(src, dst, strict=True):
        OrtValue(unwrapped(destination)).update_inplace(source)


def unwrapped(value: Any) -> Any:
    """What an `OrtValue` of either runtime holds. Anything else comes back as it is."""
    if isinstance(value, OrtValue):
        return value._contents
    if type(value) is Roomy:
        return dense(value)
    if not hasattr(value, "is_sparse_tensor"):
        return value
    if not (value.has_value() and value.is_tensor()):
        return value if value.has_value() else None  # only ONNX Runtime can read a sequence
    require_cpu(value.device_name())
    if value.element_type() == types.STRING:
        return value.numpy()
    return at_address(value.data_ptr(), value.element_type(), value.shape(), owner=value)


def held(value: Any) -> Any:
    """As `unwrapped`, but a `Roomy` stays one."""
    return value._held if isinstance(value, OrtValue) else unwrapped(value)


def at_address(address: int, element_type: Any, shape: Sequence[int], owner: Any = None) -> Array:
    """An array in the caller's memory, which keeps that memory's `owner` alive."""
    dtype, sizes = dtype_from(element_type), tuple(map(int, shape))
    if min(sizes, default=0) < 0:
        raise refusal(f"the shape {list(sizes)} has a negative size")
    if not (count := math.prod(sizes)):
        return np.empty(sizes, dtype)
    if not address:
        raise refusal("the address of the buffer is null")
    memory: Any = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    memory.owner = owner
    return np.frombuffer(memory, dtype).reshape(sizes)


def dtype_from(element_type: Any) -> np.dtype[Any]:
    """From NumPy's type, or the number of ONNX's."""
    code = element_type if isinstance(element_type, int) else types.code_of(np.dtype(element_type))
    if code not in types.ELEMENT_TYPES or types.ELEMENT_TYPES[code].bits < 8:
        name = types.element_name(code) if code else element_type
        raise refusal(f"an OrtValue cannot hold elements of the type {name}")
    return types.dtype_of(code)


def describe(array: Array) -> str:
    return f"{array.dtype}{list(array.shape)}"


def _is_numeric(array: Array) -> bool:
    return types.code_of(array.dtype) not in (0, types.STRING)


def _type_name(contents: Any) -> str:
    if isinstance(contents, list):
        return f"seq({_type_name(contents[0]) if contents else 'tensor(undefined)'})"
    if isinstance(contents, dict):
        keys = "string" if any(isinstance(key, str) for key in contents) else "int64"
        return f"map({keys},tensor(float))"
    code = 0 if contents is None else types.code_of(contents.dtype)
    return f"tensor({types.element_name(code)})"
