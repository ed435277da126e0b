"""A model as a sequence of stages, each compiled or in ONNX Runtime."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

import graph_protocol as gp
from onnx_analysis._rewrite.extract import extract
from onnx_analysis.runtime import _placement
from onnx_analysis.runtime._compiled import CompiledStage
from onnx_analysis.runtime._fallback import RuntimeStage
from onnx_analysis.runtime._instructions import Body
from onnx_analysis.runtime._tracer import Context


class Stage(NamedTuple):
    nodes: Sequence[ir.Node]
    inputs: Sequence[ir.Value]
    outputs: Sequence[ir.Value]
    run: CompiledStage | RuntimeStage


class Executor:
    """Runs a model on values for `inputs`. `handed` are the nodes that go to ONNX Runtime."""

    def __init__(
        self,
        context: Context,
        bodies: Mapping[ir.Node | None, Body],
        inputs: Sequence[ir.Value],
        handed: Mapping[ir.Node, str],
        options: Any,
    ) -> None:
        self._context, self._bodies, self._inputs = context, bodies, inputs
        self._outputs, self.handed = context.program.main.outputs(), handed
        nodes = context.program.order(context.program.main)
        if not handed:
            self.stages = [self._compiled(nodes, inputs, self._outputs)]
        elif all(node in handed or node.op_type == "Constant" for node in nodes):
            names = [str(value.name) for value in inputs]
            whole = RuntimeStage(context.program.model, names, options, shares_cores=False)
            self.stages = [Stage(nodes, inputs, self._outputs, whole)]
        else:
            self.stages = list(self._cut(options))
        self.run = self.stages[0].run if len(self.stages) == 1 else self._run_stages

    def _compiled(
        self, nodes: Sequence[ir.Node], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]
    ) -> Stage:
        """The stage of the nodes that lead from `inputs` to `outputs`, and of their constants."""
        program = self._context.program
        needed = gp.backward_slice(program.flat[program.main], outputs, stop=inputs)
        wanted = set(needed.inputs).difference(inputs)
        body = [weight for weight in self._bodies[None] if weight.outputs[0] in wanted]
        for node in filter(set(needed.nodes).__contains__, program.order(program.main)):
            body += self._bodies[node]
        names = {value: value.name if value in self._inputs else None for value in inputs}
        return Stage(nodes, inputs, outputs, CompiledStage(self._context, body, names, outputs))

    def _cut(self, options: Any) -> Iterator[Stage]:
        """Each side computes the constants that it reads for itself, so that it can fold them."""
        program = self._context.program
        flat = program.flat[program.main]
        constants = _placement.constant_values(program, self._inputs)
        groups = [*_placement.stages(program, self.handed), []]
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
                inputs = [value for value in self._inputs if value in outputs]
            if outputs and nodes and nodes[0] in self.handed:
                names, results = ([str(value.name) for value in each] for each in (inputs, outputs))
                part = extract(program.model, names, results)
                yield Stage(
                    nodes, inputs, outputs, RuntimeStage(part, names, options, shares_cores=True)
                )
            elif outputs:
                yield self._compiled(nodes, inputs, outputs)

    def _run_stages(self, given: list[Any]) -> list[Any]:
        values = dict(zip(self._inputs, given, strict=True))
        for _, inputs, outputs, run in self.stages:
            values.update(zip(outputs, run([values[value] for value in inputs]), strict=True))
        return [values[value] for value in self._outputs]
