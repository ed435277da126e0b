"""The kinds of number, and of a kernel's argument."""

from __future__ import annotations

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


Kind: TypeAlias = Type | Weak
ArgumentKind: TypeAlias = Kind | ArrayType | Constant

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
