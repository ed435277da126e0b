"""A 3 x 3 convolution by Winograd's minimal filtering F(2 x 2, 3 x 3), for frozen weights.

Along one axis, two outputs of the taps `g` over the inputs `d` take four products, and not six:

    m0 = (d0 - d2) g0                        y0 = m0 + m1 + m2
    m1 = (d1 + d2) (g0 + g1 + g2) / 2        y1 = m1 - m2 + m3
    m2 = (d2 - d1) (g0 - g1 + g2) / 2
    m3 = (d3 - d1) g2

Along both, a 2 x 2 tile takes 16 and not 36. Summed over the channels, each is a matmul.
Larger tiles save more, but round worse than the direct sum does.

The differences turn an infinite input into NaNs, where the direct sum stays infinite. So this is a
speculation: a result that is not finite fails the launch, and the call is repeated without it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from gpu_vectorize._functions import op
from gpu_vectorize._ir import Value, f32, i32
from gpu_vectorize._targets.cpu.lowering.factors import Context
from gpu_vectorize._targets.cpu.lowering.matmul import lower_matmul
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.launches import Misspeculation
from gpu_vectorize._tensor.ir.nodes import Window
from gpu_vectorize._tensor.ir.sizes import ceildiv
from gpu_vectorize._tensor.ir.strides import row_major
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library import pooling

# Below these, the transforms or the larger weights cost more than the products save. Near 16
# pixels they cost a little more, but each threshold that ordinary images cross is one more plan.
_FEWEST_CHANNELS, _FEWEST_PIXELS = 128, 16
# The transformed input and output are four times as large as these, and are both stored.
_MOST_ELEMENTS = 1 << 22


def is_worthwhile(x: Tensor, weight: Tensor, windows: Sequence[Window], context: Context) -> bool:
    pixels = x.shape[0] * math.prod(each.count for each in windows)
    return (
        [(each.size, each.step, each.dilation) for each in windows] == [(3, 1, 1)] * 2
        and context.speculate
        and context.is_frozen(weight.node)
        and x.shape[1] == weight.shape[1]
        and min(weight.shape[:2]) >= _FEWEST_CHANNELS
        and _FEWEST_PIXELS <= pixels <= _MOST_ELEMENTS // sum(weight.shape[:2])
    )


def tile_windows(windows: Sequence[Window]) -> list[Window]:
    """The 4 x 4 inputs of each tile."""
    return [Window(4, 2, 1, each.before, ceildiv(each.count, 2)) for each in windows]


def convolve(patches: Tensor, weight: Tensor, context: Context) -> Tensor:
    """From (batch, channels, tiles down, tiles across, 4, 4) to (batch, rows, columns, filters)."""
    (batch, channels, down, across, _, _), filters = patches.shape, weight.shape[0]
    inputs = ops.reshape(_transformed_inputs(patches), (4, 4, batch * down * across, channels))
    products = lower_matmul(inputs, _transformed_weights(weight), context)
    tiles = _outputs(ops.reshape(products, (4, 4, batch, down, across, filters)))
    return ops.reshape(tiles, (batch, 2 * down, 2 * across, filters))


def _transformed_inputs(patches: Tensor) -> Tensor:
    """Line `n` is `d[n]` plus or minus `d[2 - n // 2]`, which is a view once `n` is two axes."""

    def terms(x: Tensor, axis: int) -> list[Tensor]:
        return [x.split_axis(axis, 2, 2), x.slice(axis, 1, 3).flip(axis).unsqueeze(axis + 1)]

    views = [y for x in terms(patches.permute((4, 5, 0, 2, 3, 1)), 0) for y in terms(x, 2)]
    row, column = (_index(axis, 4, 7).split_axis(axis, 2, 2) for axis in (0, 2))
    return ops.map(_input, row, column, *views, strides=row_major(views[0].shape), stored=(2,))


def _input(row: Value, column: Value, *d: Value) -> Value:
    upper, lower = (_sum_or_difference(column.eq(1), *pair) for pair in (d[:2], d[2:]))
    return _sum_or_difference(row.eq(1), upper, lower)


def _transformed_weights(weight: Tensor) -> Tensor:
    taps = pooling.taps(weight.transpose(0, 1), 2)
    shape = (4, 4, *taps[0].shape)
    return ops.map(_weight, _index(0, 4, 4), _index(1, 4, 4), *taps, strides=row_major(shape))


def _weight(row: Value, column: Value, *g: Value) -> Value:
    def line(n: Value, first: Value, middle: Value, last: Value) -> Value:
        inner = (_sum_or_difference(n.eq(1), first, middle) + last) * 0.5
        return n.eq(0).select(first, n.eq(3).select(last, inner))

    return line(row, *(line(column, *g[start : start + 3]) for start in (0, 3, 6)))


def _outputs(products: Tensor) -> Tensor:
    """Output `n` is `m[n]` plus or minus `m[n + 1]`, plus `m[n + 2]`."""
    spread = products.windows(0, 3).windows(1, 3).permute((2, 3, 0, 4, 1, 5, 6, 7))
    terms = pooling.taps(spread, 2)
    shape = terms[0].shape
    return ops.map(_output, _index(2, 2, 6), _index(4, 2, 6), *terms, strides=row_major(shape))


def _output(row: Value, column: Value, *m: Value) -> Value:
    def line(n: Value, first: Value, middle: Value, last: Value) -> Value:
        return _sum_or_difference(n.eq(0), first, middle) + last

    result = line(row, *(line(column, *m[start : start + 3]) for start in (0, 3, 6)))
    result.builder.check(abs(result) < math.inf, Misspeculation, "a convolution is not finite")
    return result


def _sum_or_difference(adds: Value, a: Value, b: Value) -> Value:
    return op("fma", adds.select(a.builder.const(1, f32), -1), b, a)


def _index(axis: int, size: int, ndim: int) -> Tensor:
    """The numbers below `size`, along one of `ndim` axes."""
    return ops.index_along(axis, tuple(size if each == axis else 1 for each in range(ndim)), i32)
