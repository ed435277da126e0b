"""A 3 x 3 convolution and the gradient of its filters, by Winograd's minimal filtering.

Along one axis, `m` outputs of the taps `g` over the inputs `d` take `m + 2` products, not `3 m`.
Along both, with matrices that interpolate a polynomial through `m + 1` points and infinity:

    y  = A' [(G g G') * (B' d B)] A        for each tile of m x m outputs
    dg = G' [(A dy A') * (B' d B)] G       summed over the tiles

Summed over the channels or the tiles, each of the (m + 2)^2 products is a matmul. F(2, 3) takes
4/9 of the multiplications, and rounds better than the direct sum. F(4, 3) takes a quarter. At the
points below it has up to twice the direct sum's error, and at the usual 1 and 2 twice that again.

The differences turn an infinite input into NaNs, where the direct sum stays infinite. So this is a
speculation: a result that is not finite fails the launch, and the call is repeated without it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpu_vectorize._ir import f32
from gpu_vectorize._targets.cpu.gemm.operations import Matrix, PatchAxis, Patches, TransformLaunch
from gpu_vectorize._targets.cpu.lowering.blocked import blocked_product
from gpu_vectorize._targets.cpu.lowering.factors import Context, speculated
from gpu_vectorize._targets.cpu.lowering.matmul import lower_matmul
from gpu_vectorize._targets.cpu.lowering.nodes import with_factors
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.nodes import Element, TargetLaunch, TiledOp, Window
from gpu_vectorize._tensor.ir.sizes import Shape, Size, ceildiv, is_static
from gpu_vectorize._tensor.ir.strides import row_major
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library.layers.convolution import with_channels_last

_POINTS = {2: (0, 1, -1), 4: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)}
# Below these, the transforms or the larger weights cost more than the products save. F(4, 3) needs
# half the channels.
_FEWEST_CHANNELS, _FEWEST_PIXELS, _FEWEST_TILES = 128, 16, 32
# Each threshold that ordinary images cross is one more plan, so a size that varies counts as a
# usual one. Networks halve an image's side as they double its channels.
_USUAL_BATCH, _USUAL_SIDE_BY_CHANNELS = 8, 56 * 64
# The transformed operands and products are stored, and are up to four times as large as these.
_MOST_ELEMENTS, _MOST_WEIGHTS = 1 << 25, 1 << 22


def tile_side(
    x: Tensor, filters: Size, windows: Sequence[Window], context: Context, *, is_frozen: bool
) -> int | None:
    """The `m` that is best for a convolution of one group, or None if the direct sum is."""
    is_usual = [(each.size, each.step, each.dilation) for each in windows] == [(3, 1, 1)] * 2
    if not (is_usual and context.speculate and x.type == f32 and is_static(x.shape[1], filters)):
        return None
    batch = x.shape[0] if is_static(x.shape[0]) else _USUAL_BATCH
    channels, weights = min(x.shape[1], filters), x.shape[1] * filters
    usual = max(_USUAL_SIDE_BY_CHANNELS // channels, 7)
    sides = [each.count if is_static(each.count) else usual for each in windows]
    tiles = {m: batch * math.prod(ceildiv(side, m) for side in sides) for m in _POINTS}
    has_room = 36 * weights <= _MOST_WEIGHTS
    is_large = has_room and tiles[4] >= _FEWEST_TILES and min(sides) >= 7
    side = 4 if is_large else 2
    if is_frozen:
        is_enough = batch * math.prod(sides) >= _FEWEST_PIXELS
    else:  # each call transforms the weights too
        is_enough = is_large or (has_room and tiles[2] >= 2 * _FEWEST_TILES and min(sides) >= 4)
    if not is_enough or channels * side < 2 * _FEWEST_CHANNELS:
        return None
    pixels = x.shape[0] * math.prod(each.count for each in windows)
    return side if pixels <= _MOST_ELEMENTS // (x.shape[1] + filters) * side // 4 else None


def gradient_side(
    x: Tensor, filters: Size, windows: Sequence[Window], context: Context
) -> int | None:
    """The same for the filters' gradient, which transforms two images."""
    side = tile_side(x, filters, windows, context, is_frozen=False)
    return side if side and min(x.shape[1], filters) >= _FEWEST_CHANNELS else None


