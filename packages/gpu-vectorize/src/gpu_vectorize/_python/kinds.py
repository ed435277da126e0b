"""The kinds of number, and of a kernel's argument."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from gpu_vectorize._ir import ArrayType, Type, bf16, boolean, c128, f64, i64, u64


@dataclass(frozen=True)
class Weak:
    """The kind of a Python `bool`, `int`, `float` or `complex`, which adapts to what it meets.

    An int is held in an int64, unless it is known to lie from 0 to 2**64 - 1 and may need them all.
    """

    python: type
    is_unsigned: bool = False

    @property
    def type(self) -> Type:
        """The type that holds such a number, and that it ends as if it stays weak."""
        return u64 if self.is_unsigned else _DEFAULTS[self.python]


@dataclass(frozen=True, eq=False)
class Constant:
    """An argument that is compiled into the kernel, and so is not one of its parameters."""

    value: Any


@dataclass(frozen=True)
class Strided:
    """An array whose layout is known: `order` lists its axes from the outermost in memory.

    An axis's stride is its `factor` times the span of the axes inside it. So it is 1 where there is
    no gap, 2 for a gap of any size, negative if the axis is reversed, and 0 if it is broadcast.
    Arrays of all shapes then share a few kinds. If the axes `overlap`, the factors are the strides.
    """

    declared: ArrayType
    order: tuple[int, ...]
    factors: tuple[int, ...]
    overlap: bool = False

    @classmethod
    def row_major(cls, declared: ArrayType) -> Strided:
        return cls(declared, tuple(range(declared.ndim)), (1,) * declared.ndim)

    @classmethod
    def of(cls, declared: ArrayType, shape: Sequence[int], strides: Sequence[int]) -> Strided:
        """The kind of an array with these strides, in bytes."""
        if 0 in shape:
            return cls.row_major(declared)
        itemsize = declared.element.itemsize
        moving = [axis for axis, size in enumerate(shape) if size != 1]
        order = list(range(declared.ndim))
        for place, axis in zip(moving, sorted(moving, key=lambda n: -abs(strides[n])), strict=True):
            order[place] = axis
        factors, span, reach = [1] * declared.ndim, itemsize, 0
        for axis in reversed(order):
            if axis not in moving:
                continue
            stride = abs(strides[axis])
            if stride == 0:
                factors[axis] = 0
                continue
            if stride <= reach:
                return cls(declared, tuple(order), tuple(int(n) // itemsize for n in strides), True)
            factor = 1 if stride == span else 2
            factors[axis] = -factor if strides[axis] < 0 else factor
            span, reach = stride * shape[axis], reach + stride * (shape[axis] - 1)
        return cls(declared, tuple(order), tuple(factors))


Kind: TypeAlias = Type | Weak
ArgumentKind: TypeAlias = Kind | ArrayType | Strided | Constant

_DEFAULTS = {bool: boolean, int: i64, float: f64, complex: c128}
WEAK = {type_: Weak(python) for python, type_ in _DEFAULTS.items()} | {u64: Weak(int, True)}
PYTHON_INTS = WEAK[i64], WEAK[u64]


def storage(kind: Kind) -> Type:
    """The type that holds a number of this kind."""
    return kind.type if isinstance(kind, Weak) else kind


def describe(kind: Kind) -> str:
    """The name that users know a kind by."""
    if isinstance(kind, Weak):
        return f"Python {kind.python.__name__}"
    return "bfloat16" if kind == bf16 else kind.dtype.name
