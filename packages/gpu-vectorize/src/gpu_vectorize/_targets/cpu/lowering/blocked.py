"""Lowering a matmul that packs its operands a block at a time, as those of gradients do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gpu_vectorize._ir import f32
from gpu_vectorize._targets.cpu.gemm.operations import BlockedLaunch
from gpu_vectorize._targets.cpu.lowering.nodes import with_factors
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.layout import CoreDims
from gpu_vectorize._tensor.ir.nodes import Element, TargetLaunch, TiledOp
from gpu_vectorize._tensor.ir.sizes import Shape, Size, ceildiv, same, typical
from gpu_vectorize._tensor.ir.strides import broadcast_shapes, merged_axes, row_major
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library.arrays import statistics

# A result of fewer tiles than this, at this size, leaves threads idle. So K is cut too.
_FEWEST_TILES, _TILE_SIDE = 8, 128
_SHORTEST_PART = 1024


@dataclass(eq=False, repr=False)
class BlockedGemm(TiledOp):
    """From (batch..., parts, K..., M) and the same with N to (batch..., parts, M, N).

    Each part sums its own share of K. The third operand numbers them. With `by_rows`, the first
    is contiguous along K, and not along M.
    """

    by_rows: bool

    def with_epilogue(self, loops: Shape, elements: Sequence[Element], own: int) -> TargetLaunch:
        loops, elements, _ = with_factors(self, loops, elements, own)
        depth, operands = slice(len(self.shape) - 2, -1), self.operands[:2]
        runs = merged_axes(operands[0].shape[depth], [x.strides[depth] for x in operands])
        runs = runs or [(0, 1)]
        left, right = (
            CoreDims(
                tuple(size for _, size in runs),
                tuple(x.strides[depth][axis] * f32.itemsize for axis, _ in runs),
            )
            for x in operands
        )
        stride = operands[0].strides[-1] * f32.itemsize if self.by_rows else None
        return TargetLaunch(
            loops, elements, BlockedLaunch(own, left, right, self.shape[-3], stride)
        )

    def may_split_rows(self, length: Size) -> bool:
        return False


def blocked_product(left: Tensor, right: Tensor, depth_axes: int) -> Tensor:
    """From (batch..., K..., M) and (batch..., K..., N) to (batch..., M, N). Batches broadcast."""
    split = left.ndim - depth_axes - 1
    batch = broadcast_shapes(left.shape[:split], right.shape[:split])
    sides = left.shape[-1], right.shape[-1]
    tiles = typical(math.prod(batch) * math.prod(ceildiv(n, _TILE_SIDE) for n in sides))
    longest = typical(math.prod(left.shape[split:-1])) // _SHORTEST_PART
    parts = max(min(ceildiv(_FEWEST_TILES, tiles), longest), 1)
    by_rows = depth_axes == 1 and same(left.strides[-2], 1) and not same(left.strides[-1], 1)
    factors = (
        ops.in_memory(left) if by_rows else ops.along_last_axis(left),
        ops.along_last_axis(right),
    )
    operands = [x.unsqueeze(split).expand((*batch, parts, *x.shape[split:])) for x in factors]
    operands.append(ops.index_along(split, (*batch, parts)))
    shape = (*batch, parts, *sides)
    sums = BlockedGemm(f32, shape, row_major(shape), tuple(operands), by_rows).whole
    return statistics.reduce("add", sums, [split]).squeeze(split)
