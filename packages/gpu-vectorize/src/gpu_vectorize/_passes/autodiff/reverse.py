"""Reverse mode. A kernel has no memory for a tape, so what the way back needs is recomputed.

For `y = x * sin(x)` and the adjoint `dy`, the forward ops are copied and then taken last first:

    s = sin(x); y = x * s
    dx = dy * s; ds = dy * x
    dx = dx + ds * cos(x)
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence, Set

from gpu_vectorize._ir import Block, Builder, Copier, Kernel, Op, Value
from gpu_vectorize._passes.autodiff.derivative import Derivative, from_slots, to_slots, working_type
from gpu_vectorize._passes.autodiff.forward import Forward
from gpu_vectorize._passes.autodiff.rules import chain
from graph_protocol import captures

Adjoints = dict[Value, Derivative]
Parts = Iterator[tuple[Value, Derivative]]


class Reverse:
    """Emits the adjoints of one kernel's values."""

    def __init__(self, builder: Builder, kernel: Kernel, active: Set[Value]) -> None:
        self._builder, self._active = builder, active
        self._primal = Copier(builder)
        self._captures = captures(kernel)

    def block(
        self, block: Block, arguments: Sequence[Value], seeds: Iterable[Derivative | None]
    ) -> Adjoints:
        """Run a block, then go back through it from an adjoint for each result."""
        self._primal.block(block, arguments)
        adjoints: Adjoints = {}

        def add(parts: Iterable[tuple[Value, Derivative | None]]) -> None:
            for value, part in parts:
                if part and value in self._active:
                    adjoints[value] = part.plus(adjoints.get(value))

        add(zip(block.results, seeds, strict=True))
        for op in reversed(block.ops):
            flows = [adjoints.get(result) for result in op.results]
            if any(flows):
                add({"if": self._if, "while": self._while}.get(op.opcode, self._plain)(op, flows))
        return adjoints

    def _plain(self, op: Op, flows: Sequence[Derivative | None]) -> Parts:
        result, *operands = (self._primal.copies[value] for value in (op.result, *op.operands))
        (flow,) = filter(None, flows)
        for position, operand in enumerate(op.operands):
            if operand in self._active and (part := chain(op, position, flow, result, operands)):
                yield operand, part._replace(value=part.value.cast(working_type(operand.type)))

    def _if(self, op: Op, flows: Sequence[Derivative | None]) -> Parts:
        inputs = self._inputs(op)

        def through(block: Block) -> list[Value]:
            adjoints = self.block(block, [], flows)
            return to_slots(self._builder, [(value, adjoints.get(value)) for value in inputs])

        (condition,), (then, otherwise) = op.operands, op.blocks
        slots = self._builder.if_(
            self._primal.copies[condition], lambda: through(then), lambda: through(otherwise)
        )
        return zip(inputs, from_slots(slots), strict=True)

    def _while(self, op: Op, flows: Sequence[Derivative | None]) -> Parts:
        """A loop cannot run backwards, so it runs in forward mode, once for each input."""
        copies = self._primal.copies
        for value in self._inputs(op):
            forward = Forward(self._builder, self._active)
            forward.copies = {v: copies[v] for block in op.blocks for v in self._captures[block]}
            forward.tangents[value] = Derivative(self._builder.const(1, working_type(value.type)))
            forward.op(op, [copies[operand] for operand in op.operands])
            for result, flow in zip(op.results, flows, strict=True):
                if flow:
                    slope, type_ = forward.tangents[result], working_type(value.type)
                    product = (flow.value * slope.value).cast(type_)
                    yield value, Derivative(product, flow.live).only_if(slope.live)

    def _inputs(self, op: Op) -> list[Value]:
        """The active values from outside that an `if` or a `while` uses."""
        used = [*op.operands, *(value for block in op.blocks for value in self._captures[block])]
        return [value for value in dict.fromkeys(used) if value in self._active]
