"""Giving each stored node its memory: an argument of the plan, or a stretch of the arena.

A stretch is free after its last reader, or already to that reader if it reads each element only as
it stores the new one. For arrays of one size, and a `w` that is packed already:

    a = x @ w      arena at 0
    b = a @ w      arena at 1, since a matmul reads `a` all along
    c = b @ w      arena at 0, which `a` has given back
    y = c @ w      the output

Symbolic sizes are placed at their typical values. That only decides which stretch lies below which.
Each then starts where the highest of those below it ends, which is right at any size.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from gpu_vectorize._tensor.ir.launches import Place
from gpu_vectorize._tensor.ir.nodes import Node, Overwritten, Scatter
from gpu_vectorize._tensor.ir.sizes import Size, maximum, round_up, same, typical
from gpu_vectorize._tensor.ir.strides import extent, is_dense
from gpu_vectorize._tensor.schedule.fusion import Task
from gpu_vectorize._tensor.schedule.nests import Nest, arrays_of
from graph_protocol import live_ranges

_ALIGNMENT = 64
_InPlace = Scatter | Overwritten


@dataclass
class MemoryPlan:
    """The plan's arguments are the inputs, the outputs, the resident arrays and the arena.

    `donors` says which outputs must be given the memory of which inputs. `unwritten` are the
    updates that could not be computed in place, and must still be copied to their inputs.
    """

    places: dict[Node, Place] = field(default_factory=dict)
    arena_bytes: Size = 0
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
    resident: Sequence[Node],
    updates: Mapping[Node, Node],
    donated: Collection[Node],
) -> MemoryPlan:
    """`updates` maps an input to its new content. Outputs may take the `donated` inputs' memory."""
    graph = _TaskGraph(tasks, [*inputs, *resident], [*outputs, *updates.values()])
    lives = live_ranges(graph, free_inputs=True)
    # A scatter goes on in the memory of its first operand, and so does the result of a loop.
    in_place = {t.work.operands[0].node: t.work for t in tasks if isinstance(t.work, _InPlace)}
    plan = MemoryPlan({node: Place(n) for n, node in enumerate(inputs)})
    plan.places |= {node: Place(n) for n, node in enumerate(resident, len(inputs) + len(outputs))}

    def can_overwrite(old: Node, new: Node) -> bool:
        new = new.operands[0].node if isinstance(new, _InPlace) else new
        first = lives[new].start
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
        alike = (old for old in spare if old.type == node.type and same(old.size, node.size))
        if donor := next((old for old in alike if can_overwrite(old, node)), None):
            spare.remove(donor)
            plan.donors[number] = inputs.index(donor)

    arena, owned, stretches = _Arena(), dict[Node, _Stretch](), dict[Node, _Stretch]()
    dying = defaultdict[int, list[Node]](list)
    for step, task in enumerate(tasks):
        for node in graph.defines(task):
            final = in_place.get(node, node)
            if final in plan.places:
                plan.places[node] = plan.places[final]
                continue
            if final not in stretches:
                size = round_up(extent(node.shape, node.strides) * node.type.itemsize, _ALIGNMENT)
                fitting = (x for x in dying[step] if x in owned and same(owned[x].size, size))
                freed = next((x for x in fitting if _reads_in_step(task, x, node)), None)
                owned[final] = stretches[final] = owned.pop(freed) if freed else arena.take(size)
                if final not in plan.unwritten.values():  # which are read after the last task
                    dying[lives[final].stop - 1].append(final)
            stretches[node] = stretches[final]
        for node in dying.pop(step, ()):
            if node in owned:
                arena.give_back(owned.pop(node))
    starts, plan.arena_bytes = arena.starts()
    argument = len(inputs) + len(outputs) + len(resident)
    plan.places |= {node: Place(argument, starts[x]) for node, x in stretches.items()}
    return plan


def _reads_in_step(task: Task, old: Node, new: Node) -> bool:
    """Whether the task reads each element of `old` only in the step that stores `new` over it."""
    if not isinstance(task.work, Nest) or old.type.itemsize != new.type.itemsize:
        return False
    if task.work.tiled and any(x.node is old for x in task.work.tiled.operands):
        return False
    written = {x[1:] for x in task.work.stores if x.node is new and all(x.strides)}
    reads = [x for x in task.work.loads() if old in arrays_of([x])]
    return bool(written) and all(x.node is old and x[1:] in written for x in reads)


@dataclass(eq=False)
class _Stretch:
    """`start` and `stop` are at typical sizes. `below` are the neighbours that must end first."""

    size: Size
    start: int
    stop: int
    below: list[_Stretch]


class _Arena:
    """First fit. The stretches in use form a chain, so each need only know its neighbours."""

    def __init__(self) -> None:
        self._in_use: list[_Stretch] = []  # from the lowest
        self._all: list[_Stretch] = []

    def take(self, size: Size) -> _Stretch:
        length, start, position = abs(typical(size)), 0, 0
        for above in self._in_use:
            if above.start - start >= length:
                break
            start, position = above.stop, position + 1
        stretch = _Stretch(size, start, start + length, self._in_use[:position][-1:])
        for above in self._in_use[position : position + 1]:
            above.below.append(stretch)
        self._in_use.insert(position, stretch)
        self._all.append(stretch)
        return stretch

    def give_back(self, stretch: _Stretch) -> None:
        self._in_use.remove(stretch)

    def starts(self) -> tuple[dict[_Stretch, Size], Size]:
        """Where each stretch starts, and the size of the arena."""
        starts: dict[_Stretch, Size] = {}
        for stretch in sorted(self._all, key=attrgetter("start")):
            starts[stretch] = maximum(0, *dict.fromkeys(starts[x] + x.size for x in stretch.below))
        return starts, maximum(0, *dict.fromkeys(start + x.size for x, start in starts.items()))
