"""Removing work that changes no result: repeated ops, decided branches and unused values."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Sequence
from itertools import compress

from gpu_vectorize._ir.builder import Builder
from gpu_vectorize._ir.nodes import Block, Kernel, Op
from gpu_vectorize._ir.printer import format_attribute
from gpu_vectorize._ir.rewrite import Copier
from gpu_vectorize._ir.values import Value
from gpu_vectorize._passes.dataflow import needed


def simplify(kernel: Kernel, *, keep_slopes: bool = False) -> Kernel:
    """An equal kernel with the same parameters, in which nothing is computed twice or in vain.

    With `keep_slopes`, it also has the same derivatives.
    """
    merged = _Merger(Builder(kernel.name), keep_slopes).kernel(kernel)
    _prune(merged)
    return Copier(Builder(kernel.name)).kernel(merged)


class _Merger(Copier):
    """Reuses the result of an equal op that is in scope, and follows constant conditions."""

    def __init__(self, builder: Builder, keep_slopes: bool) -> None:
        super().__init__(builder)
        self._keep_slopes = keep_slopes
        self._known: ChainMap[Hashable, Sequence[Value]] = ChainMap()

    def nested(self, block: Block) -> Block:
        self._known = self._known.new_child()
        copy = super().nested(block)
        self._known = self._known.parents
        return copy

    def op(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        if op.opcode in ("if", "select") and operands[0].constant is not None:
            side = 0 if operands[0].constant else 1
            return self.block(op.blocks[side], []) if op.blocks else [operands[1 + side]]
        if op.opcode == "select" and operands[1] is operands[2]:
            return [operands[1]]
        if op.opcode == "slopes" and not self._keep_slopes:
            return operands[:1]
        if op.effect or op.blocks:
            return super().op(op, operands)
        key = (op.opcode, format_attribute(op.attribute), op.results[0].type, *operands)
        if (results := self._known.get(key)) is None:
            results = self._known[key] = super().op(op, operands)
        return results


def _prune(kernel: Kernel) -> None:
    """Drop unneeded ops and slots in place. The kernel must then be copied, to refresh its ops."""
    keep = needed(kernel)
    kernel.ops = [op for op in kernel.ops if op in keep]
    for op in kernel.walk():
        for block in op.blocks:
            block.ops = [inner for inner in block.ops if inner in keep]
        if op.opcode == "if":
            slots = [result in keep for result in op.results]
            op.results = tuple(compress(op.results, slots))
            for block in op.blocks:
                block.results = tuple(compress(block.results, slots))
        elif op.opcode == "while":
            test, body = op.blocks
            slots = [state in keep for state in test.arguments]
            op.operands = tuple(compress(op.operands, slots))
            op.results = tuple(compress(op.results, slots))
            body.results = tuple(compress(body.results, slots))
            for block in op.blocks:
                block.arguments = list(compress(block.arguments, slots))
