"""The matmul of one tile.

    multiply(out, out_stride, factors, operands, first_row, rows, first_column, columns, scratch)

`factors` has the addresses of the matrix and the panels, and then of any headers of the panels and
of the rows. It takes a panel at a time, and runs all the rows against it while it is in the cache.
It writes whole vectors, so `out` must be padded.
"""

from __future__ import annotations

import functools
import itertools
import math
from operator import mul
from typing import Any, NamedTuple

from llvmlite import ir as ll

from gpu_vectorize._targets.cpu.gemm.formats import FEW_ROWS, FLOAT32, WORD_BYTES, Format
from gpu_vectorize._targets.cpu.gemm.microkernels.blocks import write_blocks
from gpu_vectorize._targets.cpu.gemm.microkernels.dots import has_saturating_pairs
from gpu_vectorize._targets.cpu.gemm.microkernels.floats import write_decoder, write_floats
from gpu_vectorize._targets.cpu.gemm.microkernels.integers import (
    BOUNDS,
    SCHEDULE_PREFIX,
    emit_bound,
    write_exact,
)
from gpu_vectorize._targets.cpu.gemm.microkernels.microkernel import (
    PACE_LINES,
    Microkernel,
    Operands,
    RowAxis,
    Shape,
)
from gpu_vectorize._targets.cpu.gemm.operations import GemmLaunch
from gpu_vectorize._targets.cpu.native.jit import Recipe, runtime_code
from gpu_vectorize._targets.cpu.native.records import view
from gpu_vectorize._targets.cpu.native.words import NativeFunction, Word
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._tensor.ir.sizes import Ints, Size, exact_quotient, is_static

_WRITERS = {"floats": write_floats, "exact": write_exact, "blocks": write_blocks}
_ENOUGH_SUMS = 8  # to hide the latency of each, in float32


def describe(gemm: GemmLaunch) -> Operands:
    """The last axis of its K is one run."""
    form, ((*outer, run), (*strides, step)) = gemm.format, gemm.depth
    assert step == form.element_bytes or run == 1
    offsets = [sum(map(mul, place, strides)) for place in itertools.product(*map(range, outer))]
    axes = [RowAxis(*axis) for axis in zip(*gemm.rows, strict=True)][::-1]
    lines, header_bytes = run // form.per_word, 0
    if form.kind == "exact":
        header_bytes = len(BOUNDS) * (SCHEDULE_PREFIX + lines) * WORD_BYTES
    elif form.scale:
        header_bytes = (2 if form.zero is None else 1) * gemm.width * form.scale.itemsize
    return Operands(
        run_bytes=run * form.element_bytes,
        run_count=len(offsets),
        run_offsets=offsets,
        panel_bytes=len(offsets) * lines * gemm.width * WORD_BYTES,
        header_bytes=header_bytes,
        row_header_bytes=form.block and 2 * len(offsets) * run // form.block * WORD_BYTES,
        row_axis_count=len(axes),
        row_axes=axes,
        streams_rows=gemm.transposed,
    )


class Variant(NamedTuple):
    """The microkernels of one `multiply`: up to `rows`, by each of some numbers of `vectors`."""

    format: Format
    width: int
    rows: int
    vectors: Ints  # from the most

    @property
    def decodes_panels(self) -> bool:
        return self.format.kind == "floats" and self.format != FLOAT32 and self.rows > FEW_ROWS


