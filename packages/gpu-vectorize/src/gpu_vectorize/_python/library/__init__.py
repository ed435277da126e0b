"""The functions of Python, NumPy and SciPy that a kernel may call."""

from gpu_vectorize._python.library.table import (
    adopt,
    call_library,
    call_on_constants,
    find,
    referenced_argument,
)

__all__ = ["adopt", "call_library", "call_on_constants", "find", "referenced_argument"]
