"""How vectorized functions are pickled.

A pickle names one function of this package, `gpu_vectorize._load_function`. The argument of that
is an inner pickle, in which our classes go by their bare names. So any module may move, if its row
in `_HOMES` follows it. The names, the fields of these classes and their constructors must stay.
"""

from __future__ import annotations

import functools
import importlib
import io
import pickle
from collections.abc import Callable
from typing import Any

_MOST_LOADED = 32

_HOMES = {
    "_ir.types": "boolean i8 i16 i32 i64 u8 u16 u32 u64 f16 bf16 f32 f64 c64 c128",
    "_python.errors": "CompileError ShapeError Place",
    "_python.functions": "Definition Function Inlined",
    "_python.numba.jitted": "Jitted Ufunc Gufunc Stencil",
    "_python.numba.signatures": "Declared Loop",
    "_python.source": "Syntax",
    "_vectorize.function": "vectorize",
    "_vectorize.ported": "PortedUfunc PortedGufunc PortOptions",
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names.split()}


def find_stored(name: str) -> Any:
    """The class or the type that pickles know by this name."""
    if name not in _MODULES:
        raise pickle.UnpicklingError(f"this pickle needs a later gpu_vectorize, which has {name}")
    return getattr(importlib.import_module(f"gpu_vectorize.{_MODULES[name]}"), name)


def reduced(cls: type, *arguments: Any) -> tuple[Callable[[bytes], Any], tuple[bytes]]:
    """What `__reduce__` gives for an object that `cls(*arguments)` makes."""
    file = io.BytesIO()
    _Pickler(file).dump((cls, arguments))
    return _load_function, (file.getvalue(),)


@functools.lru_cache(_MOST_LOADED)
def _load_function(state: bytes) -> Any:
    """A worker gets the function anew with each task, and should compile it only once."""
    cls, arguments = _Unpickler(io.BytesIO(state)).load()
    return cls(*arguments)


_load_function.__module__ = "gpu_vectorize"


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._names = {id(find_stored(name)): name for name in _MODULES}

    def persistent_id(self, obj: Any) -> str | None:
        return self._names.get(id(obj))


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, pid: Any) -> Any:
        return find_stored(pid)
