"""Choosing who handles a call by the types of its arguments, without importing any library."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from gpu_vectorize._vectorize import arrays
from gpu_vectorize._vectorize.arrays import numpy as subclasses
from gpu_vectorize._vectorize.calls.call import Call
from gpu_vectorize._vectorize.calls.libraries import NUMPY
from gpu_vectorize._vectorize.calls.specializer import Specializer

Handler = Callable[[Callable[..., Any], Specializer, Call], Any]

# A library, its array classes, and our module whose `handle` takes them and their subclasses. The
# first row that matches wins. A container's handler unwraps it, and calls the function again.
_HANDLERS = (
    ("xarray", ("DataArray", "Dataset", "Variable"), "xarray"),
    ("pandas", ("Series", "DataFrame", "Index"), "pandas"),
    ("polars", ("Series", "DataFrame", "Expr"), "polars"),
    ("pyarrow", ("Array", "ChunkedArray", "Table", "RecordBatch"), "arrow"),
    ("dask.array", ("Array",), "dask"),
    ("torch", ("Tensor",), "torch.call"),
    ("cupy", ("ndarray",), "cupy"),
    ("numpy.ma", ("MaskedArray",), "masked"),
)
_LAZY_CLASSES = ("dask.array", "Array"), ("polars", "Expr")


class _Modules:
    """`sys.modules` as attributes, which Dynamo reads one by one.

    It reads a dictionary whole, and fails if the collector unloads a module meanwhile.
    """

    torch: Any = None  # until it is imported; a look-up that fails would slow every call

    def __init__(self) -> None:
        self.__dict__ = sys.modules


_MODULES = _Modules()


def is_under_dynamo() -> bool:
    """Whether `torch.compile` is tracing the caller. Another thread may be importing torch."""
    torch = _MODULES.torch
    return torch is not None and hasattr(torch, "compiler") and torch.compiler.is_dynamo_compiling()


def dispatch(function: Callable[..., Any], specializer: Specializer, call: Call) -> Any:
    return _handler(*map(type, call.operands))(function, specializer, call)


def is_lazy(operand: Any) -> bool:
    """Whether this only describes work, which its library will run later."""
    classes = (getattr(sys.modules.get(library), name, ()) for library, name in _LAZY_CLASSES)
    return isinstance(operand, tuple(classes))


@functools.lru_cache(256)
def _handler(*types: type) -> Handler:
    rows = [_row_of(type_) for type_ in types]
    for type_, row in zip(types, rows, strict=True):
        if row is None and subclasses.has_own_arithmetic(type_):
            raise TypeError(
                f"{type_.__name__} has arithmetic of its own, which a kernel would ignore; pass "
                "np.asarray of it"
            )
    if known := [row for row in rows if row is not None]:
        module = importlib.import_module(f"{arrays.__name__}.{_HANDLERS[min(known)][2]}")
        handle: Handler = module.handle
        return handle
    return subclasses.handle if any(map(subclasses.is_subclass, types)) else _handle_plain


def _row_of(type_: type) -> int | None:
    for row, (library, names, _) in enumerate(_HANDLERS):
        if issubclass(type_, tuple(getattr(sys.modules.get(library), name, ()) for name in names)):
            return row
    return None


def _handle_plain(function: Callable[..., Any], specializer: Specializer, call: Call) -> Any:
    return call.result(call.execute(specializer, NUMPY))
