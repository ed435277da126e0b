"""Timing a model's calls, and each command of its plans."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

_TIMING_SECONDS = 0.5
_FEWEST_ROUNDS = 3


class Timing(NamedTuple):
    """How often something ran in one call of a model, and for how long in all."""

    launches: int
    seconds: float


class Stopwatch:
    """Times the parts of one call. While it is the `current` one, plans run a command at a time.

    `wait` returns when the device has finished its work.
    """

    current: ContextVar[Stopwatch | None] = ContextVar("stopwatch", default=None)

    def __init__(self, wait: Callable[[], object]) -> None:
        self.laps: defaultdict[Hashable, list[float]] = defaultdict(list)
        self.seconds = 0.0
        self._wait = wait

    @contextmanager
    def lap(self, key: Hashable) -> Iterator[None]:
        """Time a block, less the laps inside it."""
        before, start = self.seconds, time.perf_counter()
        yield
        self._wait()
        elapsed = time.perf_counter() - start
        self.laps[key].append(elapsed - (self.seconds - before))
        self.seconds = before + elapsed


def time_whole(call: Callable[[], object], wait: Callable[[], object] = tuple) -> float:
    """The best time of a call."""
    best = math.inf
    for _ in _rounds(call):
        start = time.perf_counter()
        call()
        wait()
        best = min(best, time.perf_counter() - start)
    return best


def time_parts(
    call: Callable[[], object], wait: Callable[[], object] = tuple
) -> dict[Hashable, Timing]:
    """The best time of each `Work` in a call, and of each other lap, in running order."""

    def timed() -> Stopwatch:
        token = Stopwatch.current.set(watch := Stopwatch(wait))
        try:
            call()
        finally:
            Stopwatch.current.reset(token)
        return watch

    best: dict[Hashable, Timing] = {}
    for _ in _rounds(timed):
        for key, laps in timed().laps.items():
            timing = Timing(len(laps), sum(laps))
            best[key] = min(best.get(key, timing), timing)
    return best


def _rounds(warm_up: Callable[[], object]) -> Iterator[int]:
    warm_up()  # The first call compiles.
    rounds, deadline = 0, time.perf_counter() + _TIMING_SECONDS
    while rounds < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        yield (rounds := rounds + 1)
