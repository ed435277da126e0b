"""The points at which an array expression is given memory: where it stands, or at a name."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from gpu_vectorize._python.arrays.array import Array, Indices, checked, stored_copy
from gpu_vectorize._python.control.context import Context
from gpu_vectorize._python.control.values import definite, options_of, rebuilt, weigh
from gpu_vectorize._python.ufuncs import Numeric

# An expression of more operations than this is stored when it gets a name, not computed again.
_HEAVY = 24


def made_at(context: Context, x: Any, site: Hashable) -> Any:
    """The result of an operation. A new array is stored if need be, and otherwise watched."""
    if type(x) is tuple and any(isinstance(item, Array) and item.is_new for item in x):
        return tuple(made_at(context, item, (site, n)) for n, item in enumerate(x))
    if not (isinstance(x, Array) and x.is_new):
        return x
    if site in context.facts.stored:
        return stored_copy(context, x)
    temporary, compute = context.hazards.evaluate(site, x.sources), x.read

    def read(context: Context, held: Any, indices: Indices) -> Numeric:
        context.hazards.read(temporary)
        return compute(context, held, indices)

    def write(context: Context, *_: Any) -> None:
        context.hazards.assign_into(temporary)

    return replace(x, read=read, write=write, is_new=False, temporary=temporary)


def settled(context: Context, x: Any) -> Any:
    """A value that is about to get a name, in a form that is cheap to read many times."""
    weigh(context, x)
    return _settled(context, x)


def _settled(context: Context, x: Any) -> Any:
    if isinstance(x, tuple):
        return rebuilt(x, [_settled(context, item) for item in x])
    if isinstance(x, Array) and x.unrounded:
        x = replace(x, unrounded=None)
    options = [y for _, y in options_of(x)]
    if not all(isinstance(y, Array) and y.temporary for y in options):
        return x
    if not any(y.sources or y.weight > _HEAVY for y in options):
        return checked(context, definite(context, x)) if any(y.can_fail for y in options) else x
    copy = stored_copy(context, definite(context, x))
    for y in options:
        context.hazards.move(y.temporary)
    return copy
