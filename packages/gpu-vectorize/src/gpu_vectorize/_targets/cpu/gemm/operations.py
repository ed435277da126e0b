"""What a launch that multiplies matrices tells the CPU target, beyond its loops and operands."""

from __future__ import annotations

from typing import NamedTuple

from gpu_vectorize._tensor.ir.layout import CoreDims
from gpu_vectorize._tensor.ir.sizes import Size


class PackLaunch(NamedTuple):
    """Copy a float32 matrix of (K, N) into panels of (K, `width`), padded with zeros.

    There is no kernel. The operands are the matrix and the panels.
    """

    width: int


class GemmLaunch(NamedTuple):
    """A matmul over the last two loops, whose elements go to a kernel's `parameter`.

    Two more operands follow the kernel's. The first is read where it lies, and has the axes `rows`
    and `depth`, which are M and K. The second is in panels of `width` columns. If `transposed`, the
    launch has M along its columns and N down its rows. M may be spread over several `row_loops`.
    """

    parameter: int
    rows: CoreDims
    depth: CoreDims
    width: int
    transposed: bool = False
    row_loops: int = 1


class AttentionLaunch(NamedTuple):
    """Two matmuls around a kernel with rows, whose one result never leaves the cache.

    That result, times the values, is the output. The operands that follow the kernel's are the
    queries, the panels of keys, the panels of values and the output.
    """

    scores: GemmLaunch
    value_width: int
    value_size: Size
