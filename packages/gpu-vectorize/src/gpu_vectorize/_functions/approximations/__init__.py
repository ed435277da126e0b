"""C's math functions written over the IR, so that they inline into SIMD kernels."""
