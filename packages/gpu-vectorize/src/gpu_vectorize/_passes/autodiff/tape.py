"""What the way back needs of a kernel that uses memory, and cannot compute again.

A value that was loaded from an array which the kernel writes may be gone by then. So the way
forward pushes a *record* at the end of each iteration and of each side of a branch, and the way
back pops it. A record has such values, the loop's state, and the results of the loops and branches
in the block that use memory themselves. All else is recomputed from those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set

from gpu_vectorize._ir import Block, Builder, Copier, Failure, Kernel, Op, Type, Value, f64, i64
from gpu_vectorize._passes.extents import counted

Values = Sequence[Value]
# Adds a parameter that is a stack of this type. It also gives the failure that asks for more room.
NewStack = Callable[[Type], tuple[Value, Failure]]


class Plan:
    """Which ops cannot be run again, and which of those are run backwards.

    If `wanted` is given, the records hold only those values.
    """

    def __init__(self, kernel: Kernel, active: Set[Value]) -> None:
        self.wanted: Set[Value] | None = None
        self.unrepeatable: set[Op] = set()
        self.reversed: set[Op] = set()
        self.trips: dict[Op, Value] = {}  # stands for the trip count of a loop that is not counted
        written = {op.operands[0] for op in kernel.walk() if op.opcode == "store"}
        for op in reversed([*kernel.walk()]):  # so that inner ops come first
            inner = [x for block in op.blocks for x in block.walk()]
            has_shadows = any(is_access(x) and x.operands[0] in active for x in inner)
            if (
                (is_access(op) and op.operands[0] in written)
                or (op.opcode == "while" and has_shadows)
                or not self.unrepeatable.isdisjoint(inner)
            ):
                self.unrepeatable.add(op)
                if op.blocks and (has_shadows or not active.isdisjoint(op.results)):
                    self.reversed.add(op)
            if op in self.reversed and op.opcode == "while" and not counted(op):
                self.trips[op] = Value(op.operands[0].builder, i64)

    def unknown(self, block: Block) -> list[Value]:
        """The values of a block that cannot be recomputed."""
        steps = steps_of(block)
        values = [x for x in block.arguments if x not in steps]
        for op in block.ops:
            if op in self.unrepeatable:
                values += op.results
            if op in self.trips:
                values.append(self.trips[op])
        return values

    def record(self, block: Block) -> list[Value]:
        return [x for x in self.unknown(block) if self.wanted is None or x in self.wanted]


def is_access(op: Op) -> bool:
    return op.opcode in ("load", "store")


def steps_of(body: Block) -> dict[Value, int]:
    """The integers of a loop's state to which each iteration adds a constant, and that constant."""
    definitions = {op.result: op for op in body.ops if op.opcode == "add"}
    steps = {}
    for now, following in zip(body.arguments, body.results, strict=False):
        op = definitions.get(following)
        if op and now.type.is_integer and op.operands[0] is now and op.operands[1].constant:
            steps[now] = int(op.operands[1].constant)
    return steps


class Tape:
    """A stack of floats and one of integers. Their heights pass through `if_` and `while_`."""

    def __init__(self, builder: Builder, new_stack: NewStack) -> None:
        self._builder, self._new_stack = builder, new_stack
        self._stacks: dict[Type, tuple[Value, Failure]] = {}
        self._heights = {type_: builder.const(0, i64) for type_ in (f64, i64)}

    def push(self, values: Values) -> None:
        b = self._builder
        for type_, height in self._heights.items():
            if own := [x for x in values if _stack_type(x) == type_]:
                if type_ not in self._stacks:
                    self._stacks[type_] = self._new_stack(type_)
                stack, failure = self._stacks[type_]
                self._heights[type_] = height + len(own)
                b.emit("check", [self._heights[type_] <= b.dim(stack, 0)], [], failure)
                for n, value in enumerate(own):
                    b.store(stack, [height + n], value.cast(type_))

    def pop(self, like: Values) -> dict[Value, Value]:
        """What the last `push` took, which had the types of these values."""
        popped = {}
        for type_ in self._heights:
            if own := [x for x in like if _stack_type(x) == type_]:
                height = self._heights[type_] = self._heights[type_] - len(own)
                for n, x in enumerate(own):
                    popped[x] = self._builder.load(self._stacks[type_][0], [height + n]).cast(
                        x.type
                    )
        return popped

    def if_(self, condition: Value, *sides: Callable[[], Values]) -> Values:
        before, moved = [*self._heights.values()], set[Type]()
        then, otherwise = (lambda side=side: self._run(side, before, moved) for side in sides)
        return self._finish(self._builder.if_(condition, then, otherwise), before, moved)

    def while_(
        self, state: Values, test: Callable[..., Value], body: Callable[..., Values]
    ) -> Values:
        before, moved, count = [*self._heights.values()], set[Type](), len(state)
        results = self._builder.while_(
            [*state, *before],
            lambda *now: test(*now[:count]),
            lambda *now: self._run(lambda: body(*now[:count]), now[count:], moved),
        )
        return self._finish(results, before, moved)

    def _run(self, fill: Callable[[], Values], heights: Values, moved: set[Type]) -> Values:
        first = dict(zip(self._heights, heights, strict=True))
        self._heights = dict(first)
        results = fill()
        moved.update(type_ for type_ in first if self._heights[type_] is not first[type_])
        return [*results, *self._heights.values()]

    def _finish(self, results: Values, before: Values, moved: Set[Type]) -> Values:
        """A height that has not moved keeps its value, which may be the same in all SIMD lanes."""
        count = len(results) - len(before)
        for type_, old, new in zip(self._heights, before, results[count:], strict=True):
            self._heights[type_] = new if type_ in moved else old
        return results[:count]


def _stack_type(value: Value) -> Type:
    return f64 if value.type.kind == "float" else i64


class Recorder(Copier):
    """The way forward: a copy of the kernel that also fills the tape."""

    def __init__(self, builder: Builder, plan: Plan, tape: Tape) -> None:
        super().__init__(builder)
        self._plan, self._tape = plan, tape

    def op(self, op: Op, operands: Values) -> Values:
        if op not in self._plan.reversed:
            return super().op(op, operands)
        first, second = op.blocks
        if op.opcode == "if":
            return self._tape.if_(
                operands[0], lambda: self._recorded(first, []), lambda: self._recorded(second, [])
            )
        trips, *results = self._tape.while_(
            [self.builder.const(0, i64), *operands],
            lambda _, *now: self.block(first, now)[0],
            lambda count, *now: [count + 1, *self._recorded(second, now)],
        )
        if op in self._plan.trips:
            self.copies[self._plan.trips[op]] = trips
        return results

    def _recorded(self, block: Block, arguments: Values) -> Values:
        results = self.block(block, arguments)
        self._tape.push([self.copies[x] for x in self._plan.record(block)])
        return results
