"""The keywords `axis`, `axes` and `keepdims`, as NumPy's generalized ufuncs take them, and `dim`.

The core dimensions are moved to the end of each array, and those of the outputs are moved back.
Only views are made, so the kernel still reads and writes the caller's own memory.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gpu_vectorize._tensor.ir.sizes import Ints
from gpu_vectorize._vectorize.calls.call import Call
from gpu_vectorize._vectorize.calls.signature import Dims
from gpu_vectorize._vectorize.calls.specializer import Specializer, is_compiled_in
from graph_protocol._support import plural


def call_along(
    function: Callable[..., Any],
    specializer: Specializer,
    call: Call,
    axis: Any = ...,
    axes: Any = None,
    keepdims: Any = False,
) -> Any:
    """Make a call whose core dimensions are where the keywords say."""
    signature = specializer.options.signature
    if signature is None:
        raise TypeError(
            f"axis, axes and keepdims need core dimensions; give {specializer.function.name} a "
            "signature such as '(n)->()', or use its method reduce"
        )
    if not isinstance(keepdims, bool | np.bool_):
        raise TypeError("keepdims must be True or False")
    keepdims = bool(keepdims)
    excludes = specializer.excludes(len(call.values), call.names)
    is_constant = list(map(is_compiled_in, call.values, excludes))
    positions = specializer.listed(is_constant, call.names)
    inputs = [as_array(call.values[position]) for position in positions]
    counts = {len(dims) for dims in signature.inputs if dims}
    if keepdims and (len(counts) != 1 or any(signature.outputs)):
        raise TypeError(
            "keepdims needs inputs with equally many core dimensions, and outputs with none"
        )
    outputs = [("1",) * min(counts) if keepdims else dims for dims in signature.outputs]

    if axis is ...:
        places = _listed_places(axes, signature.inputs, outputs, keepdims=keepdims)
    elif axes is not None:
        raise TypeError("give axis or axes, not both")
    else:
        places = _shared_places(axis, inputs, signature.inputs, signature.outputs, outputs)
    values = list(call.values)
    for position, x, dims, place in zip(positions, inputs, signature.inputs, places, strict=False):
        values[position] = _to_end(x, place, len(dims)) if dims else x
    places = places[len(inputs) :]

    if call.outs and len(call.outs) != len(places):
        raise ValueError(f"out must be a tuple with an entry per output, of {len(places)}")
    outs = [
        _out_view(out, place, keepdims) if out is not None else None
        for out, place in zip(call.outs, places, strict=False)
    ]
    where = call.where
    if keepdims and np.ndim(where):
        where = _out_view(as_array(where), places[0], keepdims)
    result = Call(tuple(values), call.names, tuple(outs) or None, where).forward(function)
    results = [
        _from_end(y, place, keepdims) if out is None else out
        for y, out, place in zip(
            result if isinstance(result, tuple) else [result],
            call.outs or [None] * len(places),
            places,
            strict=True,
        )
    ]
    return tuple(results) if isinstance(result, tuple) else results[0]


def call_by_name(
    function: Callable[..., Any], specializer: Specializer, call: Call, dim: Any
) -> Any:
    """Make a call whose core dimensions are those that `dim` names in its xarray objects."""
    if specializer.options.signature is None:
        raise TypeError(
            f"dim needs core dimensions; give {specializer.function.name} a signature such as "
            "'(n)->()'"
        )
    if not any(hasattr(x, "dims") and hasattr(x, "isel") for x in call.values):
        raise TypeError("dim names the dimensions of xarray objects; for other arrays, use axis")
    from gpu_vectorize._vectorize.arrays import xarray

    return xarray.handle(function, specializer, call, dim)


def as_array(x: Any) -> Any:
    """A list or a tuple as a NumPy array. Any library's own array stays as it is."""
    return np.asarray(x) if isinstance(x, list | tuple | range) else x


def _as_axes(entry: Any) -> Ints:
    return tuple(map(operator.index, entry if isinstance(entry, tuple | list) else [entry]))


