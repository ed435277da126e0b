"""The operand from which each element of a call learns the number of its random stream."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_vectorize._ir import ArrayType, Value
from gpu_vectorize._tensor.ir.sizes import Ints
from gpu_vectorize._tensor.ir.strides import broadcast_shapes
from gpu_vectorize._vectorize.calls.geometry import Geometry, dense
from gpu_vectorize._vectorize.calls.routine import Routine

SEEDS = 1 << 62  # which leaves room in an int64 for any index

_given_seed: ContextVar[int | None] = ContextVar("seed", default=None)


@dataclass(frozen=True)
class Streams:
    """Stands for the array `seed + np.arange(size).reshape(shape)`, and takes no memory."""

    seed: int
    shape: Ints

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def geometry(self) -> Geometry:
        return dense(self.shape, tuple(range(self.ndim)), 1)

    def narrow(self, axis: int, start: int, length: int) -> Streams:
        """A slice along the first axis that has more than one element."""
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return Streams(self.seed + start * self.geometry.strides[axis], shape)


def loop_shape(parameter: Value, operand: Any) -> Ints:
    """The axes of an operand that a launch runs over."""
    core_ndim = parameter.declared.ndim if isinstance(parameter.declared, ArrayType) else 0
    return tuple(operand.shape[: operand.ndim - core_ndim])


def draw_seed() -> int:
    """One draw from NumPy's global state, unless the call is `seeded`."""
    given = _given_seed.get()
    return int(np.random.randint(SEEDS, dtype=np.int64)) if given is None else given


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Give the seed to a call that is part of an earlier one, as that on a Dask chunk is."""
    token = _given_seed.set(seed)
    try:
        yield
    finally:
        _given_seed.reset(token)


def with_streams(
    routine: Routine, operands: Sequence[Any], outs: Sequence[Any] = (), where: Any = True
) -> Sequence[Any]:
    """The operands of a call, and after them new streams if the routine draws random numbers."""
    if not routine.draws:
        return operands
    loops = [tuple(np.shape(where)), *map(loop_shape, routine.parameters, operands)]
    for out, output in zip(outs, routine.outputs, strict=False):
        if out is not None:
            loops.append(tuple(out.shape[: out.ndim - len(output.dims)]))
    return [*operands, Streams(draw_seed(), broadcast_shapes(*loops))]
