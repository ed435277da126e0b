"""xarray objects. They are aligned and broadcast by name, and what they hold stays as it is."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from gpu_vectorize._vectorize.arrays.slots import Callback, Slot, fill, list_slots, map_outputs
from gpu_vectorize._vectorize.calls.call import Call
from gpu_vectorize._vectorize.calls.signature import Signature
from gpu_vectorize._vectorize.calls.specializer import Specializer

_LABELLED = (xr.DataArray, xr.Dataset, xr.Variable)

Names = tuple[Hashable, ...]


def handle(
    function: Callable[..., Any], specializer: Specializer, call: Call, dim: Any = None
) -> Any:
    """`dim` names the core dimensions. Without it they are each array's last."""
    if any(isinstance(out, _LABELLED) for out in call.outs):
        raise TypeError("out cannot be an xarray object; pass its .values")
    slots = [slot for slot in list_slots(specializer, call) if isinstance(slot.array, _LABELLED)]
    whole = [slot for slot in slots if slot.excluded]
    if any(isinstance(slot.array, xr.Dataset) for slot in whole):
        raise TypeError("a Dataset has no order of axes to index; pass one of its variables")
    call = fill(call, [slot.position for slot in whole], [slot.array.data for slot in whole])
    slots = [slot for slot in slots if not slot.excluded]
    signature = specializer.options.signature
    if dim is not None and not any(slot.dims for slot in slots):
        raise TypeError("dim is given, but no xarray argument has core dimensions")
    if not slots:
        return call.forward(function)
    if dim is None or signature is None:
        return _apply(function, specializer, call, slots, [*map(_last_names, slots)], {})

    cores = [_chosen_names(slot, signature, dim) for slot in slots]
    # As in a Dataset's own reductions, a variable with none of the dimensions stays as it is.
    kept: dict[Hashable, Any] = {}
    for slot, core in zip(slots, cores, strict=True):
        for name, variable in getattr(slot.array, "data_vars", {}).items():
            if core and set(core).isdisjoint(variable.dims):
                kept.setdefault(name, variable)
    slots = [slot._replace(array=_without(slot.array, kept)) for slot in slots]
    renamed = dim if isinstance(dim, Mapping) else {}
    result = _apply(function, specializer, call, slots, cores, renamed)

    def finish(output: Any) -> Any:
        sources = [slot.array for slot in slots]
        if not isinstance(output, xr.Dataset):
            return _in_order_of(sources, output)
        return output.assign({name: _in_order_of(sources, x) for name, x in output.items()} | kept)

    return map_outputs(finish, result)


def _last_names(slot: Slot) -> Names:
    if slot.dims and isinstance(slot.array, xr.Dataset):
        raise TypeError("a Dataset has no order of axes; name its core dimensions with dim=")
    return tuple(slot.array.dims)[len(slot.array.dims) - len(slot.dims) :]


def _chosen_names(slot: Slot, signature: Signature, dim: Any) -> Names:
    """The dimensions of an array that `dim` makes its core. Several may stand for one."""
    listed = list(dict.fromkeys(each for dims in signature.inputs for each in dims))
    counts = {len(dims) for dims in signature.inputs if dims}
    given = tuple(dim) if isinstance(dim, list | tuple) else (dim,)
    is_repeated = counts == {len(given)} and 1 in (len(given), len(listed))  # `(n),(m)`, `(n,n)`
    is_merged = len(given) > 1 and counts == {len(listed)} == {1} and not any(signature.outputs)
    if isinstance(dim, Mapping):
        known = {*listed, *(each for dims in signature.outputs for each in dims)}
        if not set(slot.dims) <= dim.keys() <= known:
            raise ValueError(f"the keys of dim must be the signature's: {', '.join(listed)}")
        names = tuple(dim[each] for each in slot.dims)
    elif len(given) == len(listed):
        names = tuple(given[listed.index(each)] for each in slot.dims)
    elif is_repeated or is_merged:
        names = given if slot.dims else ()
    else:
        raise ValueError(f"dim needs a name for each core dimension, in order: {', '.join(listed)}")
    if len(set(names)) < len(names):
        raise ValueError(f"dim gives two core dimensions of one array the same name: {names}")
    for name in names:
        if name not in slot.array.dims:
            raise ValueError(f"there is no dimension {name!r} among {tuple(slot.array.dims)}")
    return names


def _without(labelled: Any, variables: Mapping[Hashable, Any]) -> Any:
    if isinstance(labelled, xr.Dataset):
        return labelled.drop_vars([name for name in labelled.data_vars if name in variables])
    return labelled


def _in_order_of(sources: Sequence[Any], output: Any) -> Any:
    """An output with its dimensions in the order that the arguments have them. New ones go last."""
    arrays = (x.get(output.name) if isinstance(x, xr.Dataset) else x for x in sources)
    order = dict.fromkeys(name for x in arrays if x is not None for name in x.dims)
    return output.transpose(*(name for name in order if name in output.dims), ...)


def _apply(
    function: Callable[..., Any],
    specializer: Specializer,
    call: Call,
    slots: Sequence[Slot],
    cores: Sequence[Names],
    renamed: Mapping[str, Hashable],
) -> Any:
    """The outputs take over the names in `cores`, and `renamed` has those of new dimensions."""
    examples = fill(call, [slot.position for slot in slots], [_example(s.array) for s in slots])
    routine = specializer.preview(examples.values, call.names)
    pairs = [
        (dim, name)
        for slot, core in zip(slots, cores, strict=True)
        for dim, name in zip(slot.dims, core, strict=False)
    ]
    names = {**renamed, **dict(pairs)}
    # One name may stand for two core dimensions, as for samples of different sizes in `(n),(m)`.
    unaligned = {name for name, count in Counter(x for _, x in set(pairs)).items() if count > 1}
    callback = Callback(function, call, slots, bare=True)

    def call_merged(*arrays: Any) -> Any:
        return callback(*map(_merged, arrays, slots, cores))

    join = xr.get_options()["arithmetic_join"]
    result = xr.apply_ufunc(
        call_merged,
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


def _merged(array: Any, slot: Slot, core: Names) -> Any:
    """An array whose last axes are merged into one, if they stand for one core dimension."""
    if len(core) <= len(slot.dims):
        return array
    return array.reshape((*array.shape[: -len(core)], math.prod(array.shape[-len(core) :])))


def _example(labelled: Any) -> Any:
    """An array to translate the function for, so as to learn how many outputs it has."""
    if isinstance(labelled, xr.Dataset):
        return next(iter(labelled.data_vars.values()), np.float64(0))
    return labelled
