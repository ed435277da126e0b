"""Forward mode: a copy of the ops that carries a tangent beside each active value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set

from gpu_vectorize._ir import Block, Builder, Copier, Op, Value
from gpu_vectorize._passes.autodiff.derivative import Derivative, from_slots, to_slots, working_type
from gpu_vectorize._passes.autodiff.rules import chain
from gpu_vectorize._passes.autodiff.shadows import Shadow


class Forward(Copier):
    """Set `tangents` for some values, copy the ops that use them, and read it for the results."""

    def __init__(
        self, builder: Builder, active: Set[Value], shadows: Mapping[Value, Shadow]
    ) -> None:
        super().__init__(builder)
        self.tangents: dict[Value, Derivative] = {}
        self._active, self._shadows = active, shadows

    def op(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        if op.opcode in ("load", "store") and (shadow := self._shadows.get(op.operands[0])):
            if op.opcode == "load":
                self.tangents[op.result] = shadow.load(operands[1:])
            else:
                shadow.store(operands[1:-1], self.tangents.get(op.operands[-1]))
            return super().op(op, operands)
        if self._active.isdisjoint(op.results):
            return super().op(op, operands)
        if op.blocks:
            outputs = self._if(op, *operands) if op.opcode == "if" else self._while(op, operands)
            return self._take(op, op.results, outputs)
        (result,) = super().op(op, operands)
        for position, operand in enumerate(op.operands):
            tangent = self.tangents.get(operand)
            if tangent and (part := chain(op, position, tangent, result, operands)):
                part = part._replace(value=part.value.cast(working_type(result.type)))
                self.tangents[op.result] = part.plus(self.tangents.get(op.result))
        return [result]

    def _if(self, op: Op, condition: Value) -> Sequence[Value]:
        then, otherwise = op.blocks
        return self.builder.if_(
            condition, lambda: self._run(op, then, []), lambda: self._run(op, otherwise, [])
        )

    def _while(self, op: Op, state: Sequence[Value]) -> Sequence[Value]:
        test, body = op.blocks
        return self.builder.while_(
            [*state, *self._slots(op, op.operands)],
            lambda *now: self.block(test, now[: len(state)])[0],
            lambda *now: self._run(op, body, self._take(op, body.arguments, now)),
        )

    def _run(self, op: Op, block: Block, arguments: Sequence[Value]) -> list[Value]:
        return [*self.block(block, arguments), *self._slots(op, block.results)]

    def _slots(self, op: Op, values: Sequence[Value]) -> list[Value]:
        """The tangents of those values that stand in an active slot of the op."""
        carried = self._carried(op, values)
        return to_slots(self.builder, [(value, self.tangents.get(value)) for value in carried])

    def _take(self, op: Op, values: Sequence[Value], slots: Sequence[Value]) -> Sequence[Value]:
        """Note the tangents that follow the values' own slots, and return the latter."""
        flows = from_slots(slots[len(values) :])
        self.tangents.update(zip(self._carried(op, values), flows, strict=True))
        return slots[: len(values)]

    def _carried(self, op: Op, values: Sequence[Value]) -> list[Value]:
        pairs = zip(values, op.results, strict=True)
        return [value for value, result in pairs if result in self._active]
