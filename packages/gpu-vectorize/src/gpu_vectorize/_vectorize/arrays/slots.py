"""A call with holes in it, for a library that aligns or splits arrays before it calls us back."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from gpu_vectorize._vectorize.calls.call import Call
from gpu_vectorize._vectorize.calls.signature import Dims
from gpu_vectorize._vectorize.calls.specializer import Specializer, is_array, is_compiled_in


class Slot(NamedTuple):
    """An array that a call reads. The position after the last argument is that of `where`."""

    position: int
    array: Any
    excluded: bool
    dims: Dims


def list_slots(specializer: Specializer, call: Call) -> list[Slot]:
    values = (*call.values, call.where)
    excludes = [*specializer.excludes(len(call.values), call.names), False]
    is_constant = list(map(is_compiled_in, call.values, excludes))
    dims = [*specializer.core_dims(is_constant, call.names), ()]
    slots = map(Slot, range(len(values)), values, excludes, dims)
    return [slot for slot in slots if is_array(slot.array, slot.excluded)]


def axis_keys(ndim: int, dims: Dims) -> list[Hashable]:
    """What each axis of an array is to a call. Only axes with one key may have labels matched.

    A core dimension goes by its name, and any other axis by its place from the last of those. In
    `(n,n)` each has a key of its own, since a square table's rows and columns may differ in labels.
    """
    cores = [(name, dims[place + 1 :].count(name)) for place, name in enumerate(dims)]
    return [*range(len(dims) - ndim, 0), *cores[max(len(dims) - ndim, 0) :]]


def fill(call: Call, positions: Sequence[int], arrays: Sequence[Any]) -> Call:
    values = [*call.values, call.where]
    for position, array in zip(positions, arrays, strict=True):
        values[position] = array
    return call._replace(values=tuple(values[:-1]), where=values[-1])


class Callback:
    """Makes the call with other arrays in these slots. It pickles without the old ones.

    With `bare`, a single output is never in a tuple, as xarray and Dask expect.
    """

    def __init__(
        self, function: Callable[..., Any], call: Call, slots: Sequence[Slot], *, bare: bool = False
    ) -> None:
        self.__name__ = getattr(function, "func", function).__name__  # `dtype=` makes a partial
        self._function, self._positions = function, [slot.position for slot in slots]
        self._call, self._bare = fill(call, self._positions, [None] * len(slots)), bare

    def __call__(self, *arrays: Any) -> Any:
        result = fill(self._call, self._positions, arrays).forward(self._function)
        return (
            result[0] if self._bare and isinstance(result, tuple) and len(result) == 1 else result
        )


def map_outputs(convert: Callable[[Any], Any], result: Any) -> Any:
    return tuple(map(convert, result)) if isinstance(result, tuple) else convert(result)
