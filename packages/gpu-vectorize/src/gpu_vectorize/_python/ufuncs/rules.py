"""The type rules. NumPy is asked for each of them, with float16 standing in for bfloat16."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gpu_vectorize._ir import Type, bf16, boolean, f16, f32, i64, type_named, u64
from gpu_vectorize._python.kinds import WEAK, Kind, Weak, describe, storage


class Unsupported(TypeError):
    """An operation that kernels do not have. The front end adds the place in the source."""

    def __init__(self, reason: str, remedy: str | None = None) -> None:
        super().__init__(reason)
        self.reason, self.remedy = reason, remedy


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
