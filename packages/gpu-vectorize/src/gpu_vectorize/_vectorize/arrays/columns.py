"""Columns with nulls, as Polars and Arrow have them. Kernels see each as a masked array."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpu_vectorize._vectorize.arrays.slots import Slot, axis_keys, fill, list_slots, map_outputs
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
        names: dict[Hashable, list[str]] = {}  # of the columns, for each core dimension along them
        arrays = [self._array(slot, names) for slot in slots]
        result = fill(call, [slot.position for slot in slots], arrays).forward(function)
        first = next((slot.array for slot in slots if not slot.excluded), None)
        table = next((slot.array for slot in tables if not slot.excluded), None)
        signature = specializer.options.signature
        output_dims = iter(signature.outputs if signature else ())

        def wrap(output: Any) -> Any:
            dims = next(output_dims, ())
            columns = names.get(axis_keys(2, dims)[-1]) if np.ndim(output) == 2 else None
            return self._wrap(table if columns else first, output, columns)

        return result if first is None else map_outputs(wrap, result)

    def _array(self, slot: Slot, names: dict[Hashable, list[str]]) -> Any:
        """A table's columns come in the order of the first table with the same core dimension."""
        if isinstance(slot.array, self.columns):
            return self.values(slot.array)
        table = self.split(slot.array)
        order = list(table)
        if not slot.excluded:
            order = names.setdefault(axis_keys(2, slot.dims)[-1], order)
        if table.keys() != set(order):
            raise ValueError(f"tables need the same columns, but have {order} and {list(table)}")
        columns = [self.values(table[name]) for name in order]
        return (np.ma if any(map(np.ma.isMaskedArray, columns)) else np).stack(columns, axis=1)

    def _wrap(self, first: Any, output: Any, names: Sequence[str] | None) -> Any:
        if not isinstance(output, np.ndarray) or not output.ndim:
            return output  # a scalar, or what another library made of its own argument
        if output.dtype.kind == "c":
            raise TypeError(f"{self.name} has no complex numbers; return the two parts")
        if names:
            columns = (self.make_column(first, column) for column in output.T)
            return self.make_table(first, dict(zip(names, columns, strict=True)))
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
