"""Convolutions whose groups have only a few channels, as in a ResNeXt.

One such group fills neither a vector nor a cache line. So neighbouring groups are taken as one,
whose filters are block-diagonal. The zeros cost less than the short loops did.
"""

from __future__ import annotations

from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.sizes import Size, is_static
from gpu_vectorize._tensor.ir.tensor import Tensor


def how_many(groups: int, channels: Size, filters: Size, width: int) -> int:
    """The groups to take as one of up to `width`, given all the channels and all the filters."""
    if not is_static(channels, filters):
        return 1
    most = width * groups // max(channels, filters)
    return max((n for n in range(2, most + 1) if groups % n == 0), default=1)


def block_diagonal(weight: Tensor, groups: int, count: int) -> Tensor:
    """From (filters, channels, *taps) to `count` times the channels."""
    filters, depth, *taps = weight.shape
    blocks = weight.split_axis(0, groups // count, count, filters // groups).unsqueeze(3)
    shape = (*blocks.shape[:3], count, depth, *taps)
    numbers = (ops.index_along(axis, shape) for axis in (1, 3))
    spread = ops.map(lambda w, own, other: own.eq(other).select(w, 0), blocks, *numbers)
    return ops.reshape(spread, (filters, count * depth, *taps))


def diagonal_blocks(weight: Tensor, groups: int, count: int) -> Tensor:
    """The inverse of `block_diagonal`."""
    filters, depth, *taps = weight.shape
    blocks = weight.split_axis(1, count, depth // count)
    blocks = blocks.split_axis(0, groups // count, count, filters // groups)
    return ops.reshape(blocks.diagonal(1, 3).move_axis(-1, 1), (filters, depth // count, *taps))
