"""pandas objects. They are aligned as pandas' operators align them, and `NA` stays `NA`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from gpu_vectorize._vectorize.arrays.slots import (
    Callback,
    Slot,
    axis_keys,
    fill,
    list_slots,
    map_outputs,
)
from gpu_vectorize._vectorize.calls.call import Call
from gpu_vectorize._vectorize.calls.specializer import Specializer

_LABELLED = (pd.Series, pd.DataFrame, pd.Index)


def handle(function: Callable[..., Any], specializer: Specializer, call: Call) -> Any:
    if any(isinstance(out, _LABELLED) for out in call.outs):
        raise TypeError("out cannot be a pandas object; assign the result instead")
    slots = list_slots(specializer, call)
    whole = [slot for slot in slots if slot.excluded and isinstance(slot.array, _LABELLED)]
    call = fill(call, [slot.position for slot in whole], [_values(slot.array) for slot in whole])
    slots = [slot for slot in slots if not slot.excluded]
    labelled = [slot.array for slot in slots if isinstance(slot.array, _LABELLED)]
    if not labelled:
        return call.forward(function)

    labels, signature = _joined_labels(slots), specializer.options.signature
    arrays = [_aligned(slot, labels, is_mask=slot.position == len(call.values)) for slot in slots]
    callback = Callback(function, call, slots)
    if signature is None and any(map(_has_column_types, arrays)):
        if call.out is not None:
            raise TypeError("out= needs DataFrames whose columns all have one NumPy dtype")
        return _by_column(callback, arrays, labels[-2], labels[-1])
    result, output_dims = (
        callback(*map(_values, arrays)),
        iter(signature.outputs if signature else ()),
    )

    def label(output: Any) -> Any:
        axes = [labels.get(key) for key in axis_keys(np.ndim(output), next(output_dims, ()))]
        if [None if axis is None else len(axis) for axis in axes] == [*np.shape(output)]:
            return _labelled(output, axes, labelled)
        if signature is None:
            shape = tuple(len(labels[key]) for key in (-2, -1) if key in labels)
            raise ValueError(f"the result has shape {output.shape}, but the labels have {shape}")
        return output

    return map_outputs(label, result)


def _joined_labels(slots: Sequence[Slot]) -> dict[Hashable, Any]:
    """The labels along each axis of the call. An Index gives its own only where nothing else does.

    Axes are matched as they are broadcast, so beside a DataFrame a Series runs along the columns.
    """
    indexes: dict[Hashable, list[Any]] = {}
    for kind in (pd.DataFrame, pd.Series, pd.Index):
        for slot in (slot for slot in slots if isinstance(slot.array, kind)):
            keys = axis_keys(slot.array.ndim, slot.dims)
            if kind is pd.Index:
                indexes.setdefault(keys[0], [slot.array])
                continue
            for key, index in zip(keys, slot.array.axes, strict=True):
                indexes.setdefault(key, []).append(index)
    return {key: _join(each) for key, each in indexes.items()}


def _join(indexes: Sequence[Any]) -> Any:
    return functools.reduce(lambda a, b: a if a.equals(b) else a.union(b), indexes)


def _aligned(slot: Slot, labels: Mapping[Hashable, Any], *, is_mask: bool) -> Any:
    array, missing = slot.array, {"fill_value": False} if is_mask else {}
    if isinstance(array, pd.Series | pd.DataFrame):
        for axis, key in enumerate(axis_keys(array.ndim, slot.dims)):
            if not array.axes[axis].equals(labels[key]):
                array = array.reindex(labels[key], axis=axis, **missing)
    return array


def _has_column_types(array: Any) -> bool:
    """Whether one NumPy array could not hold the columns as they are."""
    dtypes = set(array.dtypes) if isinstance(array, pd.DataFrame) else set()
    return len(dtypes) > 1 or any(not isinstance(dtype, np.dtype) for dtype in dtypes)


def _by_column(callback: Callback, arrays: Sequence[Any], index: Any, columns: Any) -> Any:
    def column(array: Any, position: int) -> Any:
        if isinstance(array, pd.DataFrame):
            return _values(array.iloc[:, position])
        if isinstance(array, pd.Series):
            return _values(array.iloc[[position]])
        return np.broadcast_to(array, (len(index), len(columns)))[:, position]

    def frame(outputs: Sequence[Any]) -> Any:
        table = pd.DataFrame(dict(enumerate(map(_storable, outputs))), index=index, copy=False)
        return table.set_axis(columns, axis=1)

    results = [callback(*(column(x, position) for x in arrays)) for position in range(len(columns))]
    if isinstance(results[0], tuple):
        return tuple(map(frame, zip(*results, strict=True)))
    return frame(results)


def _values(array: Any) -> Any:
    """The data of a pandas object. That of a nullable dtype is a masked array."""
    if not isinstance(array, _LABELLED):
        return array
    dtype = getattr(array.dtype, "numpy_dtype", None) if array.ndim == 1 else None
    if dtype is None or dtype.kind not in "biuf":
        return array.to_numpy()
    return np.ma.MaskedArray(
        array.to_numpy(dtype, na_value=dtype.type(0)), np.asarray(array.isna())
    )


def _storable(output: Any) -> Any:
    """A masked output as a nullable array. pandas has none of complex numbers or of float16."""
    if not np.ma.isMaskedArray(output):
        return output
    if output.dtype.kind == "c" or output.dtype == np.float16:
        return output.filled(np.nan)
    kinds = {"b": pd.arrays.BooleanArray, "f": pd.arrays.FloatingArray}
    nullable = kinds.get(output.dtype.kind, pd.arrays.IntegerArray)
    return nullable(output.data, np.ma.getmaskarray(output))


def _labelled(output: Any, axes: Sequence[Any], arguments: Sequence[Any]) -> Any:
    if len(axes) == 2:
        return pd.DataFrame(output, *axes, copy=False)
    if len(axes) != 1:
        return output
    names = {getattr(each, "name", None) if each.ndim == 1 else None for each in arguments}
    name = names.pop() if len(names) == 1 else None
    if all(isinstance(each, pd.Index) for each in arguments):
        return pd.Index(_storable(output), name=name)
    return pd.Series(_storable(output), axes[0], name=name, copy=False)
