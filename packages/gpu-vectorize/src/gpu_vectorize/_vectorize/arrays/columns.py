"""Columns with nulls, as Polars and Arrow have them. Kernels see each as a masked array."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpu_vectorize._vectorize.arrays.slots import Slot, fill, list_slots, map_outputs
from gpu_vectorize._vectorize.calls.call import Call
from gpu_vectorize._vectorize.calls.specializer import Specializer


class Columnar(NamedTuple):
    """A library of columns and tables. Each `make` is given an argument to take after."""

    name: str
    columns: tuple[type, ...]
    tables: tuple[type, ...]
    values: Callable[[Any], Any]  # a column as a NumPy array, masked if it has nulls
    split: Callable[[Any], Mapping[str, Any]]  # a table's columns
    make_column: Callable[[Any, Any], Any]
    make_table: Callable[[Any, Mapping[str, Any]], Any]

    def handle(self, function: Callable[..., Any], specializer: Specializer, call: Call) -> Any:
        if call.out is not None:
            raise TypeError(f"out= cannot be used with {self.name} data; assign the result instead")
        own = (*self.columns, *self.tables)
        slots = [slot for slot in list_slots(specializer, call) if isinstance(slot.array, own)]
        tables = [slot for slot in slots if isinstance(slot.array, self.tables)]
        if by_column := [slot for slot in tables if not (slot.excluded or slot.dims)]:
            return self._by_column(function, call, by_column)
        arrays = [self._array(slot.array) for slot in slots]
        result = fill(call, [slot.position for slot in slots], arrays).forward(function)
        first = next((slot.array for slot in slots if not slot.excluded), None)
        return result if first is None else map_outputs(lambda y: self._wrap(first, y), result)

    def _array(self, data: Any) -> Any:
        if isinstance(data, self.columns):
            return self.values(data)
        columns = [self.values(column) for column in self.split(data).values()]
        return (np.ma if any(map(np.ma.isMaskedArray, columns)) else np).stack(columns, axis=1)

    def _wrap(self, first: Any, output: Any) -> Any:
        if not isinstance(output, np.ndarray) or not output.ndim:
            return output  # a scalar, or what another library made of its own argument
        if output.dtype.kind == "c":
            raise TypeError(f"{self.name} has no complex numbers; return the two parts")
        if (
            output.ndim == 2
            and output.shape == getattr(first, "shape", ())
            and isinstance(first, self.tables)
        ):
            columns = (self.make_column(first, column) for column in output.T)
            return self.make_table(first, dict(zip(self.split(first), columns, strict=True)))
        return self.make_column(first, output) if output.ndim == 1 else output

    def _by_column(self, function: Callable[..., Any], call: Call, slots: Sequence[Slot]) -> Any:
        """Each column keeps a type of its own. Tables are matched by the names of columns."""
        tables, positions = [self.split(s.array) for s in slots], [s.position for s in slots]
        names = list(tables[0])
        if not names or any(table.keys() != tables[0].keys() for table in tables):
            listed = " and ".join(str(list(table)) for table in tables)
            raise ValueError(f"tables need the same columns, and at least one, but have {listed}")
        results = [fill(call, positions, [t[n] for t in tables]).forward(function) for n in names]

        def table(columns: Sequence[Any]) -> Any:
            return self.make_table(slots[0].array, dict(zip(names, columns, strict=True)))

        if isinstance(results[0], tuple):
            return tuple(map(table, zip(*results, strict=True)))
        return table(results)
