"""Building a counted loop. Its body is ordinary nodes, which read what `carry` and `slice` give.

    loop = CountedLoop(x.shape[0])
    total = loop.carry(zeros)
    new_total = add(total, loop.slice(x))
    (last,), (running,) = loop.finish([new_total], [new_total])

A node that reads neither is loop-invariant, and so is computed once, before the loop.
"""

from __future__ import annotations

from collections.abc import Sequence

from gpu_vectorize._ir import u8
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.nodes import Carried, Final, Iterations, Loop, Sliced, Stacked
from gpu_vectorize._tensor.ir.sizes import Size
from gpu_vectorize._tensor.ir.strides import row_major
from gpu_vectorize._tensor.ir.tensor import Tensor


class CountedLoop:
    """One iteration needs no loop, and neither does a state without elements."""

    def __init__(self, count: Size) -> None:
        self._iterations = Iterations(count)
        self._states: list[Tensor] = []

    def carry(self, initial: Tensor) -> Tensor:
        """A new state, as an iteration finds it."""
        state, shape, number = initial, initial.shape, len(self._states)
        if self._iterations.count > 1 and initial.size:
            node = Carried(state.type, shape, row_major(shape), (state,), self._iterations, number)
            state = node.whole
        self._states.append(state)
        return state

    def slice(self, sequence: Tensor) -> Tensor:
        """An iteration's own element, along the first axis."""
        if not sequence.size:
            return ops.full(sequence.shape[1:], 0, sequence.type)
        if self._iterations.count == 1:
            return sequence.select(0, 0)
        x = ops.in_memory(sequence)
        return Sliced(x.type, x.shape[1:], x.strides[1:], (x,), self._iterations).whole

    def finish(
        self, states: Sequence[Tensor], elements: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """From what an iteration gives, the last states and the sequences of those elements."""
        count = self._iterations.count
        if count == 1:
            return list(states), [x.unsqueeze(0) for x in elements]
        if not count:
            return list(self._states), [ops.full((0, *x.shape), 0, x.type) for x in elements]
        pairs = [pair for pair in zip(self._states, states, strict=True) if pair[0].size]
        operands = tuple(x for pair in pairs for x in pair)
        loop = Loop(u8, (), (), operands, self._iterations).whole
        finals = [
            Final(x.type, x.shape, x.strides, (loop, x)).whole if x.size else x
            for x in self._states
        ]
        stacks = []
        for x in elements:
            shape = (count, *x.shape)
            stack = Stacked(x.type, shape, row_major(shape), (loop, x)).whole
            stacks.append(stack if x.size else ops.full(shape, 0, x.type))
        return finals, stacks
