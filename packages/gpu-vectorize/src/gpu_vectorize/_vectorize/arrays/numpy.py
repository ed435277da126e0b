"""Subclasses of `ndarray`, which get to wrap the result as they do with a ufunc."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_vectorize._vectorize.arrays.slots import fill, list_slots, map_outputs
from gpu_vectorize._vectorize.calls.call import Call
from gpu_vectorize._vectorize.calls.libraries import NUMPY
from gpu_vectorize._vectorize.calls.specializer import Specializer


def has_own_arithmetic(kind: type) -> bool:
    """Whether these are arrays that take over ufuncs or decline them, as those with units do."""
    plain = np.ndarray.__array_ufunc__
    return (
        any(hasattr(kind, name) for name in ("__array__", "__array_interface__"))
        and getattr(kind, "__array_ufunc__", plain) is not plain
        # pandas' extension arrays override it only to apply NumPy's own to their values.
        and kind.__module__.partition(".")[0] != "pandas"
    )


def is_subclass(kind: type) -> bool:
    return issubclass(kind, np.ndarray) and kind is not np.ndarray


def handle(function: Callable[..., Any], specializer: Specializer, call: Call) -> Any:
    slots = [slot for slot in list_slots(specializer, call) if is_subclass(type(slot.array))]
    plain = fill(call, [slot.position for slot in slots], [np.asarray(s.array) for s in slots])
    result = plain.result(plain.execute(specializer, NUMPY))
    broadcast = [slot.array for slot in slots if not slot.excluded]
    if call.out is not None or not broadcast:
        return result
    wrap = max(broadcast, key=lambda array: array.__array_priority__).__array_wrap__
    return map_outputs(lambda output: wrap(np.asarray(output), None, output.ndim == 0), result)
