"""Joining nests into as few launches as possible.

Nests are taken in order. Each joins an earlier launch that stores what it loads, or that streams
the same memory, if one set of loops suits both. An element that the launch computes is then used
from a register, and is no longer stored once nothing else loads it.

    t = x + y
    s = t.sum(-1, keepdims=True)    joins the launch of `t`, whose inner loop becomes its row
    z = t / s                       joins too, and then neither `t` nor `s` is stored
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count
from operator import attrgetter, mul

from gpu_vectorize._tensor.ir.nodes import Address, Element, Iota, Node, Scalar
from gpu_vectorize._tensor.ir.sizes import Size, exact_quotient, same, same_sizes, typical
from gpu_vectorize._tensor.schedule.inlining import MOST_ELEMENTS
from gpu_vectorize._tensor.schedule.nests import Nest, arrays_of

# More streams of stores than this thrash the cache's ways and spill registers.
_MOST_STORES = 8
# A nest looks this far back among the launches that touch each of its arrays.
_MOST_CANDIDATES = 4


@dataclass(eq=False)
class Task:
    """One step of a plan: a nest, or else a node that has a launch of its own."""

    work: Nest | Node
    reads: set[Node]
    position: int = 0
    has_readers: bool = field(default=False, repr=False)

    @property
    def writes(self) -> list[Node]:
        return [x.node for x in self.work.stores] if isinstance(self.work, Nest) else [self.work]


def fuse_nests(nests: Mapping[Node, Sequence[Nest]], outputs: Collection[Node]) -> list[Task]:
    """The tasks that store `outputs`, in an order in which they can run."""
    tasks: list[Task] = []
    for node, pieces in nests.items():
        tasks += [Task(x, x.reads()) for x in pieces] or [Task(node, _operand_nodes(node))]
    fuser = _Fuser(Counter([*outputs, *(node for task in tasks for node in task.reads)]))
    return sorted([task for task in tasks if not fuser.absorbs(task)], key=attrgetter("position"))


def _operand_nodes(node: Node) -> set[Node]:
    return {x.node for x in node.operands}


class _Fuser:
    def __init__(self, readers: Counter[Node]) -> None:
        self._readers = readers  # how many tasks, past or future, load each node
        self._writers: defaultdict[Node, list[Task]] = defaultdict(list)
        self._loaders: defaultdict[Node, list[Task]] = defaultdict(list)
        self._positions = count()

    def absorbs(self, task: Task) -> bool:
        """Join a task into an earlier one, or else place it last."""
        producers = {writer for node in task.reads for writer in self._writers[node]}
        siblings = {x for node in task.reads for x in self._loaders[node][-_MOST_CANDIDATES:]}
        reads, writes = task.reads, task.writes
        host = next(
            (x for x in _latest(producers, siblings) if self._join(x, task, producers)), None
        )
        if host is None:
            task.position = next(self._positions)
        for producer in producers - {host}:
            producer.has_readers = True
        for node in writes:
            self._writers[node].append(host or task)
        for node in reads:
            self._loaders[node].append(host or task)
        return host is not None

    def _join(self, host: Task, task: Task, producers: set[Task]) -> bool:
        # If the task reads what a later launch stores, the joined launch must move to the end.
        # It can do that only while no other launch reads its results.
        must_wait = any(producer.position > host.position for producer in producers)
        if not (isinstance(host.work, Nest) and isinstance(task.work, Nest)):
            return False
        if (must_wait and host.has_readers) or not (both := _joined(host.work, task.work)):
            return False
        reads = both.reads()
        change = Counter(reads)
        change.subtract([*host.reads, *task.reads])
        both.stores = [x for x in both.stores if self._readers[x.node] + change[x.node]]
        if len(both.stores) > _MOST_STORES:
            return False
        self._readers.update(change)
        host.work, host.reads = both, reads
        if must_wait:
            host.position = next(self._positions)
        return True


def _latest(*groups: Iterable[Task]) -> Iterable[Task]:
    """The latest few of each group, in the order of the groups."""
    by_position = (sorted(group, key=attrgetter("position"), reverse=True) for group in groups)
    return dict.fromkeys(task for group in by_position for task in group[:_MOST_CANDIDATES])


def _joined(first: Nest, second: Nest) -> Nest | None:
    """One nest that does the work of both, if that is possible and saves memory traffic."""
    if second.tiled or len(first.body) + len(second.body) > MOST_ELEMENTS:
        return None
    pair = _aligned(first, second)
    if not pair or (first.tiled and not _is_epilogue(pair[1], first)):
        return None
    first, second = pair
    written, loads = {x.node for x in first.stores}, set(second.loads())
    forwarded = loads.intersection(first.stores)
    if not written.isdisjoint(arrays_of(loads - forwarded)):
        return None  # another step of the loops stores that element
    shared = () if first.tiled else first.elements() & second.elements()
    if not forwarded and not any(map(_is_streamed, shared)):
        return None
    row = second.row if first.row is None else first.row
    return Nest(
        first.loops, first.stores + second.stores, row, first.body | second.body, first.tiled
    )


def _is_epilogue(nest: Nest, tiled: Nest) -> bool:
    """Whether a nest can run on each tile of a target's op, with no buffers of its own."""
    if nest.row is not None or not nest.loops:
        return False
    if not (same_sizes(nest.loops, _own_loops(tiled)) or _splits_rows(nest, tiled)):
        return False
    in_memory = (x for x in nest.loads() if not isinstance(x.node, Iota | Address))
    is_contiguous = all(x.strides[-1] == 1 for x in nest.stores)
    return is_contiguous and all(x.strides[-1] in (0, 1) for x in in_memory)


