"""What only a GPU has: thread numbers, grid-stride loops, and reductions across threads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir as ll

from gpu_vectorize._ir import Combiner
from gpu_vectorize._targets.cuda.plan import BLOCK, WARP
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._targets.llvm.reductions import combine, identity
from gpu_vectorize._targets.llvm.values import I32, I64

GLOBAL = ll.PointerType(addrspace=1)
_SHARED = ll.PointerType(addrspace=3)


def special(b: ll.IRBuilder, name: str, type_: ll.IntType = I32) -> ll.Value:
    """`tid` or `ntid`, a thread's number and a block's size; `ctaid` or `nctaid`, the grid's."""
    return b.zext(values.call(b, f"llvm.nvvm.read.ptx.sreg.{name}.x", I32), type_)


def place_in_grid(b: ll.IRBuilder, group_bits: ll.Value) -> tuple[ll.Value, ll.Value]:
    """The number of this thread's group of `2 ** group_bits`, and how many groups the grid has."""
    thread, threads, block, blocks = (
        special(b, name, group_bits.type) for name in ("tid", "ntid", "ctaid", "nctaid")
    )
    per_block = b.lshr(threads, group_bits)
    return b.add(b.mul(block, per_block), b.lshr(thread, group_bits)), b.mul(blocks, per_block)


@contextmanager
def loop(b: ll.IRBuilder, start: ll.Value, stop: ll.Value, step: ll.Value) -> Iterator[ll.Value]:
    """`for index in range(start, stop, step)`, unsigned so that the last step cannot overflow."""
    head, body, end = map(b.append_basic_block, ("for", "for.body", "for.end"))
    source = b.block
    b.branch(head)
    b.position_at_end(head)
    index = b.phi(start.type)
    index.add_incoming(start, source)
    b.cbranch(b.icmp_unsigned("<", index, stop), body, end)
    b.position_at_end(body)
    yield index
    index.add_incoming(b.add(index, step), b.block)
    b.branch(head)
    b.position_at_end(end)


def divide(b: ll.IRBuilder, number: ll.Value, multiplier: ll.Value, shift: ll.Value) -> ll.Value:
    """Divide by the number that `plan.reciprocal` was given. A GPU has no integer divider."""
    name = "llvm.nvvm.mulhi.ui" if number.type == I32 else "llvm.nvvm.mulhi.ull"
    return b.lshr(b.add(values.call(b, name, number.type, number, multiplier), number), shift)


class State:
    """A combiner's state in one thread, in stack slots that LLVM will turn into registers."""

    def __init__(self, b: ll.IRBuilder, combiner: Combiner) -> None:
        self._b, self.combiner = b, combiner
        initial = identity(combiner)
        with b.goto_entry_block():
            self._slots = [b.alloca(part.type) for part in initial]
        self.set(initial)

    def get(self) -> list[ll.Value]:
        return [self._b.load(slot) for slot in self._slots]

    def set(self, parts: Sequence[ll.Value]) -> None:
        for part, slot in zip(parts, self._slots, strict=True):
            self._b.store(part, slot)

    def fold(self, parts: Sequence[ll.Value]) -> list[ll.Value]:
        self.set(combine(self._b, self.combiner, self.get(), parts))
        return self.get()


def reduce_group(b: ll.IRBuilder, state: State, group_bits: ll.Value) -> list[ll.Value]:
    """Fold the states of a group's threads. All of them get the same bits.

    A group is an aligned part of a warp, or else the whole block.
    """
    group_bits = b.trunc(group_bits, I32)
    warp_bits = I32(WARP.bit_length() - 1)
    _butterfly(b, state, values.intrinsic(b, "umin", group_bits, warp_bits))
    with b.if_then(b.icmp_unsigned(">", group_bits, warp_bits)):
        thread = special(b, "tid")
        lane, other_bits = b.and_(thread, I32(WARP - 1)), b.sub(group_bits, warp_bits)
        source = b.and_(lane, b.sub(b.shl(I32(1), other_bits), I32(1)))

        def of_source_warp(part: ll.Value) -> ll.Value:
            with b.if_then(b.icmp_unsigned("==", lane, I32(0))):
                b.store(part, _shared_slot(b, b.lshr(thread, warp_bits)), align=8)
            barrier(b)
            other = b.load(_shared_slot(b, source), typ=part.type, align=8)
            barrier(b)  # the next part uses the same slots
            return other

        state.set(list(map(of_source_warp, state.get())))
        _butterfly(b, state, other_bits)
    return state.get()


def barrier(b: ll.IRBuilder) -> None:
    """Wait for every thread of the block that has not exited."""
    values.call(b, "llvm.nvvm.barrier.cta.sync.aligned.all", ll.VoidType(), I32(0))


def _butterfly(b: ll.IRBuilder, state: State, steps: ll.Value) -> None:
    with loop(b, I32(0), steps, I32(1)) as step:
        distance = b.shl(I32(1), step)
        pairs = [(own, _exchange(b, own, distance)) for own in state.get()]
        # Both partners fold in the same order, which decides the sign of a minimum's zero.
        is_first = b.icmp_unsigned("==", b.and_(special(b, "tid"), distance), I32(0))
        first = [b.select(is_first, own, other) for own, other in pairs]
        second = [b.select(is_first, other, own) for own, other in pairs]
        state.set(combine(b, state.combiner, first, second))


def _exchange(b: ll.IRBuilder, value: ll.Value, distance: ll.Value) -> ll.Value:
    """The value of the thread whose number is this one's xor `distance`, 32 bits at a time."""

    def shuffle(word: ll.Value) -> ll.Value:
        everyone, last = I32(-1), I32(WARP - 1)
        return values.call(b, "llvm.nvvm.shfl.sync.bfly.i32", I32, everyone, word, distance, last)

    raw = b.bitcast(value, {ll.FloatType(): I32, ll.DoubleType(): I64}.get(value.type, value.type))
    if raw.type == I64:
        low, high = (b.zext(shuffle(b.trunc(x, I32)), I64) for x in (raw, b.lshr(raw, I64(32))))
        return b.bitcast(b.or_(low, b.shl(high, I64(32))), value.type)
    return b.bitcast(b.trunc(shuffle(b.zext(raw, I32)), raw.type), value.type)


def _shared_slot(b: ll.IRBuilder, warp: ll.Value) -> ll.Value:
    """The address in shared memory of one warp's partial result."""
    if "partials" not in b.module.globals:
        type_ = ll.ArrayType(I64, BLOCK // WARP)
        partials = ll.GlobalVariable(b.module, type_, "partials", addrspace=3)
        partials.linkage, partials.initializer, partials.align = "internal", type_(ll.Undefined), 8
        partials.type = _SHARED  # opaque, since the slots hold values of any type
    return b.gep(b.module.globals["partials"], [warp], source_etype=I64)
