"""A tensor program, scheduled and compiled for one set of shapes.

A plan is data: commands that name kernels, with operands at offsets into the plan's arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from gpu_vectorize._ir import Type
from gpu_vectorize._targets.layout import Core, Ints, Layout
from gpu_vectorize._targets.protocol import Command, Launch, Place
from gpu_vectorize._tensor import ops
from gpu_vectorize._tensor.codegen import Compiler, FusedKernel, op_names
from gpu_vectorize._tensor.fusion import Task, fuse_nests
from gpu_vectorize._tensor.graph import TensorGraph
from gpu_vectorize._tensor.inlining import build_nests
from gpu_vectorize._tensor.memory import plan_memory
from gpu_vectorize._tensor.nests import Element, Nest
from gpu_vectorize._tensor.nodes import Address, Extern, Input, Iota, Node, Scalar, Scatter
from gpu_vectorize._tensor.splitting import split_folds
from gpu_vectorize._tensor.tensor import Tensor
from graph_protocol import topological_order


class ArrayView(NamedTuple):
    """What an extern call is given. `offset` counts bytes into `owner`, and strides elements."""

    owner: Any
    offset: int
    type: Type
    shape: Ints
    strides: Ints


class ExternCall(NamedTuple):
    """In its views, each owner is the number of one of the plan's arguments."""

    function: Callable[..., object]
    views: tuple[ArrayView, ...]


@dataclass(frozen=True)
class Plan:
    """Its arguments are the inputs, the outputs and an arena of `arena_bytes`.

    `donors` maps the number of an output to that of an input whose memory it may be given. Each
    of `segments` is a native call that runs all the commands up to the next extern call.
    """

    commands: Sequence[Command | ExternCall]
    segments: Sequence[Launch | ExternCall]
    kernels: Sequence[FusedKernel]
    arena_bytes: int
    donors: Mapping[int, int]

    def run(self, addresses: Sequence[int], owners: Sequence[Any] = ()) -> None:
        """`owners` are the arrays at those addresses. Only extern calls need them."""
        for segment in self.segments:
            if isinstance(segment, ExternCall):
                segment.function(*(x._replace(owner=owners[x.owner]) for x in segment.views))
            else:
                segment(*addresses)


def schedule(outputs: Sequence[Node]) -> list[Task]:
    """The launches that store `outputs`, whose folds have been split."""
    order = list(topological_order(TensorGraph(outputs)))
    return fuse_nests(build_nests(order, outputs), outputs)


def compile_plan(
    compiler: Compiler,
    inputs: Sequence[Tensor],
    outputs: Sequence[tuple[Tensor, Ints]],
    updates: Mapping[Node, Tensor] | None = None,
    donated: Collection[Node] = (),
) -> Plan:
    """Compile a program. Its graph is used up.

    `inputs` are placeholders. Each output comes with the strides to store it with. `updates` has
    new contents for some inputs, which must overlap no other. `donated` inputs may be overwritten.
    """
    updates = updates or {}
    wanted = [*outputs, *((content, old.strides) for old, content in updates.items())]
    roots = split_folds(_own_nodes(wanted))
    tasks, nodes = schedule(roots), [x.node for x in inputs]
    contents = dict(zip(updates, roots[len(outputs) :], strict=True))
    memory = plan_memory(tasks, nodes, roots[: len(outputs)], contents, donated)
    for old, content in memory.unwritten.items():
        copy = ops.copy(ops.placeholder(old.type, old.shape, old.strides), old.strides).node
        memory.places |= {copy: memory.places[old], copy.operands[0].node: memory.places[content]}
        tasks += schedule([copy])

    writer = _CommandWriter(compiler, memory.places)
    commands = [writer.command(task.work) for task in tasks]
    segments: list[Launch | ExternCall] = []
    for is_native, run in groupby(commands, key=lambda command: isinstance(command, Command)):
        group: list[Any] = list(run)
        count = len(inputs) + len(outputs) + 1
        segments += [compiler.target.link(group, count)] if is_native else group
    return Plan(commands, segments, list(writer.kernels), memory.arena_bytes, memory.donors)


def _own_nodes(wanted: Sequence[tuple[Tensor, Ints]]) -> list[Node]:
    """A distinct node for each tensor, with the strides that it is wanted in."""
    nodes: dict[Node, None] = {}
    for x, strides in wanted:
        is_usable = not (isinstance(x.node, Input | Iota | Scalar) or x.node in nodes)
        if not (is_usable and x.is_whole and Tensor(x.node, x.shape, strides).is_whole):
            x = ops.copy(x, strides)
        nodes[x.node] = None
    return list(nodes)


class _CommandWriter:
    def __init__(self, compiler: Compiler, places: Mapping[Node, Place]) -> None:
        self._compiler, self._places = compiler, places
        self.kernels: dict[FusedKernel, None] = {}

    def command(self, work: Nest | Node) -> Command | ExternCall:
        if isinstance(work, Nest):
            return self._nest(work)
        if isinstance(work, Scatter):
            return self._scatter(work)
        assert isinstance(work, Extern)
        views = (work.whole, *work.operands)
        return ExternCall(
            work.function,
            tuple(
                ArrayView(*self._place(x.node, x.offset), x.type, x.shape, x.strides) for x in views
            ),
        )

    def _nest(self, nest: Nest) -> Command:
        kernel, loads = self._compiler.nest_kernel(nest)
        self.kernels[kernel] = None
        elements = [*loads, *nest.stores]
        order = sorted(range(len(nest.loops)), key=lambda loop: loop == nest.row)
        layout = Layout(
            tuple(nest.loops[loop] for loop in order),
            tuple(_byte_strides(x, order) for x in elements),
            tuple(x.node.reach for x in loads if isinstance(x.node, Address)),
        )
        return Command(kernel.compiled, layout, tuple(map(self._operand, elements)))

    def _scatter(self, node: Scatter) -> Command:
        kernel = self._compiler.kernel(node.kernel, op_names([node]))
        self.kernels[kernel] = None
        views = node.target, *node.operands[1:]
        strides = [tuple(stride * x.type.itemsize for stride in x.strides) for x in views]
        layout = Layout(
            node.target.shape[:-2],
            tuple(each[:-2] for each in strides),
            tuple(Core(x.shape[-2:], each[-2:]) for x, each in zip(views, strides, strict=True)),
        )
        return Command(kernel.compiled, layout, tuple(self._place(x.node, x.offset) for x in views))

    def _operand(self, element: Element) -> Place | np.generic | int:
        node, offset, _ = element
        if isinstance(node, Scalar):
            return node.value
        if isinstance(node, Iota):
            return offset
        return self._place(node.operands[0].node if isinstance(node, Address) else node, offset)

    def _place(self, node: Node, offset: int) -> Place:
        argument, start = self._places[node]
        return Place(argument, start + offset * node.type.itemsize)


def _byte_strides(element: Element, order: Sequence[int]) -> Ints | None:
    if isinstance(element.node, Scalar):
        return None
    unit = 1 if isinstance(element.node, Iota) else element.node.type.itemsize
    return tuple([element.strides[loop] * unit for loop in order])
