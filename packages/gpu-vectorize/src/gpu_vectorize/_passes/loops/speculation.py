"""Running both sides of a short branch whose only effects are checks.

    x = x // 2 if x % 2 == 0 else 3 * x + 1

The data decides such a branch, so it is often mispredicted, and its checks for overflow keep LLVM
from making it a `select`. Here a check that fails asks afterwards whether its side was taken.
"""

from __future__ import annotations

from collections.abc import Sequence

from gpu_vectorize._ir import Block, Builder, Kernel, Op, Value
from gpu_vectorize._ir.rewrite import Copier

# Of both sides together. A mispredicted branch takes longer than this.
_MOST_COST = 16


def speculate_checks(kernel: Kernel) -> Kernel:
    return _Speculator(Builder(kernel.name)).kernel(kernel)


def _is_worth_speculating(op: Op) -> bool:
    if op.opcode != "if" or op.attribute or not op.results:
        return False
    ops = [inner for side in op.blocks for inner in side.ops]
    effects = {inner.opcode for inner in ops if inner.effect or inner.blocks}
    return effects == {"check"} and sum(inner.cost for inner in ops) <= _MOST_COST


class _Speculator(Copier):
    def op(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        if not _is_worth_speculating(op):
            return super().op(op, operands)
        (condition,), (then, otherwise) = operands, op.blocks
        sides = self._side(then, ~condition), self._side(otherwise, condition)
        return [condition.select(*pair) for pair in zip(*sides, strict=True)]

    def _side(self, block: Block, is_skipped: Value) -> Sequence[Value]:
        copy = self.nested(block)
        for op in copy.ops:
            if op.opcode == "check":
                self._check(op, is_skipped)
            else:
                self.builder.append(op)
        return copy.results

    def _check(self, check: Op, is_skipped: Value) -> None:
        def fail_unless_skipped() -> Sequence[Value]:
            return self.builder.emit("check", [is_skipped], [], check.attribute)

        self.builder.if_(~check.operands[0], fail_unless_skipped, list, rare=True)
