"""What the launches that begin with a product have in common.

Each tile is multiplied into a buffer that stays in the cache. The kernel's ordinary tile function
then takes that buffer as one of its operands, so any pointwise kernel can be the epilogue.

Two more operands than the layout has are positions: the tile's first row and its first column.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir as ll

from gpu_vectorize._targets.cpu.codegen.tile import MOST_LANES
from gpu_vectorize._targets.cpu.gemm.formats import WORD_BYTES
from gpu_vectorize._targets.cpu.native.grid import (
    TilePlan,
    Tiling,
    make_grid,
    odd_lines,
)
from gpu_vectorize._targets.cpu.native.jit import Recipe, runtime_code
from gpu_vectorize._targets.cpu.native.words import NativeFunction, Word
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.cpu.tiling.element_tiling import Tiler
from gpu_vectorize._tensor.ir.layout import Axis, Layout
from gpu_vectorize._tensor.ir.sizes import (
    Size,
    ceildiv,
    minimum,
    round_up,
)

BYTE_COST = 4  # of one that comes from memory
FEWEST_TILES = 16


class Buffer(NamedTuple):
    start: Size  # in the thread's scratch memory
    stride: Size


class GemmParameters(NamedTuple):
    """The parameters of a matmul's tile function."""

    epilogue: int  # the kernel's own tile function
    epilogue_operands: int
    parameter: int  # the one that takes the product
    factors: int  # how many operands follow the kernel's, before the two positions
    multiply: int
    operands: tuple[Any, ...]  # the record that `multiply` reads
    product: Buffer
    second: Buffer  # for a transposed product or attention's output, or else `multiply`'s own


def axes_of(layout: Layout, row_loops: int) -> list[Axis]:
    """The layout's axes, with the strides of the two positions."""
    batch, rows = layout.shape[: -1 - row_loops], layout.shape[-1 - row_loops : -1]
    down = [(math.prod(rows[loop + 1 :]), 0) for loop in range(row_loops)]
    pairs = zip(layout.unmerged_axes(), [*[(0, 0)] * len(batch), *down, (0, 1)], strict=True)
    return [Axis(size, strides + step) for (size, strides), step in pairs]


def buffer_stride(elements: Size, panel: int) -> Size:
    """The stride of a buffer, which holds whole panels."""
    return odd_lines(round_up(elements, panel) * WORD_BYTES)


def even_parts(size: Size, most: Size, multiple: int) -> Size:
    return minimum(size, round_up(ceildiv(size, ceildiv(size, most)), multiple))


class Epilogue:
    """The kernel that takes each tile. Its operands at the positions `buffered` are that tile.

    `factors` counts the launch's operands that follow the kernel's. The buffer has room for whole
    panels, and for some `spare` rows.
    """

    def __init__(
        self,
        tiling: Tiling,
        tiler: Tiler,
        panel: int,
        buffered: Sequence[int],
        factors: int,
        work: Size,
        spare: int = 0,
    ) -> None:
        _, rows, columns, height, width = tiling
        self._tiling, self._work = tiling, work
        self._parameter, self._factors = buffered[0], factors
        self._count = len(rows.strides) - factors - 2
        self.line = buffer_stride(width, panel)
        down, across = (list(axis.strides[: self._count]) for axis in (rows, columns))
        for operand in buffered:
            down[operand], across[operand] = self.line, WORD_BYTES
        self._strides = [*down, *across]
        axes = Axis(height, tuple(down)), Axis(columns.size, tuple(across))
        self._function = tiler.direct(*axes, work)
        self._start = round_up(width, MOST_LANES) * self._function.scratch_per_column
        self._end = self._start + (height + spare) * self.line

    def parameters(
        self, multiply: int, operands: tuple[Any, ...], second_stride: Size
    ) -> GemmParameters:
        return GemmParameters(
            epilogue=self._function.code["tile"],
            epilogue_operands=self._count,
            parameter=self._parameter,
            factors=self._factors,
            multiply=multiply,
            operands=operands,
            product=Buffer(self._start, self.line),
            second=Buffer(self._end, second_stride),
        )

    def plan(self, tile: int, parameters: tuple[Any, ...], second_bytes: Size) -> TilePlan:
        grid = make_grid(
            tile, self._tiling, self._work, row_strides=self._strides, parameters=parameters
        )
        return TilePlan(grid, self._work, self._end + second_bytes, [self._function.code])


class TileWriter:
    """What the tile functions of matmuls and of attention have in common."""

    def __init__(self, processor: Processor) -> None:
        self.f, self.processor = NativeFunction(ll.Module(), "tile", 6), processor
        self.places, self.strides, self.rows, self.columns, self.parameters, self.scratch = (
            self.f.arguments
        )

    def buffer(self, record: Any) -> tuple[Word, Word]:
        return self.scratch + record.start, record.stride

    def factors(self, gemm: Any) -> Word:
        """The address of the operands that follow the kernel's."""
        return self.places.at(gemm.epilogue_operands)

    def corner(self, gemm: Any) -> tuple[Word, Word]:
        """The tile's first row and its first column."""
        return self.factors(gemm)[gemm.factors], self.factors(gemm)[gemm.factors + 1]

    def run_epilogue(self, gemm: Any) -> Word:
        self.places[gemm.parameter], _ = self.buffer(gemm.product)
        result: Word = gemm.epilogue(
            self.places, self.strides, self.rows, self.columns, 0, self.scratch
        )
        return result


@functools.cache
def tile_function(write: Callable[[TileWriter], None], processor: Processor) -> int:
    def module() -> ll.Module:
        write(writer := TileWriter(processor))
        return writer.f.function.module

    return runtime_code(Recipe(write.__name__, module), processor)["tile"]
