"""Emitting a kernel's ops for a vector of elements at once.

A value that is the same in every lane stays a scalar. Where lanes disagree about a branch or a
loop, all of them go through it and a mask says which ones count. A block with effects runs only
while some lane counts, so its scalar ops need no mask.

    while n > 1:                 mask = n > 1
        n = step(n)              while any(mask):
                                     n = select(mask, step(n), n); mask &= n > 1
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from llvmlite import ir as ll

from gpu_vectorize._ir import BRIEF, RARE, Block, Kernel, Op, Type, Value, boolean, f32
from gpu_vectorize._passes.narrow_checks import widened_indices
from gpu_vectorize._targets.cpu.codegen import tables
from gpu_vectorize._targets.cpu.native.interrupts import Countdown
from gpu_vectorize._targets.cpu.native.words import NativeFunction, Word
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._targets.llvm.emitter import SELDOM, Emitter
from gpu_vectorize._targets.llvm.instructions import INSTRUCTIONS
from gpu_vectorize._targets.llvm.values import I1, I32, I64, POINTER, lanes_of, like
from graph_protocol import captures

# Up to this cost, running a side of a branch is cheaper than asking whether any lane needs it.
_CHEAP_SIDE = 12
_LONG_SIDE = 24
_LOGIC = ("and", "or", "xor", "not")


def _is_brief(loop: Op) -> bool:
    inner = (op for block in loop.blocks for op in block.walk())
    return loop.attribute == BRIEF and not any(op.opcode == "while" for op in inner)


def _unpolled_cost(block: Block) -> int:
    """The cost of a block, less that of the loops in it which count their own."""
    cost = 0
    for op in block.ops:
        if op.opcode == "if":
            cost += sum(map(_unpolled_cost, op.usual_blocks))
        elif op.opcode != "while" or _is_brief(op):
            cost += op.cost
    return cost


class _Spill:
    """A vector on the stack, to be read and written in `count` parts."""

    def __init__(self, routine: NativeFunction, vector: ll.Value, count: int) -> None:
        self._builder = routine.builder
        self._part = ll.VectorType(vector.type.element, lanes_of(vector) // count)
        self.whole = routine.slot(vector.type)
        self._builder.store(vector, self.whole)

    def part(self, index: Word) -> ll.Value:
        first = self._builder.bitcast(self.whole, self._part.as_pointer())
        return self._builder.gep(first, [index.value])


class SimdEmitter(Emitter):
    """`varying` holds what differs between lanes; `lane_bits` is the width of most of it."""

    def __init__(
        self,
        routine: NativeFunction,
        kernel: Kernel,
        processor: Processor,
        varying: set[Op | Value],
        lanes: int,
        lane_bits: int,
        countdown: Countdown | None = None,
    ) -> None:
        super().__init__(routine.builder, kernel)
        self._routine, self._countdown = routine, countdown
        self._register_lanes = processor.vector_bits // lane_bits
        self.lanes = lanes
        self.processor = processor
        self._varying = varying
        # For each `scan` of the sweep at hand, a function from its operands to its results.
        self.scans: dict[Op, Callable[[Sequence[ll.Value]], list[ll.Value]]] = {}
        # With several sweeps, a cast's result may be at hand where its operand is not.
        self._unwidened = {} if kernel.has_rows else widened_indices(kernel)
        flag = I1 if processor.has_mask_registers else ll.IntType(lane_bits)
        self._mask = self._all_lanes = values.constant(ll.VectorType(flag, lanes), -1)

    def fail(self, code: int) -> None:
        self.builder.ret(I64(code))

    def math(self, op: Op, *operands: ll.Value) -> ll.Value:
        """A function that the math library leaves alone is a call of the C library per lane."""
        name = op.opcode + "f" * (op.result.type == f32)
        result = values.register_type(op.result.type)
        return self._per_lane(partial(values.call, self.builder, name, result), *operands)

    def emit_call(self, op: Op) -> Sequence[ll.Value]:
        b, lanes = self.builder, self.lanes if op in self._varying else 1
        gives = ll.LiteralStructType([values.register_type(x.type, lanes) for x in op.results])
        operands = self.operands(op)
        if lanes > 1 and self._mask is not self._all_lanes:
            # A lane that does not count must not send the subroutine down a slow path.
            operands = [b.select(self.flags(self._mask), x, like(x, 1)) for x in operands]
        results = values.call(b, f"{op.attribute.name}:{lanes}", gives, *operands)
        return [b.extract_value(results, index) for index in range(len(op.results))]

    def end_iteration(self, loop: Op) -> None:
        if self._countdown and not _is_brief(loop):
            self._countdown.spend(sum(map(_unpolled_cost, loop.blocks)) + 1)

    def op(self, op: Op) -> Sequence[ll.Value]:
        if op not in self._varying or op.opcode not in INSTRUCTIONS or op.opcode in _LOGIC:
            return super().op(op)
        result = INSTRUCTIONS[op.opcode](self.builder, op, *map(self.vector, op.operands))
        return [self.held(result)]

    def get(self, value: Value, user: Op | Value) -> ll.Value:
        return self._spread(value) if user in self._varying else self.bound[value]

    def _spread(self, value: Value) -> ll.Value:
        if value in self._varying:
            return self.bound[value]
        scalar = self.bound[value]
        if value.declared == boolean:  # and not a pointer to one
            scalar = self.builder.sext(scalar, self._mask.type.element)
        return values.splat(self.builder, scalar, self.lanes)

    def vector(self, value: Value) -> ll.Value:
        """The value in every lane, as instructions and stores take it."""
        held = self._spread(value)
        return self.flags(held) if value.type == boolean else held

    def flags(self, mask: ll.Value) -> ll.Value:
        """The i1 vector of a mask."""
        if mask.type.element == I1:
            return mask
        return self.builder.icmp_signed("<", mask, like(mask, 0))

    def held(self, vector: ll.Value) -> ll.Value:
        """The form in which a vector is kept: for bools, a mask.

        Without mask registers, LLVM packs an i1 vector into bytes for logic and between basic
        blocks. Lanes of all ones, which a comparison gives and a blend takes, cost nothing. The
        `freeze` keeps LLVM from narrowing them again.
        """
        if vector.type.element != I1 or self._mask.type.element == I1:
            return vector
        return values.freeze(self.builder, self.builder.sext(vector, self._mask.type))

    def _zero(self, value: Value) -> ll.Value:
        is_bool = value.type == boolean
        return values.constant(
            self._mask.type if is_bool else values.register_type(value.type, self.lanes), 0
        )

    def emit_if(self, op: Op) -> Sequence[ll.Value]:
        if op not in self._varying:
            return super().emit_if(op)
        then, otherwise = op.blocks
        taken = self.get(op.operands[0], op)
        results = self._side(op, otherwise, self.builder.xor(taken, like(taken, -1)), [])
        return self._side(op, then, taken, results)

    def _side(
        self, op: Op, block: Block, taken: ll.Value, others: Sequence[ll.Value]
    ) -> Sequence[ll.Value]:
        """The results of one side of a branch in the lanes that take it, and `others` elsewhere."""
        b = self.builder
        mask = b.and_(self._mask, taken)

        rare = op.attribute == RARE and block is op.blocks[0]
        if not (rare or block.effect or block.cost > _CHEAP_SIDE):
            return self._blend(op, block, mask, taken, *others)
        start, side, end = b.block, b.append_basic_block("some"), b.append_basic_block("merge")
        branch = b.cbranch(self._any(mask), side, end)
        if rare:
            branch.set_weights(SELDOM)
        b.position_at_end(side)
        arrays = (x for inner in block.walk() for x in inner.operands if x.has_core)
        is_long = rare and block.cost > _LONG_SIDE and self._varying.isdisjoint(arrays)
        run = self._blend_by_register if is_long else self._blend
        arrival = self.jump(end, run(op, block, mask, taken, *others))
        b.position_at_end(end)
        phis = self.phis(others or list(map(self._zero, op.results)), start)
        self.join(phis, *arrival)
        return phis

    def _blend(
        self, op: Op, block: Block, mask: ll.Value, taken: ll.Value, *others: ll.Value
    ) -> list[ll.Value]:
        with self._masked(mask):
            own = self.block(block, op.results)
        if not others:
            return own
        return [
            self.builder.select(self.flags(taken), *pair) for pair in zip(own, others, strict=True)
        ]

    def _blend_by_register(self, op: Op, block: Block, *vectors: ll.Value) -> list[ll.Value]:
        """`_blend` in a loop over the vector's registers: a fraction of the code to compile."""
        b, lanes = self.builder, self.lanes
        count = max(1, lanes // self._register_lanes)
        outer = {x: self._spread(x) for x in captures(block)[block] if x in self._varying}
        spills = [_Spill(self._routine, vector, count) for vector in (*outer.values(), *vectors)]
        results = spills[len(outer) + 2 :]  # after the mask and the condition
        self.lanes = lanes // count
        with self._routine.for_(0, count) as index:
            parts = [b.load(spill.part(index)) for spill in spills]
            self.bound.update(zip(outer, parts, strict=False))
            mask, *rest = parts[len(outer) :]
            with b.if_then(self._any(mask)):
                for spill, part in zip(results, self._blend(op, block, mask, *rest), strict=True):
                    b.store(part, spill.part(index))
        self.lanes = lanes
        self.bound.update(outer)
        return [b.load(spill.whole) for spill in results]

    def emit_while(self, op: Op) -> Sequence[ll.Value]:
        """Lanes that have left run on with garbage, so no blend lengthens the loop's own chain."""
        if op not in self._varying:
            return super().emit_while(op)
        b, slots = self.builder, len(op.results)
        test, body = op.blocks
        head, again, end = map(b.append_basic_block, ("while", "do", "done"))
        first = map(self.get, op.operands, test.arguments)
        entry = self.jump(head, [self._mask, *first, *map(self._zero, op.results)])

        b.position_at_end(head)
        active, *carried = phis = self.phis(*entry)
        self.bind_state(op, carried[:slots])
        pairs = zip(test.arguments, carried[slots:], strict=True)
        results = [b.select(self.flags(active), self.get(now, op), old) for now, old in pairs]
        with self._masked(active):
            active = b.and_(active, *self.block(test, [op]))
        b.cbranch(self._any(active), again, end)

        b.position_at_end(again)
        with self._masked(active):
            following = self.block(body, test.arguments)
        self.end_iteration(op)
        self.join(phis, *self.jump(head, [active, *following, *results]))
        b.position_at_end(end)
        return results

    def emit_check(self, op: Op) -> Sequence[ll.Value]:
        if op not in self._varying:
            return super().emit_check(op)
        b, holds = self.builder, self.get(op.operands[0], op)
        self.fail_if(self._any(b.and_(self._mask, b.xor(holds, like(holds, -1)))), op)
        return []

    def _index(self, index: Value) -> ll.Value:
        """An index as it was before it was widened. LLVM would widen it and narrow it again."""
        narrow = self._unwidened.get(index, index)
        is_at_hand = narrow in self._varying and lanes_of(self.bound[narrow]) == self.lanes
        return self.vector(narrow if is_at_hand else index)

    def emit_gather(self, op: Op) -> Sequence[ll.Value]:
        """A pointer is held as an integer."""
        b, (pointer, offset), type_ = self.builder, self.operands(op), op.result.type
        addresses = b.add(pointer, b.mul(offset, like(offset, type_.itemsize)))
        if op not in self._varying:
            return [self.read(b.inttoptr(addresses, POINTER), type_)]
        return [self._from_raw(self._gather(POINTER(None), addresses, type_.itemsize), type_)]

    def _gather(self, base: ll.Value, offsets: ll.Value, size: int) -> ll.Value:
        b = self.builder
        if size <= 8:
            return tables.gather(b, base, offsets, size)

        def read(offset: ll.Value) -> ll.Value:
            return b.load(values.offset(b, base, offset), typ=ll.IntType(8 * size), align=8)

        return self._per_lane(read, offsets)

    def _raw(self, type_: Type) -> ll.Type:
        return ll.VectorType(ll.IntType(type_.bits), self.lanes)

    def _from_raw(self, bits: ll.Value, type_: Type) -> ll.Value:
        raw = self.builder.bitcast(bits, values.memory_type(type_, self.lanes))
        return self.held(values.from_memory(self.builder, raw, type_))

    def emit_scan(self, op: Op) -> Sequence[ll.Value]:
        return self.scans[op](self.operands(op))

    def emit_lookup(self, op: Op) -> Sequence[ll.Value]:
        if op not in self._varying:
            return super().emit_lookup(op)
        b, index, entries, type_ = (
            self.builder,
            self._index(*op.operands),
            op.attribute,
            op.result.type,
        )
        if len(entries) <= tables.capacity(type_.itemsize, self.processor):
            width = self.processor.vector_bits // type_.bits
            count = max(width, 1 << (len(entries) - 1).bit_length())
            table = ll.Constant(values.register_type(type_, count), (list(entries) * count)[:count])
            bits = b.bitcast(table, ll.VectorType(ll.IntType(type_.bits), count))
            return [self._from_raw(tables.permute(b, bits, index, self.processor), type_)]
        index = values.resize(b, index, ll.VectorType(I32, self.lanes))
        index = values.intrinsic(b, "umin", index, like(index, len(entries) - 1))
        offsets, table = b.mul(index, like(index, type_.itemsize)), self.table_of(op)
        return [self._from_raw(tables.gather(b, table, offsets, type_.itemsize), type_)]

    def _per_lane(self, function: Callable[..., ll.Value], *operands: ll.Value) -> ll.Value:
        if lanes_of(operands[0]) == 1:
            return function(*operands)
        b = self.builder
        lanes = ([b.extract_element(x, I32(lane)) for x in operands] for lane in range(self.lanes))
        return values.gathered(b, [function(*scalars) for scalars in lanes])

    def _any(self, mask: ll.Value) -> ll.Value:
        b = self.builder
        while lanes_of(mask) * mask.type.element.width > self.processor.vector_bits:
            mask = b.or_(*values.halves(b, mask))
        bits = b.bitcast(self.flags(mask), ll.IntType(lanes_of(mask)))
        return b.icmp_unsigned("!=", bits, like(bits, 0))

    @contextmanager
    def _masked(self, mask: ll.Value) -> Iterator[None]:
        outer, self._mask = self._mask, mask
        yield
        self._mask = outer
