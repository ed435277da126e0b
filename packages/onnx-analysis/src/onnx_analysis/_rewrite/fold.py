"""Constant folding, in place: a node whose results are the same in every run becomes a constant.

Propagation has found the small constants, and those that follow from shapes. Large ones, such as a
transposed weight, are computed here. Nodes that then do nothing, or repeat another, are bypassed,
and a chain of reshapes becomes one.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

import graph_protocol as gp
from onnx_analysis._files.tensors import SparseTensor, read_small, stored_bytes
from onnx_analysis._graph import OnnxGraph, operator_name
from onnx_analysis._program import ModelIndex
from onnx_analysis._propagation.facts import SMALL, Array, Fact, join, total
from onnx_analysis._propagation.interpreter import propagate
from onnx_analysis._propagation.operators import RANDOM, Operators, schema
from onnx_analysis._propagation.pins import Pins
from onnx_analysis._propagation.run import Run, Step
from onnx_analysis._rewrite import tidy
from onnx_analysis._rewrite.copier import fresh, identity

# One folded node adds at most this much to the model, beyond the weights that it makes unused.
MOST_GROWTH = 1 << 16

# Runtimes look for these to choose their integer kernels.
_KEPT = {"DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"}
_RESHAPING = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}
# Each passes on its first operand, if its result has the same type and shape.
_MAY_DO_NOTHING = _RESHAPING | {"Cast", "CastLike", "Expand", "Identity", "Tile"}
# By operator and position, the form in which ONNX's inference takes a constant operand.
_CONFORMING: dict[tuple[str, int], Callable[[Array], Array]] = {
    **{("Range", index): np.squeeze for index in range(3)},
    ("Pad", 3): lambda axes: axes.astype(np.int64),
}


def fold(model: ir.Model) -> None:
    """Fold a sorted model whose names are distinct. What this makes dead is left in it."""
    program = ModelIndex(model)
    names = tidy.Names(value.name for scope in program.scopes for value in scope.values())
    operators = Operators()
    all_runs = _runs(propagate(program, Pins(program, cautious=True)))
    spared = _leading_to_faults(program, all_runs)
    for scope, runs in all_runs.items():
        folder = _Folder(scope, names, operators, program.function_of[scope] is not None)
        for node in scope.nodes():
            if node not in spared:
                folder.visit([run.steps[node] for run in runs])


def _leading_to_faults(
    program: ModelIndex, runs: Mapping[OnnxGraph, Sequence[Run]]
) -> set[ir.Node]:
    """The nodes that a node which must fail depends on, at any depth.

    A runtime refuses to load a model in which it can see such a node, even in a branch that is
    meant for other inputs. Folding these would let it see.
    """

    def inner(step: Step) -> Iterable[Run]:
        return (step.nested.runs.values() or step.nested.passes) if step.nested else ()

    @functools.cache
    def failing(run: Run) -> list[ir.Node]:
        return [n for n, step in run.steps.items() if step.fault or any(map(failing, inner(step)))]

    spared: set[ir.Node] = set()
    upstream: list[Step] = []
    for run in (run for each in runs.values() for run in each if failing(run)):
        nodes = gp.ancestors(program.flat[run.scope], failing(run))
        spared.update(nodes)
        upstream += [run.steps[node] for node in set(nodes).difference(failing(run))]
    for step in upstream:
        for run in inner(step):
            upstream += [each for node, each in run.steps.items() if node not in spared]
            spared.update(run.steps)
    return spared


def _runs(main: Run) -> Mapping[OnnxGraph, Sequence[Run]]:
    """For each graph, runs that cover all that can happen in it. Outer graphs come first."""
    found: defaultdict[OnnxGraph, list[Run]] = defaultdict(list)
    queue, seen = [main], {main}
    for run in queue:
        found[run.scope].append(run)
        for nested in run.nested.values():
            inner = [each for each in nested.runs.values() or nested.passes if each not in seen]
            seen.update(inner)
            queue += inner
    return found


@dataclass
class _Folder:
    """Folds one graph, a node at a time. Each method takes the node's step in every run."""

    _scope: OnnxGraph
    _names: tidy.Names
    _operators: Operators
    _is_in_function: bool
    _small_constants: dict[Hashable, ir.Value] = field(default_factory=dict)
    _computed: dict[Hashable, ir.Node] = field(default_factory=dict)

    def visit(self, steps: Sequence[Step]) -> None:
        node = steps[0].node
        results = self._scope.defines(node)
        is_returned = any(value.is_graph_output() for value in results)
        if is_returned and node.op_type in ("Constant", "Identity"):
            return
        if tensors := self._results(steps):
            for value, tensor in zip(results, tensors, strict=True):
                self._replace(node, value, tensor)
        elif not is_returned and (same := self._equivalents(steps)):
            for value, other in zip(results, same, strict=True):
                value.replace_all_uses_with(other)
        elif not self._merge_reshapes(steps):
            self._conform(steps)
            self._restate_shape(steps)
            return
        tidy.remove(node)

    def _results(self, steps: Sequence[Step]) -> Sequence[ir.TensorProtocol]:
        """The named results of a node, if they are constants that are worth storing."""
        step, node = steps[0], steps[0].node
        if step.op == "Constant":
            attribute = node.attributes.get("value")
            tensor = None if attribute is None else attribute.value
            if self._is_in_function or isinstance(tensor, SparseTensor):
                return ()
            if tensor is not None:
                return [tensor]
        results = [
            fact for value, fact in zip(node.outputs, step.results, strict=True) if value.name
        ]
        if step.op in _KEPT or len({tuple(f.key() for f in each.results) for each in steps}) > 1:
            return ()
        arrays = [fact.data for fact in results if fact.data is not None and not fact.wrappers]
        if len(arrays) < len(results) and not (arrays := self._compute(steps)):
            return ()
        pairs = zip(arrays, results, strict=True)
        return [
            ir.Tensor(np.array(x, fact.dtype.numpy(), order="C"), fact.dtype) for x, fact in pairs
        ]

    def _compute(self, steps: Sequence[Step]) -> list[Array]:
        """The results of a node that reads only weights, unless the model would grow by them."""
        step, weights = steps[0], {v: _weight(v) for v in steps[0].node.inputs if v is not None}
        nbytes = total(fact.nbytes for fact in step.results)
        if nbytes is None or None in weights.values() or len(steps) > 1 or not _is_plain(step):
            return []
        read_here = (w for v, w in weights.items() if w and set(v.consumers()) == {step.node})
        if nbytes > MOST_GROWTH + sum(map(stored_bytes, read_here)):
            return []
        arrays = {value: read_small(tensor) for value, tensor in weights.items() if tensor}
        if any(array is None for array in arrays.values()):
            return []
        operands = [None if value is None else arrays[value] for value in step.node.inputs]
        return self._operators.evaluate(step, operands) or []

    def _equivalents(self, steps: Sequence[Step]) -> Sequence[ir.Value]:
        """Earlier values that equal a node's results: its operand, or an equal node's results."""
        node = steps[0].node
        if all(map(_changes_nothing, steps)):
            return self._scope.reads(node)[:1]
        if not _is_plain(steps[0]) or steps[0].op in {*_KEPT, "Constant"}:
            return ()
        attributes = (ir.to_proto(a).SerializeToString() for a in node.attributes.values())
        key = (steps[0].op, node.inputs, tuple(not v.name for v in node.outputs), *attributes)
        first = self._computed.setdefault(key, node)
        return () if first is node else self._scope.defines(first)

    def _merge_reshapes(self, steps: Sequence[Step]) -> bool:
        """Put one Reshape in place of a node that reshapes what another has just reshaped."""
        step, node = steps[0], steps[0].node
        if step.op not in _RESHAPING or not step.has(0):
            return False
        middle = self._scope.reads(node)[0]
        first, sizes = middle.producer(), _fixed_sizes(steps)
        if first is None or first.graph is not node.graph or operator_name(first) not in _RESHAPING:
            return False
        if sizes is None or len(middle.uses()) > 1:
            return False
        self._reshape_after(node, first.inputs[0], sizes).name = node.name
        return True

    def _restate_shape(self, steps: Sequence[Step]) -> None:
        """Runtimes load a model by ONNX's inference. Where that errs, a Reshape puts it right."""
        node, sizes = steps[0].node, _fixed_sizes(steps)
        if sizes is not None and _is_plain(steps[0]) and self._operators.is_misjudged(steps[0]):
            result = node.outputs[0]
            self._reshape_after(node, result, sizes)
            result.name, result.shape = self._names.like(result.name), None

    def _reshape_after(
        self, node: ir.Node, source: ir.Value | None, sizes: Sequence[int]
    ) -> ir.Node:
        """A Reshape of `source`, which takes over the uses of the node's first result."""
        shape = self._constant(
            node, self._names.like("shape"), ir.Tensor(np.array(sizes, np.int64))
        )
        result = fresh(node.outputs[0])
        node.outputs[0].replace_all_uses_with(result, replace_graph_outputs=True)
        node.append(reshape := ir.Node("", "Reshape", [source, shape], outputs=[result], name=""))
        return reshape

    def _conform(self, steps: Sequence[Step]) -> None:
        """Runtimes take these operands as they are, but not once they are constants."""
        step, node = steps[0], steps[0].node
        for index, value in enumerate(node.inputs):
            if (conform := _CONFORMING.get((step.op, index))) is None:
                continue
            given = [each.operands[index] or Fact() for each in steps]
            if value is None or (data := functools.reduce(join, given).data) is None:
                continue
            wanted = conform(data)
            if (wanted.dtype, wanted.shape) != (data.dtype, data.shape):
                constant = self._constant(node, self._names.like(value.name), ir.Tensor(wanted))
                node.replace_input_with(index, constant)

    def _replace(self, node: ir.Node, value: ir.Value, tensor: ir.TensorProtocol) -> None:
        if not value.is_graph_output():
            value.replace_all_uses_with(self._constant(node, value.name, tensor))
            return
        # Runtimes want a graph's outputs to come from nodes.
        constant = self._constant(node, self._names.like(value.name), tensor)
        node.prepend(identity(constant, result := fresh(value)))
        value.replace_all_uses_with(result, replace_graph_outputs=True)

    def _constant(self, user: ir.Node, name: str | None, tensor: ir.TensorProtocol) -> ir.Value:
        """An initializer, or in a function a Constant node. Equal small ones are shared."""
        data = read_small(tensor) if tensor.size <= SMALL and not tensor.dtype.is_string() else None
        key = object() if data is None else (tensor.dtype, data.shape, data.tobytes())
        if key not in self._small_constants:
            value = ir.Value(
                name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy())
            )
            if self._is_in_function:
                attributes = [ir.AttrTensor("value", tensor)]
                user.prepend(ir.Node("", "Constant", [], attributes, outputs=[value], name=""))
            else:
                assert isinstance(self._scope.graph, ir.Graph)
                value.const_value = tidy.own_copy(tensor)
                self._scope.graph.register_initializer(value)
            self._small_constants[key] = value
        return self._small_constants[key]


