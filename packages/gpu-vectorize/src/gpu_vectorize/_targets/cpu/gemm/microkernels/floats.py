"""Microkernels that multiply in float32. Each sum takes its terms in order, in any of them.

A narrower weight is decoded as it is loaded. For more than a few rows that would cost as much as
the multiplications, so a `decoder` first writes one panel as float32, which stays in the cache.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir as ll

from gpu_vectorize._ir import bf16, f16, f32
from gpu_vectorize._targets.cpu.gemm.formats import WORD_BYTES
from gpu_vectorize._targets.cpu.gemm.microkernels.dots import I16
from gpu_vectorize._targets.cpu.gemm.microkernels.microkernel import (
    InMemory,
    Microkernel,
    Run,
    as_float,
)
from gpu_vectorize._targets.cpu.native.words import Word
from gpu_vectorize._targets.llvm import values

_UNROLLED_STEPS = 4

# It is given the run, a distance along its rows, and the weights there.
_Step = Callable[[Run, Word, Sequence[ll.Value]], None]


def write_floats(k: Microkernel) -> None:
    sums = k.zeros(ll.FloatType())

    def multiply(run: Run, at: Word, weights: Sequence[ll.Value]) -> None:
        for start, row in zip(run.rows, sums, strict=True):
            element = k.broadcast(start, at, f32)
            for weight, total in zip(weights, row, strict=True):
                total.set(values.intrinsic(k.b, "fmuladd", element, weight, total.get()))

    _for_each_step(k, multiply)
    k.store(sums, f32)


def write_decoder(k: Microkernel) -> None:
    """A microkernel of no rows, whose result is its panel as float32."""
    line = k.f.variable(k.out)

    def store(run: Run, at: Word, weights: Sequence[ll.Value]) -> None:
        for number, weight in enumerate(weights):
            InMemory(line.now + number * k.lanes * WORD_BYTES, f32, k.lanes).set(weight)
        line.now += k.line_bytes

    _for_each_step(k, store)


def _for_each_step(k: Microkernel, step: _Step) -> None:
    f, form, length = k.f, k.format, k.operands.run_bytes
    unrolled = max(_UNROLLED_STEPS // form.per_word, 1)
    middle = length & -(unrolled * k.bytes_per_line)
    loops = [(0, middle, unrolled), (middle, length, 1)] if unrolled > 1 else [(0, length, 1)]
    with k.runs() as run:
        scales = k.header_line(run, 0) if form.scale else None
        zeros = k.header_line(run, 1) if form.zero is None else None
        panels = [f.variable(x) for x in run.panels]
        for start, stop, lines in loops:
            with f.for_(start, stop, lines * k.bytes_per_line) as at:
                if lines == unrolled and k.rows:
                    k.prefetch(lines)
                for line in range(lines):
                    words = k.line([x.now for x in panels], line)
                    for position in range(form.per_word):
                        weights = list(_decoded(k, words, position, scales, zeros))
                        step(run, at + (line * form.per_word + position) * WORD_BYTES, weights)
                for each in panels:
                    each.now += lines * k.line_bytes


def _decoded(
    k: Microkernel,
    words: Sequence[ll.Value],
    position: int,
    scales: Sequence[ll.Value] | None,
    zeros: Sequence[ll.Value] | None,
) -> Iterator[ll.Value]:
    for number, word in enumerate(words):
        weight = _stored(k, word, position)
        if zeros or k.format.zero:
            zero = zeros[number] if zeros else values.like(weight, float(k.format.zero or 0))
            weight = k.b.fsub(weight, zero)
        yield k.b.fmul(weight, scales[number]) if scales else weight


def _stored(k: Microkernel, word: ll.Value, position: int) -> ll.Value:
    """One of a word's weights, as a float32."""
    b, form, floats = k.b, k.format, values.register_type(f32, k.lanes)
    shift, bits = form.shift(position), form.bits
    if form.stored == f32:
        return b.bitcast(word, floats)
    if form.stored == f16:
        halves = b.bitcast(word, ll.VectorType(I16, 2 * k.lanes))
        picked = values.shuffle(b, halves, halves, range(position, 2 * k.lanes, 2))
        return as_float(b, picked, f16, k.processor)
    if form.stored == bf16:
        high = b.and_(word, values.like(word, -1 << 16)) if position else None
        return b.bitcast(high or b.shl(word, values.like(word, 16)), floats)
    if form.stored.kind == "int":
        top = b.shl(word, values.like(word, 32 - bits - shift))
        return b.sitofp(b.ashr(top, values.like(word, 32 - bits)), floats)
    low = b.lshr(word, values.like(word, shift))
    return b.sitofp(b.and_(low, values.like(word, (1 << bits) - 1)), floats)
