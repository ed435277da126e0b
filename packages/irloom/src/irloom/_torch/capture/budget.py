"""Limiting the exports that one cause can bring about, such as a number that keeps changing."""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import NamedTuple

_MOST_WAITING = 1024


class Miss(NamedTuple):
    """Why no graph fits a call. `novelty` is what is new about it, such as the new value.

    `allowance` is how many exports such a cause gets at once.
    """

    cause: str
    novelty: Hashable
    allowance: int


class Budget:
    """Each cause has its own count, so one that has run out holds up no other.

    Past its allowance, a cause gets an export only for a call that keeps coming back: twice at
    first, and twice as often after every four exports. So a value that settles is fused in the end,
    and one that never does costs nothing more.
    """

    def __init__(self) -> None:
        self._spent: collections.Counter[str] = collections.Counter()
        self._waiting: collections.Counter[Miss] = collections.Counter()

    def allows(self, miss: Miss) -> bool:
        excess = self._spent[miss.cause] - miss.allowance
        if excess < 0:
            return True
        if len(self._waiting) >= _MOST_WAITING:
            self._waiting.clear()
        self._waiting[miss] += 1
        return self._waiting[miss] >= 2 << excess // 4

    def spend(self, miss: Miss, cost: int = 1) -> None:
        self._spent[miss.cause] += cost
        self._waiting.pop(miss, None)