def multiplier(gemm: GemmLaunch, rows: Size, columns: Size, cpu: Processor) -> tuple[int, Size]:
    """The address of a `multiply` for a matmul of this M and N, and the scratch that it needs.

    A last panel that is partly empty has narrower microkernels. In float32, one or two rows have
    wider ones, which take several panels at once.
    """
    form, width = gemm.format, gemm.width
    most, whole = form.register_tiles(cpu)[width], width // cpu.float_lanes
    vectors = [whole]
    if is_static(rows) and rows <= FEW_ROWS:
        most = rows
        sums = _ENOUGH_SUMS if form.bits >= 16 else _ENOUGH_SUMS // 2
        if form.kind == "floats" and rows * whole * 2 <= sums:
            vectors.insert(0, sums // rows // whole * whole)
    if exact_quotient(columns, width) is None:
        vectors += range(whole - 1, 0, -1)
    variant = Variant(form, width, most, tuple(vectors))
    decoded = math.prod(gemm.depth.shape) * width * WORD_BYTES
    return _compiled(variant, cpu), decoded if variant.decodes_panels else 0


@functools.cache
def _compiled(variant: Variant, processor: Processor) -> int:
    recipe = Recipe(f"multiply {variant!r}", functools.partial(write_multiply, variant, processor))
    return runtime_code(recipe, processor)["multiply"]


def write_multiply(variant: Variant, processor: Processor) -> ll.Module:
    module, (form, width, most, _), lanes = ll.Module(), variant, processor.float_lanes
    inner = FLOAT32 if variant.decodes_panels else form

    def written(write: Any, form: Format, rows: int, vectors: int) -> ll.Function:
        shape = Shape(rows, vectors, width, is_streaming=most <= FEW_ROWS)
        write(kernel := Microkernel(module, form, shape, processor))
        return kernel.finish()

    shapes = itertools.product(range(1, most + 1), variant.vectors)
    kernels = {shape: written(_WRITERS[form.kind], inner, *shape) for shape in shapes}
    f = NativeFunction(module, "multiply", 9)
    out, out_stride, factors, address, first_row, rows, first_column, columns, scratch = f.arguments
    operands, pointers = view(Operands, address), f.array(rows)
    has_schedules = form.kind == "exact" and has_saturating_pairs(processor)
    bounds = f.array(rows) if has_schedules else None
    with f.for_(0, rows) as each:
        pointers[each] = factors[0] + _row_offset(f, first_row + each, operands)
        if bounds is not None:
            bounds[each] = emit_bound(f, pointers[each], operands)
    has_headers = form.scale or has_schedules
    headers = factors[2] if has_headers else f.word(0)
    row_headers = factors[3] if form.block else f.word(0)

    # The rows fall into groups of nearly equal size, since a small group is bound by latency.
    groups, panel_bytes = (rows + (most - 1)) // most, operands.panel_bytes
    least, larger = rows // groups, rows % groups
    # The weights that come next are fetched at an even pace, while these are being multiplied.
    streams_rows = operands.streams_rows.ne(0)
    calls, line = groups * ((columns + (width - 1)) // width), PACE_LINES * WORD_BYTES
    panel_pace = f.word(width * line * form.bits // inner.bits) // groups
    pace = f.choose(streams_rows, rows * line // calls, panel_pace)
    next_row = pointers[rows - 1] + operands.row_axes[0].stride
    next_panel = factors[1] + (first_column // width + 1) * panel_bytes
    ahead, column = f.variable(f.choose(streams_rows, next_row, next_panel)), f.variable(0)
    with f.while_(lambda: column.now < columns):
        left, vectors = (columns - column.now + (lanes - 1)) // lanes, f.word(variant.vectors[-1])
        for option in reversed(variant.vectors[:-1]):
            vectors = f.choose(left >= option, option, vectors)
        number, row = (first_column + column.now) // width, f.variable(0)
        panel = factors[1] + number * panel_bytes
        header = headers + number * operands.run_count * operands.header_bytes
        if variant.decodes_panels:
            decode = f.address(written(write_decoder, form, 0, width // lanes))
            decode(scratch, 0, 0, panel, header, 0, address, 0, 0)
            panel = scratch
        with f.for_(0, groups) as group:
            count = least + f.choose(group < larger, 1, 0)
            corner = out + row.now * out_stride + column.now * WORD_BYTES
            row_header = row_headers + (first_row + row.now) * operands.row_header_bytes
            own = header
            if bounds is not None:
                bound = _least(f, bounds.at(row.now), count)
                own = header + bound * (operands.header_bytes // len(BOUNDS))
            given = pointers.at(row.now), panel, own, row_header, address, ahead.now, pace
            for shape, kernel in kernels.items():
                with f.builder.if_then(f.builder.and_(count.eq(shape[0]), vectors.eq(shape[1]))):
                    ahead.now = f.address(kernel)(corner, out_stride, *given)
            row.now += count
        column.now += vectors * lanes
    f.give()
    return module


def _least(f: NativeFunction, array: Word, count: Word) -> Word:
    least = f.variable(array[0])
    with f.for_(1, count) as each:
        least.now = f.least(least.now, array[each])
    return least.now


def _row_offset(f: NativeFunction, number: Word, operands: Any) -> Word:
    """The bytes to the row with this number."""
    rest, offset, last = f.variable(number), f.variable(0), operands.row_axis_count - 1
    with f.for_(0, last) as index:
        axis = operands.row_axes[index]
        offset.now += rest.now % axis.size * axis.stride
        rest.now //= axis.size
    return offset.now + rest.now * operands.row_axes[last].stride  # type: ignore[no-any-return]
