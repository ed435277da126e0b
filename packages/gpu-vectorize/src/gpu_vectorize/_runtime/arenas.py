"""The memory of a plan's temporaries."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

_ALIGNMENT, _SLAB_BYTES = 64, 1 << 25
# An arena is dropped after so many calls in a row have needed less than a quarter of it.
_MOST_IDLE_CALLS = 1000


@dataclass(slots=True)
class Arena:
    address: int
    owner: Any
    nbytes: int = 0
    idle_calls: int = 0


class Arenas(Protocol):
    def take(self, nbytes: int) -> Arena: ...

    def give_back(self, arena: Arena) -> None: ...


class _HostArenas:
    """All plans share them, so there is one for each call that has ever run at the same time.

    They are kept because the system hands out new pages one fault at a time.
    """

    def __init__(self) -> None:
        self._free: list[Arena] = []

    def take(self, nbytes: int) -> Arena:
        try:
            arena = self._free.pop()
        except IndexError:
            return _new_arena(nbytes)
        arena.idle_calls = arena.idle_calls + 1 if 4 * nbytes < arena.nbytes else 0
        if nbytes <= arena.nbytes and arena.idle_calls < _MOST_IDLE_CALLS:
            return arena
        del arena
        return _new_arena(nbytes)

    def give_back(self, arena: Arena) -> None:
        self._free.append(arena)


def _new_arena(nbytes: int) -> Arena:
    memory = aligned_bytes(nbytes)
    return Arena(memory.ctypes.data, memory, nbytes)


def aligned_bytes(nbytes: int) -> NDArray[np.uint8]:
    memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:nbytes]


def side_by_side(sizes: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
    """Aligned arrays of these bytes, in slabs so large that NumPy asks for huge pages.

    A slab lives as long as any of its arrays.
    """
    padded = [size + -size % _ALIGNMENT for size in sizes]
    starts = list(itertools.accumulate(padded, initial=0))
    for _, group in itertools.groupby(range(len(sizes)), lambda n: starts[n] // _SLAB_BYTES):
        numbers = list(group)
        first = starts[numbers[0]]
        slab = aligned_bytes(starts[numbers[-1] + 1] - first)
        yield from (slab[starts[n] - first :][: sizes[n]] for n in numbers)


HOST_ARENAS = _HostArenas()
