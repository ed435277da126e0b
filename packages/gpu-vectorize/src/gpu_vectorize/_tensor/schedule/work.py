"""What each command of a plan does, in the front end's terms, for reports and profiles."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Literal, NamedTuple

from gpu_vectorize._tensor.ir.nodes import Address, Iota, Node, Repeat, Scalar, Scatter, TargetOp
from gpu_vectorize._tensor.ir.sizes import Size, minimum, same
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.schedule.fusion import Task
from gpu_vectorize._tensor.schedule.nests import Nest


class Work(NamedTuple):
    """One command. The front end's terms are the `source`s of its nodes' origins.

    It computes `sources`, and writes the results of those in `stored` to memory. `nbytes` counts
    each element that it reads or writes once. A copy only rearranges an operand of its sources.
    """

    position: int  # in its plan
    name: str
    sources: frozenset[Hashable]
    stored: frozenset[Hashable]
    nbytes: Size
    role: Literal["copy", "loop", "product"]


def describe(position: int, task: Task, kernel_name: str | None) -> Work:
    work = task.work
    if isinstance(work, Repeat):
        return _of_loop(position, work)
    if isinstance(work, Nest):
        computed = [x.node for x in work.body]
        views = [Tensor(x.node, work.loops, x.strides) for x in {*work.loads(), *work.stores}]
        views += work.tiled.operands if work.tiled else ()
    elif isinstance(work, Scatter):  # it touches as much of its target as it has updates
        *_, indices, updates = work.operands
        computed, views = [work], [indices, updates, Tensor(work, updates.shape, updates.strides)]
    else:
        computed, views = [work], [work.whole, *work.operands]
    target_ops = [node for node in computed if isinstance(node, TargetOp)]
    name = kernel_name or type(work).__name__.lower()
    sources, nbytes = _sources(computed), _traffic(views)
    if not sources or any(node.is_copy for node in target_ops):
        return Work(position, name, sources or _sources(task.reads), frozenset(), nbytes, "copy")
    role: Literal["loop", "product"] = "product" if target_ops else "loop"
    return Work(position, name, sources, _sources(task.writes), nbytes, role)


def _of_loop(position: int, loop: Repeat) -> Work:
    body: Sequence[Work] = loop.body.work
    sources = _sources([loop])
    name = loop.origin.name if loop.origin else "loop"
    role: Literal["loop", "product"] = (
        "product" if any(x.role == "product" for x in body) else "loop"
    )
    return Work(position, name, sources, sources, loop.count * sum(x.nbytes for x in body), role)


def _sources(nodes: Iterable[Node]) -> frozenset[Hashable]:
    return frozenset(x.origin.source for x in nodes if x.origin and x.origin.source is not None)


def _traffic(views: Iterable[Tensor]) -> Size:
    """A broadcast repeats elements, and views may overlap. A gather reads one element a step."""
    touched: Counter[Node] = Counter()
    for x in views:
        if isinstance(x.node, Address):
            touched[x.node.operands[0].node] += x.size
        elif not isinstance(x.node, Iota | Scalar):
            moving = (n for n, step in zip(x.shape, x.strides, strict=True) if not same(step, 0))
            touched[x.node] += math.prod(moving)
    return sum(minimum(count, node.size) * node.type.itemsize for node, count in touched.items())
