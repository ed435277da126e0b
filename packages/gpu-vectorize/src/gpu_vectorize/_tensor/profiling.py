"""What each command of a plan does, and how long it takes."""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from gpu_vectorize._tensor.ir.nodes import Address, Attend, Iota, Node, Pack, Scalar
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.schedule.fusion import Task
from gpu_vectorize._tensor.schedule.nests import Nest

if TYPE_CHECKING:
    from gpu_vectorize._tensor.pipeline import Plan

_TIMING_SECONDS = 0.5
_FEWEST_ROUNDS = 3


@dataclass(frozen=True, eq=False, slots=True)
class Work:
    """One command in the front end's terms, which are the `source`s of its nodes' origins.

    It computes `sources`, and writes the results of those in `stored` to memory. `nbytes` counts
    each element that it reads or writes once. A copy only rearranges an operand of its sources.
    """

    name: str
    sources: frozenset[Hashable]
    stored: frozenset[Hashable]
    nbytes: int
    role: Literal["copy", "loop", "product"]

    def __deepcopy__(self, memo: dict[int, Any]) -> Work:
        return self  # The front end's graph is not part of a plan.


def describe(task: Task, name: str) -> Work:
    work = task.work
    if isinstance(work, Nest):
        computed = [x.node for x in work.body]
        views = [Tensor(x.node, work.loops, x.strides) for x in {*work.loads(), *work.stores}]
        views += work.product.operands if work.product else ()
        has_product = work.product is not None
    else:
        computed, views = [work], [work.whole, *work.operands]
        has_product = isinstance(work, Attend)
    sources, nbytes = _sources(computed), _traffic(views)
    if isinstance(work, Pack) or not sources:
        return Work(name, sources or _sources(task.reads), frozenset(), nbytes, "copy")
    return Work(name, sources, _sources(task.writes), nbytes, "product" if has_product else "loop")


def _sources(nodes: Iterable[Node]) -> frozenset[Hashable]:
    return frozenset(x.origin.source for x in nodes if x.origin and x.origin.source is not None)


def _traffic(views: Iterable[Tensor]) -> int:
    """A broadcast repeats elements, and views may overlap. A gather reads one element a step."""
    touched: Counter[Node] = Counter()
    for x in views:
        if isinstance(x.node, Address):
            touched[x.node.operands[0].node] += x.size
        elif not isinstance(x.node, Iota | Scalar):
            touched[x.node] += math.prod(
                n for n, step in zip(x.shape, x.strides, strict=True) if step
            )
    return sum(min(count, node.size) * node.type.itemsize for node, count in touched.items())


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

    def run(self, plan: Plan, addresses: Sequence[Any], owners: Sequence[Any] = ()) -> None:
        for work, (_, step) in zip(plan.work, plan.steps, strict=True):
            with self.lap(work):
                step.run(addresses, owners)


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
