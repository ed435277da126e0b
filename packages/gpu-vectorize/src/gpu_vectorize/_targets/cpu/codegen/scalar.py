"""The tile function for large rows that run one at a time. LLVM vectorizes its inner loops.

Its kernel has been through `optimize_loops`. After the arrays' shapes and strides, `cores` has the
pool's function and the most threads to use, for the loops that are PARALLEL.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from llvmlite import ir as ll

from gpu_vectorize._ir import Block, Failure, Kernel, Op, Value
from gpu_vectorize._ir.opcodes import ANY_ORDER, FAST, LIKE_FLOAT32, MATMUL, PARALLEL, STRIP
from gpu_vectorize._passes.extents import counted, stop_flags
from gpu_vectorize._passes.loops.hoisting import is_index_arithmetic, parameters_of
from gpu_vectorize._passes.loops.matmuls import matmul_of
from gpu_vectorize._passes.loops.parallel import CHUNK_WORK, MOST_CHUNKS
from gpu_vectorize._targets.cpu.codegen.products import Product, matmul_symbol
from gpu_vectorize._targets.cpu.codegen.simd import SimdEmitter
from gpu_vectorize._targets.cpu.codegen.tile import Scalar, TileModule
from gpu_vectorize._targets.cpu.native.chunks import RUN_CHUNKS
from gpu_vectorize._targets.cpu.native.interrupts import Countdown
from gpu_vectorize._targets.cpu.native.jit import want_loop_passes
from gpu_vectorize._targets.cpu.native.words import Int, NativeFunction, Variable, Word
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._targets.llvm.emitter import ArrayRef
from gpu_vectorize._targets.llvm.instructions import INSTRUCTIONS
from gpu_vectorize._targets.llvm.values import I1, I8, I32, I64
from graph_protocol import captures

_SHORT_BODY, _UNROLLED = 64, 4


def scalar_tile(
    kernel: Kernel, failures: Sequence[Failure], scalar: Scalar, processor: Processor
) -> TileModule:
    f = NativeFunction(ll.Module(), "tile", 6)
    want_loop_passes(f.function.module)
    addresses, strides, rows, _, cores, scratch = f.arguments
    words = (cores[n] for n in itertools.count())
    arrays = [x for x in kernel.arguments if x.has_core]
    layouts = {}
    for array, known in zip(arrays, scalar.strides, strict=True):
        shape = [next(words).value for _ in known]
        steps = [next(words).value for _ in known]
        layouts[array] = (
            shape,
            [x if n is None else I64(n) for x, n in zip(steps, known, strict=True)],
        )

    shared = _Shared(f.function.module, kernel, failures, processor)
    emitter = ScalarEmitter(f, shared, scratch, (next(words), next(words)))
    firsts = [(addresses[i], strides[i]) for i in range(len(kernel.operands))]
    with f.for_(0, rows) as row:
        places = [(first + row * stride).pointer for first, stride in firsts]
        for x, place in zip(kernel.arguments, places, strict=False):
            if x.has_core:
                emitter.bound[x] = ArrayRef(place, *layouts[x])
            elif x.is_position:
                emitter.bound[x] = f.builder.ptrtoint(place, values.register_type(x.type))
            else:
                emitter.bound[x] = values.load(f.builder, place, x.type)
        emitter.ops(kernel.ops)
        for x, place in zip(kernel.results, places[len(kernel.arguments) :], strict=True):
            values.store(f.builder, emitter.bound[x], place, x.type)
    f.give()
    return TileModule(f.function.module, 0, 0, 1)


class _Shared:
    """What the functions of one module have in common."""

    def __init__(
        self, module: ll.Module, kernel: Kernel, failures: Sequence[Failure], processor: Processor
    ) -> None:
        self.kernel, self.processor, self.captures = kernel, processor, captures(kernel)
        self.codes = {failure: code for code, failure in enumerate(failures, 1)}
        self.kept_branches = {op.blocks[0] for op in _mixed_branches(kernel)}
        # No array that a kernel writes overlaps another. LLVM learns that from a scope for each.
        domain = module.add_metadata(["arrays"])
        roots = parameters_of(kernel)
        scopes = {
            x: module.add_metadata([f"array {n}", domain])
            for n, x in enumerate(kernel.arguments)
            if x.has_core
        }
        self.aliasing = {
            array: {
                "alias.scope": module.add_metadata([scopes[x] for x in scopes if x in own]),
                "noalias": module.add_metadata([scopes[x] for x in scopes if x not in own]),
            }
            for array, own in roots.items()
        }


class ScalarEmitter(SimdEmitter):
    """`threads` are the pool's function and the most threads to use."""

    def __init__(
        self, f: NativeFunction, shared: _Shared, scratch: Word, threads: Sequence[Int] = (0, 1)
    ) -> None:
        super().__init__(f, shared.kernel, shared.processor, set(), 2, 64, Countdown(f, scratch))
        self.codes, self._shared = shared.codes, shared
        self._scratch, self._threads = scratch, threads

    def op(self, op: Op) -> Sequence[Any]:
        b = self.builder
        if op.opcode == "select" and op.result.has_core:
            flag, first, second = (self.bound[x] for x in op.operands)
            pairs = zip(_words(first), _words(second), strict=True)
            return [_like(first, (x if x == y else b.select(flag, x, y) for x, y in pairs))]
        if op.attribute in (ANY_ORDER, LIKE_FLOAT32):
            reordered = Op(op.opcode, op.operands, op.results, FAST)
            return [INSTRUCTIONS[op.opcode](b, reordered, *self.operands(op))]
        first = len(b.block.instructions)
        results = super().op(op)
        if op.opcode in ("load", "store"):
            for instruction in b.block.instructions[first:]:
                if instruction.opname in ("load", "store"):
                    instruction.metadata.update(self._shared.aliasing[op.operands[0]])
        return results

    def element_address(self, op: Op) -> ll.Value:
        """The index is in range, so nothing here wraps."""
        b, array = self.builder, self.bound[op.operands[0]]
        address = array.base
        for index, stride in zip(op.operands[1:], array.strides, strict=False):
            offset = b.mul(self.bound[index], stride, flags=["nsw"])
            address = b.gep(address, [offset], inbounds=True, source_etype=I8)
        return address

    def emit_while(self, op: Op) -> Sequence[ll.Value]:
        if op.attribute == PARALLEL:
            return self._emit_parallel(op)
        if op.attribute == MATMUL:
            return self._emit_matmul(op)
        inner = {x.opcode for block in op.blocks for x in block.walk()}
        is_small = "while" not in inner and op.blocks[1].cost <= _SHORT_BODY
        if op.attribute == STRIP:
            # LLVM unrolls a counted loop itself, unless a check gives it another exit.
            return self._emit_strip(op, is_unrolled=is_small and "check" in inner)
        if is_small and op.attribute is None:
            return self._emit_unrolled(op)
        return super().emit_while(op)

    def block(self, block: Block, users: Sequence[Op | Value]) -> list[ll.Value]:
        if block in self._shared.kept_branches:  # a side with an effect is never made a select
            values.call(self.builder, "llvm.sideeffect", ll.VoidType())
        return super().block(block, users)

    def _emit_strip(self, loop: Op, *, is_unrolled: bool) -> Sequence[ll.Value]:
        f, b, (test, body), form = self._routine, self.builder, loop.blocks, counted(loop)
        assert form and self._countdown
        state = [Variable(f, x) for x in self.operands(loop)]
        first, stop = Word(b, state[form.slot].get()), Word(b, self.bound[form.bound])
        for count in (_UNROLLED, 1) if is_unrolled else (1,):
            # From 0, LLVM puts an unrolled loop's remainder last. Then each element meets the same
            # copy of a branch in each run of the loop, which is better predicted.
            start = Word(b, state[form.slot].get())
            with f.for_(0, stop - start - (count - 1), count) as done:
                state[form.slot].set(b.add(start.value, done.value, flags=["nsw"]))
                for _ in range(count):
                    self.bind_state(loop, [slot.get() for slot in state])
                    for slot, x in zip(state, self.block(body, test.arguments), strict=True):
                        slot.set(x)
        self._countdown.spend((stop - first) * body.cost)
        return [slot.get() for slot in state]

    def _emit_unrolled(self, loop: Op) -> Sequence[ll.Value]:
        """Several iterations share the cost of looking for Ctrl-C.

        If only a `break` can end the loop before its count, they share the test too.
        """
        b, (test, body), form = self.builder, loop.blocks, counted(loop, may_break=True)
        head, end = map(b.append_basic_block, ("while", "done"))
        entry = self.jump(head, self.operands(loop))
        b.position_at_end(head)
        first = self.phis(*entry)
        exits = []

        def go_on_if(condition: ll.Value, last: Sequence[ll.Value]) -> None:
            exits.append((list(last), b.block))
            b.cbranch(condition, again := b.append_basic_block("do"), end)
            b.position_at_end(again)

        def iterate(count: int) -> None:
            state = list(first)
            for number in range(count):
                self.bind_state(loop, state)
                if number and not form:
                    go_on_if(self.block(test, [loop])[0], state)
                state = list(self.block(body, test.arguments))
                for slot in stop_flags(test):  # which makes a `break` one plain branch
                    go_on_if(b.not_(state[slot]), [*state[:slot], I1(1), *state[slot + 1 :]])
                    state[slot] = I1(0)
            assert self._countdown
            self._countdown.spend(count * (test.cost + body.cost))
            self.join(first, *self.jump(head, state))

        self.bind_state(loop, first)
        go_on_if(self.block(test, [loop])[0], first)
        if form:
            left = b.sub(self.bound[form.bound], first[form.slot])
            with b.if_then(b.icmp_unsigned("<", left, I64(_UNROLLED)), likely=False):
                iterate(1)
        iterate(_UNROLLED)
        b.position_at_end(end)
        results = self.phis(*exits[0])
        for arrival in exits[1:]:
            self.join(results, *arrival)
        return results

    def _emit_matmul(self, loop: Op) -> Sequence[ll.Value]:
        f, b, matmul = self._routine, self.builder, matmul_of(loop)
        assert matmul
        counters, starts, stops = [], [], []
        for each in matmul.loops:
            form = counted(each)
            assert form
            counters.append(each.blocks[1].arguments[form.slot])
            starts.append(Word(b, self.bound[each.operands[form.slot]]))
            stops.append(f.greatest(starts[-1], Word(b, self.bound[form.bound])))
        arithmetic = [op for op in loop.blocks[1].walk() if is_index_arithmetic(op)]

        def address(access: Op, ahead: Value | None = None) -> Word:
            """In the first iteration of all loops, or in the second of one."""
            for counter, start in zip(counters, starts, strict=True):
                self.bound[counter] = (start + int(counter is ahead)).value
            self.ops(op for op in arithmetic if all(x in self.bound for x in op.operands))
            array, total = self.bound[access.operands[0]], f.word(0)
            for index, stride in zip(access.operands[1:], array.strides, strict=False):
                total += Word(b, b.mul(self.bound[index], stride))
            return f.address(array.base) + total

        def matrix(access: Op, *along: Value | None) -> list[Word]:
            corner = address(access)
            return [corner, *(address(access, counter) - corner for counter in along)]

        i, j, k = [None, *counters][-3:]
        sizes = [f.word(1), *(stop - start for start, stop in zip(starts, stops, strict=True))][-3:]
        fields = (
            *sizes,
            *matrix(matmul.left, i, k),
            *matrix(matmul.right, k, j),
            *matrix(matmul.store, i, j),
        )
        record = f.address(f.slot(ll.ArrayType(I64, len(Product._fields))))
        for n, field in enumerate(fields):
            record[n] = field
        run = f.extern(matmul_symbol(matmul.left.result.type))
        with f.seldom(run(*self._threads, self._scratch, record).ne(0)):
            f.give(1)
        assert self._countdown
        self._countdown.spend(sizes[0] * sizes[1] * sizes[2])
        return [stops[0].value]

    def _emit_parallel(self, loop: Op) -> Sequence[ll.Value]:
        """Run the first part of each iteration on the threads, and then the rest in order."""
        f, b, body, form = self._routine, self.builder, loop.blocks[1], counted(loop)
        assert form
        split = 1 + max(n for n, op in enumerate(body.ops) if op.effect or op.blocks)
        head, tail = body.ops[:split], body.ops[split:]
        wanted = {*body.results, *(x for op in tail for x in op.operands)}
        kept = [x for op in head for x in op.results if x in wanted]
        record = ll.LiteralStructType([values.register_type(x.type) for x in kept])
        records = f.address(f.slot(ll.ArrayType(record, MOST_CHUNKS)))

        outer = {x: self.bound[x] for x in self._shared.captures[body]}
        moving = [
            x for each in outer.values() for x in _words(each) if not isinstance(x, ll.Constant)
        ]
        given = [self._scratch.value, records.value, *moving]
        kind = ll.LiteralStructType([x.type for x in given])
        captured = f.address(f.slot(kind))
        _write_record(captured, kind, f.word(0), given)
        function = self._write_chunk(kind, outer, body.arguments[form.slot], head, kept)

        count = Word(b, I64(form.bound.constant) if form.bound.constant else self.bound[form.bound])
        code, call = f.variable(0), (f.address(function), captured)
        with b.if_else(count > 1) as (together, alone):
            with together:
                code.now = f.extern(RUN_CHUNKS)(*self._threads, self._scratch, *call, count)
            with alone:
                code.now = Word(b, b.call(function, [captured.value, I64(0)]))
        with f.seldom(code.now.ne(0)):
            f.give(code.now)
        assert self._countdown
        self._countdown.spend(count * CHUNK_WORK)

        state = [Variable(f, self.bound[x]) for x in loop.operands]
        with f.for_(0, count) as chunk:
            self.bind_state(loop, [slot.get() for slot in state])
            self.bound.update(zip(kept, _read_record(records, record, chunk), strict=True))
            self.ops(tail)
            for slot, x in zip(state, body.results, strict=True):
                slot.set(self.bound[x])
        return [slot.get() for slot in state]

    def _write_chunk(
        self,
        kind: ll.Type,
        outer: Mapping[Value, Any],
        counter: Value,
        ops: Sequence[Op],
        kept: Sequence[Value],
    ) -> ll.Function:
        """`chunk(captured, number)` runs the ops, and leaves the `kept` values in its record."""
        module = self.builder.module
        f = NativeFunction(module, module.get_unique_name("chunk"), 2)
        f.function.linkage = "internal"
        f.function.attributes.add("noinline")
        b, (captured, number) = f.builder, f.arguments
        scratch, records, *moving = _read_record(captured, kind, f.word(0))
        emitter, loaded = ScalarEmitter(f, self._shared, Word(b, scratch)), iter(moving)
        emitter.bound[counter] = number.value
        for value, each in outer.items():
            words = (x if isinstance(x, ll.Constant) else next(loaded) for x in _words(each))
            emitter.bound[value] = _like(each, words)
        emitter.ops(ops)
        results = [emitter.get(x, x) for x in kept]
        _write_record(
            Word(b, records), ll.LiteralStructType([x.type for x in results]), number, results
        )
        f.give()
        return f.function


