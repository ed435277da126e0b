"""Recurrent layers, in float32: one matmul for the whole input, and then a counted loop.

A layer's directions are a batch axis of every tensor, so that one loop runs both. A cell takes
its input's projection, of (directions, batch, gates x width), and states of one such width.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from gpu_vectorize._functions import composites, op
from gpu_vectorize._ir import Value, i64
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.strides import ShapeError, row_major
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library.arrays.loops import CountedLoop
from gpu_vectorize._tensor.library.arrays.matmul import matmul
from gpu_vectorize._tensor.library.layers.normalization import affine

Activation: TypeAlias = Callable[[Tensor], Tensor]


def sigmoid(x: Tensor) -> Tensor:
    return ops.map(composites.sigmoid, x)


def tanh(x: Tensor) -> Tensor:
    return ops.map(lambda a: op("tanh", a), x)


def _add(x: Tensor, y: Tensor | None) -> Tensor:
    return affine(x, None, y)


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    return matmul(x, weight.transpose(1, 2))


def _gates(x: Tensor, order: str, axis: int = 2) -> dict[str, Tensor]:
    """The equal parts of an axis, by their letters."""
    parts = x.split_axis(axis, len(order), x.shape[axis] // len(order))
    return {letter: parts.select(axis, number) for number, letter in enumerate(order)}


class Cell(Protocol):
    def step(self, projected: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        """The next states, of which the first is the output."""


class Elman(NamedTuple):
    """As in every cell, the `weight` for the state is of (directions, gates x width, width)."""

    weight: Tensor
    activation: Activation = tanh

    def step(self, projected: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        return [self.activation(_add(_linear(states[0], self.weight), projected))]


class Lstm(NamedTuple):
    """`order` has the letters of the input, forget and output gates, and of the `c`andidate.

    The `peepholes` are the cell state's weights in the gates `iof`. With `is_coupled`, the cell
    forgets as much as it takes in. The output goes through any `projection`.
    """

    weight: Tensor
    order: str
    gate: Activation = sigmoid
    candidate: Activation = tanh
    output: Activation = tanh
    peepholes: Tensor | None = None
    is_coupled: bool = False
    projection: Tensor | None = None

    def step(self, projected: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        hidden, cell = states
        sums = _gates(_add(_linear(hidden, self.weight), projected), self.order)

        def opened(letter: str, cell: Tensor) -> Tensor:
            if self.peepholes is None:
                return self.gate(sums[letter])
            return self.gate(affine(cell, _gates(self.peepholes, "iof")[letter], sums[letter]))

        taken = opened("i", cell)
        kept = ops.map(lambda i: 1 - i, taken) if self.is_coupled else opened("f", cell)
        cell = affine(kept, cell, ops.multiply(taken, self.candidate(sums["c"])))
        hidden = ops.multiply(opened("o", cell), self.output(cell))
        return [_linear(hidden, self.projection) if self.projection else hidden, cell]


class Gru(NamedTuple):
    """`order` has the letters of the `r`eset gate, the update gate `z`, and last the `c`andidate.

    The reset gate scales the state's product and its `bias`, or with `resets_state` the state.
    """

    weight: Tensor
    bias: Tensor | None
    order: str
    gate: Activation = sigmoid
    candidate: Activation = tanh
    resets_state: bool = False

    def step(self, projected: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        (hidden,), width = states, states[0].shape[2]
        if self.resets_state:
            projected = _add(projected, self.bias)
            sums = _gates(_linear(hidden, self.weight.slice(1, 0, 2 * width)), self.order[:2])
        else:
            sums = _gates(_add(_linear(hidden, self.weight), self.bias), self.order)
        inputs = _gates(projected, self.order)
        reset, update = (self.gate(_add(sums[letter], inputs[letter])) for letter in "rz")
        if self.resets_state:
            recalled = _linear(ops.multiply(reset, hidden), self.weight.slice(1, 2 * width, None))
        else:
            recalled = ops.multiply(reset, sums["c"])
        candidate = self.candidate(_add(recalled, inputs["c"]))
        return [ops.map(lambda z, h, c: op("fma", z, h - c, c), update, hidden, candidate)]


def layer(
    cell: Cell,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial: Sequence[Tensor],
    is_reversed: Sequence[bool],
    lengths: Tensor | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """The outputs for (time, batch, features), as (time, directions, batch, width), and the states.

    `weight` and `bias` project the input. Past one of the `lengths`, the outputs are zeros.
    """
    steps, batch, features = x.shape
    directions, sums, _ = weight.shape
    if any(state.shape[:2] != (len(is_reversed), batch) for state in initial):
        raise ShapeError(f"a first state does not fit {directions} directions of {batch} rows")

    def in_running_order(y: Tensor) -> Tensor:
        if len(is_reversed) == 1:
            return y.flip(0) if is_reversed[0] else y
        parts = [y.slice(1, n, n + 1) for n in range(len(is_reversed))]
        flipped = [y.flip(0) if flips else y for y, flips in zip(parts, is_reversed, strict=True)]
        return ops.concat(flipped, 1, row_major(y.shape))

    products = _add(_linear(ops.reshape(x, (1, steps * batch, features)), weight), bias)
    projected = ops.reshape(products, (directions, steps, batch, sums)).transpose(0, 1)
    loop = CountedLoop(steps)
    states = list(map(loop.carry, initial))
    results = cell.step(loop.slice(in_running_order(projected)), states)
    if [y.shape for y in results] != [y.shape for y in states]:
        raise ShapeError("the weights do not fit the states")
    output = results[0]
    if lengths is not None:
        times = ops.index_along(0, (steps, directions, batch, 1))
        ends = ops.reshape(ops.cast(lengths, i64), (batch, 1))
        runs = loop.slice(in_running_order(ops.map(Value.__lt__, times, ends)))
        results = [ops.map(Value.select, runs, *pair) for pair in zip(results, states, strict=True)]
        output = ops.map(lambda is_running, y: is_running.select(y, 0), runs, output)
    finals, (outputs,) = loop.finish(results, [output])
    return in_running_order(outputs), finals
