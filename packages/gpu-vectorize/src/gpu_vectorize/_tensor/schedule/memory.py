"""Giving each stored node its memory: an argument of the plan, or a stretch of the arena.

A stretch is free after its last reader, or already to that reader if it reads each element only as
it stores the new one. For arrays of one size, and a `w` that is packed already:

    a = x @ w      arena at 0
    b = a @ w      arena at 1, since a product reads `a` all along
    c = b @ w      arena at 0, which `a` has given back
    y = c @ w      the output
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gpu_vectorize._tensor.ir.launches import Place
from gpu_vectorize._tensor.ir.nodes import Node, Scatter
from gpu_vectorize._tensor.ir.strides import extent, is_dense
from gpu_vectorize._tensor.schedule.fusion import Task
from gpu_vectorize._tensor.schedule.nests import Nest, arrays_of
from graph_protocol import live_ranges

_ALIGNMENT = 64


@dataclass
class MemoryPlan:
    """The plan's arguments are the inputs, then the outputs, and then the arena.

    `donors` says which outputs must be given the memory of which inputs. `unwritten` are the
    updates that could not be computed in place, and must still be copied to their inputs.
    """

    places: dict[Node, Place] = field(default_factory=dict)
    arena_bytes: int = 0
    donors: dict[int, int] = field(default_factory=dict)
    unwritten: dict[Node, Node] = field(default_factory=dict)


class _TaskGraph:
    """Tasks as a `Graph`, for their live ranges. A node that several store is the first one's."""

    def __init__(
        self, tasks: Sequence[Task], inputs: Sequence[Node], outputs: Sequence[Node]
    ) -> None:
        self._tasks, self._inputs, self._outputs = tasks, inputs, outputs
        self._first = {node: task for task in reversed(tasks) for node in task.writes}
        self._before = dict(zip(tasks[1:], tasks, strict=False))

    def nodes(self) -> Sequence[Task]:
        return self._tasks

    def inputs(self) -> Sequence[Node]:
        return self._inputs

    def outputs(self) -> Sequence[Node]:
        return self._outputs

    def reads(self, task: Task, /) -> Sequence[Node]:
        return [*task.reads, *(node for node in task.writes if self._first[node] is not task)]

    def defines(self, task: Task, /) -> Sequence[Node]:
        return [node for node in dict.fromkeys(task.writes) if self._first[node] is task]

    def subgraphs(self, task: Task, /) -> Sequence[_TaskGraph]:
        return []

    def after(self, task: Task, /) -> Sequence[Task]:
        return [self._before[task]] if task in self._before else []


def plan_memory(
    tasks: Sequence[Task],
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    updates: Mapping[Node, Node],
    donated: Collection[Node],
) -> MemoryPlan:
    """`updates` maps an input to its new content. Outputs may take the `donated` inputs' memory."""
    graph = _TaskGraph(tasks, inputs, [*outputs, *updates.values()])
    lives = live_ranges(graph, free_inputs=True)
    # A scatter goes on in the memory of its first operand.
    in_place = {t.work.operands[0].node: t.work for t in tasks if isinstance(t.work, Scatter)}
    plan = MemoryPlan({node: Place(n) for n, node in enumerate(inputs)})

    def can_overwrite(old: Node, new: Node) -> bool:
        first = lives[new.operands[0].node if isinstance(new, Scatter) else new].start
        return lives[old].stop <= first or (
            lives[old].stop == first + 1 and _reads_in_step(tasks[first], old, new)
        )

    for old, new in updates.items():
        if can_overwrite(old, new):
            plan.places[new] = plan.places[old]
        else:
            plan.unwritten[old] = new
    spare = [node for node in donated if is_dense(node.shape, node.strides)]
    for number, node in enumerate(outputs):
        plan.places[node] = Place(len(inputs) + number)
        alike = (old for old in spare if (old.type, old.size) == (node.type, node.size))
        if donor := next((old for old in alike if can_overwrite(old, node)), None):
            spare.remove(donor)
            plan.donors[number] = inputs.index(donor)

    arena, owned = _Arena(), dict[Node, tuple[int, int]]()
    dying = defaultdict[int, list[Node]](list)
    for step, task in enumerate(tasks):
        for node in graph.defines(task):
            final = in_place.get(node, node)
            if final not in plan.places:
                size = -(-extent(node.shape, node.strides) * node.type.itemsize // _ALIGNMENT)
                fitting = (x for x in dying[step] if x in owned and owned[x][1] == size)
                freed = next((x for x in fitting if _reads_in_step(task, x, node)), None)
                owned[final] = owned.pop(freed) if freed else (arena.take(size), size)
                plan.places[final] = Place(len(inputs) + len(outputs), owned[final][0] * _ALIGNMENT)
                dying[lives[final].stop - 1].append(final)
            plan.places[node] = plan.places[final]
        arena.give_back(owned.pop(node) for node in dying.pop(step, ()) if node in owned)
    plan.arena_bytes = arena.end * _ALIGNMENT
    return plan


def _reads_in_step(task: Task, old: Node, new: Node) -> bool:
    """Whether the task reads each element of `old` only in the step that stores `new` over it."""
    if not isinstance(task.work, Nest) or old.type.itemsize != new.type.itemsize:
        return False
    if task.work.product and any(x.node is old for x in task.work.product.operands):
        return False
    written = {x[1:] for x in task.work.stores if x.node is new and all(x.strides)}
    reads = [x for x in task.work.loads() if old in arrays_of([x])]
    return bool(written) and all(x.node is old and x[1:] in written for x in reads)


class _Arena:
    """First fit over a sorted list of gaps, each a start and a stop."""

    def __init__(self) -> None:
        self.end = 0
        self._gaps: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        for number, (start, stop) in enumerate(self._gaps):
            if stop - start >= size or stop == self.end:
                self._gaps[number : number + 1] = [(start + size, stop)] * (start + size < stop)
                break
        else:
            start = self.end
        self.end = max(self.end, start + size)
        return start

    def give_back(self, stretches: Iterable[tuple[int, int]]) -> None:
        gaps = self._gaps
        for start, size in stretches:
            stop, at = start + size, bisect.bisect(gaps, (start, 0))
            if at < len(gaps) and gaps[at][0] == stop:
                stop = gaps.pop(at)[1]
            if at and gaps[at - 1][1] == start:
                at, start = at - 1, gaps.pop(at - 1)[0]
            gaps.insert(at, (start, stop))
