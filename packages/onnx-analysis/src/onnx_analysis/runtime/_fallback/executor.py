"""A model as a sequence of partitions, each compiled or in ONNX Runtime."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import onnx_ir as ir

import graph_protocol as gp
from onnx_analysis._propagation.interpreter import propagate
from onnx_analysis._rewrite.extract import extract
from onnx_analysis.runtime._api.options import Settings
from onnx_analysis.runtime._fallback import runtime
from onnx_analysis.runtime._fallback.placement import Placement, constant_values, partitions
from onnx_analysis.runtime._fallback.runtime import RuntimePartition
from onnx_analysis.runtime._import.compiled import CompiledPartition
from onnx_analysis.runtime._import.instructions import Body
from onnx_analysis.runtime._import.tracer import Context


class Partition(NamedTuple):
    nodes: Sequence[ir.Node]
    inputs: Sequence[ir.Value]
    outputs: Sequence[ir.Value]
    run: CompiledPartition | RuntimePartition


class Executor:
    """Runs a model on values for `inputs`. `fallback_nodes` are the nodes that go to ONNX Runtime.

    `whole` is a session of ONNX Runtime for the whole model, if there is one already.
    """

    def __init__(
        self,
        context: Context,
        bodies: Mapping[ir.Node | None, Body],
        inputs: Sequence[ir.Value],
        placement: Placement,
        settings: Settings,
        whole: Any = None,
    ) -> None:
        self._context, self._bodies, self.inputs = context, bodies, inputs
        program = context.program
        self._outputs, self.fallback_nodes = program.main.outputs(), placement.reasons
        nodes = program.order(program.main)
        if not (self.fallback_nodes or whole):
            self.partitions = [self._compiled(nodes, inputs, self._outputs)]
        elif all(node in self.fallback_nodes or node.op_type == "Constant" for node in nodes):
            options = runtime.session_options(settings, shares_cores=False)
            load = partial(runtime.load_session, program.model, context.weights, options)
            run = RuntimePartition(
                (lambda: whole) if whole else load, [str(x.name) for x in inputs]
            )
            self.partitions = [Partition(nodes, inputs, self._outputs, run)]
        else:
            self.partitions = list(self._cut(placement, settings))
        sides = [(list(partition.inputs), list(partition.outputs)) for partition in self.partitions]
        is_direct = sides == [(list(inputs), list(self._outputs))]
        self.run = self.partitions[0].run if is_direct else self._run_partitions

    def load_fallback(self) -> None:
        """Raise `RuntimeRefusal` now, and not in a call, if ONNX Runtime cannot run its part."""
        for partition in self.partitions:
            if isinstance(partition.run, RuntimePartition):
                partition.run.session()

    def _compiled(
        self, nodes: Sequence[ir.Node], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]
    ) -> Partition:
        """The nodes that lead from `inputs` to `outputs`, and their constants."""
        program = self._context.program
        needed = gp.backward_slice(program.flat[program.main], outputs, stop=inputs)
        wanted = set(needed.inputs).difference(inputs)
        body = [weight for weight in self._bodies[None] if weight.outputs[0] in wanted]
        for node in filter(set(needed.nodes).__contains__, program.order(program.main)):
            body += self._bodies[node]
        return Partition(
            nodes, inputs, outputs, CompiledPartition(self._context, body, inputs, outputs)
        )

    def _cut(self, placement: Placement, settings: Settings) -> Iterator[Partition]:
        """Each side computes the constants that it reads for itself, so that it can fold them."""
        program = self._context.program
        flat = program.flat[program.main]
        constants = constant_values(program, self.inputs)
        inferred = propagate(program)
        groups = [*partitions(program, self.fallback_nodes), []]
        home = {
            value: n for n, nodes in enumerate(groups) for node in nodes for value in node.outputs
        }
        reads = [
            dict.fromkeys(
                v
                for node in nodes
                for v in flat.reads(node)
                if home.get(v) != n and v not in constants
            )
            for n, nodes in enumerate(groups)
        ]
        passed = {value for each in reads for value in each} | set(self._outputs)
        for nodes, inputs in zip(groups, map(list, reads), strict=True):
            outputs = [value for node in nodes for value in node.outputs if value in passed]
            if not nodes:  # the outputs that are inputs, or weights
                outputs = [value for value in self._outputs if value not in home]
                inputs = [value for value in self.inputs if value in outputs]
            if outputs and nodes and nodes[0] in self.fallback_nodes:
                names, results = ([str(value.name) for value in each] for each in (inputs, outputs))
                part = extract(program.model, names, results)
                is_parallel = not set(nodes).isdisjoint(placement.parallel)
                options = runtime.session_options(
                    settings, shares_cores=True, is_parallel=is_parallel
                )
                load = partial(runtime.load_session, part, self._context.weights, options)
                yield Partition(nodes, inputs, outputs, RuntimePartition(load, names))
            elif outputs:
                self._context.shapes |= {value: inferred.fact(value).shape for value in inputs}
                yield self._compiled(nodes, inputs, outputs)

    def _run_partitions(self, given: list[Any]) -> list[Any]:
        values = dict(zip(self.inputs, given, strict=True))
        for _, inputs, outputs, run in self.partitions:
            values.update(zip(outputs, run([values[value] for value in inputs]), strict=True))
        return [values[value] for value in self._outputs]
