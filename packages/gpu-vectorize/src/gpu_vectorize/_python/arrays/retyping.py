"""Views whose elements have another type than those of their array."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gpu_vectorize._ir import Type
from gpu_vectorize._python.arrays.array import Array, Indices, view
from gpu_vectorize._python.arrays.strides import strides_of, times
from gpu_vectorize._python.control.context import Context
from gpu_vectorize._python.ufuncs import Numeric, Scalar, convert


def retyped(array: Array, type_: Type, recast: Callable[[Context, Any, Type], Numeric]) -> Array:
    """A view with another type. `recast(context, x, to)` changes an element's, either way."""
    return replace(
        view(array, array.shape, (), lambda c, _, at: at, array.layout),
        type=type_,
        read=lambda c, held, at: recast(c, held[0].get(c, at), type_),
        write=lambda c, held, at, x: held[0].set(c, at, recast(c, x, array.type)),
    )


def component(context: Context, array: Array, index: int) -> Array:
    """The view of a complex array's real parts, at index 0, or of its imaginary parts."""

    def read(context: Context, whole: Array, indices: Indices) -> Numeric:
        return Scalar.of(convert(context, whole.get(context, indices), whole.type).parts[index])

    def write(context: Context, whole: Array, indices: Indices, x: Numeric) -> None:
        parts = list(convert(context, whole.get(context, indices), whole.type).parts)
        parts[index] = convert(context, x, whole.type.part).value
        whole.set(context, indices, Scalar(whole.type, tuple(parts)))

    strides = (times(context, x, 2) for x in strides_of(context, array.shape, array.layout))
    layout = array.layout._replace(strides=tuple(strides))
    whole = replace(array, buffer=None, known_layout=layout, unrounded=None)
    return replace(whole, type=array.type.part, held=array, read=read, write=write)