def convolve(
    x: Tensor, weight: Tensor, windows: Sequence[Window], side: int, context: Context
) -> Tensor:
    """As (batch, pixels, filters)."""
    matrices, shape = _matrices(side), weight.shape[:2]
    taps = weight.permute((2, 3, 1, 0))
    taps = ops.copy(taps, row_major(taps.shape))
    weights = _of_one_patch(matrices.filters, ops.reshape(taps, (3, 3, math.prod(shape))))
    weights = weights.split_axis(1, *taps.shape[2:])
    products = lower_matmul(_of_image(matrices.inputs, x, windows, side), weights, context)
    counts = [ceildiv(each.count, side) for each in windows]
    patches = products.split_axis(1, x.shape[0], *counts).split_axis(0, side + 2, side + 2)
    sizes = windows[0].count, windows[1].count
    return speculated(_to_image(matrices.outputs, patches.permute((2, 3, 4, 0, 1, 5)), sizes))


def filter_gradient(x: Tensor, gradient: Tensor, windows: Sequence[Window], side: int) -> Tensor:
    """As (3, 3, filters, channels)."""
    matrices, shape = _matrices(side), (gradient.shape[1], x.shape[1])
    unpadded = [each._replace(before=0) for each in windows]
    outputs = _of_image(_transposed(matrices.outputs), gradient, unpadded, side)
    products = blocked_product(outputs, _of_image(matrices.inputs, x, windows, side), 1)
    patch = ops.reshape(products, (side + 2, side + 2, math.prod(shape)))
    taps = speculated(_of_one_patch(_transposed(matrices.filters), patch))
    return ops.reshape(taps, (3, 3, *shape))


class _Matrices(NamedTuple):
    inputs: Matrix  # B'
    filters: Matrix  # G
    outputs: Matrix  # A'


@functools.cache
def _matrices(side: int) -> _Matrices:
    """Toom and Cook's. Each point has a row of the first two and a column of the third."""
    points = _POINTS[side]
    inputs, filters = [], []
    for point in points:
        others = [each for each in points if each != point]
        inputs.append([*np.poly(others)[::-1], 0])
        filters.append([point**n / math.prod(point - each for each in others) for n in range(3)])
    inputs.append([*np.poly(points)[::-1]])
    filters.append([0, 0, 1])
    outputs = [[*(point**n for point in points), n == side - 1] for n in range(side)]
    return _Matrices(*(tuple(tuple(map(float, x)) for x in m) for m in (inputs, filters, outputs)))


def _transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


@dataclass(eq=False, repr=False)
class Transform(TiledOp):
    """`matrix @ patch @ matrix.T` for each of the operand's patches, as (batch, rows, channels)."""

    matrix: Matrix
    patches: Patches

    def with_epilogue(self, loops: Shape, elements: Sequence[Element], own: int) -> TargetLaunch:
        loops, elements, _ = with_factors(self, loops, elements, own)
        return TargetLaunch(loops, elements, TransformLaunch(own, self.matrix, self.patches))

    def may_split_rows(self, length: Size) -> bool:
        return False


def _transform(matrix: Matrix, source: Tensor, patches: Patches, rows: Size) -> Tensor:
    shape = source.shape[0], rows, source.shape[-1]
    return Transform(f32, shape, row_major(shape), (source,), matrix, patches).whole


def _of_image(matrix: Matrix, x: Tensor, windows: Sequence[Window], side: int) -> Tensor:
    """From (batch, channels, rows, columns) to (place in a patch, patch, channels)."""
    x, size = with_channels_last(x).move_axis(1, -1), len(matrix)
    down, across = (ceildiv(each.count, side) for each in windows)
    line, axes = across * size * size, []
    for axis, count, result_step in (1, down, line), (2, across, size * size):
        stride, before = x.strides[axis] * f32.itemsize, windows[axis - 1].before
        axes.append(
            PatchAxis(count, side, before, x.shape[axis], side * stride, stride, result_step)
        )
    result = _transform(matrix, x, Patches(axes[0], axes[1], size, line), down * line)
    return ops.reshape(result, (x.shape[0] * down * across, size * size, x.shape[3])).transpose(
        0, 1
    )


def _of_one_patch(matrix: Matrix, patch: Tensor) -> Tensor:
    """From (rows, columns, channels) to (pixels, channels)."""
    patches = ops.reshape(patch, (1, 1, 1, *patch.shape))
    return _to_image(matrix, patches, (len(matrix), len(matrix))).squeeze(0)


def _to_image(matrix: Matrix, patches: Tensor, sizes: tuple[Size, Size]) -> Tensor:
    """From (batch, patches down, across, rows, columns, channels) to (batch, pixels, channels)."""
    (height, width), side, axes = sizes, len(matrix), []
    patches = ops.along_last_axis(patches)
    for axis, result_step in (1, side * width), (2, side):
        outer, inner = (patches.strides[n] * f32.itemsize for n in (axis, axis + 2))
        axes.append(PatchAxis(patches.shape[axis], 0, 0, len(matrix[0]), outer, inner, result_step))
    return _transform(matrix, patches, Patches(axes[0], axes[1], width, width), height * width)
