"""From a tensor program to a plan. `compile_plan` lists every step.

Set the logger `gpu_vectorize.passes` to DEBUG to verify and print the graph as it changes.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.graph import TensorGraph
from gpu_vectorize._tensor.ir.launches import Misspeculation, Place
from gpu_vectorize._tensor.ir.nodes import (
    Attention,
    Constant,
    Conv,
    Empty,
    FilterGradient,
    GroupedMatMul,
    Input,
    Iota,
    Map,
    MatMul,
    Node,
    Overwritten,
    Scalar,
    Softmax,
    is_copy,
)
from gpu_vectorize._tensor.ir.printer import format_graph
from gpu_vectorize._tensor.ir.sizes import Shape, same
from gpu_vectorize._tensor.ir.strides import extent
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.ir.verifier import verify
from gpu_vectorize._tensor.passes.appending import append_in_place
from gpu_vectorize._tensor.passes.attention import fuse_attention
from gpu_vectorize._tensor.passes.decomposition import decompose
from gpu_vectorize._tensor.passes.folding import fold_constants
from gpu_vectorize._tensor.passes.hoisting import Prepared, hoist_frozen_work
from gpu_vectorize._tensor.passes.merging import merge_repeats
from gpu_vectorize._tensor.passes.patterns import match_patterns
from gpu_vectorize._tensor.passes.requantization import fold_requantization
from gpu_vectorize._tensor.passes.splitting import split_reductions
from gpu_vectorize._tensor.schedule.codegen import Compiler
from gpu_vectorize._tensor.schedule.commands import CommandWriter
from gpu_vectorize._tensor.schedule.fusion import Task, fuse_nests
from gpu_vectorize._tensor.schedule.inlining import build_nests
from gpu_vectorize._tensor.schedule.loops import outline_loops
from gpu_vectorize._tensor.schedule.memory import plan_memory
from gpu_vectorize._tensor.schedule.nests import Nest
from gpu_vectorize._tensor.schedule.plan import Plan, Preparation, Program
from gpu_vectorize._tensor.schedule.work import describe

_PRODUCTS = MatMul, GroupedMatMul, Conv, FilterGradient, Attention
_log = logging.getLogger("gpu_vectorize.passes")
VERIFIES = False  # whether to verify graphs that are not logged too, as the tests do


def compile_plan(compiler: Compiler, program: Program, *, speculate: bool = False) -> Plan:
    """With `speculate`, a run may raise `Misspeculation`, and must then be repeated without it."""
    target = compiler.target
    speculate = speculate and not program.updates  # or it cannot be repeated
    graph = TensorGraph([*(x for x, _ in program.outputs), *program.updates.values()])
    _report("the front end", graph)

    graph = _run(fold_constants, graph)
    graph = _run(match_patterns, graph)
    graph = _run(fuse_attention, graph)
    layouts = [strides for _, strides in program.outputs]
    graph = _run(partial(append_in_place, layouts=layouts, prefilled=program.prefilled), graph)
    graph = _run(decompose, graph, removes=(Softmax,))
    graph = _run(partial(target.lower, speculate=speculate), graph, _PRODUCTS)
    if any(map(_speculates, graph.nodes())):  # its inputs must survive a first attempt
        program = program._replace(donated=())
    graph = _run(fold_requantization, graph)
    graph = _run(merge_repeats, graph)
    graph = _run(partial(split_reductions, on_gpu=target.is_gpu), graph)
    prepared: list[Prepared] = []
    if not target.is_gpu:  # the runtime prepares arrays in the host's memory
        graph, prepared = hoist_frozen_work(graph)
        _report("hoist_frozen_work", graph)
    graph = _run(partial(outline_loops, schedule=partial(_schedule_body, compiler)), graph)
    return _schedule(compiler, program, graph, prepared)


def compile_preparation(compiler: Compiler, preparation: Preparation) -> Plan:
    """Its graph has been through the passes already. Its constants are taken as inputs."""
    program = preparation.program
    return _schedule(compiler, program, TensorGraph(x for x, _ in program.outputs), [])


def _schedule_body(compiler: Compiler, body: Program) -> Plan:
    graph = TensorGraph([*(x for x, _ in body.outputs), *body.updates.values()])
    return _schedule(compiler, body, graph, [])


def _speculates(node: Node) -> bool:
    return isinstance(node, Map) and any(
        x.exception is Misspeculation for x in node.kernel.failures
    )


def _run(
    step: Callable[[TensorGraph], TensorGraph],
    graph: TensorGraph,
    removes: tuple[type[Node], ...] = (),
) -> TensorGraph:
    result = step(graph)
    if removes or result.outputs() != graph.outputs():
        _report(getattr(step, "func", step).__name__, result, removes)
    return result


def _report(name: str, graph: TensorGraph, absent: tuple[type[Node], ...] = ()) -> None:
    if is_logged := _log.isEnabledFor(logging.DEBUG):
        _log.debug("after %s:\n%s", name, format_graph(graph))
    if is_logged or VERIFIES:
        verify(graph, absent=absent)


def _schedule(
    compiler: Compiler, program: Program, graph: TensorGraph, prepared: Sequence[Prepared]
) -> Plan:
    layouts = [*(x for _, x in program.outputs), *(old.strides for old in program.updates)]
    roots = _own_nodes(graph.results, layouts)
    graph = TensorGraph(
        [node.whole for node in roots],
        dict.fromkeys([*graph.inputs(), *graph.nodes(), *roots]),
    )
    outputs, contents = roots[: len(program.outputs)], roots[len(program.outputs) :]
    positions = {node: number for number, node in enumerate(program.inputs)}
    constants = [x for x in graph.inputs() if isinstance(x, Constant) and x not in positions]
    resident = [*constants, *(each.stand_in for each in prepared)]

    tasks = _tasks(graph)
    updates = dict(zip(program.updates, contents, strict=True))
    memory = plan_memory(tasks, program.inputs, outputs, resident, updates, program.donated)
    for old, content in memory.unwritten.items():
        copy = ops.copy(ops.placeholder(old.type, old.shape, old.strides), old.strides).node
        memory.places |= {copy: memory.places[old], copy.operands[0].node: memory.places[content]}
        tasks += _tasks(TensorGraph([copy.whole]))

    tasks = [task for task in tasks if not _is_idle(task, memory.places)]
    writer = CommandWriter(compiler, memory.places)
    commands = [writer.command(task.work) for task in tasks]
    names: dict[object, str] = {x.compiled: x.code.name for x in writer.kernels}
    return Plan(
        len(program.inputs) + len(outputs) + len(resident) + 1,
        commands,
        list(writer.kernels),
        [node.memory for node in constants],
        [_preparation(each, positions) for each in prepared],
        memory.arena_bytes,
        memory.donors,
        [describe(n, task, names.get(commands[n].kernel)) for n, task in enumerate(tasks)],
    )


def _is_idle(task: Task, places: Mapping[Node, Place]) -> bool:
    """A scatter that updates an input in place begins by copying that onto itself."""
    nest = task.work
    if not isinstance(nest, Nest):
        return isinstance(nest, Empty | Overwritten)
    if len(nest.body) != 1 or not is_copy(nest.stores[0].node):
        return False
    ((stored, (loaded,)),) = nest.body.items()
    return loaded[1:] == stored[1:] and places.get(loaded.node) == places[stored.node]


def _tasks(graph: TensorGraph) -> list[Task]:
    return fuse_nests(build_nests(graph.nodes(), graph.outputs()), graph.outputs())


def _own_nodes(results: Sequence[Tensor], layouts: Sequence[Shape]) -> list[Node]:
    """A distinct node for each result, whose elements lie where the strides want them."""
    nodes: dict[Node, None] = {}
    for x, strides in zip(results, layouts, strict=True):
        is_usable = not (isinstance(x.node, Input | Iota | Scalar) or x.node in nodes)
        is_in_place = all(
            same(own, wanted) or size == 1
            for size, own, wanted in zip(x.shape, x.strides, strides, strict=True)
        )
        covers = same(x.size, x.node.size) and same(x.offset, 0)
        nodes[x.node if is_usable and is_in_place and covers else ops.copy(x, strides).node] = None
    return list(nodes)


def _preparation(prepared: Prepared, positions: dict[Node, int]) -> Preparation:
    (result,) = prepared.graph.results
    return Preparation(
        prepared.key,
        Program(prepared.sources, [(result, result.strides)]),
        [x.memory if isinstance(x, Constant) else positions[x] for x in prepared.sources],
        extent(result.shape, result.strides) * result.type.itemsize,
    )
