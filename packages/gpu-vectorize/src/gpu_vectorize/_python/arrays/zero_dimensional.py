"""Arrays with no axes. One is held as its number, unless a program could tell the difference.

The number remembers the sites that made the array. An attempt at translation notes those whose
array is assigned into, or is updated in place while it has two names. The next attempt stores them.

    total = np.zeros(())      a number, and so `total += x` is as fast as ever and has a gradient
    other = total             with this line too, an array in scratch memory
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from gpu_vectorize._python.arrays.array import Array, allocate, as_array
from gpu_vectorize._python.control.context import Context
from gpu_vectorize._python.control.values import options_of
from gpu_vectorize._python.ufuncs import (
    PRELUDE_RULES,
    Numeric,
    Scalar,
    Unsupported,
    convert,
    kind_of,
    storage,
)


def sites_of(x: Any) -> frozenset[Hashable]:
    return x.array_sites if isinstance(x, Scalar) else frozenset()


def new_array(context: Context, x: Numeric) -> Any:
    """The array of this number that the current site makes."""
    if context.rules is PRELUDE_RULES:
        return x
    type_ = storage(kind_of(x))
    if context.site not in context.facts.stored:
        return replace(convert(context, x, type_), array_sites=frozenset([context.site]))
    array = allocate(context, type_, [])
    array.set(context, [], x)
    return array


def note_name(context: Context, x: Any, name: Hashable) -> None:
    """Note that a value, and so each array in it, is getting a name."""
    for _, option in options_of(x):
        for site in sites_of(option):
            context.hazards.name(site, name)
        for position, item in enumerate(option if isinstance(option, tuple) else ()):
            note_name(context, item, (name, position))


def require_memory(context: Context, x: Any) -> None:
    """A value is about to be assigned into. If it stands for an array, translate again."""
    if sites_of(x):
        context.facts.stored |= sites_of(x)
        raise Unsupported("this array cannot be assigned into")  # not so in the next attempt


def as_vector(context: Context, x: Numeric) -> Array:
    """A vector of one number, which is a view if the number stands for an array."""
    vector: Array = as_array(context, (x,))
    if not sites_of(x):
        return vector
    note_name(context, x, context.site)
    return replace(vector, write=lambda c, *_: require_memory(c, x), is_new=False)
