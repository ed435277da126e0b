"""Arrow arrays and tables. A null stays null, and the function is not run there."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from gpu_vectorize._vectorize.arrays.columns import Columnar


def _values(column: Any) -> Any:
    kind = column.type
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        raise TypeError(f"kernels have no Arrow type {kind}; cast it to numbers")
    if not column.null_count:
        return np.asarray(column)
    zero = pa.array(np.zeros(1, kind.to_pandas_dtype()))[0]
    return np.ma.MaskedArray(np.asarray(column.fill_null(zero)), np.asarray(column.is_null()))


def _column(like: Any, output: Any) -> Any:
    column = pa.array(output)
    return pa.chunked_array([column]) if isinstance(like, pa.ChunkedArray | pa.Table) else column


handle = Columnar(
    name="Arrow",
    columns=(pa.Array, pa.ChunkedArray),
    tables=(pa.Table, pa.RecordBatch),
    values=_values,
    split=lambda table: {name: table[name] for name in table.column_names},
    make_column=_column,
    make_table=lambda like, columns: type(like).from_pydict(columns),
).handle
