"""The kernels behind `reduce` and `accumulate`. They are compiled like any user's function.

Each takes the function `f` to reduce with, and the type `kind` of its running value. They go from
left to right, so `f` need not be associative.
"""

from __future__ import annotations

from typing import Any

import numpy as np


def reduce(f: Any, kind: Any, row: Any) -> Any:
    if len(row) == 0:
        raise ValueError("an empty array cannot be reduced without an identity or initial=")
    return reduce_from(f, kind, row[1:], row[0])


def reduce_from(f: Any, kind: Any, row: Any, initial: Any) -> Any:
    total = kind(initial)
    for x in row:
        total = kind(f(total, x))
    return total


def reduce_where(f: Any, kind: Any, row: Any, initial: Any, chosen: Any) -> Any:
    total = kind(initial)
    for i in range(len(row)):
        if chosen[i]:
            total = kind(f(total, row[i]))
    return total


def accumulate(f: Any, kind: Any, row: Any) -> Any:
    totals = np.empty(len(row), kind)
    if len(row):
        total = totals[0] = kind(row[0])
        for i in range(1, len(row)):
            total = totals[i] = kind(f(total, row[i]))
    return totals


SIGNATURES = {
    reduce: "(n)->()",
    reduce_from: "(n),()->()",
    reduce_where: "(n),(),(n)->()",
    accumulate: "(n)->(n)",
}
