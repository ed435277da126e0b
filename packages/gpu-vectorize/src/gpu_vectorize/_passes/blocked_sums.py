"""Adding float32s in float32, a block at a time, where a loop adds each in float64.

    for i in range(n):                  for block in range(0, n, 16):
        total += float64(x[i])              part = x[block] + x[block + 1] + ...
                                            total += float64(part)

That spares most conversions, and is as accurate as NumPy's pairwise sum, whose blocks are as long.
"""

from __future__ import annotations

from collections.abc import Sequence

from gpu_vectorize._ir import FAST, LIKE_FLOAT32, Builder, Copier, Kernel, Op, Value, f32, f64, i64
from gpu_vectorize._passes.extents import counted

_BLOCK_BITS = 4


def block_sums(kernel: Kernel) -> Kernel:
    if not any(op.attribute == LIKE_FLOAT32 for op in kernel.walk()):
        return kernel
    return _Blocker(Builder(kernel.name)).kernel(kernel)


class _Blocker(Copier):
    def op(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        form = counted(op) if op.opcode == "while" and len(operands) == 2 else None
        if form is None or (term := _term(op, 1 - form.slot)) is None:
            return super().op(op, operands)
        b, body = self.builder, op.blocks[1]
        known = form.bound.constant  # which may be defined inside the loop
        bound = self.copies[form.bound] if known is None else b.const(known, form.bound.type)
        order = slice(None, None, -1 if form.slot else 1)  # from the counter and then the total

        first = operands[form.slot]

        def add_block(number: Value, total: Value) -> list[Value]:
            def add_term(index: Value, part: Value) -> list[Value]:
                self.block(body, [index, total][order])  # its own sum is left unused
                return [index + 1, *b.emit("add", [part, self.copies[term]], [f32], FAST)]

            start = first + (number << _BLOCK_BITS)
            stop = b.op("minimum", start + (1 << _BLOCK_BITS), bound)
            state = [start, b.const(0, f32)]
            _, part = b.while_(state, lambda index, _: index < stop, add_term, brief=True)
            return [number + 1, total + part.cast(f64)]

        blocks = (bound - first - 1 >> _BLOCK_BITS) + 1
        state = [b.const(0, i64), operands[1 - form.slot]]
        _, total = b.while_(state, lambda number, _: number < blocks, add_block)
        return [b.op("maximum", first, bound), total][order]


def _term(loop: Op, slot: int) -> Value | None:
    """The float32 that each iteration adds to this slot, if it is such a sum."""
    body = loop.blocks[1]
    definitions = {op.results[0]: op for op in body.ops if op.results}
    step = definitions.get(body.results[slot])
    if not step or step.attribute != LIKE_FLOAT32 or step.operands[0] is not body.arguments[slot]:
        return None
    cast = definitions.get(step.operands[1])
    is_widened = cast and cast.opcode == "cast" and cast.operands[0].type == f32
    return cast.operands[0] if cast and is_widened else None
