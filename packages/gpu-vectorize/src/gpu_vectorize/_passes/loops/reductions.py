"""Finding the slots of a loop that only gather its iterations' terms, in any grouping."""

from __future__ import annotations

from typing import NamedTuple

from gpu_vectorize._ir import Block, Op, Value
from gpu_vectorize._ir.opcodes import ANY_ORDER, FAST, LIKE_FLOAT32

_IDEMPOTENT = ("minimum", "maximum", "and", "or")
# Python's `max(so_far, x)` is `x if x > so_far else so_far`.
_CHOICES = ("gt", "lt")


class Reduction(NamedTuple):
    """`opcode` takes a term in, or is the comparison by which a term replaces the running value."""

    opcode: str

    def start(self, first: Value) -> Value:
        """What a part of the loop starts from, given what the whole loop does."""
        if self.opcode in ("add", "mul"):
            return first.builder.const(-0.0 if self.opcode == "add" else 1, first.type)
        return first

    def combine(self, so_far: Value, part: Value) -> Value:
        if self.opcode in _CHOICES:
            return so_far.builder.op(self.opcode, part, so_far).select(part, so_far)
        return so_far.builder.op(self.opcode, so_far, part)


def reduction_of(loop: Op, slot: int) -> Reduction | None:
    """The one way in which a slot changes, if nothing else looks at it on the way."""
    chain = _Chain(loop.blocks[1].arguments[slot])
    if chain.follows(loop.blocks[1], {slot}) and len(chain.opcodes) == 1:
        return Reduction(chain.opcodes.pop())
    return None


class _Chain:
    """The values that are a slot's running value at some point of an iteration."""

    def __init__(self, first: Value) -> None:
        self.opcodes: set[str] = set()
        self._running = {first}
        self._comparisons: dict[Value, Op] = {}  # of a term with a running value

    def follows(self, block: Block, slots: set[int] | None = None) -> bool:
        """Whether the block only takes in terms, and gives running values in just these slots."""
        return (
            all(map(self._takes, block.ops))
            and self._comparisons.keys().isdisjoint(block.results)
            and slots in (None, self._slots(block.results))
        )

    def _slots(self, values: tuple[Value, ...]) -> set[int]:
        return {n for n, value in enumerate(values) if value in self._running}

    def _takes(self, op: Op) -> bool:
        running = self._slots(op.operands)
        if not self._comparisons.keys().isdisjoint(op.operands):
            test = self._comparisons.get(op.operands[0])
            if not (test and op.opcode == "select" and op.operands[1:] == test.operands):
                return False
            self.opcodes.add(test.opcode)
        elif op.blocks:
            return self._takes_blocks(op, running)
        elif not running:
            return True
        elif op.opcode in _CHOICES and running == {1}:
            self._comparisons[op.result] = op
            return True
        elif len(running) == 1 and _is_associative(op):
            self.opcodes.add(op.opcode)
        elif not (op.opcode == "select" and running == {1, 2}):
            return False
        self._running.add(op.result)
        return True

    def _takes_blocks(self, op: Op, running: set[int]) -> bool:
        first, second = op.blocks
        if op.opcode == "while":
            self._running.update(block.arguments[n] for block in op.blocks for n in running)
            is_fine = self.follows(first, set())
        else:
            is_fine = not running and self.follows(first)
            running = self._slots(first.results)
        self._running.update(op.results[n] for n in running)
        return is_fine and self.follows(second, running)


def _is_associative(op: Op) -> bool:
    if op.opcode in ("add", "mul"):
        return op.result.type.is_integer or op.attribute in (FAST, ANY_ORDER, LIKE_FLOAT32)
    return op.opcode in _IDEMPOTENT
