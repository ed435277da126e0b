"""What the shapes of a kernel's arrays decide: some integers, and the trip counts of loops."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from gpu_vectorize._ir import BRIEF, OPCODES, Block, Op, Value, i64
from gpu_vectorize._ir.evaluation import evaluate_integers

Shapes: TypeAlias = Mapping[Value, Sequence[int]]

# A loop that the data may end early is guessed to have no more iterations than this.
_FEW_ITERATIONS = 16


class Counted(NamedTuple):
    """A loop that runs while its state in `slot`, which goes up by one, is below `bound`."""

    slot: int
    bound: Value


def stop_flags(test: Block) -> list[int]:
    """The slots of a loop's state that end it if they are true."""
    return _conditions(test)[0] if not test.effect else []


def _conditions(test: Block) -> tuple[list[int], list[Value]]:
    """The slots that a loop needs to be false, and the other conditions that it needs to hold."""
    definitions, pending = test.definitions(), [*test.results]
    slots, others = [], []
    for value in pending:
        op = definitions.get(value)
        if op and op.opcode == "and":
            pending += op.operands
        elif op and op.opcode == "not" and op.operands[0] in test.arguments:
            slots.append(test.arguments.index(op.operands[0]))
        else:
            others.append(value)
    return slots, others


def counted(loop: Op, *, may_break: bool = False) -> Counted | None:
    """With `may_break`, the loop may also end at one of its `stop_flags`."""
    test, body = loop.blocks
    definitions = {op.results[0]: op for op in (*test.ops, *body.ops) if op.results}
    condition, *others = (may_break and _conditions(test)[1]) or test.results
    comparison = None if others else definitions.get(condition)
    if test.effect or not comparison or comparison.opcode != "lt":
        return None
    counter, bound = comparison.operands
    is_fixed = bound.constant is not None or not (bound in definitions or bound in test.arguments)
    if counter not in test.arguments or counter.type != i64 or not is_fixed:
        return None
    slot = test.arguments.index(counter)
    step = definitions.get(body.results[slot])
    if not step or step.opcode != "add" or step.operands[0] is not body.arguments[slot]:
        return None
    return Counted(slot, bound) if step.operands[1].constant == 1 else None


class Effort(NamedTuple):
    """An estimate for one element: its cost, and how often it reads or writes each array."""

    cost: int
    accesses: Counter[Value]


def estimate(
    kernel: Block, shapes: Shapes, unruly: Container[Op | Value] = (), *, at_least: bool = False
) -> Effort:
    """A loop of unknown length goes along the longest axis, unless it is `unruly` or brief.

    With `at_least`, it runs once.
    """
    known: dict[Value, int] = {}
    accesses: Counter[Value] = Counter()
    longest = max((size for shape in shapes.values() for size in shape), default=_FEW_ITERATIONS)

    def iterations(loop: Op) -> int:
        if (form := counted(loop)) and loop.operands[form.slot] in known:
            bound = known.get(form.bound, form.bound.constant)
            if bound is not None:
                return max(int(bound) - known[loop.operands[form.slot]], 0)
        if at_least:
            return 1
        is_short = loop in unruly or loop.attribute == BRIEF
        return _FEW_ITERATIONS if is_short else max(longest, _FEW_ITERATIONS)

    def visit(block: Block, times: int) -> int:
        cost = 0
        for op in block.ops:
            if op.opcode == "dim":
                known[op.result] = shapes[op.operands[0]][op.attribute]
            elif op.opcode in ("load", "store"):
                accesses[op.operands[0]] += times
            elif all(operand in known for operand in op.operands):
                number = evaluate_integers(op, [known[x] for x in op.operands])
                known.update({} if number is None else {op.result: number})
            repeats = iterations(op) if op.opcode == "while" else 1
            cost += OPCODES[op.opcode].cost * times
            cost += sum(visit(inner, times * repeats) for inner in op.usual_blocks)
        return cost

    return Effort(visit(kernel, 1), accesses)
