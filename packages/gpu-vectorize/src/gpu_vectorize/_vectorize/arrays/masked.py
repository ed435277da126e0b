"""Masked arrays. An output is masked where any input is, and the function is not run there."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_vectorize._vectorize.arrays.slots import fill, list_slots, map_outputs
from gpu_vectorize._vectorize.calls.call import Call
from gpu_vectorize._vectorize.calls.execute import adopt_mask
from gpu_vectorize._vectorize.calls.libraries import NUMPY
from gpu_vectorize._vectorize.calls.specializer import Specializer


def handle(function: Callable[..., Any], specializer: Specializer, call: Call) -> Any:
    slots = [slot for slot in list_slots(specializer, call) if np.ma.isMaskedArray(slot.array)]
    gapped = [slot for slot in slots if np.ma.is_masked(slot.array)]
    if any(slot.excluded or slot.dims for slot in gapped):
        raise ValueError("an array that the function indexes has masked elements; fill them first")
    if gapped and not all(out is None or np.ma.isMaskedArray(out) for out in call.outs):
        raise TypeError("out must be a masked array, since an argument has masked elements")
    hidden = functools.reduce(np.logical_or, (slot.array.mask for slot in gapped), np.False_)

    plain = fill(call, [slot.position for slot in slots], [slot.array.data for slot in slots])
    selected = adopt_mask(NUMPY, plain.where)
    if gapped:
        plain = plain._replace(where=selected & ~hidden)
    if call.out is not None:
        data = (out.data if np.ma.isMaskedArray(out) else out for out in call.outs)
        plain = plain._replace(out=tuple(data))
    result, outs = plain.forward(function), iter(call.outs)

    def wrap(output: Any) -> Any:
        out = next(outs, None)
        if np.ma.isMaskedArray(out):
            out.mask = np.where(selected, hidden, np.ma.getmaskarray(out))
        if out is not None or all(slot.excluded for slot in slots):
            return output if out is None else out
        wrapped = _masked_like(next(slot.array for slot in slots if not slot.excluded), output)
        if gapped:
            wrapped.mask = np.broadcast_to(hidden, wrapped.shape)
        return wrapped if wrapped.ndim else wrapped[()]

    return map_outputs(wrap, result)


def _masked_like(first: Any, output: Any) -> Any:
    """As from a ufunc, an output takes the first argument's hardness and its own fill value."""
    filler = first.view().fill_value  # reading it from `first` would set it there
    is_own = filler != np.ma.empty(0, first.dtype).fill_value
    with np.errstate(all="ignore"):
        converted = (filler if output.dtype.kind == "c" else filler.real).astype(output.dtype)
    fits = converted == filler or output.dtype.kind in "fc"
    fill_value = converted if is_own and fits else None
    return np.ma.MaskedArray(output, fill_value=fill_value, hard_mask=first.hardmask)
