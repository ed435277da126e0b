"""Updating a decoder's cache in place, in the two cases where no array of the caller's can tell.

An output may be bound to the very memory of an input, as onnxruntime-genai binds its caches. Or it
may be returned in an `OrtValue`, which hides a `Roomy` until someone looks at its elements.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpu_vectorize._internal import Shape, Tensor, TensorGraph, growth_of
from onnx_analysis.runtime._import.values import Array


class InPlace(NamedTuple):
    """An output that overwrites the input of this name, or with None one that may be a `Roomy`."""

    input: str | None = None


HIDDEN = InPlace()
# By an output's name, how it is stored. An array is contiguous, and shares no other's memory.
Buffers: TypeAlias = Mapping[Any, Array | InPlace]


class Roomy:
    """The first steps of a longer array along one axis. One later call may write the next steps."""

    def __init__(self, memory: Array, shape: Shape) -> None:
        self.memory, self.shape, self.dtype = memory, shape, memory.dtype
        self._room = [memory]

    def elements(self) -> Array:
        return self.memory[tuple(map(slice, self.shape))]

    def take_room(self) -> Array | None:
        try:
            return self._room.pop()  # which only one thread can do
        except IndexError:
            return None


def dense(value: Any) -> Any:
    return value.elements().copy() if type(value) is Roomy else value


class Grown(NamedTuple):
    """A result that begins with the input `past`. Its memory has the shape `roomy`."""

    position: int
    past: int
    shape: Shape
    roomy: Shape

    def allocate(self, past: Array | Roomy) -> Roomy:
        """The result, with the past in its place."""
        if isinstance(past, Roomy):
            if past.memory.shape == self.roomy and (memory := past.take_room()) is not None:
                return Roomy(memory, self.shape)
            past = past.elements()
        memory = np.zeros(self.roomy, past.dtype)
        memory[tuple(map(slice, past.shape))] = past
        return Roomy(memory, self.shape)


def grown_results(
    inputs: Sequence[Tensor], results: Mapping[int, Tensor], hidden: Sequence[int]
) -> list[Grown]:
    """Those of the `hidden` results that append to an input which nothing else reads."""
    growths = {n: x for n in hidden if n in results and (x := growth_of(results[n]))}
    if not growths:
        return []
    readers, grown = TensorGraph(results.values()).count_readers(), []
    positions = {x.node: n for n, x in enumerate(inputs)}
    for position, (past, _, roomy) in growths.items():
        result = results[position]
        is_alone = readers[past] == [x.node for x in result.node.operands].count(past) == 1
        if is_alone and past in positions:
            grown.append(Grown(position, positions.pop(past), result.shape, roomy))
    return grown
