"""The float32 matrix product of one tile, in registers.

    multiply(out, out_stride, broadcast, panels, words, first_row, rows, first_lane, lanes)

A microkernel holds a few rows of sums, each a panel wide. For each step along the depth it loads
one line of the panel, and multiplies it by one element of each row, broadcast from memory. So only
one operand must be packed. The other is read where it lies, through a pointer for each row, which
makes a convolution the same code: its rows are pixels, and its depth is a few runs of channels.

`multiply` takes a panel at a time, and runs all the rows against it while it is in the cache. It
writes whole panels, so `out` must be padded.
"""

from __future__ import annotations

import functools
import itertools
import math
from enum import IntEnum
from operator import mul

from llvmlite import ir as ll

from gpu_vectorize._targets.cpu.native.jit import Recipe, runtime_code
from gpu_vectorize._targets.cpu.native.words import NativeFunction, Variable, Word, prefetch
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._tensor.ir.layout import Product

FLOAT_BYTES = 4
_FLOAT = ll.FloatType()
_UNROLL = 4


class _Field(IntEnum):
    """The words that describe a product. Its row axes follow, and then the offset of each run."""

    RUN_BYTES = 0  # the depth is in runs of consecutive elements
    RUNS = 1
    PANEL_BYTES = 2
    ROW_AXES = 3  # each a size and a stride, from the innermost
    STREAMS_ROWS = 4  # whether the rows are what comes from memory, and not the panels


def describe(product: Product) -> list[int]:
    """The `words` for a product. The last axis of its depth must be contiguous."""
    (*outer, run), (*strides, step) = product.depth
    assert step == FLOAT_BYTES or run == 1
    offsets = [sum(map(mul, place, strides)) for place in itertools.product(*map(range, outer))]
    panel = math.prod(product.depth.shape) * product.width * FLOAT_BYTES
    axes = list(zip(*product.rows, strict=True))[::-1]
    head = [run * FLOAT_BYTES, len(offsets), panel, len(axes), product.transposed]
    return [*head, *itertools.chain(*axes), *offsets]


@functools.cache
def multiplier(width: int, processor: Processor) -> int:
    """The address of the `multiply` for panels of this width."""
    recipe = Recipe(f"multiply {width}", functools.partial(write_multiply, width, processor))
    return runtime_code(recipe, processor)["multiply"]


def write_multiply(width: int, processor: Processor) -> ll.Module:
    module, most = ll.Module(), processor.register_tiles[width]
    kernels = [_write_microkernel(module, n, width, processor) for n in range(1, most + 1)]
    f = NativeFunction(module, "multiply", 9)
    out, out_stride, broadcast, panels, words, first_row, rows, first_lane, lanes = f.arguments
    pointers, axes = f.array(rows), words.at(len(_Field))
    with f.for_(0, rows) as each:
        pointers[each] = broadcast + _offset(f, first_row + each, axes, words[_Field.ROW_AXES])

    # The rows fall into groups of nearly equal size, since a small group is bound by latency.
    groups, panel_bytes = (rows + (most - 1)) // most, words[_Field.PANEL_BYTES]
    panels += first_lane // width * panel_bytes
    # The weights that come next are fetched at an even pace, while these are being multiplied.
    streams_rows = words[_Field.STREAMS_ROWS].ne(0)
    calls = groups * ((lanes + (width - 1)) // width)
    line = _UNROLL * FLOAT_BYTES
    pace = f.choose(streams_rows, rows * line // calls, f.word(width * line) // groups)
    ahead = f.variable(f.choose(streams_rows, pointers[rows - 1] + axes[1], panels + panel_bytes))
    least, larger = rows // groups, rows % groups
    with f.for_(0, lanes, width) as lane:
        row, panel = f.variable(0), panels + lane // width * panel_bytes
        with f.for_(0, groups) as group:
            count = least + f.choose(group < larger, 1, 0)
            corner = out + row.now * out_stride + lane * FLOAT_BYTES
            given = corner, out_stride, pointers.at(row.now), panel, words, ahead.now, pace
            for size, kernel in enumerate(kernels, 1):
                with f.builder.if_then(count.eq(size)):
                    ahead.now = f.address(kernel)(*given)
            row.now += count
    f.give()
    return module


def _offset(f: NativeFunction, number: Word, axes: Word, count: Word) -> Word:
    """The bytes to the row with this number."""
    rest, offset = f.variable(number), f.variable(0)
    with f.for_(0, count - 1) as axis:
        offset.now += rest.now % axes[axis * 2] * axes[axis * 2 + 1]
        rest.now //= axes[axis * 2]
    return offset.now + rest.now * axes[count * 2 - 1]


def _write_microkernel(
    module: ll.Module, rows: int, width: int, processor: Processor
) -> ll.Function:
    """It returns how far it has prefetched."""
    f = NativeFunction(module, f"microkernel{rows}x{width}", 7)
    out, out_stride, pointers, first_line, words, first_ahead, pace = f.arguments
    b, lanes = f.builder, processor.float_lanes
    vector, columns = (
        ll.VectorType(_FLOAT, lanes),
        range(0, width * FLOAT_BYTES, lanes * FLOAT_BYTES),
    )
    sums = [[Variable(f, values.constant(vector, 0)) for _ in columns] for _ in range(rows)]
    line, ahead = f.variable(first_line), f.variable(first_ahead)

    def steps(starts: list[Word], at: Word, count: int) -> None:
        for step in range(count):
            base = line.now + step * width * FLOAT_BYTES
            parts = [b.load((base + n).pointer, typ=vector, align=FLOAT_BYTES) for n in columns]
            for start, row in zip(starts, sums, strict=True):
                address = values.offset(b, start.pointer, (at + step * FLOAT_BYTES).value)
                element = values.splat(b, b.load(address, typ=_FLOAT, align=FLOAT_BYTES), lanes)
                for part, total in zip(parts, row, strict=True):
                    total.set(values.intrinsic(b, "fmuladd", element, part, total.get()))
        line.now += count * width * FLOAT_BYTES

    offsets, length = words.at(words[_Field.ROW_AXES] * 2 + len(_Field)), words[_Field.RUN_BYTES]
    unrolled = length & -(_UNROLL * FLOAT_BYTES)
    with f.for_(0, words[_Field.RUNS]) as run:
        starts = [pointers[row] + offsets[run] for row in range(rows)]
        with f.for_(0, unrolled, _UNROLL * FLOAT_BYTES) as at:
            prefetch(ahead.now, level=2)
            prefetch(ahead.now + 64, level=2)
            ahead.now += pace
            steps(starts, at, _UNROLL)
        with f.for_(unrolled, length, FLOAT_BYTES) as at:
            steps(starts, at, 1)
    for number, row in enumerate(sums):
        for column, total in zip(columns, row, strict=True):
            b.store(total.get(), (out + out_stride * number + column).pointer, align=FLOAT_BYTES)
    f.give(ahead.now)
    return f.function
