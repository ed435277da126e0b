"""Lowering the matmul of a mixture's experts."""

from __future__ import annotations

from collections.abc import Sequence

from gpu_vectorize._ir import f32
from gpu_vectorize._targets.cpu.gemm.operations import GroupedLaunch
from gpu_vectorize._targets.cpu.lowering.nodes import with_factors
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.nodes import Element, TargetLaunch, TiledOp
from gpu_vectorize._tensor.ir.sizes import Shape, Size
from gpu_vectorize._tensor.ir.strides import row_major
from gpu_vectorize._tensor.ir.tensor import Tensor


class GroupedGemm(TiledOp):
    """From (M, K), (groups, N, K) and each group's end to (M, N). All are contiguous along K."""

    def with_epilogue(self, loops: Shape, elements: Sequence[Element], own: int) -> TargetLaunch:
        loops, elements, _ = with_factors(self, loops, elements, own)
        rows, matrices, _ = self.operands
        launch = GroupedLaunch(
            parameter=own,
            type=matrices.type,
            groups=matrices.shape[0],
            depth=rows.shape[1],
            row_stride=rows.strides[0] * f32.itemsize,
            group_stride=matrices.strides[0] * matrices.type.itemsize,
            column_stride=matrices.strides[1] * matrices.type.itemsize,
        )
        return TargetLaunch(loops, elements, launch)

    def may_split_rows(self, length: Size) -> bool:
        return False


def lower_grouped(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    shape = rows.shape[0], matrices.shape[2]
    operands = tuple(map(ops.along_last_axis, (rows, matrices.transpose(1, 2), ends)))
    return GroupedGemm(f32, shape, row_major(shape), operands).whole
