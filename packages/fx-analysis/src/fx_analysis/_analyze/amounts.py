"""Counts that may be unknown, and then carry the reason."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

import torch


@dataclass(frozen=True)
class Unknown:
    """Stands for a count, or for a node's value, that could not be worked out."""

    reason: str


Amount: TypeAlias = int | Unknown

DATA_DEPENDENT = Unknown("a size depends on the data")


def amount(count: int | torch.SymInt) -> Amount:
    if isinstance(count, torch.SymInt):
        return int(count.node.expr) if count.node.expr.is_number else DATA_DEPENDENT
    return count


def total(amounts: Iterable[Amount]) -> Amount:
    return _fold(operator.add, amounts)


def largest(amounts: Iterable[Amount]) -> Amount:
    return _fold(max, amounts)


def _fold(combine: Callable[[int, int], int], amounts: Iterable[Amount]) -> Amount:
    result = 0
    for item in amounts:
        if isinstance(item, Unknown):
            return item
        result = combine(result, item)
    return result


def times(a: Amount, b: Amount) -> Amount:
    if a == 0 or b == 0:
        return 0
    return a if isinstance(a, Unknown) else b if isinstance(b, Unknown) else a * b


def excess(a: Amount, b: Amount) -> Amount:
    """How far `a` exceeds `b`."""
    return a if isinstance(a, Unknown) else b if isinstance(b, Unknown) else max(a - b, 0)


def known(count: Amount) -> int | None:
    return None if isinstance(count, Unknown) else count


def reason(*amounts: Amount) -> str | None:
    return next((item.reason for item in amounts if isinstance(item, Unknown)), None)
