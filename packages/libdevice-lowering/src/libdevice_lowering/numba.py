"""All of libdevice for `numba.cuda` kernels, named without the `__nv_`: `sincosf(x)`.

This module needs the `numba` extra, and works with numba's built-in CUDA target and numba-cuda.
"""

from libdevice_lowering._intrinsics import intrinsics as _intrinsics

globals().update(_intrinsics)
__all__ = list(_intrinsics)
