"""What an array library tells the shortcut, so that calls on its arrays can be repeated."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from gpu_vectorize._ir import Type
from gpu_vectorize._vectorize.calls.call import Call
from gpu_vectorize._vectorize.calls.geometry import Geometry
from gpu_vectorize._vectorize.calls.libraries import Library
from gpu_vectorize._vectorize.calls.routine import Routine


class Templates(NamedTuple):
    """How a shortcut spells one library's arrays. In each text, `{0}` is an array's name.

    `conditions` hold for any array that needs no copy, and `out_conditions` for one that may be
    written. `guard` tests the thread's state, and `likeness(x)` whatever of `x` its key lacks.
    `attach` takes the routine, the operands and the outputs after a launch, and gives the result.
    """

    library: Library
    operand: str  # what a launch takes for the array
    allocator: Callable[[Type, Geometry], Callable[[], Any]]
    conditions: tuple[str, ...] = ()
    out_conditions: tuple[str, ...] = ()
    guard: Callable[[], bool] | None = None
    likeness: Callable[[Any], Callable[[Any], bool]] | None = None
    attach: Callable[[Routine, Sequence[Any], Sequence[Any]], Any] | None = None


class ArrayClass(NamedTuple):
    """`key` gives the layout of an array, and `templates` those of a call. None is no shortcut."""

    key: Callable[[Any], tuple[Hashable, ...] | None]
    templates: Callable[[Call], Templates | None]


# Besides NumPy's. A library's module enters its classes once it has met one of their arrays.
ARRAY_CLASSES: dict[type, ArrayClass] = {}
