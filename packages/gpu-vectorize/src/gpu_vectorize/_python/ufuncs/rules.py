"""The type rules. NumPy is asked for each of them, with float16 standing in for bfloat16."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from gpu_vectorize._ir import Type, bf16, boolean, c128, f16, f32, f64, i64, type_named, u64


class Unsupported(TypeError):
    """An operation that kernels do not have. The front end adds the place in the source."""

    def __init__(self, reason: str, remedy: str | None = None) -> None:
        super().__init__(reason)
        self.reason, self.remedy = reason, remedy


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


Kind: TypeAlias = Type | Weak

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


def limits(type_: Type) -> tuple[int, int]:
    """The least and the greatest value of an integer or boolean type."""
    if type_.kind == "int":
        return -(1 << type_.bits - 1), (1 << type_.bits - 1) - 1
    return 0, 1 if type_ == boolean else (1 << type_.bits) - 1


def promote(kinds: Iterable[Kind]) -> Kind:
    """`np.result_type`, except that Python numbers alone give a Python number."""
    return _promote(frozenset(kinds))


@functools.cache
def _promote(kinds: frozenset[Kind]) -> Kind:
    samples = [kind.python() if isinstance(kind, Weak) else _dtype(kind) for kind in kinds]
    type_ = _type(np.result_type(*samples), kinds)
    if not all(isinstance(kind, Weak) for kind in kinds):
        return type_
    return WEAK[u64 if type_ == i64 and WEAK[u64] in kinds else type_]


@functools.cache
def resolve(name: str, kinds: tuple[Kind, ...]) -> tuple[Sequence[Type], Sequence[Type]]:
    """The operand and result types of the loop that NumPy's ufunc of this name would run."""
    ufunc = getattr(np, name)
    alone = all(isinstance(kind, Weak) for kind in kinds)
    dtypes = [
        kind.python if isinstance(kind, Weak) and kind.python is not bool and not alone
        else _dtype(storage(kind))
        for kind in kinds
    ]  # fmt: skip
    try:
        loop = [
            _type(dtype, kinds) for dtype in ufunc.resolve_dtypes((*dtypes, *[None] * ufunc.nout))
        ]
    except TypeError:
        operands = " and ".join(map(describe, kinds))
        remedy = "Convert first, as in `int(x)` or `float(x)`."
        raise Unsupported(f"NumPy has no `{name}` for {operands}", remedy) from None
    return loop[: ufunc.nin], loop[ufunc.nin :]


def _dtype(type_: Type) -> np.dtype[Any]:
    return (f16 if type_ == bf16 else type_).dtype


def _type(dtype: np.dtype[Any], among: Iterable[Kind]) -> Type:
    type_ = type_named(dtype.name)
    if type_ is None:
        raise TypeError(dtype)
    if type_ == f16 and bf16 in among:
        return f32 if f16 in among else bf16
    return type_
