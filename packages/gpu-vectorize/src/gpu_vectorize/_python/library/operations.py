"""Python's operators on any kind of value: numbers, arrays, tuples, lists and constants."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from types import UnionType
from typing import Any

import numpy as np

from gpu_vectorize._python.arrays.array import Array, as_operand, elementwise
from gpu_vectorize._python.arrays.constructors import astype, type_of
from gpu_vectorize._python.arrays.lists import List, is_list
from gpu_vectorize._python.arrays.sequences import reduce_items
from gpu_vectorize._python.control.context import Context, Flag
from gpu_vectorize._python.control.guards import ABSENT
from gpu_vectorize._python.control.values import (
    Composite,
    definite,
    flag_of,
    noun,
    python_bool,
    unboxed,
)
from gpu_vectorize._python.ufuncs import (
    Scalar,
    Unsupported,
    is_numeric,
)
from gpu_vectorize._python.ufuncs.numba_types import check_divisor


def is_constant(x: Any) -> bool:
    """Whether nothing in a value waits for the run."""
    if isinstance(x, tuple):
        return all(map(is_constant, x))
    return not isinstance(x, Scalar | Composite)


def operator(context: Context, name: str, *operands: Any) -> Any:
    """The Python operator that stands for the ufunc `name`."""
    operands = tuple(unboxed(context, x) for x in operands)
    if all(map(is_numeric, operands)):
        if context.rules.checks_divisors:
            check_divisor(context, name, *operands)
        return context.rules.operator(context, name, *operands)
    if any(isinstance(x, Array) for x in operands):
        return broadcast(context, context.rules.operator, name, operands)
    if name in ("equal", "not_equal"):
        alike = _equal(context, *operands)
        return python_bool(alike if name == "equal" else context.negate(alike))
    if name == "add" and all(isinstance(x, tuple) for x in operands):
        context.spend(sum(map(len, operands)))
        return operands[0] + operands[1]
    if name == "multiply" and {type(x) for x in operands} == {tuple, int}:
        context.spend(math.prod(len(x) if isinstance(x, tuple) else max(x, 0) for x in operands))
        return operands[0] * operands[1]
    if name == "bitwise_or" and all(isinstance(x, type | UnionType) for x in operands):
        return operands[0] | operands[1]
    context.require(all(x is not None for x in operands), TypeError, "an operand is None")
    odd = next(x for x in operands if not is_numeric(x))
    remedy = "Use an array, as from `np.array` or `np.zeros`." if isinstance(odd, tuple) else None
    raise Unsupported(f"this operator needs numbers or arrays, not {noun(odd)}", remedy)


def broadcast(context: Context, compute: Callable[..., Any], name: str, given: Any) -> Any:
    """An operator or a ufunc on each element, with the types that the rules in force give it."""
    operands, array_type = [as_operand(context, x) for x in given], context.rules.array_type

    def on_numbers(context: Context, *numbers: Any) -> Any:
        return compute(context, name, *numbers)

    is_single = getattr(np, name).nout == 1
    if not (array_type and is_single and any(isinstance(x, Array) for x in operands)):
        return elementwise(context, on_numbers, *operands)
    type_ = array_type(name, tuple(map(type_of, operands)))
    unrounded = elementwise(
        context, on_numbers, *(getattr(x, "unrounded", 0) or x for x in operands)
    )
    return replace(astype(context, unrounded, type_), unrounded=unrounded)


def _equal(context: Context, a: Any, b: Any) -> Flag:
    if is_list(a) and is_list(b) and List in (type(a), type(b)):
        raise Unsupported("lists that change cannot be compared", "Use `np.array_equal`.")
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        pairs = (operator(context, "equal", *pair) for pair in zip(a, b, strict=True))
        return context.negate(context.either(*(context.negate(flag_of(context, x)) for x in pairs)))
    if not (isinstance(a, Hashable) and isinstance(b, Hashable)):
        raise Unsupported("objects that can change cannot be compared", "Compare their numbers.")
    return is_constant(a) and is_constant(b) and bool(a == b)


def contains(context: Context, sequence: Any, x: Any) -> Flag:
    def step(found: Any, item: Any) -> Any:
        alike = flag_of(context, operator(context, "equal", definite(context, item), x))
        return python_bool(context.either(flag_of(context, found), alike))

    if isinstance(sequence, str) and isinstance(x, str):
        return x in sequence
    if isinstance(sequence, Mapping) and is_constant(x):
        return context.guards.item(sequence, x) is not ABSENT
    return flag_of(context, reduce_items(context, sequence, False, step))
