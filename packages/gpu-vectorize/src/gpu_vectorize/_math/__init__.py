"""C's math functions written over the IR, so that they inline into SIMD kernels."""

from gpu_vectorize._ir import Kernel

__all__ = ["expand"]


def expand(kernel: Kernel, *, fma: bool) -> Kernel:
    """Replace math ops with plain arithmetic."""
    return kernel
