"""Sorting and sampling on the CPU: ops that read at places which the data decides."""

from __future__ import annotations

from gpu_vectorize._internal import (
    Shape,
    ShapeError,
    Tensor,
    ir,
    ops,
    sampling,
    selection,
    strides,
)
from irloom._torch.aten.dtypes import Unsupported
from irloom._torch.aten.layouts import Arguments
from irloom._torch.aten.table import ALONE_ON_CPU, LIBRARY_IS_BEST, lowers

# By torch's numbers for them.
_MODES: tuple[sampling.Mode, ...] = "linear", "nearest", "cubic"
_PADDINGS: tuple[sampling.Padding, ...] = "zeros", "border", "reflection"


def _sorted_layout(shape: Shape, arguments: Arguments) -> Shape:
    x = arguments["self"]
    return x.strides if strides.is_dense(shape, x.strides) else strides.row_major(shape)


@lowers("sort.stable", layout=_sorted_layout, **ALONE_ON_CPU)
def _sort(x: Tensor, stable: bool | None, dim: int, descending: bool) -> list[Tensor]:
    if not stable:
        raise Unsupported("only torch knows in which order it leaves equal elements")
    line = x if x.ndim else x.unsqueeze(0)
    axis = line.axis(dim)
    results = selection.top(line, axis, line.shape[axis], greatest=descending)
    return [y if x.ndim else ops.reshape(y, ()) for y in results]


@lowers("grid_sampler grid_sampler_2d grid_sampler_3d", cpu_only=True)
def _grid_sampler(
    x: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    mode, padding = _MODES[interpolation_mode], _PADDINGS[padding_mode]
    if x.type != grid.type or x.ndim not in ((4,) if mode == "cubic" else (4, 5)):
        raise ShapeError("torch does not sample such tensors")
    if x.type not in (ir.f32, ir.f64):
        raise Unsupported(LIBRARY_IS_BEST)
    return sampling.grid_sample(
        x, grid, mode, padding, align_corners=align_corners, reflects_first=True
    )
