"""The loop that takes vectors across the columns of a tile.

It goes in spans of whole vectors. The last few columns are a span of their own, copied to and from
one padded vector on the stack. So the kernel's code stands once, and its loop never tests for the
edge. Spare lanes repeat the first, so they can fail or loop only where a real element does.
Where each lane has arrays of its own, the spare ones are masked instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir as ll

from gpu_vectorize._ir import IndexType, Op, Value, i64
from gpu_vectorize._targets.cpu.codegen.array_access import ArrayEmitter
from gpu_vectorize._targets.cpu.codegen.reductions import Total
from gpu_vectorize._targets.cpu.codegen.simd import SimdEmitter
from gpu_vectorize._targets.cpu.native.words import CACHE_LINE, NativeFunction, Word, prefetch
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._targets.llvm.values import I32, I64

# A span of a reduction takes this many elements into each lane, which bounds the rounding error.
_STEPS_PER_SPAN = 64


class Stream(NamedTuple):
    """A value that a sweep reads or writes, and its address in the first column.

    A position has the `step` from column to column. Scratch memory `is_padded` to whole vectors.
    `prefetch` is how many bytes ahead to fetch into the cache while this is read.
    """

    value: Value
    start: Word
    step: Word | None = None
    is_padded: bool = False
    prefetch: Word | None = None


def emit_sweep(
    f: NativeFunction,
    emitter: ArrayEmitter,
    columns: Word,
    reads: Sequence[Stream],
    body: Callable[[], None],
    writes: Sequence[Stream],
    reductions: Sequence[Op] = (),
) -> None:
    """For each vector: bind `reads`, emit `body`, store `writes` and advance `reductions`."""
    lanes, done = emitter.lanes, f.variable(0)
    totals = [Total(f, emitter, reduction) for reduction in reductions]
    arrays = {x.value: emitter.bound[x.value] for x in reads if x.value in emitter.arrays}
    reads = [x for x in reads if x.value not in arrays]
    with f.while_(lambda: done.now < columns):
        left = columns - done.now
        is_edge = left < lanes
        whole = f.least(left & -lanes, lanes * _STEPS_PER_SPAN) if totals else left & -lanes
        span = f.choose(is_edge, left, whole)
        is_real = values.first_lanes(f.builder, f.least(left, lanes).value, lanes)
        sources, targets = (
            [_Span(f, emitter, x, done.now, is_edge) for x in streams if x.step is None]
            for streams in (reads, writes)
        )
        positions = [_Positions(emitter, x, x.step, done.now, is_real) for x in reads if x.step]

        with f.builder.if_then(is_edge, likely=False):
            for source in sources:
                source.fill_pad(left)
        for total in totals:
            total.begin_span()
        with f.for_(0, span, lanes) as column:
            for source in sources:
                source.load(column)
            for position in positions:
                position.load(column)
            with emitter.own_arrays(arrays, done.now + column, is_edge, is_real):
                body()
            for target in targets:
                target.store(column)
            for total in totals:
                total.add()
        for total in totals:
            total.end_span(is_real)
        with f.builder.if_then(is_edge, likely=False):
            for target in targets:
                target.drain_pad(left)
        done.now += span
    for total in totals:
        total.finish()


class _Positions:
    """The indices or addresses of a position in one span."""

    def __init__(
        self, emitter: SimdEmitter, stream: Stream, step: Word, first: Word, is_real: ll.Value
    ) -> None:
        self._emitter, self._value, self._step = emitter, stream.value, step
        self._start = stream.start + first * step
        is_index = isinstance(stream.value.declared, IndexType)
        self._type = values.register_type(stream.value.type if is_index else i64)
        b, numbers = emitter.builder, values.integers(self._type, range(emitter.lanes))
        self._ahead = b.mul(b.select(is_real, numbers, values.like(numbers, 0)), self._splat(step))

    def load(self, column: Word) -> None:
        first = self._splat(self._start + column * self._step)
        self._emitter.bound[self._value] = self._emitter.builder.add(first, self._ahead)

    def _splat(self, word: Word) -> ll.Value:
        b = word.builder
        return values.splat(b, b.trunc(word.value, self._type), self._emitter.lanes)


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
        self._size, self._prefetch = stream.value.type.itemsize, stream.prefetch
        self._raw = ll.VectorType(ll.IntType(8 * self._size), emitter.lanes)
        self._memory = stream.start + first * self._size
        self._pad = None if stream.is_padded else f.address(f.slot(self._raw))
        self._place = f.choose(is_edge, self._pad, self._memory) if self._pad else self._memory

    def load(self, column: Word) -> None:
        address = (self._place + column * self._size).pointer
        vector = values.load(self._b, address, self._value.type, self._emitter.lanes)
        self._emitter.bound[self._value] = self._emitter.held(vector)
        if self._prefetch:
            for line in range(0, self._raw.count * self._size, CACHE_LINE):
                prefetch(self._memory + column * self._size + self._prefetch + line)

    def store(self, column: Word) -> None:
        address = (self._place + column * self._size).pointer
        values.store(self._b, self._emitter.vector(self._value), address, self._value.type)

    def fill_pad(self, count: Word) -> None:
        if not self._pad:
            return
        b, raw, memory = self._b, self._raw, self._memory.pointer
        first = values.splat(b, b.load(memory, typ=raw.element, align=1), raw.count)
        if self._emitter.processor.has_masked_moves(self._size):
            name, real = (
                f"llvm.masked.load.{values.suffix(raw)}.p0",
                values.first_lanes(b, count.value, raw.count),
            )
            b.store(values.call(b, name, raw, memory, I32(1), real, first), self._pad.pointer)
        else:
            b.store(first, self._pad.pointer)
            self._copy(self._pad, self._memory, count)

    def drain_pad(self, count: Word) -> None:
        if self._pad:
            self._copy(self._memory, self._pad, count)

    def _copy(self, target: Word, source: Word, count: Word) -> None:
        values.call(self._b, "memcpy", I64, target.value, source.value, (count * self._size).value)
