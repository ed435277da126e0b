"""Deciding which nodes of the main graph go to ONNX Runtime, and the partitions that this leaves.

A cut costs a call, a change of thread pool, and the layouts that either side would have kept across
it. So besides the nodes that have no kernel, ONNX Runtime gets every region that is too small to
make up for that. In `a -> NonZero -> b -> c`, the shapes of `b` and `c` depend on the data, so each
call would compile them anew: they go too, and `a` stays only if it is large.

Work is judged at typical sizes and not at a call's, so that no call changes where later ones run.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import onnx_ir as ir

import graph_protocol as gp
from onnx_analysis._graph import operator_name
from onnx_analysis._macs import own_macs
from onnx_analysis._program import ModelIndex
from onnx_analysis._propagation import facts
from onnx_analysis._propagation.interpreter import propagate
from onnx_analysis._propagation.pins import Pins
from onnx_analysis._propagation.run import Run, Step, Unknown
from onnx_analysis.runtime._import.ops import RULES
from onnx_analysis.runtime._import.values import has_kernels

# Work is counted in multiply-accumulates. A core does this many in about a millisecond.
_LEAST_WORK = 50_000_000
_WORK_PER_ELEMENT = 16
_TYPICAL_SIZE = 256
_DETERMINISTIC = {*RULES, "Constant", "DequantizeLinear", "QuantizeLinear"} - {"Dropout"}


class Placement(NamedTuple):
    """The nodes that ONNX Runtime runs, each with the reason.

    Each of its partitions would start threads of its own. So only that of the `parallel` nodes
    may, and the others have so little work that they run on the calling thread.
    """

    reasons: Mapping[ir.Node, str]
    parallel: Collection[ir.Node] = ()


def whole(program: ModelIndex, reason: str, refused: Mapping[ir.Node, str]) -> Placement:
    """Every node in ONNX Runtime."""
    nodes = [node for node in program.main.nodes() if node.op_type != "Constant"]
    return Placement({**dict.fromkeys(nodes, reason), **refused}, nodes)


def place(program: ModelIndex, refused: Mapping[ir.Node, str]) -> Placement:
    """Hand over the `refused` nodes, and those that are not worth a cut."""
    run = propagate(program, Pins(program, _typical_shapes(program), assume=True))
    flat, reasons = program.flat[program.main], dict(refused)
    constants = constant_values(program, ())
    for node, step in run.steps.items():
        if node in reasons or node.op_type == "Constant":
            continue
        if any(value in constants and value.producer() in reasons for value in flat.reads(node)):
            reasons[node] = "ONNX Runtime computes its weights"
        elif reason := _type_or_shape_refusal(step, run, flat):
            reasons[node] = reason
    kept = {node for node in run.steps if node not in reasons and node.op_type != "Constant"}
    for region in gp.partition(flat, kept.__contains__):
        if sum(_work(run.steps[node]) for node in region) < _LEAST_WORK:
            reasons |= dict.fromkeys(region, "too little work to be worth a cut")

    groups = list(partitions(program, reasons))
    heavy = [n for n, nodes in enumerate(groups) if nodes[0] in reasons and _is_heavy(run, nodes)]
    span = groups[heavy[0] : heavy[-1] + 1] if heavy else []
    parallel = [node for nodes in span for node in nodes]
    for node in parallel:
        reasons.setdefault(node, "it lies between large parts that ONNX Runtime runs")
    return Placement(reasons, parallel)


def _typical_shapes(program: ModelIndex) -> dict[str, list[int]]:
    """A size for each open dimension of the inputs: 1 for what looks like a batch."""
    declared = {
        str(value.name): fact.shape
        for value in program.main.graph.inputs
        if value.const_value is None and not (fact := facts.declared(value)).wrappers
        if fact.shape is not None
    }
    batches = {shape[0] for shape in declared.values() if _has_batch(shape)} - {None}

    def typical(shape: facts.Shape, axis: int) -> int:
        if isinstance(dim := shape[axis], int):
            return dim
        return 1 if dim in batches or (axis == 0 and _has_batch(shape)) else _TYPICAL_SIZE

    return {name: [typical(x, axis) for axis in range(len(x))] for name, x in declared.items()}


def _has_batch(shape: facts.Shape) -> bool:
    """The rows of a matrix that is square, or of known width, are taken to be many."""
    if len(shape) == 2:
        return shape[1] is None or (isinstance(shape[1], str) and shape[1] != shape[0])
    return len(shape) > 2


def _is_heavy(run: Run, nodes: Collection[ir.Node]) -> bool:
    """Whether some nodes are worth threads. Work that cannot be counted may be."""
    steps = [run.steps[node] for node in nodes]
    try:
        for step in steps:
            own_macs(step)
    except Unknown:
        return True
    is_counted = all(fact.is_static for step in steps for fact in step.results)
    return not is_counted or sum(map(_work, steps)) >= _LEAST_WORK


def constant_values(program: ModelIndex, fed: Collection[ir.Value]) -> set[ir.Value]:
    """The values of the main graph that follow from the weights, but for those that are `fed`."""
    found = set(program.main.graph.initializers.values()).difference(fed)
    for node in program.order(program.main):
        if operator_name(node) in _DETERMINISTIC and found.issuperset(program.main.reads(node)):
            found.update(node.outputs)
    return found


def _type_or_shape_refusal(step: Step, run: Run, flat: gp.Graph[ir.Node, ir.Value]) -> str | None:
    for fact in map(run.fact, (*flat.reads(step.node), *flat.defines(step.node))):
        if fact.wrappers or not has_kernels(fact.dtype):
            return f"there are no kernels for {fact.type_name or 'values of unknown type'}"
        if fact.dtype == ir.DataType.BFLOAT16:
            return "ONNX Runtime cannot pass bfloat16 across a cut"
        if not fact.is_static:
            return "its shapes depend on the data"
    return None


def _work(step: Step) -> int:
    work = _WORK_PER_ELEMENT * sum(math.prod(fact.sizes or [0]) for fact in step.results)
    with suppress(Unknown):
        work += own_macs(step)
    inner = step.nested.certain() if step.nested else ()
    return work + sum(_work(each) for run in inner for each in run.steps.values())


def partitions(
    program: ModelIndex, fallback_nodes: Mapping[ir.Node, str]
) -> Iterator[list[ir.Node]]:
    """The nodes but the Constants, in runs that alternate between the sides. Each runs at once."""
    flat = program.flat[program.main]
    levels: dict[ir.Node | None, int] = {}
    members: defaultdict[int, list[ir.Node]] = defaultdict(list)
    for node in program.order(program.main):
        if node.op_type != "Constant":
            level = max((levels.get(value.producer(), 0) for value in flat.reads(node)), default=0)
            levels[node] = level + (level + (node in fallback_nodes)) % 2
            members[levels[node]].append(node)
    return (members[level] for level in sorted(members))
