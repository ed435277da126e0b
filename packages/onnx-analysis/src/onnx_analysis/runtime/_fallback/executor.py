"""A model as a sequence of partitions, each compiled or in ONNX Runtime."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import graph_protocol as gp
from onnx_analysis.runtime._api.options import SessionOptions, for_partition, require_running
from onnx_analysis.runtime._fallback import runtime
from onnx_analysis.runtime._fallback.placement import (
    Placement,
    constant_values,
    inputs_of,
    partitions,
)
from onnx_analysis.runtime._fallback.runtime import RuntimePartition
from onnx_analysis.runtime._import.caches import Buffers, InPlace, dense
from onnx_analysis.runtime._import.compiled import CompiledPartition
from onnx_analysis.runtime._import.instructions import Body
from onnx_analysis.runtime._import.tracer import Context
from onnx_analysis.runtime._import.values import has_kernels
from onnx_analysis.runtime._model import types
from onnx_analysis.runtime._model.records import Graph, Model, Node, SparseTensor, Tensor, ValueInfo
from onnx_analysis.runtime._model.wire import decode

# The first version of the format in which a weight need not be an input too.
_WEIGHTS_APART = 4


class Partition(NamedTuple):
    """`model` is what ONNX Runtime runs of it, if it is not compiled."""

    nodes: Sequence[Node]
    inputs: Sequence[str]
    outputs: Sequence[str]
    run: CompiledPartition | RuntimePartition
    model: Model | None = None


class Executor:
    """Runs a model on values for `inputs`. `fallback_nodes` go to ONNX Runtime."""

    def __init__(
        self,
        context: Context,
        bodies: Mapping[Node | None, Body],
        inputs: Sequence[str],
        placement: Placement,
        options: SessionOptions,
    ) -> None:
        self._context, self._bodies, self.inputs = context, bodies, inputs
        self._main = main = context.index.main
        self._outputs, self.fallback_nodes = main.outputs(), placement.reasons
        if not self.fallback_nodes:
            is_taken = {x: has_kernels(types.element_code(context.types[x])) for x in inputs}
            taken = [name for name in inputs if is_taken[name] or name in self._outputs]
            self.partitions = [self._compiled(main.order, taken, self._outputs)]
        elif all(node in self.fallback_nodes or node.op_type == "Constant" for node in main.order):
            model, theirs = context.index.model, for_partition(options, shares_cores=False)
            run = RuntimePartition(partial(runtime.load_session, model, theirs), inputs)
            self.partitions = [Partition(main.order, inputs, self._outputs, run, model)]
        else:
            context.types |= placement.types
            self.partitions = list(self._cut(placement, options))
        sides = [(list(partition.inputs), list(partition.outputs)) for partition in self.partitions]
        is_direct = sides == [(list(inputs), list(self._outputs))]
        self._only = self.partitions[0].run if is_direct else None

    def load_fallback(self) -> None:
        """Raise `RuntimeRefusal` now, and not in a call, if ONNX Runtime cannot run its part."""
        for partition in self.partitions:
            if isinstance(partition.run, RuntimePartition):
                partition.run.session()

    def run(self, given: list[Any], buffers: Buffers, run_options: Any) -> list[Any]:
        """Every output. A compiled partition writes those that have `buffers` into them."""
        if isinstance(self._only, CompiledPartition):
            return self._only(given, buffers)
        if buffers:  # a later partition may still read an input, and takes only arrays
            given = list(map(dense, given))
            buffers = {name: x for name, x in buffers.items() if not isinstance(x, InPlace)}
        if self._only is not None:
            return self._only(given, run_options)
        values = dict(zip(self.inputs, given, strict=True))
        for _, inputs, outputs, run, _ in self.partitions:
            if run_options is not None:
                require_running(run_options)
            operands = [values[name] for name in inputs]
            if isinstance(run, CompiledPartition):
                results = run(operands, buffers)
            else:
                results = run(operands, run_options)
            values.update(zip(outputs, results, strict=True))
        return [values[name] for name in self._outputs]

    def _cut(self, placement: Placement, options: SessionOptions) -> Iterator[Partition]:
        """Each side computes the constants that it reads for itself, so that it can fold them."""
        main = self._main
        constants = constant_values(main, self.inputs)
        groups = list(partitions(main, self.fallback_nodes))
        reads = [[x for x in inputs_of(main, nodes) if x not in constants] for nodes in groups]
        passed = {name for names in reads for name in names} | set(self._outputs)
        for nodes, inputs in zip(groups, reads, strict=True):
            outputs = [name for node in nodes for name in node.output if name in passed]
            if outputs and nodes[0] in self.fallback_nodes:
                is_parallel = not set(nodes).isdisjoint(placement.parallel)
                theirs = for_partition(options, shares_cores=True, is_parallel=is_parallel)
                model = self._submodel(inputs, outputs)
                run = RuntimePartition(partial(runtime.load_session, model, theirs), inputs)
                yield Partition(nodes, inputs, outputs, run, model)
            elif outputs:
                yield self._compiled(nodes, inputs, outputs)
        # What is left are the outputs that are inputs, or constants.
        computed = {name for nodes in groups for node in nodes for name in node.output}
        if rest := [name for name in self._outputs if name not in computed]:
            yield self._compiled([], [name for name in self.inputs if name in rest], rest)

    def _slice(self, inputs: Sequence[str], outputs: Sequence[str]) -> tuple[list[Node], set[str]]:
        """The nodes that lead from `inputs` to `outputs`, and the names of their weights."""
        needed = gp.backward_slice(self._main, outputs, stop=inputs)
        nodes = list(filter(set(needed.nodes).__contains__, self._main.order))
        return nodes, set(needed.inputs).difference(inputs)

    def _compiled(
        self, nodes: Sequence[Node], inputs: Sequence[str], outputs: Sequence[str]
    ) -> Partition:
        needed, weights = self._slice(inputs, outputs)
        body = [weight for weight in self._bodies[None] if weight.outputs[0] in weights]
        for node in needed:
            body += self._bodies[node]
        run = CompiledPartition(self._context, body, inputs, outputs)
        return Partition(nodes, inputs, outputs, run)

    def _submodel(self, inputs: Sequence[str], outputs: Sequence[str]) -> Model:
        model, known = self._context.index.model, self._context.types
        nodes, names = self._slice(inputs, outputs)
        weights = [weight for name, weight in self._main.weights.items() if name in names]
        inner = {name for node in nodes for name in node.output}.difference(inputs, outputs)
        declared = {info.name: info for info in model.graph.output}
        declared |= {name: ValueInfo(name=name, type=type_) for name, type_ in known.items()}
        graph = Graph(
            name=model.graph.name,
            node=nodes,
            input=[declared[name] for name in inputs],
            output=[declared[name] for name in outputs],
            initializer=[weight for weight in weights if isinstance(weight, Tensor)],
            sparse_initializer=[weight for weight in weights if isinstance(weight, SparseTensor)],
            value_info=[x for x in model.graph.value_info if decode(ValueInfo, x).name in inner],
        )
        return model.replace(graph=graph, ir_version=max(model.ir_version, _WEIGHTS_APART))
