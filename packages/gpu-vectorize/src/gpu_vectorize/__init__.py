"""Compile scalar Python functions to CPU SIMD and CUDA kernels with NumPy's answers."""

from gpu_vectorize._call.function import from_source, vectorize
from gpu_vectorize._cpu import get_num_threads, set_num_threads
from gpu_vectorize._frontend import CompileError

__all__ = ["CompileError", "from_source", "get_num_threads", "set_num_threads", "vectorize"]
