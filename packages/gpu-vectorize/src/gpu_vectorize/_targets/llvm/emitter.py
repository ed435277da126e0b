"""Emitting a kernel's ops for one element. A target supplies the loops around them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from llvmlite import ir as ll

from gpu_vectorize._ir import MATH, RARE, Block, Kernel, Op, Type, Value
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._targets.llvm.instructions import INSTRUCTIONS

SELDOM = (1, 2000)  # branch weights


class ArrayRef(NamedTuple):
    """What an array parameter is bound to. Sizes and byte strides are i64 values."""

    base: ll.Value
    shape: Sequence[ll.Value]
    strides: Sequence[ll.Value]


class Emitter(ABC):
    """Turns ops into LLVM instructions at the position of `builder`.

    The caller binds the parameters in `bound`, and the results of `reduce`, which depend on its
    loops. Casts of 16-bit floats must have been through `expand_narrow_casts`.
    """

    def __init__(self, builder: ll.IRBuilder, kernel: Kernel) -> None:
        self.builder = builder
        self.bound: dict[Value, ll.Value | ArrayRef] = {}
        self.codes = {failure: code for code, failure in enumerate(kernel.failures, 1)}
        self._tables: dict[tuple[Type, str], ll.GlobalVariable] = {}

    @abstractmethod
    def math(self, op: Op, *operands: ll.Value) -> ll.Value:
        """Compute one of the MATH functions."""

    @abstractmethod
    def fail(self, code: int) -> None:
        """Report the failure with this number, and leave the function."""

    def ops(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.bound.update(zip(op.results, self.op(op), strict=True))

    def op(self, op: Op) -> Sequence[ll.Value]:
        if op.opcode in INSTRUCTIONS:
            return [INSTRUCTIONS[op.opcode](self.builder, op, *self.operands(op))]
        if op.opcode in MATH:
            return [self.math(op, *self.operands(op))]
        results: Sequence[ll.Value] = getattr(self, f"emit_{op.opcode}")(op)
        return results

    def operands(self, op: Op) -> list[ll.Value]:
        return [self.get(operand, op) for operand in op.operands]

    def get(self, value: Value, user: Op | Value) -> ll.Value:
        """The LLVM value, in the form that the op or value it flows into needs."""
        return self.bound[value]

    def block(self, block: Block, users: Sequence[Op | Value]) -> list[ll.Value]:
        """Emit a block whose arguments are bound, and return its results for `users`."""
        self.ops(block.ops)
        return [self.get(*pair) for pair in zip(block.results, users, strict=True)]

    def phis(self, incoming: Sequence[ll.Value], source: ll.Block) -> list[ll.PhiInstr]:
        """A phi for each of the values that arrive from `source`."""
        phis = [self.builder.phi(value.type) for value in incoming]
        self.join(phis, incoming, source)
        return phis

    def join(
        self, phis: Sequence[ll.Value], incoming: Sequence[ll.Value], source: ll.Block
    ) -> None:
        for phi, value in zip(phis, incoming, strict=True):
            phi.add_incoming(value, source)

    def jump(self, target: ll.Block, carried: list[ll.Value]) -> tuple[list[ll.Value], ll.Block]:
        """Branch to `target`, and return what its phis need to know."""
        self.builder.branch(target)
        return carried, self.builder.block

    def emit_if(self, op: Op) -> Sequence[ll.Value]:
        b = self.builder
        *sides, end = map(b.append_basic_block, ("then", "else", "endif"))
        branch = b.cbranch(self.get(op.operands[0], op), *sides)
        if op.attribute == RARE:
            branch.set_weights(SELDOM)
        arrivals = []
        for side, block in zip(sides, op.blocks, strict=True):
            b.position_at_end(side)
            arrivals.append(self.jump(end, self.block(block, op.results)))
        b.position_at_end(end)
        phis = self.phis(*arrivals[0])
        self.join(phis, *arrivals[1])
        return phis

    def emit_while(self, op: Op) -> Sequence[ll.Value]:
        b = self.builder
        test, body = op.blocks
        head, again, end = map(b.append_basic_block, ("while", "do", "done"))
        entry = self.jump(head, list(map(self.get, op.operands, test.arguments)))
        b.position_at_end(head)
        state = self.phis(*entry)
        self.bind_state(op, state)
        b.cbranch(*self.block(test, [op]), again, end)
        b.position_at_end(again)
        following = self.block(body, test.arguments)
        self.end_iteration(op)
        self.join(state, *self.jump(head, following))
        b.position_at_end(end)
        return state

    def end_iteration(self, loop: Op) -> None:  # noqa: B027
        """Emit what the target does at the end of a loop's body."""

    def bind_state(self, loop: Op, state: Sequence[ll.Value]) -> None:
        for block in loop.blocks:
            self.bound.update(zip(block.arguments, state, strict=True))

    def emit_check(self, op: Op) -> Sequence[ll.Value]:
        self.fail_if(self.builder.not_(self.get(op.operands[0], op)), op)
        return []

    def fail_if(self, failed: ll.Value, check: Op) -> None:
        with self.builder.if_then(failed, likely=False):
            self.fail(self.codes[check.attribute])

    def emit_dim(self, op: Op) -> Sequence[ll.Value]:
        return [self.bound[op.operands[0]].shape[op.attribute]]

    def emit_load(self, op: Op) -> Sequence[ll.Value]:
        return [self.read(self.element_address(op), op.result.type)]

    def emit_store(self, op: Op) -> Sequence[ll.Value]:
        value = op.operands[-1]
        self.write(self.get(value, op), self.element_address(op), value.type)
        return []

    def emit_gather(self, op: Op) -> Sequence[ll.Value]:
        b, (pointer, offset), type_ = self.builder, self.operands(op), op.result.type
        nbytes = b.mul(offset, values.I64(type_.itemsize))
        return [self.read(values.offset(b, pointer, nbytes), type_)]

    def read(self, address: ll.Value, type_: Type) -> ll.Value:
        """Load one element of an array parameter."""
        return values.load(self.builder, address, type_)

    def write(self, value: ll.Value, address: ll.Value, type_: Type) -> None:
        """Store one element of an array parameter."""
        values.store(self.builder, value, address, type_)

    def element_address(self, op: Op) -> ll.Value:
        b, array = self.builder, self.bound[op.operands[0]]
        address = array.base
        for index, stride in zip(op.operands[1:], array.strides, strict=False):
            address = values.offset(b, address, b.mul(self.get(index, op), stride))
        return address

    def emit_lookup(self, op: Op) -> Sequence[ll.Value]:
        b, (index,), last = self.builder, self.operands(op), values.I64(len(op.attribute) - 1)
        index = values.intrinsic(b, "umin", b.zext(index, values.I64), last)
        return [b.load(b.gep(self.table_of(op), [values.I64(0), index]))]

    def table_of(self, lookup: Op) -> ll.GlobalVariable:
        b, entries = self.builder, lookup.attribute
        element = values.register_type(lookup.result.type)
        key = lookup.result.type, repr(entries)
        if key not in self._tables:
            content = ll.Constant(ll.ArrayType(element, len(entries)), list(entries))
            table = ll.GlobalVariable(b.module, content.type, b.module.get_unique_name("table"))
            table.initializer, table.global_constant, table.linkage = content, True, "private"
            self._tables[key] = table
        return self._tables[key]
