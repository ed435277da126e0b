"""The functions of Python and `math` that reduce a sequence into one number."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gpu_vectorize._ir import f64
from gpu_vectorize._python.arrays.sequences import reduce_items, zipped
from gpu_vectorize._python.arrays.temporaries import made_at
from gpu_vectorize._python.control.branches import choose
from gpu_vectorize._python.control.context import Context, Flag
from gpu_vectorize._python.control.values import (
    definite,
    flag_of,
    is_none,
    python_bool,
    without_none,
)
from gpu_vectorize._python.library.operations import operator
from gpu_vectorize._python.ufuncs import (
    ELEMENTWISE,
    Scalar,
    as_float,
    convert,
    exact,
    is_numeric,
    kind_of,
    storage,
    weakened,
)


def _extreme(better: str, name: str) -> Callable[..., Any]:
    """Python's `min` or `max`: the first of equals wins, and NaN never replaces anything."""

    def function(context: Context, *operands: Any) -> Any:
        kinds = [kind_of(x) for x in operands if is_numeric(x)]
        is_mixed = len(kinds) == len(operands) and len({*map(storage, kinds)}) > 1
        if is_mixed and context.rules.unifies_extremes:
            operands = tuple(convert(context, x, context.rules.unify(kinds)) for x in operands)

        def step(best: Any, item: Any) -> Any:
            def contest() -> Any:
                old = without_none(context, best, "an operand is None")
                wins = operator(context, better, definite(context, item), definite(context, old))
                return choose(context, flag_of(context, wins), lambda: item, lambda: old)

            return choose(context, is_none(context, best), lambda: item, contest)

        best = reduce_items(context, operands[0] if len(operands) == 1 else operands, None, step)
        filled = context.negate(is_none(context, best))
        context.require(filled, ValueError, f"{name}() arg is an empty sequence")
        return without_none(context, best, "an operand is None")

    return function


def _total(name: str, empty: int) -> Callable[..., Any]:
    def function(context: Context, iterable: Any, /, start: Any = empty) -> Any:
        def step(total: Any, item: Any) -> Any:
            total = operator(context, name, *definite(context, (total, item)))
            return made_at(context, total, context.site)

        return reduce_items(context, iterable, start, step)

    return function


def _quantifier(goal: bool) -> Callable[..., Any]:
    def function(context: Context, iterable: Any, /) -> Any:
        def reached(x: Any) -> Flag:
            return flag_of(context, x) if goal else context.negate(flag_of(context, x))

        return reduce_items(
            context, iterable, not goal, lambda _, x: python_bool(flag_of(context, x)), reached
        )

    return function


def _sumprod(context: Context, p: Any, q: Any, /) -> Any:
    def step(total: Any, pair: Any) -> Any:
        product = operator(context, "multiply", *definite(context, pair))
        return operator(context, "add", definite(context, total), product)

    return reduce_items(context, zipped(context, p, q, strict=True), 0, step)


def _dist(context: Context, p: Any, q: Any, /) -> Any:
    def step(length: Any, pair: Any) -> Any:
        gap = operator(
            context, "subtract", *(as_float(context, x) for x in definite(context, pair))
        )
        return ELEMENTWISE[math.hypot](context, definite(context, length), gap)

    return reduce_items(context, zipped(context, p, q, strict=True), 0.0, step)


def _fsum(context: Context, iterable: Any, /) -> Any:
    """A sum that carries its rounding error, and so has twice the precision of float64."""

    def step(state: Any, item: Any) -> Any:
        total, error, x = (
            convert(context, y, f64).value for y in definite(context, (*state, item))
        )
        with exact(context):
            new = total + x
            lost = (abs(total) >= abs(x)).select(total - new + x, x - new + total)
            return Scalar.of(new), Scalar.of((abs(new) < math.inf).select(error + lost, 0))

    total, error = definite(context, reduce_items(context, iterable, (0.0, 0.0), step))
    return weakened(context, operator(context, "add", total, error))


ITERABLE_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    min: _extreme("less", "min"),
    max: _extreme("greater", "max"),
    sum: _total("add", 0),
    any: _quantifier(True),
    all: _quantifier(False),
    math.prod: _total("multiply", 1),
    math.fsum: _fsum,
    math.dist: _dist,
    **({math.sumprod: _sumprod} if hasattr(math, "sumprod") else {}),
}
