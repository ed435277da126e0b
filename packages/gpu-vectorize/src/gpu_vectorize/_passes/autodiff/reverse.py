"""Reverse mode. What the way back needs is recomputed, unless memory hides it; see `tape`.

For `y = x * sin(x)` and the adjoint `dy`, the forward ops are copied and then taken last first:

    s = sin(x); y = x * s
    dx = dy * s; ds = dy * x
    dx = dx + ds * cos(x)
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

from gpu_vectorize._ir import Block, Builder, Copier, Kernel, Op, Value, i64
from gpu_vectorize._passes.autodiff.derivative import Derivative, from_slots, to_slots, working_type
from gpu_vectorize._passes.autodiff.forward import Forward
from gpu_vectorize._passes.autodiff.rules import chain
from gpu_vectorize._passes.autodiff.shadows import Shadow
from gpu_vectorize._passes.autodiff.tape import Plan, Recorder, Tape, is_access, steps_of
from gpu_vectorize._passes.extents import counted
from graph_protocol import captures

Adjoints = dict[Value, Derivative]
Flows = Sequence[Derivative | None]
Parts = Iterator[tuple[Value, Derivative]]


class Reverse:
    """Emits the adjoints of one kernel's values. `popped` has what it has read from the tape."""

    def __init__(
        self,
        builder: Builder,
        kernel: Kernel,
        active: Set[Value],
        shadows: Mapping[Value, Shadow],
        plan: Plan,
        tape: Tape,
    ) -> None:
        self._builder, self._kernel, self._active = builder, kernel, active
        self._shadows, self._plan, self._tape = shadows, plan, tape
        self._primal = Copier(builder)
        self._captures = captures(kernel)
        self.popped: dict[Value, Value] = {}

    def run(self, arguments: Sequence[Value], seeds: Flows) -> Adjoints:
        """Run the kernel, then go back through it from an adjoint for each result."""
        recorder = Recorder(self._builder, self._plan, self._tape)
        recorder.block(self._kernel, arguments)
        self._primal.copies = recorder.copies
        return self._back(self._kernel, seeds)

    def _replay(self, block: Block) -> None:
        """Give a nested block's values what they were on the way forward."""
        copies, popped = self._primal.copies, self._tape.pop(self._plan.record(block))
        self.popped |= popped
        for value in self._plan.unknown(block):
            # A value that is not on the tape reaches only code that will be pruned.
            copies[value] = popped[value] if value in popped else self._builder.const(0, value.type)
        for op in block.ops:
            if op not in self._plan.unrepeatable and op.opcode != "check":
                results = self._primal.op(op, [copies[x] for x in op.operands])
                copies.update(zip(op.results, results, strict=True))

    def _back(self, block: Block, seeds: Flows) -> Adjoints:
        adjoints: Adjoints = {}

        def add(parts: Iterable[tuple[Value, Derivative | None]]) -> None:
            for value, part in parts:
                if part and value in self._active:
                    adjoints[value] = part.plus(adjoints.get(value))

        add(zip(block.results, seeds, strict=True))
        for op in reversed(block.ops):
            flows = [adjoints.get(result) for result in op.results]
            if is_access(op):
                add(self._access(op, flows))
            elif op in self._plan.reversed and op.opcode == "while":
                add(self._backwards(op, flows))
            elif any(flows) or op in self._plan.reversed:
                add({"if": self._if, "while": self._while}.get(op.opcode, self._plain)(op, flows))
        return adjoints

    def _access(self, op: Op, flows: Flows) -> Parts:
        """A load adds its adjoint to the element's. A store takes that, and leaves zero."""
        if shadow := self._shadows.get(op.operands[0]):
            indices = [self._primal.copies[x] for x in op.operands[1:]]
            if op.opcode == "store":
                flow = shadow.load(indices[:-1])
                shadow.store(indices[:-1], None)
                yield op.operands[-1], flow
            elif flows[0]:
                shadow.add(indices, flows[0])

    def _plain(self, op: Op, flows: Flows) -> Parts:
        result, *operands = (self._primal.copies[value] for value in (op.result, *op.operands))
        (flow,) = filter(None, flows)
        for position, operand in enumerate(op.operands):
            if operand in self._active and (part := chain(op, position, flow, result, operands)):
                yield operand, part._replace(value=part.value.cast(working_type(operand.type)))

    def _if(self, op: Op, flows: Flows) -> Parts:
        inputs = self._inputs(op)

        def through(block: Block) -> list[Value]:
            self._replay(block)
            adjoints = self._back(block, flows)
            return to_slots(self._builder, [(value, adjoints.get(value)) for value in inputs])

        (condition,), (then, otherwise) = op.operands, op.blocks
        slots = self._tape.if_(
            self._primal.copies[condition], lambda: through(then), lambda: through(otherwise)
        )
        return zip(inputs, from_slots(slots), strict=True)

    def _while(self, op: Op, flows: Flows) -> Parts:
        """A loop that needs no memory runs in forward mode, once for each input, with no tape."""
        copies = self._primal.copies
        for value in self._inputs(op):
            forward = Forward(self._builder, self._active, {})
            forward.copies = {v: copies[v] for block in op.blocks for v in self._captures[block]}
            forward.tangents[value] = Derivative(self._builder.const(1, working_type(value.type)))
            forward.op(op, [copies[operand] for operand in op.operands])
            for result, flow in zip(op.results, flows, strict=True):
                if flow:
                    slope, type_ = forward.tangents[result], working_type(value.type)
                    product = (flow.value * slope.value).cast(type_)
                    yield value, Derivative(product, flow.live).only_if(slope.live)

    def _backwards(self, loop: Op, flows: Flows) -> Parts:
        """Take a loop's iterations last first, with the adjoints of its state and captures."""
        b, copies, body = self._builder, self._primal.copies, loop.blocks[1]
        slots = [n for n, result in enumerate(loop.results) if result in self._active]
        state, outer = (
            [body.arguments[n] for n in slots],
            self._active_scalars(self._captures[body]),
        )
        firsts = dict(zip(body.arguments, (copies[x] for x in loop.operands), strict=True))

        def step(left: Value, *now: Value) -> list[Value]:
            carried, iteration = from_slots(now), left - 1
            for counter, amount in steps_of(body).items():
                copies[counter] = firsts[counter] + iteration.cast(counter.type) * amount
            self._replay(body)
            seeds = dict(zip(slots, carried, strict=False))
            adjoints = self._back(body, [seeds.get(n) for n in range(len(body.results))])
            for value, so_far in zip(outer, carried[len(slots) :], strict=True):
                adjoints[value] = so_far.plus(adjoints.get(value))
            return [iteration, *to_slots(b, [(x, adjoints.get(x)) for x in (*state, *outer)])]

        last = [*zip(state, (flows[n] for n in slots), strict=True), *((x, None) for x in outer)]
        start = [self._trips(loop), *to_slots(b, last)]
        _, *found = self._tape.while_(start, lambda left, *_: left > 0, step)
        return zip([*(loop.operands[n] for n in slots), *outer], from_slots(found), strict=True)

    def _trips(self, loop: Op) -> Value:
        copies, form = self._primal.copies, counted(loop)
        if form is None:
            return copies[self._plan.trips[loop]]
        known = form.bound.constant  # which may be defined inside the loop
        bound = copies[form.bound] if known is None else self._builder.const(known, i64)
        return bound - copies[loop.operands[form.slot]]

    def _inputs(self, op: Op) -> list[Value]:
        """The active values from outside that an `if` or a `while` uses."""
        used = [*op.operands, *(value for block in op.blocks for value in self._captures[block])]
        return self._active_scalars(dict.fromkeys(used))

    def _active_scalars(self, values: Iterable[Value]) -> list[Value]:
        return [value for value in values if value in self._active and not value.has_core]
