"""C's math functions written over the IR, so that they inline into SIMD kernels."""

from gpu_vectorize._functions.approximations.expansion import EXPANSIONS, expand

__all__ = ["EXPANSIONS", "expand"]
