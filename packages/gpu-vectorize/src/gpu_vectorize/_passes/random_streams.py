"""Turning each `random` op into arithmetic on a counter.

The generator is SplitMix64 (Steele, Lea and Flood, 2014): draw `n` of a stream is a hash of
`start + n * GAMMA`. An element's `start` is a hash of its *stream number*, which is a new
parameter: the call's seed plus the element's row-major index. So no draw depends on a thread, a
lane or a layout.

    a = random      becomes     s1 = s0 + GAMMA; a = mix(s1)
    b = random                  s2 = s1 + GAMMA; b = mix(s2)

The counter passes through each `if` and `while` that draws, as one more slot.
"""

from __future__ import annotations

from collections.abc import Sequence

from gpu_vectorize._ir import Block, Builder, Copier, IndexType, Kernel, Op, Value, i64, u64

_GAMMA = 0x9E3779B97F4A7C15


def _draws(block: Block) -> bool:
    return any(op.opcode == "random" for op in block.walk())


def add_stream(kernel: Kernel, position: int) -> Kernel:
    """An equal kernel with no `random` op, which takes the stream number at this position."""
    builder, olds = Builder(kernel.name), kernel.arguments
    parameters = [builder.parameter(old.declared, old.name) for old in olds[:position]]
    number = builder.parameter(IndexType(i64), "stream")
    parameters += [builder.parameter(old.declared, old.name) for old in olds[position:]]
    return builder.finish(_Threader(builder, _start(number)).block(kernel, parameters))


def _mix(z: Value) -> Value:
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


def _start(number: Value) -> Value:
    return _mix(number.cast(u64) * _GAMMA + _GAMMA)


def draw(stream: Value, number: int) -> Value:
    """The uint64 of this number, counted from 0, in the stream that has that stream number."""
    return _mix(_start(stream) + (number + 1) * _GAMMA % 2**64)


class _Threader(Copier):
    """`_counter` is that of the code being copied."""

    def __init__(self, builder: Builder, counter: Value) -> None:
        super().__init__(builder)
        self._counter = counter

    def op(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        if op.opcode == "random":
            self._counter = (_start(operands[0]) if operands else self._counter) + _GAMMA
            return [_mix(self._counter)]
        if not any(map(_draws, op.blocks)):
            return super().op(op, operands)
        results = self._if(op, operands) if op.opcode == "if" else self._while(op, operands)
        self._counter = results[-1]
        return results[:-1]

    def _run(self, block: Block, arguments: Sequence[Value], counter: Value) -> list[Value]:
        self._counter = counter
        results = self.block(block, arguments)
        return [*results, self._counter]

    def _if(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        b, counter = self.builder, self._counter
        blocks = [b.new_block() for _ in op.blocks]
        for old, new in zip(op.blocks, blocks, strict=True):
            with b.inside(new):
                new.results = tuple(self._run(old, [], counter))
        return b.emit("if", operands, [x.type for x in blocks[0].results], op.attribute, blocks)

    def _while(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        """A test cannot pass a counter on. So one that draws has a stream of its own."""
        b, (test, body) = self.builder, op.blocks
        step = _GAMMA if _draws(test) else 0
        *results, counter = b.while_(
            [*operands, self._counter],
            lambda *now: self._run(test, now[:-1], _mix(now[-1] + step))[0],
            lambda *now: self._run(body, now[:-1], now[-1] + step),
        )
        b.current_block.ops[-1].attribute = op.attribute
        return [*results, counter + step]
