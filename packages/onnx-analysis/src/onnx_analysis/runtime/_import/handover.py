"""What a trace that has stopped leaves to the next: the values that are still needed.

Their sizes keep only the symbols that they use, numbered afresh. So traces that came different ways
can share what follows. A vocoder is compiled once, whatever the counts of the masks before it were.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from gpu_vectorize._internal import FrozenNodes, Size, Tensor, fingerprint, ops, sizes, template
from onnx_analysis.runtime._import.instructions import Slot
from onnx_analysis.runtime._import.values import Array, SubByte, Term, Value, from_elements


class Handover:
    """Each live slot is one of the `constants`, has elements that sizes give, or is in an array.

    `positions` says which array a slot has, and `symbols` are those of the trace before that the
    next one takes as its numbers. Either of two handovers of equal `key` can serve both.
    """

    def __init__(self, live: Mapping[Slot, Term], in_arrays: Collection[Slot]) -> None:
        self.constants: dict[Slot, Value] = {}
        self.positions: dict[Slot, int] = {}
        arrays: dict[Term, int] = {}
        lists, frozen = {}, FrozenNodes()
        for slot, term in live.items():
            if slot not in in_arrays and is_fixed(term, frozen):
                self.constants[slot] = term.value
            elif slot not in in_arrays and term.array is not None:
                lists[slot] = term.tensor.type, term.array.shape, term.array.ravel().tolist()
            else:
                self.positions[slot] = arrays.setdefault(term, len(arrays))
        self.arrays, self.types = list(arrays), [term.stored.type for term in arrays]

        shapes = [term.shape for term in arrays]
        used = [size for shape in shapes for size in shape]
        used += (element for _, _, elements in lists.values() for element in elements)
        symbols = sizes.symbols_of(used)
        self.symbols, self._places = tuple(symbols.values()), list(symbols)
        self._translate = template((shapes, lists), symbolic=True)
        new_shapes, new_lists = self._translated(sizes.SizeClass([2] * len(symbols)).inputs)
        self.key: Hashable = (
            tuple((slot, _identity(value)) for slot, value in self.constants.items()),
            tuple(self.positions.items()),
            tuple(new_lists),
            repr((self.types, new_shapes, list(new_lists.values()))),
        )

    def received(self, numbers: Sequence[Size]) -> tuple[list[Tensor], dict[Slot, Value]]:
        """In the next trace's symbols, an input for each array and the values of other slots."""
        shapes, lists = self._translated(numbers)
        known = {
            slot: from_elements(objects(elements).reshape(shape), type_)
            for slot, (type_, shape, elements) in lists.items()
        }
        return list(map(ops.placeholder, self.types, shapes)), {**self.constants, **known}

    def _translated(self, numbers: Sequence[Size]) -> Any:
        spread = [0] * (max(self._places, default=-1) + 1)
        for place, number in zip(self._places, numbers, strict=False):
            spread[place] = number
        return self._translate(spread)


def is_fixed(term: Term, frozen: FrozenNodes) -> bool:
    """Whether a term is the same in every call."""
    if term.constant is not None:
        return True
    x = term.stored
    return frozen.weights(x.node) is not None and sizes.is_static(*x.shape, *x.strides, x.offset)


def objects(elements: Sequence[Any]) -> Array:
    return np.fromiter(elements, object, len(elements))


def _identity(value: Value) -> Hashable:
    if isinstance(value, SubByte):
        return fingerprint(value.codes), value.element_type
    return fingerprint(value) if isinstance(value, Tensor) else id(value)
