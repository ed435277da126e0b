"""The loop that takes one sweep along one row.

It goes in spans of whole vectors. The last few columns are a span of their own, copied to and from
one padded vector on the stack. So the kernel's code stands once, and its loop never tests for the
edge.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir as ll

from gpu_vectorize._ir import Op, Value, f32
from gpu_vectorize._targets.cpu.simd import SimdEmitter
from gpu_vectorize._targets.cpu.words import NativeFunction, Variable, Word
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._targets.llvm.reductions import fold, identity
from gpu_vectorize._targets.llvm.values import I32, I64

# A float32 sum moves to a float64 total after this many additions per lane.
_ADDITIONS_PER_LANE = 64


class Stream(NamedTuple):
    """A value that a sweep reads or writes, and its address in the first column."""

    value: Value
    start: Word


def emit_sweep(
    f: NativeFunction,
    emitter: SimdEmitter,
    columns: Word,
    reads: Sequence[Stream],
    body: Callable[[], None],
    writes: Sequence[Stream],
    reductions: Sequence[Op],
) -> None:
    """For each vector: bind `reads`, emit `body`, store `writes` and fold `reductions`."""
    lanes, done = emitter.lanes, f.variable(0)
    totals = [_Total(f, emitter, reduction) for reduction in reductions]
    with f.while_(lambda: done.now < columns):
        left = columns - done.now
        is_edge = left < lanes
        whole = f.least(left & -lanes, lanes * _ADDITIONS_PER_LANE) if totals else left & -lanes
        span = f.choose(is_edge, left, whole)
        sources = [_Span(f, emitter, stream, done.now, is_edge) for stream in reads]
        targets = [_Span(f, emitter, stream, done.now, is_edge) for stream in writes]

        with f.builder.if_then(is_edge, likely=False):
            for source in sources:
                source.fill_pad(left)
        counted = emitter.held(_first_lanes(f.least(left, lanes), lanes))
        for total in totals:
            total.begin_span()
        with f.for_(0, span, lanes) as column:
            for source in sources:
                source.load(column)
            body()
            for target in targets:
                target.store(column)
            for total in totals:
                total.add(counted)
        for total in totals:
            total.end_span()
        with f.builder.if_then(is_edge, likely=False):
            for target in targets:
                target.drain_pad(left)
        done.now += span
    for total in totals:
        total.finish()


def _first_lanes(count: Word, lanes: int) -> ll.Value:
    b, numbers = count.builder, ll.Constant(ll.VectorType(I32, lanes), list(range(lanes)))
    return b.icmp_signed("<", numbers, values.splat(b, b.trunc(count.value, I32), lanes))


class _Span:
    """A stream's part in one span: its own memory, or at the edge its pad."""

    def __init__(
        self,
        f: NativeFunction,
        emitter: SimdEmitter,
        stream: Stream,
        first: Word,
        is_edge: ll.Value,
    ) -> None:
        self._b, self._emitter, self._value = f.builder, emitter, stream.value
        self._size = stream.value.type.itemsize
        self._raw = ll.VectorType(ll.IntType(8 * self._size), emitter.lanes)
        self._memory = stream.start + first * self._size
        self._pad = f.address(f.slot(self._raw))
        self._place = f.choose(is_edge, self._pad, self._memory)

    def load(self, column: Word) -> None:
        address = (self._place + column * self._size).pointer
        vector = values.load(self._b, address, self._value.type, self._emitter.lanes)
        self._emitter.bound[self._value] = self._emitter.held(vector)

    def store(self, column: Word) -> None:
        address = (self._place + column * self._size).pointer
        values.store(self._b, self._emitter.vector(self._value), address, self._value.type)

    def fill_pad(self, count: Word) -> None:
        """Spare lanes repeat the first, so they can fail or loop only where a real element does."""
        b, raw, memory = self._b, self._raw, self._memory.pointer
        first = values.splat(b, b.load(memory, typ=raw.element, align=1), raw.count)
        if self._emitter.processor.has_masked_moves(self._size):
            name, real = f"llvm.masked.load.{values.suffix(raw)}.p0", _first_lanes(count, raw.count)
            b.store(values.call(b, name, raw, memory, I32(1), real, first), self._pad.pointer)
        else:
            b.store(first, self._pad.pointer)
            self._copy(self._pad, self._memory, count)

    def drain_pad(self, count: Word) -> None:
        self._copy(self._memory, self._pad, count)

    def _copy(self, target: Word, source: Word, count: Word) -> None:
        values.call(self._b, "memcpy", I64, target.value, source.value, (count * self._size).value)


class _Total:
    """A reduction under way: a vector of partial results for the span, and a scalar for the row."""

    def __init__(self, f: NativeFunction, emitter: SimdEmitter, reduction: Op) -> None:
        self._b, self._emitter, self._reduction = f.builder, emitter, reduction
        self._type = values.register_type(reduction.result.type)
        self._empty = values.constant(ll.VectorType(self._type, emitter.lanes), identity(reduction))
        self._span = Variable(f, self._empty)
        self._widened = reduction.attribute == "add" and reduction.result.type == f32
        row_type = ll.DoubleType() if self._widened else self._type
        self._row = Variable(f, values.constant(row_type, identity(reduction)))

    def begin_span(self) -> None:
        self._span.set(self._empty)

    def add(self, counted: ll.Value) -> None:
        vector = self._emitter.vector(self._reduction.operands[0])
        if self._reduction.attribute == "add":  # a repeated lane cannot change an extreme
            vector = self._b.select(self._emitter.flags(counted), vector, self._empty)
        self._span.set(fold(self._b, self._reduction, self._span.get(), vector))

    def end_span(self) -> None:
        b, vector = self._b, self._span.get()
        while values.lanes_of(vector) > 1:
            vector = fold(b, self._reduction, *values.halves(b, vector))
        scalar = b.extract_element(vector, I32(0))
        if self._widened:
            scalar = b.fpext(scalar, ll.DoubleType())
        self._row.set(fold(b, self._reduction, self._row.get(), scalar))

    def finish(self) -> None:
        self._emitter.bound[self._reduction.result] = self._b.fptrunc(self._row.get(), self._type)
