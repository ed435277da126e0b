"""A typical value for each integer of a kernel. It guides guesses, and proves nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from gpu_vectorize._ir import Block, Kernel, Op, Value
from gpu_vectorize._ir.evaluation import evaluate_integers
from gpu_vectorize._passes.extents import counted

# The shape of each array parameter. Lengths up to `MOST_FIXED` are exact, those up to `SHORT` are
# upper bounds, and others are typical.
Lengths: TypeAlias = Sequence[Sequence[int]]
MOST_FIXED, SHORT = 4, 64

_UNKNOWN = 32


def shapes_of(kernel: Kernel, lengths: Lengths) -> dict[Value, Sequence[int]]:
    return dict(zip((x for x in kernel.arguments if x.has_core), lengths, strict=True))


class Typical:
    """An argument that is a number counts as `argument`, and a counter is in its loop's middle."""

    def __init__(self, kernel: Kernel, lengths: Lengths, argument: int = _UNKNOWN) -> None:
        self._shapes = shapes_of(kernel, lengths)
        self._values = {x: argument for x in kernel.arguments if x.type.is_integer}
        self._visit(kernel, 0)

    def __getitem__(self, value: Value) -> int:
        return self._values.get(value, _UNKNOWN if value.type.is_integer else 0)

    def trips(self, loop: Op) -> int:
        form = counted(loop)
        return max(self[form.bound] - self[loop.operands[form.slot]], 0) if form else _UNKNOWN

    def _visit(self, block: Block, depth: int) -> None:
        for op in block.ops:
            if op.opcode == "while":
                self._loop(op, depth)
            elif op.opcode == "if":
                for side in op.blocks:
                    self._visit(side, depth)
                taken = op.blocks[0 if self[op.operands[0]] else 1]
                self._values.update(
                    zip(op.results, map(self.__getitem__, taken.results), strict=True)
                )
            elif op.opcode == "dim":
                self._values[op.result] = self._shapes[op.operands[0]][op.attribute]
            elif op.results and not op.effect and not op.results[0].has_core:
                number = evaluate_integers(op, [self[x] for x in op.operands])
                if number is not None:
                    self._values[op.result] = number

    def _loop(self, op: Op, depth: int) -> None:
        test, body = op.blocks
        state = [self[x] for x in op.operands]
        self._values.update(zip(test.arguments, state, strict=True))
        self._values.update(zip(op.results, state, strict=True))
        self._visit(test, depth)
        if form := counted(op):
            # Just short of the middle, and more so in an inner loop. Then `i + k` and `i - k` are
            # both in range, as they mostly are in a convolution.
            state[form.slot] += self.trips(op) * max(30 - depth, 20) // 64
        self._values.update(zip(body.arguments, state, strict=True))
        self._visit(body, depth + 1)
