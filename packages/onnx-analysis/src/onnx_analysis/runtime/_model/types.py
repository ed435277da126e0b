"""ONNX's element types, and what the declared type of a value says."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from onnx_analysis.runtime._model.records import Dimension, Dimensions, TensorType, Type

Shape: TypeAlias = tuple[int | str | None, ...]


class ElementType(NamedTuple):
    """`field` is where a tensor without `raw_data` has its elements."""

    name: str
    numpy_name: str
    bits: int
    field: str = "int32_data"


FLOAT, UINT8, STRING, BFLOAT16 = 1, 2, 8, 16
ELEMENT_TYPES = {
    FLOAT: ElementType("float", "float32", 32, "float_data"),
    UINT8: ElementType("uint8", "uint8", 8),
    3: ElementType("int8", "int8", 8),
    4: ElementType("uint16", "uint16", 16),
    5: ElementType("int16", "int16", 16),
    6: ElementType("int32", "int32", 32),
    7: ElementType("int64", "int64", 64, "int64_data"),
    STRING: ElementType("string", "object", 0, "string_data"),
    9: ElementType("bool", "bool", 8),
    10: ElementType("float16", "float16", 16),
    11: ElementType("double", "float64", 64, "double_data"),
    12: ElementType("uint32", "uint32", 32, "uint64_data"),
    13: ElementType("uint64", "uint64", 64, "uint64_data"),
    14: ElementType("complex64", "complex64", 64, "float_data"),
    15: ElementType("complex128", "complex128", 128, "double_data"),
    # NumPy has these through ml_dtypes.
    BFLOAT16: ElementType("bfloat16", "bfloat16", 16),
    17: ElementType("float8e4m3fn", "float8_e4m3fn", 8),
    18: ElementType("float8e4m3fnuz", "float8_e4m3fnuz", 8),
    19: ElementType("float8e5m2", "float8_e5m2", 8),
    20: ElementType("float8e5m2fnuz", "float8_e5m2fnuz", 8),
    21: ElementType("uint4", "uint4", 4),
    22: ElementType("int4", "int4", 4),
    23: ElementType("float4e2m1", "float4_e2m1fn", 4),
    24: ElementType("float8e8m0", "float8_e8m0fnu", 8),
    25: ElementType("uint2", "uint2", 2),
    26: ElementType("int2", "int2", 2),
    27: ElementType("float6e2m3", "float6_e2m3fn", 6),
    28: ElementType("float6e3m2", "float6_e3m2fn", 6),
}
_CODES = {each.numpy_name: code for code, each in ELEMENT_TYPES.items()}


def element_name(code: int) -> str:
    return ELEMENT_TYPES[code].name if code in ELEMENT_TYPES else "undefined"


def is_numpys_own(code: int) -> bool:
    """Whether it is a type of numbers that NumPy has without `ml_dtypes`."""
    return 0 < code < BFLOAT16 and code != STRING


@functools.cache
def dtype_of(code: int) -> np.dtype[Any]:
    name = ELEMENT_TYPES[code].numpy_name
    if code < BFLOAT16:
        return np.dtype(name)
    import ml_dtypes  # which is slow to import

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


@functools.cache
def code_of(dtype: np.dtype[Any]) -> int:
    """The element type of an array, or 0 if ONNX has none such."""
    return _CODES.get(dtype.name, 0) if dtype.isnative else 0


def tensor_type(code: int, shape: Sequence[int | str | None] | None) -> Type:
    declared = TensorType(elem_type=code)
    if shape is not None:
        declared.shape = Dimensions(dim=list(map(_dimension, shape)))
    return Type(tensor_type=declared)


def _dimension(size: int | str | None) -> Dimension:
    if size is None:
        return Dimension()
    return Dimension(dim_param=size) if isinstance(size, str) else Dimension(dim_value=size)


def element_code(type_: Type | None) -> int:
    """The element type of a dense tensor, and 0 for any other value."""
    return type_.tensor_type.elem_type if type_ and type_.tensor_type else 0


def dimensions(type_: Type | None) -> Sequence[Dimension] | None:
    """Those of a tensor or an optional one, if its rank is declared."""
    if type_ is None:
        return None
    if type_.optional_type:
        return dimensions(type_.optional_type.elem_type)
    tensor = type_.tensor_type or type_.sparse_tensor_type
    return tensor.shape.dim if tensor and tensor.shape else None


def shape_of(type_: Type | None) -> Shape | None:
    """Each size is a number, a name or None. Exporters also write -1 for an unknown one."""
    if (dims := dimensions(type_)) is None:
        return None
    return tuple(
        dim.dim_value if dim.has("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in dims
    )


def type_name(type_: Type | None) -> str:
    """As ONNX writes it, such as `seq(tensor(float))`."""
    if type_ is None:
        return "undefined"
    if type_.sequence_type:
        return f"seq({type_name(type_.sequence_type.elem_type)})"
    if type_.optional_type:
        return f"optional({type_name(type_.optional_type.elem_type)})"
    if entries := type_.map_type:
        return f"map({element_name(entries.key_type)},{type_name(entries.value_type)})"
    if type_.sparse_tensor_type:
        return f"sparse_tensor({element_name(type_.sparse_tensor_type.elem_type)})"
    return f"tensor({element_name(element_code(type_))})"
