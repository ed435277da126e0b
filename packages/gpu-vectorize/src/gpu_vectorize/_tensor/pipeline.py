"""A tensor program, scheduled and compiled for one set of shapes.

A plan is data: commands that name kernels, with operands at offsets into the plan's arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.graph import TensorGraph
from gpu_vectorize._tensor.ir.launches import Command, Launch, Target
from gpu_vectorize._tensor.ir.layout import Ints
from gpu_vectorize._tensor.ir.nodes import Input, Iota, Node, Scalar
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.passes.freezing import take_frozen
from gpu_vectorize._tensor.passes.splitting import split_reductions
from gpu_vectorize._tensor.profiling import Work, describe
from gpu_vectorize._tensor.schedule.codegen import Compiler, FusedKernel
from gpu_vectorize._tensor.schedule.commands import CommandWriter, ExternCall
from gpu_vectorize._tensor.schedule.fusion import Task, fuse_nests
from gpu_vectorize._tensor.schedule.inlining import build_nests
from gpu_vectorize._tensor.schedule.memory import plan_memory
from graph_protocol import topological_order


class Preparation(NamedTuple):
    """An array of `nbytes` that depends only on a frozen input, and on what `key` stands for.

    `compile()` gives the plan that computes it, from just that input.
    """

    input: int
    key: Hashable
    nbytes: int
    compile: Callable[[], Plan]


@dataclass(frozen=True)
class Plan:
    """Its arguments are the inputs, the prepared arrays, the outputs and an arena.

    `donors` maps the number of an output to that of an input whose memory it may be given. `work`
    describes each command.
    """

    target: Target
    arguments: int
    commands: Sequence[Command | ExternCall]
    kernels: Sequence[FusedKernel]
    arena_bytes: int
    donors: Mapping[int, int]
    preparations: Sequence[Preparation]
    work: Sequence[Work]

    @cached_property
    def segments(self) -> list[Launch | ExternCall]:
        """The extern calls, and one native call for all the commands between two of them."""
        segments: list[Launch | ExternCall] = []
        for is_native, run in groupby(self.commands, key=lambda x: isinstance(x, Command)):
            group: list[Any] = list(run)
            segments += [self.target.link(group, self.arguments)] if is_native else group
        return segments

    @cached_property
    def steps(self) -> list[tuple[str, Plan]]:
        """Each command as a plan of its own, with a name, for a profiler."""
        pairs = zip(self.work, self.commands, strict=True)
        return [(x.name, replace(self, commands=[command], work=[x])) for x, command in pairs]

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
    roots = split_reductions(_own_nodes(wanted), on_gpu=compiler.target.is_gpu)
    nodes = [x.node for x in inputs]
    preparations = []
    for source, key, pack, stand_in in take_frozen(roots):
        prepare = partial(compile_plan, compiler, [source.whole], [(pack.whole, pack.strides)])
        preparations.append(
            Preparation(nodes.index(source), key, pack.size * pack.type.itemsize, prepare)
        )
        nodes.append(stand_in)
    tasks = schedule(roots)
    contents = dict(zip(updates, roots[len(outputs) :], strict=True))
    memory = plan_memory(tasks, nodes, roots[: len(outputs)], contents, donated)
    for old, content in memory.unwritten.items():
        copy = ops.copy(ops.placeholder(old.type, old.shape, old.strides), old.strides).node
        memory.places |= {copy: memory.places[old], copy.operands[0].node: memory.places[content]}
        tasks += schedule([copy])

    writer = CommandWriter(compiler, memory.places)
    commands = [writer.command(task.work) for task in tasks]
    arguments, kernels = len(nodes) + len(outputs) + 1, list(writer.kernels)
    names: dict[object, str] = {None: "pack", **{x.compiled: x.code.name for x in kernels}}
    return Plan(
        compiler.target,
        arguments,
        commands,
        kernels,
        memory.arena_bytes,
        memory.donors,
        preparations,
        [describe(x, names.get(y[0], "extern")) for x, y in zip(tasks, commands, strict=True)],
    )


def _own_nodes(wanted: Sequence[tuple[Tensor, Ints]]) -> list[Node]:
    """A distinct node for each tensor, with the strides that it is wanted in."""
    nodes: dict[Node, None] = {}
    for x, strides in wanted:
        is_usable = not (isinstance(x.node, Input | Iota | Scalar) or x.node in nodes)
        if not (is_usable and x.is_whole and Tensor(x.node, x.shape, strides).is_whole):
            x = ops.copy(x, strides)
        nodes[x.node] = None
    return list(nodes)
