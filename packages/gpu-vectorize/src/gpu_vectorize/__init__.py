"""Compile scalar Python functions to CPU SIMD and CUDA kernels with NumPy's answers."""
