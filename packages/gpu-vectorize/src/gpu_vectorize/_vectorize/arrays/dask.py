"""Dask arrays. The function is translated now, to learn the dtypes, and run later on each chunk."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array

from gpu_vectorize._vectorize.arrays.slots import Callback, fill, list_slots
from gpu_vectorize._vectorize.calls.call import Call
from gpu_vectorize._vectorize.calls.geometry import Geometry
from gpu_vectorize._vectorize.calls.libraries import dtype_of_type
from gpu_vectorize._vectorize.calls.routine import Routine
from gpu_vectorize._vectorize.calls.signature import Dims
from gpu_vectorize._vectorize.calls.specializer import Specializer, is_compiled_in
from gpu_vectorize._vectorize.calls.streams import SEEDS, draw_seed, seeded


def handle(function: Callable[..., Any], specializer: Specializer, call: Call) -> Any:
    if call.out is not None:
        raise TypeError("out= cannot be used with Dask arrays; use dask.array.store on the result")
    slots = list_slots(specializer, call)
    arrays = [da.asanyarray(slot.array) for slot in slots]
    call = fill(call, [slot.position for slot in slots], arrays)
    routine = specializer.preview(call.values, call.names)

    # To Dask, each axis of an excluded array is a core dimension of its own.
    inputs = [
        tuple(f"{slot.position}_{axis}" for axis in range(array.ndim))
        if slot.excluded
        else slot.dims
        for slot, array in zip(slots, arrays, strict=True)
    ]
    outputs = [output.dims for output in routine.outputs]
    example = next(slot.array for slot in slots if isinstance(slot.array, da.Array))
    metas = [meta_from_array(example, dtype=dtype_of_type(out.type)) for out in routine.outputs]
    arrays = list(map(_with_whole_cores, arrays, inputs))
    callback: Callable[..., Any] = Callback(function, call, slots, bare=True)
    if routine.draws:
        callback = functools.partial(_call_seeded, callback)
        arrays, inputs = [_with_seeds(arrays, inputs)], [()]
    result = da.apply_gufunc(
        callback,
        f"{_format(inputs)}->{_format(outputs)}",
        *arrays,
        meta=tuple(metas) if len(metas) > 1 else metas[0],
        output_sizes=_core_sizes(specializer, call, routine),
        allow_rechunk=True,
    )
    return (result,) if routine.is_tuple and len(metas) == 1 else result


def _with_whole_cores(array: Any, dims: Dims) -> Any:
    return array.rechunk(dict.fromkeys(range(-len(dims), 0), -1)) if dims else array


def _with_seeds(arrays: Sequence[Any], inputs: Sequence[Dims]) -> Any:
    """An array with the call's shape, each of whose blocks is a seed and the arguments' chunks.

    The seeds follow from one draw that is made now, so no scheduler changes them.
    """
    indexed, loop = [], list[str]()
    for n, (x, dims) in enumerate(zip(arrays, inputs, strict=True)):
        own = [f"loop {axis}" for axis in range(len(dims) - x.ndim, 0)]
        indexed += [x, (*own, *(f"core {n} {axis}" for axis in range(len(dims))))]
        loop = max(loop, own, key=len)
    meta = np.empty((0,) * len(loop))
    gathered = da.blockwise(_gather, loop, *indexed, concatenate=True, meta=meta)
    return gathered.map_blocks(_add_seed, draw_seed(), meta=meta)


def _gather(*chunks: Any) -> Sequence[Any]:
    return chunks


def _add_seed(chunks: Sequence[Any], seed: int, block_id: Sequence[int] = ()) -> Any:
    (word,) = np.random.SeedSequence(seed, spawn_key=block_id).generate_state(1, np.uint64)
    return int(word) % SEEDS, chunks


def _call_seeded(callback: Callable[..., Any], block: tuple[int, Sequence[Any]]) -> Any:
    seed, chunks = block
    with seeded(seed):
        return callback(*chunks)


def _format(operands: list[Dims]) -> str:
    return ",".join(f"({','.join(dims)})" for dims in operands)


def _core_sizes(specializer: Specializer, call: Call, routine: Routine) -> dict[str, int]:
    """The size of each core dimension of the outputs."""
    if not any(output.dims for output in routine.outputs):
        return {}
    excludes = specializer.excludes(len(call.values), call.names)
    shapes = [
        getattr(value, "shape", ())
        for value, excluded in zip(call.values, excludes, strict=True)
        if not is_compiled_in(value, excluded)
    ]
    if routine.draws:
        shapes.append(())
    loop, output_buffers = routine.shapes(
        tuple(Geometry(shape, (0,) * len(shape)) for shape in shapes)
    )
    return {
        name: size
        for output, shape in zip(routine.outputs, output_buffers, strict=False)
        for name, size in zip(output.dims, shape[len(loop) :], strict=True)
    }
