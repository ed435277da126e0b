"""Compile scalar Python functions to CPU SIMD and CUDA kernels with NumPy's answers."""

from gpu_vectorize._forwarding import forward_old_names as _forward_old_names
from gpu_vectorize._python import CompileError
from gpu_vectorize._targets.cpu import get_num_threads, set_num_threads
from gpu_vectorize._vectorize.function import from_source, vectorize

_forward_old_names()

__all__ = ["CompileError", "from_source", "get_num_threads", "set_num_threads", "vectorize"]
