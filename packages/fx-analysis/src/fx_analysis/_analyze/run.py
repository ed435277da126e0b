"""Running a graph on fake tensors, and what each node cost."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

import graph_protocol as gp
from fx_analysis._analyze.amounts import (
    Amount,
    Unknown,
    amount,
    excess,
    known,
    largest,
    times,
    total,
)
from fx_analysis._analyze.control import Body, Values, bodies_run_by, call
from fx_analysis._analyze.kernels import Fakes, Recorder
from fx_analysis._analyze.macs import attention_macs
from fx_analysis._analyze.storage import Block, BlockGraph, block_bytes, blocks_of
from fx_analysis._graph import FxGraph, ordered
from fx_analysis._load import first_line
from fx_analysis._nodes import CALLS, attribute, example, op_name, tensors_in
from fx_analysis._private import HigherOrderOperator, OpOverload


@dataclass
class NodeRun:
    """One node's run. `scratch` is the memory that it holds only while it runs."""

    node: fx.Node
    macs: Amount = 0
    scratch: Amount = 0
    live: Amount = 0
    read: list[Block] = field(default_factory=list)
    allocated: list[Block] = field(default_factory=list)
    kernels: list[OpOverload] = field(default_factory=list)
    bodies: list[tuple[Body, Run]] = field(default_factory=list)
    failure: str | None = None


class Run:
    """One pass through a graph.

    The memory of a nested graph's arguments belongs to the graph around it, so only an `outermost`
    run counts it. Weights never count.
    """

    def __init__(
        self, graph: fx.Graph, arguments: Sequence[Any], fakes: Fakes, *, outermost: bool = False
    ) -> None:
        self.adapter = FxGraph(graph)
        self.fakes = fakes
        self.values: Values = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in graph.find_nodes(op="get_attr"):
            self.values[node] = self._attribute(node)
        given = blocks_of(list(self.values.values()))
        self._memory = BlockGraph(held=list(dict.fromkeys(given)) if outermost else ())
        self._memory.seen.update(given)
        self.steps = [self._step(node) for node in ordered(self.adapter) if node.op in CALLS]
        returned = [node.args[0] for node in graph.find_nodes(op="output")]
        self.result = fx.map_arg(returned[0], self.values.__getitem__) if returned else None
        self.macs = total(step.macs for step in self.steps)
        self._measure()

    def _attribute(self, node: fx.Node) -> Any:
        value = attribute(node)
        if isinstance(value, torch.Tensor):
            # Tracers give these names to the constants in the source.
            literal = str(node.target).startswith(("_tensor_constant", "lifted_tensor"))
            return self.fakes.weight(value, str(node.target), constant=literal)
        return value

    def _step(self, node: fx.Node) -> NodeRun:
        step = NodeRun(node, read=blocks_of([self.values[n] for n in node.all_input_nodes]))
        try:
            value = self._evaluate(step)
        except Exception as error:  # The node may call any Python at all.
            step.failure = f"{op_name(node)} cannot run on fake tensors: {first_line(error)}"
            value = self._guess(step, Unknown(f"{node}: {step.failure}"))
        self.values[node] = value
        step.allocated = self._memory.append(tuple(step.read), blocks_of(value))
        if step.bodies and not step.failure:
            self._add_bodies(step)
        return step

    def _evaluate(self, step: NodeRun) -> Any:
        node = step.node
        if _is_assertion(node.target):
            return None
        if node.op == "call_module":
            step.read += blocks_of(self.fakes.weights_of(attribute(node), str(node.target)))
        for operand in node.all_input_nodes:
            if isinstance(self.values[operand], Unknown):
                return self._guess(step, self.values[operand])
        if bodies := bodies_run_by(node, self.values):
            return self._run_bodies(step, bodies)
        if isinstance(node.target, HigherOrderOperator):
            step.macs = self._opaque_macs(node)
            return call(node, self.values)
        recorder = Recorder(self.fakes)
        with recorder, contextlib.nullcontext() if _has_fast_path(node) else recorder.composites:
            value = call(node, self.values)
        step.macs, step.kernels = recorder.macs, recorder.kernels
        step.scratch = recorder.scratch(value)
        if isinstance(value, torch.SymFloat) and isinstance(example(node), torch.SymFloat):
            # Dynamo passes a dynamic float as a tensor, and takes it out again with `item`.
            return value if example(node).node.hint is None else example(node).node.hint
        return value

    def _guess(self, step: NodeRun, why: Unknown) -> Any:
        """A node did not run, so its cost is unknown. Its value may still be in the metadata."""
        step.macs = step.scratch = why
        recorded = example(step.node)
        return why if recorded is None else self.fakes.like(recorded)

    def _opaque_macs(self, node: fx.Node) -> Amount:
        if op_name(node) == "flex_attention":
            query, key, value = tensors_in(fx.map_arg(node.args[:3], self.values.__getitem__))
            return amount(attention_macs(query, key, value))
        return Unknown(f"there is no cost rule for {op_name(node)}")

    def _run_bodies(self, step: NodeRun, bodies: list[Body]) -> Any:
        node = step.node
        settings: Any = node.args[:4]
        casts = op_name(node) == "wrap_with_autocast"
        with torch.autocast(*settings) if casts else contextlib.nullcontext():
            for body in bodies:
                arguments = list[Any](fx.map_arg(tuple(body.operands), self.values.__getitem__))
                for position in body.sliced:
                    arguments[position] = _row_of(arguments[position])
                step.bodies.append((body, Run(body.graph, arguments, self.fakes)))
        for body, run in step.bodies:
            if body.kind != "loop" and body.taken:
                return run.result
        return call(node, self.values)

    def _add_bodies(self, step: NodeRun) -> None:
        ran = [(body, run) for body, run in step.bodies if body.taken is not False]
        read = (block for _, run in step.bodies for inner in run.steps for block in inner.read)
        step.read += filter(self.fakes.is_weight, read)
        costs = [times(body.iterations, run.macs) for body, run in ran]
        step.macs = largest(costs) if ran[0][0].kind == "branch" else total(costs)
        step.scratch = largest(run.peak for _, run in ran)
        if ran[0][0].kind != "loop":
            # The body's results are the node's. A loop's stand beside those of its last iteration.
            step.scratch = excess(step.scratch, self.size(*step.allocated))

    def size(self, *blocks: Block) -> Amount:
        return total(block_bytes(block) for block in blocks if not self.fakes.is_weight(block))

    def _measure(self) -> None:
        self._memory.results = blocks_of(self.result)
        profile = gp.memory_profile(
            self._memory,
            lambda block: known(self.size(block)),
            extra=lambda index: known(self.steps[index].scratch),
        )
        why = total([*map(self.size, profile.unknown), *(step.scratch for step in self.steps)])
        for step, live in zip(self.steps, profile.timeline.values(), strict=True):
            step.live = why if live is None else live
        self.peak = why if profile.peak_bytes is None else profile.peak_bytes
        self.peak_step = None if profile.peak_node is None else self.steps[profile.peak_node]
        self.peak_blocks = profile.peak_values


def _is_assertion(target: Any) -> bool:
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        return False
    return not (target._schema.returns or target._schema.is_mutable)


def _row_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view like `tensor[0]`, which exists even if there are no rows."""
    return tensor.as_strided(tensor.shape[1:], tensor.stride()[1:])


def _has_fast_path(node: fx.Node) -> bool:
    """torch's attention layers leave their fused kernels if any function mode is active."""
    if node.op != "call_module":
        return False
    return any(isinstance(layer, nn.MultiheadAttention) for layer in attribute(node).modules())
