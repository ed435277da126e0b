"""What a value is while a model is traced, and how NumPy's arrays become the tensor IR's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpu_vectorize._internal import (
    MOST_ELEMENTS,
    Interpreter,
    Shape,
    Tensor,
    ops,
    quantization,
    sizes,
)
from gpu_vectorize._internal import ir as kernel_ir
from onnx_analysis.runtime._model import records, types

Array: TypeAlias = NDArray[Any]
Type: TypeAlias = kernel_ir.Type

_ELEMENT_TYPES = {
    code: type_
    for code, each in types.ELEMENT_TYPES.items()
    if (type_ := kernel_ir.type_named(each.numpy_name)) and type_.kind != "complex"
}


class _Dtypes(dict[Type, np.dtype[Any]]):
    """NumPy's type for each of the kernels'. That of bfloat16 is imported when it is needed."""

    def __missing__(self, type_: Type) -> np.dtype[Any]:
        self[type_] = types.dtype_of(types.BFLOAT16) if type_ == kernel_ir.bf16 else type_.dtype
        return self[type_]


DTYPES = _Dtypes()
# The element types of integers under 8 bits, with their bits.
SUB_BYTE = {
    code: x.bits for code, x in types.ELEMENT_TYPES.items() if "int" in x.name and x.bits < 8
}


class SubByte(NamedTuple):
    """Such integers, which only quantisation takes. Each of the `codes` is a uint8."""

    codes: Tensor
    element_type: int


Value: TypeAlias = Tensor | SubByte | Array


class Unsupported(Exception):
    """A node has no kernel. The message says why, and the tracer adds the `instruction`."""

    instruction: Any = None


def has_kernels(element_type: int) -> bool:
    return element_type in _ELEMENT_TYPES


def element_type(code: int) -> Type:
    """The kernel type for a `TensorProto.DataType`."""
    if code not in _ELEMENT_TYPES:
        raise Unsupported(f"there are no kernels for {types.element_name(code)}")
    return _ELEMENT_TYPES[code]


def type_of(array: Any) -> Type:
    if not isinstance(array, np.ndarray):
        raise Unsupported("there are no kernels for sequences, maps and optionals")
    if (code := types.code_of(array.dtype)) not in _ELEMENT_TYPES:
        raise Unsupported(f"there are no kernels for {array.dtype}")
    return _ELEMENT_TYPES[code]


def constant(array: Array, *, is_weight: bool = False) -> Tensor:
    """An array as a tensor. A single number is passed to kernels by value.

    Work on it is hoisted if it is a weight, or so small that plans can tell it by its contents.
    """
    type_ = type_of(array)
    if array.size == 1 and not type_.is_narrow_float:
        return ops.scalar(array.item(), type_).expand(array.shape)
    return ops.constant(array, type_, is_frozen=is_weight or array.size <= MOST_ELEMENTS)


def packed_constant(weight: records.Tensor) -> SubByte:
    """A weight that stays packed in memory."""
    packed = constant(np.frombuffer(weight.raw_data, np.uint8), is_weight=True)
    codes = quantization.unpack(packed, SUB_BYTE[weight.data_type]).slice(0, 0, weight.size)
    return SubByte(ops.reshape(codes, tuple(weight.dims)), weight.data_type)


def from_elements(array: Array, type_: Type) -> Tensor:
    """An array that belongs to one plan alone, and whose elements may be symbolic sizes."""
    if array.dtype == object and not sizes.is_static(*array.flat):
        parts = [ops.scalar(size, type_).expand((1,)) for size in array.flat]
        return ops.reshape(ops.concat(parts, 0), array.shape)
    array = array.astype(DTYPES[type_])
    return constant(array) if array.size == 1 else ops.constant(array, type_)


class Term:
    """A value in one trace: a tensor, or a `constant` of any type, which may be a weight."""

    def __init__(self, value: Value, interpreter: Interpreter) -> None:
        self.value = value
        self.sub_byte = value if isinstance(value, SubByte) else None
        self._value = value.codes if isinstance(value, SubByte) else value
        self._interpreter = interpreter
        self.constant = None if isinstance(self._value, Tensor) else self._value
        self.name: str | None = None  # of an input
        self.is_overwritten = False  # an input whose memory an output is bound to

    @cached_property
    def tensor(self) -> Tensor:
        if self.sub_byte:
            raise Unsupported(f"there are no kernels for {self.dtype}")
        return self.stored

    @cached_property
    def stored(self) -> Tensor:
        """The tensor with the bytes of an array of this term."""
        value = self._value
        return value if isinstance(value, Tensor) else constant(value, is_weight=True)

    @cached_property
    def array(self) -> Array | None:
        """The elements, if they are few or a weight's, and the trace can tell them.

        The dtype is `object` if any of them is a symbolic size.
        """
        if self.sub_byte:
            raise Unsupported(f"there are no kernels for {self.dtype}")
        if isinstance(self._value, Tensor):
            if sizes.is_static(*self.shape) and not all(self.shape):
                return np.empty(self.shape, self.dtype)
            return self._interpreter.evaluate(self._value)
        return self._value

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.sub_byte:
            return types.dtype_of(self.sub_byte.element_type)
        value = self._value
        return DTYPES[value.type] if isinstance(value, Tensor) else value.dtype

    @property
    def number(self) -> float | None:
        """The only element, if that is a known number."""
        array = self.array if all(size == 1 for size in self.shape) else None
        return None if array is None or array.dtype == object else array.item()


@dataclass(eq=False, slots=True)
class Call:
    """An operator on terms. An omitted operand is None. `outputs` says which results are named."""

    op: str
    operands: Sequence[Term | None]
    attributes: Mapping[str, Any]
    opset: int
    outputs: Sequence[bool]
