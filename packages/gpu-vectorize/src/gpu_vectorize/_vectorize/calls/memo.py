"""A dictionary that cannot grow without bound."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TypeVar

T = TypeVar("T")


class Memo(dict[Hashable, T]):
    """Keeps what is costly to make, and starts afresh when it is full.

    It takes no lock, so `fork` cannot leave one held. At worst two threads make the same entry.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def keep(self, key: Hashable, value: T) -> T:
        if len(self) >= self._capacity:
            self.clear()
        self[key] = value
        return value
