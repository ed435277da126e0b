"""Compile scalar Python functions to CPU SIMD and CUDA kernels with NumPy's answers."""

import importlib as _importlib
import typing as _typing

from gpu_vectorize import _forwarding, _threadpool
from gpu_vectorize._pickles import _load_function as _load_function

__all__ = ["CompileError", "from_source", "get_num_threads", "set_num_threads", "vectorize"]

# Each loads on first use: a model needs no Python front end, and a decorator no LLVM.
_HOMES = {
    "CompileError": "_python.errors",
    "from_source": "_vectorize.function",
    "get_num_threads": "_targets.cpu",
    "set_num_threads": "_targets.cpu",
    "vectorize": "_vectorize.function",
}

if _typing.TYPE_CHECKING:
    from gpu_vectorize._python.errors import CompileError
    from gpu_vectorize._targets.cpu import get_num_threads, set_num_threads
    from gpu_vectorize._vectorize.function import from_source, vectorize
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_forwarding.forward_old_modules()
_threadpool.register_with_threadpoolctl()
