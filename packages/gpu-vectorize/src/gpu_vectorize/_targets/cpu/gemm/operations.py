"""What a launch that multiplies matrices tells the CPU target, beyond its loops and operands."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from gpu_vectorize._ir import Type
from gpu_vectorize._targets.cpu.gemm.formats import FLOAT32, Format
from gpu_vectorize._tensor.ir.layout import CoreDims
from gpu_vectorize._tensor.ir.nodes import Window
from gpu_vectorize._tensor.ir.sizes import Size


class PackLaunch(NamedTuple):
    """Copy a matrix of 32-bit words into panels of `width` columns, padded with zeros.

    There is no kernel. The operands are the matrix and the panels.
    """

    width: int


class ScheduleLaunch(NamedTuple):
    """Write a schedule for each run of `lines` in some panels. Those two are the operands."""

    width: int
    lines: Size


class GemmLaunch(NamedTuple):
    """A matmul over the last two loops, whose elements go to a kernel's `parameter`.

    The `factors` follow the kernel's operands. The first is read where it lies, and has the axes
    `rows` and `depth`, which are M and K. The second is in panels of `width` columns, and any
    others are headers. If `transposed`, the launch has M along its columns and N down its rows. M
    may be spread over several `row_loops`.
    """

    parameter: int
    rows: CoreDims
    depth: CoreDims
    width: int
    format: Format = FLOAT32
    factors: int = 2
    transposed: bool = False
    row_loops: int = 1


class DepthwiseLaunch(NamedTuple):
    """Like a matmul, with the pixels of the result for M and their channels for N.

    The three factors are an `image` of this `type`, the filters, and the image's zero point.
    """

    parameter: int
    type: Type
    image: CoreDims
    windows: tuple[Window, Window]


class BlockedLaunch(NamedTuple):
    """A matmul that packs its operands a block at a time. `left` and `right` are their K axes.

    `right` is contiguous along N. `left` is so along M, or along K if it has a `row_stride`.
    K is cut into `parts`, each with a result of its own. The third factor is the part's number.
    """

    parameter: int
    left: CoreDims
    right: CoreDims
    parts: int
    row_stride: Size | None


class GroupedLaunch(NamedTuple):
    """A matmul whose factors are the rows, a matrix of this `type` for each group, and the ends.

    Strides are in bytes, and both operands are contiguous along K.
    """

    parameter: int
    type: Type
    groups: Size
    depth: Size
    row_stride: Size
    group_stride: Size
    column_stride: Size


Matrix: TypeAlias = tuple[tuple[float, ...], ...]


class PatchAxis(NamedTuple):
    """Element `i` of patch `n` is number `n * step + i - before` along an axis of this `length`.

    It lies `n * patch_stride + (i - before) * stride` bytes into the source. Each patch's results
    start `result_step` rows after those of the one before.
    """

    patches: Size
    step: int
    before: Size
    length: Size
    patch_stride: Size
    stride: Size
    result_step: Size


class Patches(NamedTuple):
    """The lines of a patch's results are `result_width` rows apart, and stop at `result_end`."""

    down: PatchAxis
    across: PatchAxis
    result_width: Size
    result_end: Size


class TransformLaunch(NamedTuple):
    """Like a matmul, with channels for N. The only factor is the source of the patches."""

    parameter: int
    matrix: Matrix
    patches: Patches


class AttentionLaunch(NamedTuple):
    """Two matmuls around a kernel with rows, whose one result never leaves the cache.

    That result, times the values, is the output. The operands that follow the kernel's are the
    queries, the panels of keys, the panels of values, the output, and for each query how many keys
    its mask reaches.
    """

    scores: GemmLaunch
    value_width: int
    value_size: Size


class CachedRows(NamedTuple):
    """Keys or values as they lie in memory: each has `size` elements, and is `stride` bytes on."""

    type: Type
    size: int
    stride: Size


class DecodingLaunch(NamedTuple):
    """Attention for a few rows, over each of some `chunks` of the keys on its own.

    The kernel's results are the weights, which never leave the cache, and each row's peak and
    total. The queries, the keys, the values and the weighted sum follow. What it stores for one
    chunk is `chunk_stride` bytes before the same for the next.
    """

    keys: CachedRows
    values: CachedRows
    query_stride: Size
    chunks: int
    chunk_stride: Size
