"""A bounded cache for what is made while serving, and the lock under which it is made."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from gpu_vectorize._targets.cpu.native import system

_K = TypeVar("_K", bound=Hashable)
_V = TypeVar("_V")


class LruCache(Generic[_K, _V]):
    """Keeps the entries that were used last. Any thread may `get`, even while one `put`s."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._entries = capacity, OrderedDict[_K, _V]()

    def get(self, key: _K) -> _V | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key]
        except KeyError:
            return None

    def put(self, key: _K, value: _V) -> _V:
        self._entries[key] = value
        if len(self._entries) > self._capacity:
            self._entries.popitem(last=False)
        return value

    def items(self) -> list[tuple[_K, _V]]:
        """From the one that was used last."""
        return list(self._entries.items())[::-1]


_locks = [threading.RLock()]


def planning_lock() -> threading.RLock:
    """Threads that want the same new plan wait for one of them, and do not all make it."""
    return _locks[0]


# A child process has no thread that could release its parent's lock.
system.at_fork(after_in_child=lambda: _locks.insert(0, threading.RLock()))
