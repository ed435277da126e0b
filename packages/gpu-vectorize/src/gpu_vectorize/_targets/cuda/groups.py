"""Reducing one state per thread across the threads that share a row.

Within a warp it is a butterfly: each thread exchanges its total with the one 1, 2, 4... away.

    member         0      1      2      3
    own            a      b      c      d
    distance 1     ab     ab     cd     cd
    distance 2     abcd   abcd   abcd   abcd
    earlier               a      ab     abc       which a scan needs
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from llvmlite import ir as ll

from gpu_vectorize._ir import FAST, Builder, Combiner, Op, Value, rewrite
from gpu_vectorize._targets.cuda import threads
from gpu_vectorize._targets.cuda.sharing import WARP
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._targets.llvm.reductions import combine, identity
from gpu_vectorize._targets.llvm.values import I32

Parts: TypeAlias = Sequence[ll.Value]


@functools.lru_cache(256)
def in_written_order(combiner: Combiner) -> Combiner:
    """The combiner without fastmath, under which LLVM turns a pairwise sum into a running one."""

    def rule(builder: Builder, op: Op, operands: Sequence[Value]) -> list[Value] | None:
        return [builder.op(op.opcode, *operands)] if op.attribute == FAST else None

    return replace(combiner, kernel=rewrite(combiner.kernel, rule))


def select(b: ll.IRBuilder, condition: ll.Value, first: Parts, second: Parts) -> Parts:
    return [b.select(condition, *pair) for pair in zip(first, second, strict=True)]


class State:
    """A combiner's state in one thread, in stack slots that LLVM will turn into registers."""

    def __init__(self, b: ll.IRBuilder, combiner: Combiner) -> None:
        self._b, self.combiner = b, in_written_order(combiner)
        initial = identity(combiner)
        with b.goto_entry_block():
            self._slots = [b.alloca(part.type) for part in initial]
        self.set(initial)

    def get(self) -> Parts:
        return [self._b.load(slot) for slot in self._slots]

    def set(self, parts: Parts) -> None:
        for part, slot in zip(parts, self._slots, strict=True):
            self._b.store(part, slot)

    def combine(self, first: Parts, second: Parts) -> Parts:
        return combine(self._b, self.combiner, first, second)

    def add(self, parts: Parts) -> None:
        self.set(self.combine(self.get(), parts))


class Group(NamedTuple):
    """The threads that share a row."""

    size: int
    spacing: int
    block: int

    def member(self, b: ll.IRBuilder) -> ll.Value:
        """This thread's number in its group."""
        return b.urem(b.udiv(threads.special(b, "tid"), I32(self.spacing)), I32(self.size))

    def place_in_grid(self, b: ll.IRBuilder, type_: ll.IntType) -> tuple[ll.Value, ll.Value]:
        """The number of this thread's group, and how many groups the grid has."""
        thread, block, blocks = (threads.special(b, x, type_) for x in ("tid", "ctaid", "nctaid"))
        is_spread, per_block = self.spacing > 1, type_(self.block // self.size)
        in_block = b.urem(thread, per_block) if is_spread else b.udiv(thread, type_(self.size))
        return b.add(b.mul(block, per_block), in_block), b.mul(blocks, per_block)

    def reduce(self, b: ll.IRBuilder, combiner: Combiner, own: Parts) -> tuple[Parts, Parts]:
        """The total of the members before this one, and of all. All get the same bits of that."""
        earlier, total = State(b, combiner), State(b, combiner)
        total.set(own)
        distance, reach = self.spacing, self.size * self.spacing
        while distance < min(reach, WARP):
            _across_lanes(b, earlier, total, distance)
            distance *= 2
        if distance < reach:
            _across_warps(b, earlier, total, distance, reach)
        return earlier.get(), total.get()


def _across_lanes(b: ll.IRBuilder, earlier: State, total: State, distance: int) -> None:
    """One step of a butterfly of shuffles, which joins two runs of members into one."""
    own = total.get()
    other = [threads.exchange(b, part, I32(distance)) for part in own]
    # Both partners combine in the same order, which decides the sign of a minimum's zero.
    is_first = b.icmp_unsigned("==", b.and_(threads.special(b, "tid"), I32(distance)), I32(0))
    total.set(total.combine(select(b, is_first, own, other), select(b, is_first, other, own)))
    earlier.set(select(b, is_first, earlier.get(), earlier.combine(other, earlier.get())))


def _across_warps(b: ll.IRBuilder, earlier: State, total: State, distance: int, reach: int) -> None:
    """Through shared memory, where each thread reads the totals of its group's warps in order."""
    types, thread = total.combiner.types, threads.special(b, "tid")

    def slots(owner: ll.Value) -> list[ll.Value]:
        return [
            threads.shared_slot(b, f"part{n}_{t}", reach, t, owner) for n, t in enumerate(types)
        ]

    for stored in zip(total.get(), slots(thread), types, strict=True):
        values.store(b, *stored)
    threads.barrier(b)
    total.set(identity(total.combiner))
    in_warp = earlier.get()
    for start in range(0, reach, distance):
        owner = b.add(b.urem(thread, I32(distance)), I32(start))
        is_own = b.icmp_unsigned("==", owner, thread)
        earlier.set(select(b, is_own, earlier.combine(total.get(), in_warp), earlier.get()))
        total.add([values.load(b, *pair) for pair in zip(slots(owner), types, strict=True)])
    threads.barrier(b)  # the next reduction takes the same slots