def _listed_places(
    axes: Any, inputs: Sequence[Dims], outputs: Sequence[Dims], *, keepdims: bool
) -> list[Ints]:
    """The axes that hold the core dimensions of each input and each output."""
    every = [*inputs, *outputs]
    last = [tuple(range(-len(dims), 0)) for dims in every]
    if axes is None:
        return last
    if not isinstance(axes, list):
        raise TypeError("axes must be a list, with a tuple of axes for each input and output")
    places = list(map(_as_axes, axes))
    if len(places) == len(inputs) and (keepdims or not any(outputs)):
        places += last[len(inputs) :]
    if len(places) != len(every):
        raise ValueError(f"axes needs {len(every)} entries: one for each input and each output")
    for number, (place, dims) in enumerate(zip(places, every, strict=True)):
        if len(place) != len(dims):
            raise np.exceptions.AxisError(
                f"axes[{number}] is {place}, for {plural(len(dims), 'core dimension')}"
            )
    return places


def _shared_places(
    axis: Any,
    arrays: Sequence[Any],
    inputs: Sequence[Dims],
    outputs: Sequence[Dims],
    kept: Sequence[Dims],
) -> list[Ints]:
    """As in NumPy's reductions, the one core dimension may span several axes, or with None all."""
    if len({dims for dims in (*inputs, *outputs) if dims}) != 1 or max(map(len, inputs)) != 1:
        raise TypeError("axis needs a signature with one core dimension, shared by all; use axes")
    ndim = max(len(np.shape(x)) for x, dims in zip(arrays, inputs, strict=True) if dims)
    place = tuple(range(ndim)) if axis is None else _as_axes(axis)
    if len(place) != 1 and any(outputs):
        raise ValueError("axis must be one integer, since an output has the core dimension")
    return [place if dims else () for dims in (*inputs, *kept)]


def _to_end(x: Any, place: Ints, count: int) -> Any:
    """`x` with the axes in `place` as its last `count`, merged into one if they are more."""
    ndim = len(np.shape(x))
    place = normalize_axis_tuple(place, ndim)
    if len(place) == count:
        return _permuted(x, [*(n for n in range(ndim) if n not in place), *place])
    x = _to_end(_unlabelled(x), tuple(sorted(place)), len(place))
    outer = ndim - len(place)
    return x.reshape((*x.shape[:outer], math.prod(x.shape[outer:])))


def _out_view(out: Any, place: Ints, keepdims: bool) -> Any:
    view = _to_end(out, place, len(place))
    if keepdims and any(size != 1 for size in view.shape[view.ndim - len(place) :]):
        raise ValueError(f"with keepdims, axes {place} of the shape {out.shape} must have size 1")
    return view[(..., *[0] * len(place))] if keepdims else view


def _from_end(y: Any, place: Ints, keepdims: bool) -> Any:
    if keepdims:
        y = _unlabelled(y)[(..., *[None] * len(place))]
    ndim = len(np.shape(y))
    place = normalize_axis_tuple(place, ndim)
    moved = [*(n for n in range(ndim) if n not in place), *place]
    return _permuted(y, sorted(range(ndim), key=moved.__getitem__))


def _permuted(x: Any, order: Sequence[int]) -> Any:
    if list(order) == sorted(order):
        return x
    if hasattr(x, "permute"):  # torch
        return x.permute(order)
    if hasattr(x, "dims"):  # xarray
        return x.transpose(*(x.dims[n] for n in order))
    return x.T if hasattr(x, "iloc") else _unlabelled(x).transpose(order)


def _unlabelled(x: Any) -> Any:
    if any(hasattr(x, name) for name in ("dims", "iloc", "columns")):
        raise TypeError(
            f"these axes would leave a {type(x).__name__} without its labels; pass its values, or "
            "give this function to its own reduce or apply"
        )
    return x if hasattr(x, "transpose") else np.asarray(x)
