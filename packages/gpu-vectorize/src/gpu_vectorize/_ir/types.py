"""The types of kernel values."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

Kind = Literal["bool", "int", "uint", "float", "complex"]


@dataclass(frozen=True, repr=False, eq=False)
class Type:
    """A scalar type. Each exists once, in `TYPES`.

    float16, bfloat16 and the complex types are for storage only. A front end casts a narrow float
    up, computes and casts back, as NumPy does, and takes a complex number apart.
    """

    name: str
    kind: Kind
    bits: int

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return "boolean" if self is boolean else self.name

    @cached_property
    def itemsize(self) -> int:
        return self.bits // 8

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @cached_property
    def is_narrow_float(self) -> bool:
        return self.kind == "float" and self.bits == 16

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type that stores this one. bfloat16 has none, and is stored as uint16."""
        if self == bf16:
            return np.dtype(np.uint16)
        return np.dtype("bool" if self.kind == "bool" else f"{self.kind}{self.bits}")

    @cached_property
    def part(self) -> Type:
        """The type of a complex number's parts; any other type is its own."""
        return scalar_type("float", self.bits // 2) if self.kind == "complex" else self


@dataclass(frozen=True, repr=False)
class ArrayType:
    """A parameter that the kernel indexes itself.

    A shared array is the same for every element of the launch, and is only read. Any other is
    each element's own slice of a larger array, as with the core dimensions of a gufunc.
    """

    element: Type
    ndim: int
    shared: bool

    def __repr__(self) -> str:
        return f"{'shared ' * self.shared}{self.element}[{', '.join(':' * self.ndim)}]"


@dataclass(frozen=True, repr=False)
class IndexType:
    """A parameter whose value is its own position. Its "address" and strides are plain numbers."""

    element: Type

    def __repr__(self) -> str:
        return f"index {self.element}"


@dataclass(frozen=True, repr=False)
class PointerType:
    """A parameter that stands for its own address, from which `gather` reads at any offset."""

    element: Type

    def __repr__(self) -> str:
        return f"pointer {self.element}"


Declared: TypeAlias = Type | ArrayType | IndexType | PointerType

boolean = Type("bool", "bool", 8)
i8, i16, i32, i64 = (Type(f"i{bits}", "int", bits) for bits in (8, 16, 32, 64))
u8, u16, u32, u64 = (Type(f"u{bits}", "uint", bits) for bits in (8, 16, 32, 64))
f16, f32, f64 = (Type(f"f{bits}", "float", bits) for bits in (16, 32, 64))
bf16 = Type("bf16", "float", 16)
c64, c128 = (Type(f"c{bits}", "complex", bits) for bits in (64, 128))

_NUMPY_TYPES = (boolean, i8, i16, i32, i64, u8, u16, u32, u64, f16, f32, f64, c64, c128)
TYPES = {type_.name: type_ for type_ in (*_NUMPY_TYPES, bf16)}
_BY_KIND = {(type_.kind, type_.bits): type_ for type_ in _NUMPY_TYPES}
_BY_DTYPE_NAME = {type_.dtype.name: type_ for type_ in _NUMPY_TYPES} | {"bfloat16": bf16}


def scalar_type(kind: Kind, bits: int) -> Type:
    """The type of this kind and width. The 16-bit float is float16."""
    return _BY_KIND[kind, bits]


def type_named(dtype_name: str) -> Type | None:
    """The type for a name that NumPy and torch share, such as `float32`, if kernels have one."""
    return _BY_DTYPE_NAME.get(dtype_name)
