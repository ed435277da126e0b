"""Copying ops from one kernel to another. Every pass is such a copy, with a rule of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from gpu_vectorize._ir.builder import Builder
from gpu_vectorize._ir.nodes import Block, Kernel, Op
from gpu_vectorize._ir.values import Value

# Given an op and the copies of its operands, emit what replaces it, or return None to keep it.
Rule: TypeAlias = Callable[[Builder, Op, Sequence[Value]], Sequence[Value] | None]


def rewrite(kernel: Kernel, rule: Rule) -> Kernel:
    """A copy of the kernel with `rule` applied to each op, at every depth.

    It is verified by `simplify`, with which every sequence of passes ends.
    """
    return Copier(Builder(kernel.name), rule).kernel(kernel)


def inline(builder: Builder, block: Block, arguments: Sequence[Value]) -> list[Value]:
    """Emit a copy of a kernel's ops on these arguments, and return its results."""
    return Copier(builder).block(block, arguments)


def copy_whole(copier: Copier, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
    """Copy an op and all that it holds as they are, whatever the copier would do to them."""
    plain = Copier(copier.builder)
    plain.copies = copier.copies
    return plain.op(op, operands)


class Copier:
    """Emits copies of ops through a builder. `copies` maps each old value to its new one."""

    def __init__(self, builder: Builder, rule: Rule | None = None) -> None:
        self.builder = builder
        self.copies: dict[Value, Value] = {}
        self._rule = rule

    def kernel(self, kernel: Kernel) -> Kernel:
        parameters = [self.builder.parameter(old.declared, old.name) for old in kernel.arguments]
        return self.builder.finish(self.block(kernel, parameters), verified=False)

    def block(self, block: Block, arguments: Sequence[Value]) -> list[Value]:
        """Copy the ops of `block` to where the builder stands, and return its results."""
        self._bind(block.arguments, arguments)
        for op in block.ops:
            self._bind(op.results, self.op(op, [self.copies[old] for old in op.operands]))
        return [self.copies[old] for old in block.results]

    def op(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        """Copy or replace one op, and return its new results."""
        if self._rule and (replacement := self._rule(self.builder, op, operands)) is not None:
            return replacement
        blocks = [self.nested(block) for block in op.blocks]
        types = [result.declared for result in op.results]
        return self.builder.emit(op.opcode, operands, types, op.attribute, blocks)

    def nested(self, block: Block) -> Block:
        """A copy of a block, for an op to hold."""
        copy = self.builder.new_block(argument.type for argument in block.arguments)
        with self.builder.inside(copy):
            copy.results = tuple(self.block(block, copy.arguments))
        return copy

    def _bind(self, olds: Sequence[Value], news: Sequence[Value]) -> None:
        for old, new in zip(olds, news, strict=True):
            new.name = new.name or old.name
            self.copies[old] = new