def _weight(value: ir.Value) -> ir.TensorProtocol | None:
    """What a value is sure to hold, if that is dense and in memory."""
    is_elsewhere = isinstance(value.const_value, ir.ExternalTensor | SparseTensor)
    return None if is_elsewhere or value.is_graph_input() else value.const_value


def _fixed_sizes(steps: Sequence[Step]) -> tuple[int, ...] | None:
    """The shape of a node's first result, if a Reshape with a constant operand can give it."""
    sizes, *others = {step.results[0].sizes if step.results else None for step in steps}
    return None if others or 0 in (sizes or ()) or steps[0].opsets.get("", 0) < 5 else sizes


def _is_plain(step: Step) -> bool:
    """Whether the node is a standard operator whose results follow from its operands alone."""
    is_referring = any(attribute.is_ref() for attribute in step.node.attributes.values())
    return schema(step) is not None and not (step.nested or is_referring or step.op in RANDOM)


def _changes_nothing(step: Step) -> bool:
    if step.op not in _MAY_DO_NOTHING or step.nested or not step.has(0):
        return False
    before, after = step.operand(0), step.results[0]
    if step.op in ("Cast", "CastLike", "Identity"):
        return before.dtype == after.dtype != ir.DataType.UNDEFINED
    return before.sizes is not None and before.sizes == after.sizes
