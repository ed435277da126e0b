"""What a value is while a model is traced, and how NumPy's arrays become the tensor IR's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from gpu_vectorize._internal import Ints, Tensor, ops
from gpu_vectorize._internal import ir as kernel_ir

Array: TypeAlias = NDArray[Any]
Type: TypeAlias = kernel_ir.Type

DTYPES: dict[Type, np.dtype[Any]] = {
    type_: ir.DataType.BFLOAT16.numpy() if type_ == kernel_ir.bf16 else type_.dtype
    for type_ in kernel_ir.TYPES.values()
    if type_.kind != "complex"
}
_TYPES = {dtype: type_ for type_, dtype in DTYPES.items()}
_ELEMENT_TYPES = {int(ir.DataType.from_numpy(dtype)): type_ for dtype, type_ in _TYPES.items()}


class Unsupported(Exception):
    """A node has no kernel. The message says why, and the tracer adds the `instruction`."""

    instruction: Any = None


def has_kernels(element_type: int) -> bool:
    return element_type in _ELEMENT_TYPES


def element_type(code: int) -> Type:
    """The kernel type for a `TensorProto.DataType`."""
    if code not in _ELEMENT_TYPES:
        raise Unsupported(f"there are no kernels for {ir.DataType(code).name.lower()}")
    return _ELEMENT_TYPES[code]


def type_of(array: Any) -> Type:
    if not isinstance(array, np.ndarray):
        raise Unsupported("there are no kernels for sequences, maps and optionals")
    if array.dtype not in _TYPES:
        raise Unsupported(f"there are no kernels for {array.dtype}")
    return _TYPES[array.dtype]


def constant(array: Array, *, is_frozen: bool = False) -> Tensor:
    """An array as a tensor. A single number is passed to kernels by value."""
    type_ = type_of(array)
    if array.size == 1 and not type_.is_narrow_float:
        return ops.scalar(array.item(), type_).expand(array.shape)
    return ops.constant(array, type_, is_frozen=is_frozen)


@dataclass(eq=False, slots=True)
class Call:
    """An operator on terms. An omitted operand is None. `outputs` says which results are named."""

    op: str
    operands: Sequence[Term | None]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    opset: int = 23
    outputs: Sequence[bool] = (True,)


@dataclass(eq=False, slots=True)
class Term:
    """A value for one set of input shapes: an `array` if those decide it, or else a tensor.

    An invariant array is the same for all shapes. `call` made the value, and is there for patterns.
    """

    array: Array | None = None
    symbolic: Tensor | None = None
    is_invariant: bool = False
    call: Call | None = None
    name: str | None = None  # of an input

    @property
    def tensor(self) -> Tensor:
        if self.symbolic is None:
            assert self.array is not None
            self.symbolic = constant(self.array, is_frozen=self.is_invariant)
        return self.symbolic

    @property
    def shape(self) -> Ints:
        return self.tensor.shape if self.array is None else self.array.shape

    @property
    def number(self) -> float | None:
        """The only element of a known array."""
        return None if self.array is None or self.array.size != 1 else self.array.item()
