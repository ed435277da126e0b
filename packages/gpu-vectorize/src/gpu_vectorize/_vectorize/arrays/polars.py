"""Polars columns, frames and expressions. A null stays null, and the function is not run there."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl

from gpu_vectorize._python.errors import CompileError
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
    if not any(isinstance(x, pl.Expr) for x in call.operands):
        return _POLARS.handle(function, specializer, call)
    if call.out is not None:
        raise TypeError("out= cannot be used with Polars expressions; use .alias on the result")

    # The expression runs later, and must not see what is written to an argument meanwhile.
    copies = (x.copy() if isinstance(x, np.ndarray | list) else x for x in call.values)
    call = call._replace(values=tuple(copies))
    operands, signature = (*call.values, call.where), specializer.options.signature
    excludes = [*specializer.excludes(len(call.values), call.names), False]
    inputs = {
        position: x if isinstance(x, pl.Expr) else pl.lit(pl.Series(x))
        for position, x in enumerate(operands)
        if isinstance(x, pl.Expr) or (np.ndim(x) == 1 and not excludes[position])
    }

    def evaluate(columns: Sequence[pl.Series]) -> pl.Series:
        """Several outputs become the fields of a struct."""
        try:
            result = fill(call, [*inputs], columns).forward(function)
        except (CompileError, TypeError) as error:
            # Polars first calls this on ones, to learn the dtype, and hides why that failed.
            warnings.warn(str(error), RuntimeWarning, stacklevel=1)
            raise
        if not isinstance(result, tuple):
            return _as_column(result)
        fields = {f"field_{n}": _as_column(output) for n, output in enumerate(result)}
        return pl.DataFrame(fields).to_struct()

    # Polars may cut the columns into batches only if each row of them stands alone.
    options: dict[str, Any] = {
        "is_elementwise": signature is None and not any(excludes[position] for position in inputs),
        "returns_scalar": signature is not None and not any(signature.outputs),
    }
    first, *others = inputs.values()
    if others:
        return pl.map_batches([first, *others], evaluate, **options)
    return first.map_batches(lambda column: evaluate([column]), **options)  # takes `pl.all()` too


def _as_column(output: Any) -> pl.Series:
    return output if isinstance(output, pl.Series) else pl.Series(np.atleast_1d(output))
