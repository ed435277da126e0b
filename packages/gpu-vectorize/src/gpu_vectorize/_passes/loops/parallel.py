"""Sharing a loop among the threads, where its iterations are independent.

The loop is cut into chunks, under a new loop with the attribute PARALLEL:

    for chunk in range(chunks):
        part = 0
        for i in range(first(chunk), first(chunk + 1)): out[i] = ...; part += ...
        total += part

That is a program like any other. But a target may run each chunk, up to the end of its inner loop,
on any thread. The number of chunks follows from the work, and never from the number of threads.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from gpu_vectorize._ir import Block, Builder, Kernel, Op, Value, f64, i64
from gpu_vectorize._ir.opcodes import BRIEF, MATMUL, OPCODES, PARALLEL
from gpu_vectorize._ir.rewrite import Copier, copy_whole
from gpu_vectorize._passes.extents import Counted, counted
from gpu_vectorize._passes.loops.hoisting import parameters_of
from gpu_vectorize._passes.loops.index_checks import wrapped_index
from gpu_vectorize._passes.loops.notes import Notes
from gpu_vectorize._passes.loops.reductions import Reduction, reduction_of
from gpu_vectorize._passes.loops.typical import Lengths, Typical

MOST_CHUNKS = 256
# In units of `Op.cost`. A chunk takes some microseconds, as does waking a thread that spins.
CHUNK_WORK = 1 << 19
# A loop that typically has less is never worth the call that a chunk is.
LEAST_WORK = 1 << 14
_LONG_ARGUMENT = 4096
_ASSUMED_TRIPS = 16
_LONGEST_STEP = 64


def parallelize(kernel: Kernel, lengths: Lengths, notes: Notes) -> Kernel:
    """Cut up the outermost loops that allow it. Invariant arithmetic must have been hoisted."""
    return _Chunker(kernel, lengths, notes).kernel(kernel)


class _Serial(Exception):
    """Why a loop cannot be shared."""


class _Chunker(Copier):
    def __init__(self, kernel: Kernel, lengths: Lengths, notes: Notes) -> None:
        super().__init__(Builder(kernel.name))
        self._notes = notes
        self._typical = Typical(kernel, lengths, _LONG_ARGUMENT)
        # An argument may be a count of steps, or a window that a loop leaves out of its range.
        self._guesses = self._typical, Typical(kernel, lengths)
        self._definitions = kernel.definitions()
        self._roots, self._positions = parameters_of(kernel), kernel.arguments
        self._is_inside = False

    def op(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        if op.attribute == MATMUL:  # which has threads of its own
            return copy_whole(self, op, operands)
        form = counted(op) if op.opcode == "while" and not self._is_inside else None
        if not form or all(_typical_work(op, each) < LEAST_WORK for each in self._guesses):
            return super().op(op, operands)
        b, start = self.builder, operands[form.slot]
        stop = b.op("maximum", start, self.copies[form.bound])
        try:
            _require_bounded(op.blocks[1])
            reductions = _reductions(op, form.slot)
            conditions = self._independence(op, form, stop - start)
        except _Serial as reason:
            self._notes.add(op, f"a loop runs in order, since {reason}")
            return super().op(op, operands)

        self._notes.add(op, "a loop is shared among the threads")
        work = self._work(op, _own_values(op.blocks[1]))
        chunks = b.op("minimum", work * (1 / CHUNK_WORK), MOST_CHUNKS).cast(i64)
        chunks = b.op("maximum", b.op("minimum", chunks, stop - start), 1)
        for condition in conditions:
            chunks = condition.select(chunks, 1)
        self._is_inside = True
        results = self._in_chunks(op, form.slot, reductions, operands, stop, chunks)
        self._is_inside = False
        return results

    def _in_chunks(
        self,
        loop: Op,
        slot: int,
        reductions: dict[int, Reduction],
        firsts: Sequence[Value],
        stop: Value,
        chunks: Value,
    ) -> list[Value]:
        b, start = self.builder, firsts[slot]
        size, larger = (b.op(opcode, stop - start, chunks) for opcode in ("quot", "rem"))

        def run_chunk(*totals: Value) -> list[Value]:
            chunk = totals[slot]
            first = start + chunk * size + b.op("minimum", chunk, larger)
            end = (chunk + 1).eq(chunks).select(stop, first + size + (chunk < larger).cast(i64))
            state = [first if n == slot else reductions[n].start(x) for n, x in enumerate(firsts)]
            parts = b.while_(
                state, lambda *now: now[slot] < end, lambda *now: self.block(loop.blocks[1], now)
            )
            return [
                chunk + 1 if n == slot else reductions[n].combine(*pair)
                for n, pair in enumerate(zip(totals, parts, strict=True))
            ]

        state = [b.const(0, i64) if n == slot else x for n, x in enumerate(firsts)]
        totals = b.while_(state, lambda *now: now[slot] < chunks, run_chunk)
        b.current_block.ops[-1].attribute = PARALLEL
        return [stop if n == slot else x for n, x in enumerate(totals)]

    def _independence(self, loop: Op, form: Counted, trips: Value) -> list[Value]:
        """The conditions under which no iteration touches what another writes."""
        body = loop.blocks[1]
        own, counter = _own_values(body), body.arguments[form.slot]
        accesses: dict[Value, list[Op]] = {}
        for op in body.walk():
            if op.opcode in ("load", "store"):
                accesses.setdefault(op.operands[0], []).append(op)
        written = [x for x, ops in accesses.items() if any(op.opcode == "store" for op in ops)]
        if not own.isdisjoint(accesses):
            raise _Serial("its arrays change places")

        conditions = []
        for array in written:
            # Along some axis, all accesses must have one index, which no two iterations share.
            indices = (
                op.operands[1 : len(op.operands) - (op.opcode == "store")] for op in accesses[array]
            )
            common = (axis[0] for axis in zip(*indices, strict=True) if len(set(axis)) == 1)
            for index in common:
                wrapped, length = wrapped_index(index, self._definitions) or (index, None)
                if length not in own and (step := self._step(wrapped, counter, own)):
                    if length is not None:
                        span = (trips - 1).cast(f64) * abs(step)
                        conditions.append(span < self.copies[length].cast(f64))
                    break
            else:
                raise _Serial("an iteration may touch an element that another writes")
        for array, other in itertools.product(written, accesses):
            if array is not other and self._roots[array] & self._roots[other]:
                conditions.append(self._identity(array).ne(self._identity(other)))
        return conditions

    def _step(self, index: Value, counter: Value, own: set[Value]) -> int:
        """How far an index moves in each iteration, or 0 if that is not a small constant."""
        op = self._definitions.get(index)
        if index is counter or not op or op.opcode not in ("add", "sub", "mul"):
            return int(index is counter)
        moving, fixed = op.operands if op.operands[0] in own else op.operands[::-1]
        if fixed in own:
            return 0
        step = self._step(moving, counter, own)
        if op.opcode == "mul":
            step *= int(fixed.constant or 0)
        return step if abs(step) <= _LONGEST_STEP else 0

    def _identity(self, array: Value) -> Value:
        """The position of the parameter that an array is."""
        if array in self._positions:
            return self.builder.const(self._positions.index(array), i64)
        condition, *sides = self._definitions[array].operands
        return self.copies[condition].select(*map(self._identity, sides))

    def _work(self, op: Op, own: set[Value]) -> Value:
        """An estimate as a float. It takes the trip counts that do not depend on `own` values."""
        b, inner = self.builder, [x for block in op.usual_blocks for x in block.ops]
        work = b.const(sum(x.cost for x in inner if not x.blocks), f64)
        for nested in (x for x in inner if x.blocks):
            work += self._work(nested, own)
        if op.opcode != "while":
            return work
        form = counted(op)
        if not form or not own.isdisjoint(ends := (op.operands[form.slot], form.bound)):
            return work * (self._typical.trips(op) if form else _ASSUMED_TRIPS)
        start, stop = (self.copies[end].cast(f64) for end in ends)
        return work * b.op("maximum", stop - start, 0)


def _typical_work(op: Op, typical: Typical) -> int:
    inner = sum(_typical_work(x, typical) for block in op.usual_blocks for x in block.ops)
    return OPCODES[op.opcode].cost + (typical.trips(op) if op.opcode == "while" else 1) * inner


def _own_values(body: Block) -> set[Value]:
    """Those that a loop's body defines, at any depth."""
    own = set(body.arguments)
    for op in body.walk():
        own.update(op.results, *(block.arguments for block in op.blocks))
    return own


def _reductions(loop: Op, counter: int) -> dict[int, Reduction]:
    """By slot."""
    slots = [n for n in range(len(loop.operands)) if n != counter]
    reductions = {n: found for n in slots if (found := reduction_of(loop, n))}
    if len(reductions) < len(slots):
        raise _Serial("a value passes between its iterations, as a float sum without fastmath does")
    return reductions


def _require_bounded(body: Block) -> None:
    """An iteration that would not have begun, had an earlier one raised, must not run for ever."""
    ops = [*body.walk()]
    is_open = any(op.opcode == "while" and op.attribute != BRIEF and not counted(op) for op in ops)
    if is_open and any(op.opcode == "check" for op in ops):
        raise _Serial("it may raise, and has a `while` that may not end")
