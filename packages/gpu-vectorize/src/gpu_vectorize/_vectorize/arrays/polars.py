"""Polars columns, frames and expressions. A null stays null, and the function is not run there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl

from gpu_vectorize._vectorize.arrays.columns import Columnar
from gpu_vectorize._vectorize.arrays.slots import fill
from gpu_vectorize._vectorize.calls.call import Call
from gpu_vectorize._vectorize.calls.specializer import Specializer


def _values(column: pl.Series) -> Any:
    dtype = column.dtype
    if isinstance(dtype, pl.Array):
        flat = _values(column.reshape((-1,))) if len(column) else column.to_numpy()
        return flat.reshape(len(column), *dtype.shape)
    if not (dtype.is_integer() or dtype.is_float() or dtype == pl.Boolean):
        raise TypeError(f"kernels have no Polars type {dtype}; cast {column.name!r} to numbers")
    if not column.has_nulls():
        return column.to_numpy()
    filled = column.fill_null(strategy="zero")
    return np.ma.MaskedArray(filled.to_numpy(), column.is_null().to_numpy())


def _column(like: Any, output: Any) -> pl.Series:
    column = pl.Series(getattr(like, "name", ""), np.ma.getdata(output))
    return column.set(pl.Series(output.mask), None) if np.ma.is_masked(output) else column


_POLARS = Columnar(
    name="Polars",
    columns=(pl.Series,),
    tables=(pl.DataFrame,),
    values=_values,
    split=lambda frame: frame.to_dict(),
    make_column=_column,
    make_table=lambda like, columns: pl.DataFrame(columns),
)


def handle(function: Callable[..., Any], specializer: Specializer, call: Call) -> Any:
    operands = (*call.values, call.where)
    positions = [n for n, x in enumerate(operands) if isinstance(x, pl.Expr | pl.Series)]
    if not any(isinstance(operands[n], pl.Expr) for n in positions):
        return _POLARS.handle(function, specializer, call)
    if call.out is not None:
        raise TypeError("out= cannot be used with Polars expressions; use .alias on the result")

    def evaluate(columns: Sequence[pl.Series]) -> pl.Series:
        """Several outputs become the fields of a struct."""
        result = fill(call, positions, columns).forward(function)
        if not isinstance(result, tuple):
            return _as_column(result)
        fields = {f"field_{n}": _as_column(output) for n, output in enumerate(result)}
        return pl.DataFrame(fields).to_struct()

    # Polars may cut the columns into batches only if each row of them stands alone.
    signature, excludes = (
        specializer.options.signature,
        specializer.excludes(len(call.values), call.names),
    )
    is_whole = (
        signature is not None
        or any(excludes[n] for n in positions if n < len(call.values))
        or any(
            np.ndim(x) for n, x in enumerate(call.values) if n not in positions and not excludes[n]
        )
    )
    options: dict[str, Any] = {
        "is_elementwise": not is_whole,
        "returns_scalar": signature is not None and not any(signature.outputs),
    }
    inputs = [pl.lit(x) if isinstance(x := operands[n], pl.Series) else x for n in positions]
    if len(inputs) == 1:  # this form also takes an expression for many columns
        return inputs[0].map_batches(lambda column: evaluate([column]), **options)
    return pl.map_batches(inputs, evaluate, **options)


def _as_column(output: Any) -> pl.Series:
    return output if isinstance(output, pl.Series) else pl.Series(np.atleast_1d(output))