def _own_loops(nest: Nest) -> list[Size]:
    assert nest.tiled
    return [size for size in nest.tiled.shape if size != 1]


def _splits_rows(nest: Nest, tiled: Nest) -> bool:
    """Whether a nest takes the op's rows in several loops, as the padding of an image does."""
    assert tiled.tiled
    if 1 in tiled.tiled.shape[-2:]:
        return False
    *batch, _, columns = _own_loops(tiled)
    keeps_others = same_sizes((*nest.loops[: len(batch)], nest.loops[-1]), (*batch, columns))
    return keeps_others and tiled.tiled.may_split_rows(nest.loops[-2])


def _is_streamed(element: Element) -> bool:
    return all(element.strides) and not isinstance(element.node, Iota | Scalar)


def _aligned(first: Nest, second: Nest) -> tuple[Nest, Nest] | None:
    """Both nests in the same loops. The second may have a step for each row of the first."""
    if first.row is not None and second.row is None and not same(first.size, second.size):
        outside = first.loops[: first.row], first.loops[first.row + 1 :]
        if not same(math.prod(map(math.prod, outside)), second.size):
            return None
        if not (spread := _with_idle_loop(second, math.prod(outside[0]), first.loops[first.row])):
            return None
        second = spread
    if not same(first.size, second.size):
        return None
    edges = sorted({*accumulate(first.loops, mul), *accumulate(second.loops, mul)}, key=typical)
    one, other = _refined(first, edges), _refined(second, edges)
    if not (one and other) or len({one.row, other.row} - {None}) > 1:
        return None
    return one, other


def _with_idle_loop(nest: Nest, outside: Size, size: Size) -> Nest | None:
    """With a loop that moves nothing, inside loops of `outside` steps in all."""
    edges = sorted({*accumulate(nest.loops, mul), outside} - {1}, key=typical)
    if not (refined := _refined(nest, edges)):
        return None
    at = next(n for n, edge in enumerate([1, *edges]) if same(edge, outside))
    return refined.with_loops(
        (*refined.loops[:at], size, *refined.loops[at:]),
        None,
        lambda x: Element(x.node, x.offset, (*x.strides[:at], 0, *x.strides[at:])),
    )


def _refined(nest: Nest, edges: Sequence[Size]) -> Nest | None:
    """With its loops split so that the outermost one, two and so on have `edges` steps in all."""
    for loop, (outside, edge) in enumerate(zip([1, *edges], edges, strict=False)):
        steps = exact_quotient(edge, outside)
        inner = None if steps is None else exact_quotient(nest.loops[loop], steps)
        if inner is None or (inner != 1 and loop == nest.row):
            return None
        if inner != 1:
            nest = nest.split(loop, inner)
    return nest
