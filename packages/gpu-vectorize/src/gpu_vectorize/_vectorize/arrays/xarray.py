"""xarray objects. They are aligned and broadcast by name, and what they hold stays as it is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from gpu_vectorize._vectorize.arrays.slots import Callback, fill, list_slots
from gpu_vectorize._vectorize.calls.call import Call
from gpu_vectorize._vectorize.calls.specializer import Specializer

_LABELLED = (xr.DataArray, xr.Dataset, xr.Variable)


def handle(function: Callable[..., Any], specializer: Specializer, call: Call) -> Any:
    if any(isinstance(out, _LABELLED) for out in call.outs):
        raise TypeError("out cannot be an xarray object; pass its .values")
    slots = [slot for slot in list_slots(specializer, call) if isinstance(slot.array, _LABELLED)]
    if any(isinstance(s.array, xr.Dataset) and (s.excluded or s.dims) for s in slots):
        raise TypeError("a Dataset has no order of axes to index; pass one of its variables")
    whole = [slot for slot in slots if slot.excluded]
    call = fill(call, [slot.position for slot in whole], [slot.array.data for slot in whole])
    slots = [slot for slot in slots if not slot.excluded]
    if not slots:
        return call.forward(function)

    examples = fill(call, [slot.position for slot in slots], [_example(s.array) for s in slots])
    routine = specializer.preview(examples.values, call.names)
    # The core dimensions are each array's last, and the outputs take over their names.
    cores = [tuple(slot.array.dims)[len(slot.array.dims) - len(slot.dims) :] for slot in slots]
    names = {
        dim: name
        for slot, core in zip(slots, cores, strict=True)
        for dim, name in zip(slot.dims, core, strict=True)
    }
    # One name may stand for two core dimensions, as for samples of different sizes in `(n),(m)`.
    pairs = {
        (name, dim)
        for s, core in zip(slots, cores, strict=True)
        for dim, name in zip(s.dims, core, strict=True)
    }
    unaligned = {name for name, count in Counter(name for name, _ in pairs).items() if count > 1}
    join = xr.get_options()["arithmetic_join"]
    result = xr.apply_ufunc(
        Callback(function, call, slots, bare=True),
        *(slot.array for slot in slots),
        input_core_dims=cores,
        output_core_dims=[[names.get(dim, dim) for dim in out.dims] for out in routine.outputs],
        exclude_dims=unaligned,
        join=join,
        dataset_join=join,
        dataset_fill_value=np.nan,
        dask="allowed",
    )
    results = list(result) if routine.output_count > 1 else [result]
    for n, output in enumerate(routine.outputs):
        for dim in (dim for dim in output.dims if names.get(dim) in unaligned):
            source = next(slot.array for slot in slots if dim in slot.dims)
            if names[dim] in getattr(source, "coords", ()):
                results[n] = results[n].assign_coords({names[dim]: source[names[dim]].variable})
    return tuple(results) if routine.is_tuple else results[0]


def _example(labelled: Any) -> Any:
    """An array to translate the function for, so as to learn how many outputs it has."""
    if isinstance(labelled, xr.Dataset):
        return next(iter(labelled.data_vars.values()), np.float64(0))
    return labelled
