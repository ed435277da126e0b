"""Microkernels that multiply 8-bit integers exactly, into sums of 32 bits.

Without an instruction for that, x86's fastest way is to add up products in 16 bits, and widen the
sums seldom. A matrix's element is at most 255, so a 16-bit sum is safe while its positive weights
add up to at most 128, and its negative ones too. That is known once the weights are packed. So each
run of a panel gets a *schedule*, which sorts its lines by how they are multiplied:

| lines                      | how                                             | relative speed |
|----------------------------|-------------------------------------------------|----------------|
| groups of 2 to 16 in a row | `pmaddubsw`, and one widening for the group     | 1.15 to 1.5    |
| single ones that are safe  | `pmaddubsw`, and a widening                     | 1              |
| safe in other pairs        | the same, after a shuffle of each quad's bytes  | 0.9            |
| the rest                   | `pmaddwd`, on bytes that are widened beforehand | 0.55           |

Integer sums are the same in any order. A schedule is a list of int32: where the entries of each
kind end, and then the entries. One is `line << 8 | kind << 5 | the number of lines`.

Activations after a ReLU seldom reach the top of their range. So a run has a schedule for each of
the `BOUNDS`, and a group of rows takes the last one that all its bytes are within.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir as ll

from gpu_vectorize._ir import i8, i32, u8
from gpu_vectorize._targets.cpu.gemm.formats import WORD_BYTES
from gpu_vectorize._targets.cpu.gemm.microkernels.dots import I16, Dots, has_saturating_pairs
from gpu_vectorize._targets.cpu.gemm.microkernels.microkernel import Microkernel, Run
from gpu_vectorize._targets.cpu.native.words import Int, NativeFunction, Variable, Word
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._targets.llvm.values import I8, I32, I64
from gpu_vectorize._tensor.ir.sizes import Ints

# The three ways to pair the bytes of a quad. Each is a kind of entry, and two more kinds follow.
_PAIRINGS = (0, 1, 2, 3), (0, 2, 1, 3), (0, 3, 1, 2)
_UNSAFE, _GROUPS = 3, 4
SCHEDULE_PREFIX = 5
_LONGEST_GROUP = 16
BOUNDS = 255, 127, 63
_SCANNED_BYTES = 32

_Sums = Sequence[Sequence[Variable]]


def write_exact(k: Microkernel) -> None:
    dots, sums = Dots(k.b, k.processor), k.zeros(I32)
    if not has_saturating_pairs(k.processor):
        with k.runs() as run, k.f.for_(0, k.operands.run_bytes, WORD_BYTES) as at:
            k.prefetch(1)
            _add_exactly(k, dots, sums, run, at)
        k.store(sums, i32)
        return

    with k.runs() as run:
        for kind, pairing in enumerate(_PAIRINGS):
            with _entries(k, run, kind) as (at, _):
                k.prefetch(1)
                for total, pairs in _pairs(k, dots, sums, run, at, 0, pairing):
                    total.set(dots.add(total.get(), dots.widened(pairs)))
        with _entries(k, run, _UNSAFE) as (at, _):
            k.prefetch(1)
            _add_exactly(k, dots, sums, run, at)
    k.store(sums, i32)

    # The registers now hold the 16-bit sums, and the whole ones are in memory.
    partial = k.zeros(I16, 2)
    with k.runs() as run, _entries(k, run, _GROUPS) as (first, lines):

        def add_two_lines(at: Word, *, begins: bool) -> None:
            k.prefetch(2)
            for line in range(2):
                for total, pairs in _pairs(k, dots, partial, run, at, line):
                    total.set(pairs if begins and not line else dots.add(total.get(), pairs))

        add_two_lines(first, begins=True)
        with k.f.for_(first + 2 * WORD_BYTES, first + lines * WORD_BYTES, 2 * WORD_BYTES) as at:
            add_two_lines(at, begins=False)
        for results, row in zip(k.results(i32), partial, strict=True):
            for result, total in zip(results, row, strict=True):
                result.set(k.b.add(result.get(), dots.widened(total.get())))


def _add_exactly(k: Microkernel, dots: Dots, sums: _Sums, run: Run, at: Word) -> None:
    for part in dots.parts:
        words = k.line([x + k.in_panel(at) for x in run.panels], 0)
        weights = [dots.part(word, part, is_first=False) for word in words]
        for start, row in zip(run.rows, sums, strict=True):
            quad = dots.part(k.broadcast(start, at, i32), part, is_first=True)
            for weight, total in zip(weights, row, strict=True):
                total.set(dots.add_products(total.get(), quad, weight))


def _pairs(
    k: Microkernel,
    dots: Dots,
    sums: _Sums,
    run: Run,
    at: Word,
    line: int,
    pairing: Ints = _PAIRINGS[0],
) -> Iterator[tuple[Variable, ll.Value]]:
    """Each sum, with its terms from one line."""

    def paired(words: ll.Value) -> ll.Value:
        quads = k.b.bitcast(words, values.register_type(i8, 4 * k.lanes))
        order = (4 * lane + byte for lane in range(k.lanes) for byte in pairing)
        return values.shuffle(k.b, quads, quads, order)

    weights = list(map(paired, k.line([x + k.in_panel(at) for x in run.panels], line)))
    for start, row in zip(run.rows, sums, strict=True):
        quad = paired(k.broadcast(start, at + line * WORD_BYTES, i32))
        for weight, total in zip(weights, row, strict=True):
            yield total, dots.pairs(quad, weight)


@contextmanager
def _entries(k: Microkernel, run: Run, kind: int) -> Iterator[tuple[Word, Word]]:
    """A loop over the entries of one kind: the distance along the rows, and the number of lines."""
    (schedule,) = run.headers
    start = _load(schedule, kind - 1) if kind else SCHEDULE_PREFIX
    with k.f.for_(start, _load(schedule, kind)) as number:
        entry = _load(schedule, number)
        yield entry // 256 * WORD_BYTES, entry & 31


def _load(array: Word, index: Int) -> Word:
    b = array.builder
    return Word(b, b.zext(values.load(b, (array + index * 4).pointer, i32), I64))


def _store(f: NativeFunction, array: Word, index: Int, number: Word) -> None:
    values.store(f.builder, f.builder.trunc(number.value, I32), (array + index * 4).pointer, i32)


def emit_bound(f: NativeFunction, row: Word, operands: Any) -> Word:
    """The number of the last bound that holds for a row. Short runs are not worth looking at."""
    b, length = f.builder, operands.run_bytes
    bytes_ = values.register_type(u8, _SCANNED_BYTES)
    bits = Variable(f, values.constant(bytes_, 0))
    runs = f.choose(length < _SCANNED_BYTES, 0, operands.run_count)
    with f.for_(0, runs) as run:
        start, last = row + operands.run_offsets[run], length - _SCANNED_BYTES
        with f.for_(0, length, _SCANNED_BYTES) as at:
            found = values.load(b, (start + f.least(at, last)).pointer, u8, _SCANNED_BYTES)
            bits.set(b.or_(bits.get(), found))
    name = f"llvm.vector.reduce.or.{values.suffix(bytes_)}"
    most = f.choose(runs > 0, Word(b, b.zext(values.call(b, name, I8, bits.get()), I64)), 255)
    return sum((f.choose(most > bound, 0, 1) for bound in BOUNDS[1:]), f.word(0))


def emit_schedules(
    f: NativeFunction, panel: Word, lines: Word, width: int, schedules: Word, scratch: Word
) -> None:
    """Those of one run. `scratch` has an int32 for each line."""
    with f.for_(0, len(BOUNDS)) as number:
        most_weight = f.word(0)
        for each, bound in enumerate(BOUNDS):
            most_weight = f.choose(number.eq(each), (2**15 - 1) // bound, most_weight)
        safe_lines = functools.partial(_safe_lines, f, width, most_weight)
        schedule = schedules + number * (lines + SCHEDULE_PREFIX) * WORD_BYTES
        _emit_schedule(f, safe_lines, panel, lines, width, schedule, scratch)


def _emit_schedule(
    f: NativeFunction,
    safe_lines: Callable[[Word, Word, Ints], Word],
    panel: Word,
    lines: Word,
    width: int,
    schedule: Word,
    scratch: Word,
) -> None:
    """Groups are as long as they can be.

    They are sorted by length, so that the processor can predict where each one's loop ends.
    """
    first, count = f.variable(0), f.variable(0)
    with f.while_(lambda: first.now < lines):
        start, most = (
            panel + first.now * (width * WORD_BYTES),
            f.least(lines - first.now, _LONGEST_GROUP),
        )
        safe = safe_lines(start, most, _PAIRINGS[0])
        kind, length = f.variable(f.choose(safe > 1, _GROUPS, 0)), f.greatest(safe & -2, 1)
        with f.builder.if_then(safe.eq(0)):
            kind.now = _UNSAFE
            for number in 2, 1:
                is_safe = safe_lines(start, f.word(1), _PAIRINGS[number]) > 0
                kind.now = f.choose(is_safe, number, kind.now)
        _store(f, scratch, count.now, first.now * 256 + kind.now * 32 + length)
        first.now += length
        count.now += 1

    end = f.variable(SCHEDULE_PREFIX)
    with f.for_(0, _GROUPS + _LONGEST_GROUP // 2) as rank:
        wanted = f.least(rank, _GROUPS)
        tag = wanted * 32 + f.choose(rank < _GROUPS, 1, (rank - (_GROUPS - 1)) * 2)
        with (
            f.for_(0, count.now) as place,
            f.builder.if_then((_load(scratch, place) & 255).eq(tag)),
        ):
            _store(f, schedule, end.now, _load(scratch, place))
            end.now += 1
        _store(f, schedule, wanted, end.now)


def _safe_lines(
    f: NativeFunction, width: int, most_weight: Word, start: Word, most: Word, pairing: Ints
) -> Word:
    """How many lines from here can share their 16-bit sums."""
    b, count, limit = f.builder, f.variable(0), f.variable(most)
    pairs = ll.VectorType(I16, 2 * width)
    positive, negative = (Variable(f, values.constant(pairs, 0)) for _ in range(2))
    with f.while_(lambda: count.now < limit.now):
        line = values.load(b, (start + count.now * (width * WORD_BYTES)).pointer, i8, 4 * width)
        for side in 0, 1:
            order = (4 * column + byte for column in range(width) for byte in pairing[side::2])
            weights = b.sext(values.shuffle(b, line, line, order), pairs)
            zeros = values.like(weights, 0)
            positive.set(b.add(positive.get(), values.intrinsic(b, "smax", weights, zeros)))
            negative.set(b.sub(negative.get(), values.intrinsic(b, "smin", weights, zeros)))
        both = values.intrinsic(b, "smax", positive.get(), negative.get())
        largest = values.call(b, f"llvm.vector.reduce.smax.{values.suffix(pairs)}", I16, both)
        is_safe = b.icmp_signed("<=", largest, b.trunc(most_weight.value, I16))
        limit.now = f.choose(is_safe, limit.now, 0)
        count.now += f.choose(is_safe, 1, 0)
    return count.now
