"""What the microkernels of all formats have in common.

A microkernel holds a few rows of sums, each a few vectors wide. For each step along K it loads one
line of a panel, and multiplies it by one word of each row, broadcast from memory. So only one
operand must be packed. The other is read where it lies, through a pointer for each row, which makes
a convolution the same code: its rows are pixels, and its K is a few runs of channels.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir as ll

from gpu_vectorize._ir import Type, bf16, f16, f32, i32
from gpu_vectorize._targets.cpu.gemm.formats import WORD_BYTES, Format
from gpu_vectorize._targets.cpu.native.records import view
from gpu_vectorize._targets.cpu.native.words import (
    CACHE_LINE,
    Int,
    NativeFunction,
    Variable,
    Word,
    prefetch,
)
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._tensor.ir.sizes import Size

PACE_LINES = 4  # the `pace` of prefetching is in bytes for this many lines of a panel
_BYTES_AHEAD = 2048  # of a panel that is streamed


class RowAxis(NamedTuple):
    size: Size
    stride: Size


class Operands(NamedTuple):
    """How the operands of a matmul lie in memory. All lengths are in bytes."""

    run_bytes: Size  # in the matrix
    run_count: int
    run_offsets: Sequence[Size]
    panel_bytes: Size
    header_bytes: Size  # for one run of one panel
    row_header_bytes: Size
    row_axis_count: int
    row_axes: Sequence[RowAxis]  # from the innermost
    streams_rows: int  # whether the rows are what comes from memory, and not the panels


class Shape(NamedTuple):
    """A microkernel's sums. Its `vectors` may be more than one panel of `width` columns has.

    With `is_streaming` it has all the rows, so each weight comes from memory and is used once.
    """

    rows: int
    vectors: int
    width: int
    is_streaming: bool = False


class Run(NamedTuple):
    """Where a run starts in each row of the matrix, and in each panel and its header."""

    offset: Word
    rows: Sequence[Word]
    panels: Sequence[Word]
    headers: Sequence[Word]


class Microkernel:
    """A microkernel that is being written. It returns how far it has prefetched."""

    def __init__(self, module: ll.Module, form: Format, shape: Shape, processor: Processor) -> None:
        self.format, self.processor, self.lanes = form, processor, processor.float_lanes
        self.rows, self.vectors, self.width, self._is_streaming = shape
        self.f = f = NativeFunction(module, f"microkernel{self.rows}x{self.vectors}", 9)
        self.out, self._out_stride, self._pointers, self._panel, self._header = f.arguments[:5]
        self.row_header, address, ahead, self._pace = f.arguments[5:]
        self.b, self.operands, self._ahead = f.builder, view(Operands, address), f.variable(ahead)
        self.line_bytes = self.width * WORD_BYTES
        self.bytes_per_line = form.per_word * form.element_bytes  # of the matrix
        # For each vector, its panel and its first column there.
        self._places = [divmod(n * self.lanes, self.width) for n in range(self.vectors)]

    @contextmanager
    def runs(self) -> Iterator[Run]:
        f, operands, panels = self.f, self.operands, range(self._places[-1][0] + 1)
        count, offsets, header_bytes = (
            operands.run_count,
            operands.run_offsets,
            operands.header_bytes,
        )
        run_bytes = self.in_panel(operands.run_bytes)
        firsts = [self._panel + operands.panel_bytes * n for n in panels]
        with f.for_(0, count) as run:
            yield Run(
                offsets[run],
                [self._pointers[row] + offsets[run] for row in range(self.rows)],
                [first + run * run_bytes for first in firsts],
                [self._header + (count * n + run) * header_bytes for n in panels],
            )

    def in_panel(self, at: Word) -> Word:
        """From a distance along a row of the matrix to the same along a panel."""
        if self.line_bytes % self.bytes_per_line:
            return at // self.bytes_per_line * self.line_bytes
        return at * (self.line_bytes // self.bytes_per_line)

    def line(self, panels: Sequence[Word], number: int) -> list[ll.Value]:
        """The vectors of words of one line."""
        return self._vectors(panels, number, i32)

    def header_line(self, run: Run, number: int) -> list[ll.Value]:
        """The scales, which are line 0, or the zero points, as float32."""
        type_ = self.format.scale
        assert type_ is not None
        vectors = self._vectors(run.headers, number, type_)
        return [as_float(self.b, x, type_, self.processor) for x in vectors]

    def _vectors(self, starts: Sequence[Word], line: int, type_: Type) -> list[ll.Value]:
        b, pointers, vectors = self.b, [x.pointer for x in starts], []
        for panel, column in self._places:
            distance = values.I64((line * self.width + column) * type_.itemsize)
            address = values.offset(b, pointers[panel], distance)
            vectors.append(values.load(b, address, type_, self.lanes))
            if self._is_streaming and column * type_.itemsize % CACHE_LINE == 0:
                prefetch(self.f.address(address) + _BYTES_AHEAD)
        return vectors

    def broadcast(self, start: Word, at: Int, type_: Type) -> ll.Value:
        """One word of a row, in every lane. Quads need not be aligned."""
        address = values.offset(self.b, start.pointer, (self.f.word(0) + at).value)
        word = self.b.load(address, typ=values.register_type(type_), align=1)
        return values.splat(self.b, word, self.lanes)

    def prefetch(self, lines: int) -> None:
        """Go on fetching the next weights, for each time that so many lines are multiplied."""
        if not self._is_streaming:
            for n in range(max(1, min(lines * self.line_bytes // (2 * CACHE_LINE), 2))):
                prefetch(self._ahead.now + n * CACHE_LINE, level=2)
            self._ahead.now += self._pace * lines // PACE_LINES

    def zeros(self, type_: ll.Type, per_lane: int = 1) -> list[list[Variable]]:
        """Sums in registers."""
        zero = values.constant(ll.VectorType(type_, self.lanes * per_lane), 0)
        return [[Variable(self.f, zero) for _ in self._places] for _ in range(self.rows)]

    def results(self, type_: Type) -> list[list[InMemory]]:
        rows = (self.out + self._out_stride * row for row in range(self.rows))
        starts = range(0, self.vectors * self.lanes * WORD_BYTES, self.lanes * WORD_BYTES)
        return [[InMemory(row + start, type_, self.lanes) for start in starts] for row in rows]

    def store(self, sums: Sequence[Sequence[Variable]], type_: Type) -> None:
        for places, row in zip(self.results(type_), sums, strict=True):
            for place, total in zip(places, row, strict=True):
                place.set(total.get())

    def finish(self) -> ll.Function:
        self.f.give(self._ahead.now)
        return self.f.function


class InMemory(NamedTuple):
    """A vector that is used like a `Variable`."""

    address: Word
    type: Type
    lanes: int

    def get(self) -> ll.Value:
        return values.load(self.address.builder, self.address.pointer, self.type, self.lanes)

    def set(self, value: ll.Value) -> None:
        values.store(self.address.builder, value, self.address.pointer, self.type)


def as_float(b: ll.IRBuilder, x: ll.Value, type_: Type, processor: Processor) -> ll.Value:
    """A vector of another type as float32, exactly."""
    lanes = values.lanes_of(x)
    floats, words = (values.register_type(each, lanes) for each in (f32, i32))
    if type_.is_integer:
        return b.sitofp((b.sext if type_.kind == "int" else b.zext)(x, words), floats)
    if type_ == bf16:
        return b.bitcast(b.shl(b.zext(x, words), values.constant(words, 16)), floats)
    if type_ == f16:
        assert processor.has_f16_casts
        return b.fpext(b.bitcast(x, ll.VectorType(ll.HalfType(), lanes)), floats)
    return x
