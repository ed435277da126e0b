"""What a `reduce` or a `scan` combines its elements with."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gpu_vectorize._ir.builder import Builder
from gpu_vectorize._ir.nodes import Kernel
from gpu_vectorize._ir.types import Type
from gpu_vectorize._ir.values import Number, Value


@dataclass(frozen=True, eq=False, repr=False)
class Combiner:
    """An associative and commutative function of two states, and the state that changes nothing.

    A state is a tuple of numbers. `kernel` takes two states and gives one, in straight-line code
    without math functions, so that a target can emit it at any vector width.
    """

    name: str
    kernel: Kernel
    identity: tuple[Number, ...]

    def __repr__(self) -> str:
        return self.name

    @property
    def types(self) -> list[Type]:
        return [result.type for result in self.kernel.results]

    @classmethod
    def of(
        cls,
        name: str,
        identity: dict[str, tuple[Type, Number]],
        combine: Callable[..., Sequence[Value]],
    ) -> Combiner:
        """`identity` names the parts of a state. `combine` takes the parts of one, then another."""
        builder = Builder(name, fastmath=True)  # so that a sum of products may use FMAs
        parts = [builder.parameter(type_, part) for part, (type_, _) in [*identity.items()] * 2]
        return cls(name, builder.finish(combine(*parts)), tuple(n for _, n in identity.values()))


def extreme_of(type_: Type, *, greatest: bool) -> Number:
    """The greatest or the least value of a type."""
    if type_.kind == "float":
        return math.inf if greatest else -math.inf
    limits = np.iinfo(type_.dtype)
    return limits.max if greatest else limits.min


@functools.cache
def combiner(opcode: str, type_: Type) -> Combiner:
    """The combiner that is one op: `add`, `mul`, `minimum` or `maximum`."""
    identity = {"add": 0, "mul": 1}.get(opcode, extreme_of(type_, greatest=opcode == "minimum"))
    return Combiner.of(opcode, {"x": (type_, identity)}, lambda a, b: [a.builder.op(opcode, a, b)])