def _mixed_branches(kernel: Kernel) -> Iterator[Op]:
    """The branches that give both floats and integers, in loops that cannot be vectorized.

    x86 selects a float by a branch. If LLVM made selects of such an `if`, as in a merge of two
    arrays, the next load would wait for the comparison, and a branch would be mispredicted anyway.
    """
    for loop in kernel.walk():
        if loop.opcode == "while" and not counted(loop):
            for op in loop.blocks[1].ops:
                if op.opcode == "if" and {"float", "int"} <= {x.type.kind for x in op.results}:
                    yield op


def _fields(table: Word, kind: ll.Type, index: Word) -> Iterator[ll.Value]:
    """The address of each field of one structure in a table."""
    for n in range(len(kind.elements)):
        yield table.builder.gep(table.pointer, [index.value, I32(n)], source_etype=kind)


def _read_record(table: Word, kind: ll.Type, index: Word) -> list[ll.Value]:
    pairs = zip(_fields(table, kind, index), kind.elements, strict=True)
    return [table.builder.load(address, typ=type_) for address, type_ in pairs]


def _write_record(table: Word, kind: ll.Type, index: Word, fields: Sequence[ll.Value]) -> None:
    for address, field in zip(_fields(table, kind, index), fields, strict=True):
        table.builder.store(field, address)


def _words(bound: Any) -> list[ll.Value]:
    """The LLVM values that a kernel's value is bound to."""
    return [bound.base, *bound.shape, *bound.strides] if isinstance(bound, ArrayRef) else [bound]


def _like(bound: Any, words: Iterator[ll.Value]) -> Any:
    """The reverse of `_words`."""
    first, *rest = words
    if not isinstance(bound, ArrayRef):
        return first
    return ArrayRef(first, rest[: len(bound.shape)], rest[len(bound.shape) :])
