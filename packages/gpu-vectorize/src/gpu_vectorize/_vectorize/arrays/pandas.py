"""pandas objects. They are aligned as pandas' operators align them, and `NA` stays `NA`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from gpu_vectorize._vectorize.arrays.slots import Callback, Slot, fill, list_slots, map_outputs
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

    axes = _joined_axes(labelled)
    arrays = [_aligned(slot, axes, is_mask=slot.position == len(call.values)) for slot in slots]
    callback, has_cores = Callback(function, call, slots), specializer.options.signature is not None
    if not has_cores and any(map(_has_column_types, arrays)):
        if call.out is not None:
            raise TypeError("out= needs DataFrames whose columns all have one NumPy dtype")
        return _by_column(callback, arrays, *axes)
    result = callback(*map(_values, arrays))
    return map_outputs(lambda output: _label(output, axes, labelled, has_cores), result)


def _joined_axes(labelled: Sequence[Any]) -> list[Any]:
    """The labels of the result. Beside a DataFrame, a Series runs along the columns."""
    frames = [each for each in labelled if isinstance(each, pd.DataFrame)]
    along = [each.index for each in labelled if isinstance(each, pd.Series)]
    if frames:
        return [_join([f.index for f in frames]), _join([f.columns for f in frames] + along)]
    return [_join(along or labelled[:1])]


def _join(indexes: Sequence[Any]) -> Any:
    return functools.reduce(lambda a, b: a if a.equals(b) else a.union(b), indexes)


def _aligned(slot: Slot, axes: Sequence[Any], *, is_mask: bool) -> Any:
    array, missing = slot.array, {"fill_value": False} if is_mask else {}
    if isinstance(array, pd.Series | pd.DataFrame):
        for axis, labels in enumerate(axes[-array.ndim :]):
            if not array.axes[axis].equals(labels):
                array = array.reindex(labels, axis=axis, **missing)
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


def _label(output: Any, axes: Sequence[Any], labelled: Sequence[Any], has_cores: bool) -> Any:
    shape = tuple(map(len, axes))
    if output.shape == shape and len(axes) == 2:
        return pd.DataFrame(output, *axes, copy=False)
    if output.shape == shape[:1]:
        names = {getattr(each, "name", None) if each.ndim == 1 else None for each in labelled}
        name = names.pop() if len(names) == 1 else None
        if all(isinstance(each, pd.Index) for each in labelled):
            return pd.Index(_storable(output), name=name)
        return pd.Series(_storable(output), axes[0], name=name, copy=False)
    if not has_cores:
        raise ValueError(f"the result has shape {output.shape}, but the labels have {shape}")
    return output
