"""The float32 matmul of one tile, in registers.

    multiply(out, out_stride, matrix, panels, operands, first_row, rows, first_column, columns)

A microkernel holds a few rows of sums, each a few vectors wide. For each step along K it loads one
line of a panel, and multiplies it by one element of each row, broadcast from memory. So only one
operand must be packed. The other is read where it lies, through a pointer for each row, which makes
a convolution the same code: its rows are pixels, and its K is a few runs of channels.

`multiply` takes a panel at a time, and runs all the rows against it while it is in the cache. It
writes whole vectors, so `out` must be padded. Each sum takes its terms in order, in any
microkernel.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from operator import mul
from typing import Any, NamedTuple

from llvmlite import ir as ll

from gpu_vectorize._targets.cpu.gemm.operations import GemmLaunch
from gpu_vectorize._targets.cpu.native.jit import Recipe, runtime_code
from gpu_vectorize._targets.cpu.native.records import view
from gpu_vectorize._targets.cpu.native.words import NativeFunction, Variable, Word, prefetch
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._tensor.ir.sizes import Ints, Size, exact_quotient, is_static

FLOAT_BYTES = 4
_FLOAT = ll.FloatType()
_UNROLL = 4
_ENOUGH_SUMS = 8  # to hide the latency of each


class RowAxis(NamedTuple):
    size: Size
    stride: Size


class Operands(NamedTuple):
    """How the operands of `multiply` lie in memory. K is in runs of consecutive elements."""

    run_bytes: Size
    run_count: int
    run_offsets: Sequence[Size]
    panel_bytes: Size
    row_axis_count: int
    row_axes: Sequence[RowAxis]  # from the innermost
    streams_rows: int  # whether the rows are what comes from memory, and not the panels


def describe(gemm: GemmLaunch) -> Operands:
    """The last axis of its K must be contiguous."""
    (*outer, run), (*strides, step) = gemm.depth
    assert step == FLOAT_BYTES or run == 1
    offsets = [sum(map(mul, place, strides)) for place in itertools.product(*map(range, outer))]
    axes = [RowAxis(*axis) for axis in zip(*gemm.rows, strict=True)][::-1]
    return Operands(
        run_bytes=run * FLOAT_BYTES,
        run_count=len(offsets),
        run_offsets=offsets,
        panel_bytes=math.prod(gemm.depth.shape) * gemm.width * FLOAT_BYTES,
        row_axis_count=len(axes),
        row_axes=axes,
        streams_rows=gemm.transposed,
    )


class Shapes(NamedTuple):
    """The microkernels of one `multiply`: up to `rows`, by each of some numbers of `vectors`."""

    width: int
    rows: int
    vectors: Ints  # from the most


def multiplier(width: int, rows: Size, columns: Size, processor: Processor) -> int:
    """The address of a `multiply` for panels of this width, and a matmul of this M and N.

    A last panel that is partly empty has narrower microkernels. One or two rows have wider ones,
    which take several panels at once.
    """
    most, whole = processor.register_tiles[width], width // processor.float_lanes
    vectors = [whole]
    if is_static(rows) and rows * whole * 2 <= _ENOUGH_SUMS:
        most, vectors = rows, [_ENOUGH_SUMS // rows // whole * whole, whole]
    if exact_quotient(columns, width) is None:
        vectors += range(whole - 1, 0, -1)
    return _compiled(Shapes(width, most, tuple(vectors)), processor)


@functools.cache
def _compiled(shapes: Shapes, processor: Processor) -> int:
    recipe = Recipe(f"multiply {shapes}", functools.partial(write_multiply, shapes, processor))
    return runtime_code(recipe, processor)["multiply"]


def write_multiply(shapes: Shapes, processor: Processor) -> ll.Module:
    module, (width, most, _), lanes = ll.Module(), shapes, processor.float_lanes
    kernels = {
        (rows, vectors): _write_microkernel(module, rows, vectors, width, processor)
        for rows in range(1, most + 1)
        for vectors in shapes.vectors
    }
    f = NativeFunction(module, "multiply", 9)
    out, out_stride, matrix, panels, address, first_row, rows, first_column, columns = f.arguments
    operands, pointers = view(Operands, address), f.array(rows)
    with f.for_(0, rows) as each:
        pointers[each] = matrix + _row_offset(f, first_row + each, operands)

    # The rows fall into groups of nearly equal size, since a small group is bound by latency.
    groups, panel_bytes = (rows + (most - 1)) // most, operands.panel_bytes
    least, larger = rows // groups, rows % groups
    panels += first_column // width * panel_bytes
    # The weights that come next are fetched at an even pace, while these are being multiplied.
    streams_rows = operands.streams_rows.ne(0)
    calls = groups * ((columns + (width - 1)) // width)
    line = _UNROLL * FLOAT_BYTES
    pace = f.choose(streams_rows, rows * line // calls, f.word(width * line) // groups)
    next_row = pointers[rows - 1] + operands.row_axes[0].stride
    ahead, column = (
        f.variable(f.choose(streams_rows, next_row, panels + panel_bytes)),
        f.variable(0),
    )
    with f.while_(lambda: column.now < columns):
        left, vectors = (columns - column.now + (lanes - 1)) // lanes, f.word(shapes.vectors[-1])
        for option in reversed(shapes.vectors[:-1]):
            vectors = f.choose(left >= option, option, vectors)
        row, panel = f.variable(0), panels + column.now // width * panel_bytes
        with f.for_(0, groups) as group:
            count = least + f.choose(group < larger, 1, 0)
            corner = out + row.now * out_stride + column.now * FLOAT_BYTES
            given = corner, out_stride, pointers.at(row.now), panel, address, ahead.now, pace
            for shape, kernel in kernels.items():
                with f.builder.if_then(f.builder.and_(count.eq(shape[0]), vectors.eq(shape[1]))):
                    ahead.now = f.address(kernel)(*given)
            row.now += count
        column.now += vectors * lanes
    f.give()
    return module


def _row_offset(f: NativeFunction, number: Word, operands: Any) -> Word:
    """The bytes to the row with this number."""
    rest, offset, last = f.variable(number), f.variable(0), operands.row_axis_count - 1
    with f.for_(0, last) as index:
        axis = operands.row_axes[index]
        offset.now += rest.now % axis.size * axis.stride
        rest.now //= axis.size
    return offset.now + rest.now * operands.row_axes[last].stride  # type: ignore[no-any-return]


def _write_microkernel(
    module: ll.Module, rows: int, vectors: int, width: int, processor: Processor
) -> ll.Function:
    """It returns how far it has prefetched."""
    f = NativeFunction(module, f"microkernel{rows}x{vectors}", 7)
    out, out_stride, pointers, first_line, address, first_ahead, pace = f.arguments
    b, lanes, operands = f.builder, processor.float_lanes, view(Operands, address)
    vector, vector_bytes = ll.VectorType(_FLOAT, lanes), lanes * FLOAT_BYTES
    panel_bytes, spans_panels = operands.panel_bytes, vectors * lanes > width
    places = [divmod(n * lanes, width) for n in range(vectors)]  # a panel, and a column in it
    sums = [[Variable(f, values.constant(vector, 0)) for _ in places] for _ in range(rows)]
    lines = [f.variable(first_line + panel_bytes * n) for n in range(places[-1][0] + 1)]
    ahead = f.variable(first_ahead)

    def steps(starts: list[Word], at: Word, count: int) -> None:
        for step in range(count):
            sources = (lines[n].now + (step * width + column) * FLOAT_BYTES for n, column in places)
            parts = [b.load(x.pointer, typ=vector, align=FLOAT_BYTES) for x in sources]
            for start, row in zip(starts, sums, strict=True):
                address = values.offset(b, start.pointer, (at + step * FLOAT_BYTES).value)
                element = values.splat(b, b.load(address, typ=_FLOAT, align=FLOAT_BYTES), lanes)
                for part, total in zip(parts, row, strict=True):
                    total.set(values.intrinsic(b, "fmuladd", element, part, total.get()))
        for line in lines:
            line.now += count * width * FLOAT_BYTES

    length, offsets = operands.run_bytes, operands.run_offsets
    unrolled = length & -(_UNROLL * FLOAT_BYTES)
    with f.for_(0, operands.run_count) as run:
        starts = [pointers[row] + offsets[run] for row in range(rows)]
        with f.for_(0, unrolled, _UNROLL * FLOAT_BYTES) as at:
            if not spans_panels:  # the processor follows several plain streams by itself
                prefetch(ahead.now, level=2)
                prefetch(ahead.now + 64, level=2)
                ahead.now += pace
            steps(starts, at, _UNROLL)
        with f.for_(unrolled, length, FLOAT_BYTES) as at:
            steps(starts, at, 1)
    for number, row in enumerate(sums):
        for n, total in enumerate(row):
            target = out + out_stride * number + n * vector_bytes
            b.store(total.get(), target.pointer, align=FLOAT_BYTES)
    f.give(ahead.now)
    return f.function
