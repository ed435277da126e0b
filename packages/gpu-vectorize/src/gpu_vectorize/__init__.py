"""Compile scalar Python functions to CPU SIMD and CUDA kernels with NumPy's answers."""

import importlib
from typing import TYPE_CHECKING, Any

from gpu_vectorize._forwarding import forward_old_modules as _forward_old_modules
from gpu_vectorize._pickles import _load_function as _load_function

if TYPE_CHECKING:
    from gpu_vectorize._python import CompileError
    from gpu_vectorize._targets.cpu import get_num_threads, set_num_threads
    from gpu_vectorize._vectorize.function import from_source, vectorize

__all__ = ["CompileError", "from_source", "get_num_threads", "set_num_threads", "vectorize"]

# Each is imported on first use, so that running a model does not load the Python front end.
_HOMES = {
    "CompileError": "_python",
    "from_source": "_vectorize.function",
    "get_num_threads": "_targets.cpu",
    "set_num_threads": "_targets.cpu",
    "vectorize": "_vectorize.function",
}

if not TYPE_CHECKING:  # a type checker would take any misspelt name for one of these

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_forward_old_modules()
