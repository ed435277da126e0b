"""Running a model as it is written, and keeping every tensor that it computes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_analysis._graph import node_label
from onnx_analysis._layers import exported_op, layers_of, module_path
from onnx_analysis._program import ModelIndex
from onnx_analysis._propagation import facts
from onnx_analysis._propagation.control import BRANCHES
from onnx_analysis._propagation.interpreter import propagate
from onnx_analysis._propagation.pins import Pins, Shapes, Values
from onnx_analysis._propagation.run import Run
from onnx_analysis._rewrite import tidy
from onnx_analysis._rewrite.common import AMBIGUOUS, refuse
from onnx_analysis._rewrite.copier import Copier
from onnx_analysis.runtime._fallback.runtime import reference
from onnx_analysis.runtime._import.values import Array
from onnx_analysis.runtime._tools.examples import example_feed

# What an open dimension is taken to be. At 1, a softmax or a mean would hide what comes before it.
OPEN_SIZE = 4
# ONNX Runtime hands over only the types that NumPy has.
_FETCHED = {ir.DataType.from_numpy(np.dtype(code)) for code in "?bBhHiIqQefd"}
_QUANTIZED = {ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16}


class Recorded(NamedTuple):
    """A computed value's readings, a label for its node, and its place in the model."""

    readings: list[Array]
    node: str
    op: str
    module: tuple[str, ...]
    sources: tuple[str, ...]


class OnnxRecorder:
    """`inputs` are the names that need values, and `names` all that a shape or value may be for."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._declared = {str(value.name): facts.declared(value) for value in model.graph.inputs}
        self.inputs = [str(v.name) for v in model.graph.inputs if v.const_value is None]
        dims = [dim for fact in self._declared.values() for dim in fact.shape or ()]
        self.names = {*self._declared, *(dim for dim in dims if isinstance(dim, str))}
        self.open_dimensions = sum(not isinstance(dim, int) for dim in dims)

    def complete(
        self, arrays: Mapping[str, Array], shapes: Shapes, values: Values
    ) -> dict[str, Array]:
        """A value for every input: its array if it has one, and otherwise one that is made up."""
        sized = {**shapes, **{name: array.shape for name, array in arrays.items()}}
        pins = Pins(ModelIndex(self._model), sized, values)
        for value in self._model.graph.inputs:
            if value.name in self.inputs and (shape := pins.input_fact(value).shape) is not None:
                sized[str(value.name)] = [n if isinstance(n, int) else OPEN_SIZE for n in shape]
        return example_feed(self._model, arrays, sized, values)

    def record(self, feed: Mapping[str, Array]) -> tuple[dict[str, Array], dict[str, Recorded]]:
        """The outputs, and in running order each value that the model computes.

        Calls and the branches that are taken are inlined, so their tensors are there too.
        """
        model, arrays = self._model, dict[str, Any]()
        while True:
            program = ModelIndex(model)
            program.expanded_size()
            run = propagate(program)
            refuse(program, run, AMBIGUOUS)
            calls = (each for each in run.nested.values() if each.kind == "function")
            if not (inner := {body for call in calls for body in call.runs.values()}):
                arrays = _fetch(model, run, feed)
                inner = set(_taken(run, arrays))
            if not inner:
                break
            model = _inlined(program, run, inner)
        outputs, trace = {}, _trace(run, arrays)
        for whole in (str(value.name) for value in model.graph.outputs):
            for name, array in _leaves(whole, arrays[whole]):
                outputs[name] = array
                trace.setdefault(name, Recorded([], name, "", (), (whole,)))
        return outputs, trace


def _fetch(model: ir.Model, run: Run, feed: Mapping[str, Array]) -> dict[str, Any]:
    """The inputs, the outputs and the results of the main graph's nodes, by name."""
    outputs, count = model.graph.outputs, len(model.graph.outputs)
    results = (value for node in run.steps for value in run.scope.defines(node))
    plain = [v for v in results if run.fact(v).dtype in _FETCHED and not run.fact(v).wrappers]
    try:
        outputs.extend([value for value in plain if not value.is_graph_output()])
        found = reference(model, list(feed), optimize=False)(list(feed.values()))
        return {**feed, **{str(value.name): x for value, x in zip(outputs, found, strict=True)}}
    finally:
        del outputs[count:]


def _contents(run: Run, value: ir.Value | None, arrays: Mapping[str, Array]) -> Array | None:
    return None if value is None else arrays.get(str(value.name), run.fact(value).data)


def _taken(run: Run, arrays: Mapping[str, Array]) -> Iterator[Run]:
    for node, nested in run.nested.items():
        if nested.kind == "branch" and (flag := _contents(run, node.inputs[0], arrays)) is not None:
            yield nested.runs[BRANCHES[0] if flag.all() else BRANCHES[1]]


def _inlined(program: ModelIndex, run: Run, inner: set[Run]) -> ir.Model:
    copier, graph = Copier(program, inner, inner), program.model.graph
    frame, body = copier.main(run)
    inputs, outputs = (list(map(frame.get, values)) for values in (graph.inputs, graph.outputs))
    return tidy.finish(copier.model(body, inputs, outputs))


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    """A result as named arrays. It may be a sequence, a map or an absent optional."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _leaves(f"{name}[{index}]", item)
    elif value is not None:
        yield name, np.array([*value.values()], np.float32) if isinstance(value, dict) else value


def _trace(run: Run, arrays: Mapping[str, Array]) -> dict[str, Recorded]:
    """A quantised tensor is given as the floats that it stands for, under their name.

    ONNX Runtime's quantiser turns `x` into `x_quantized`, or passes it through a QuantizeLinear.
    It drops a Relu or Clip that quantising makes up for, and may keep the name from either side.
    So the input of such a node has the result as a second reading.
    """
    found: dict[str, Recorded] = {}
    names: dict[ir.Value, str] = {}
    stacks = layers_of(list(run.steps), nested=False)
    for node, step in run.steps.items():
        reads = tuple(names[value] for value in run.scope.reads(node) if value in names)
        for value in run.scope.defines(node) if step.op != "Constant" else ():
            name, source, array = str(value.name), node, arrays.get(str(value.name))
            if not isinstance(array, np.ndarray):
                array = None
            elif (real := _dequantized(run, value, arrays)) is not None:
                name, array = name.removesuffix("_quantized"), real
                if node.op_type == "QuantizeLinear" and (original := node.inputs[0]) is not None:
                    name, source = str(original.name), original.producer() or node
            names[value], module = name, module_path(stacks.get(source, ()))
            label = f"{source.op_type} {source.name}" if source.name else node_label(source)
            found[name] = Recorded(
                readings=[] if array is None else [array, *_rectified(value, arrays)],
                node=f"{label} in {'.'.join(module)}" if module else label,
                op=exported_op(source, name),
                module=module,
                sources=(*found[name].sources, *reads) if name in found else reads,
            )
    return found


def _rectified(value: ir.Value, arrays: Mapping[str, Array]) -> list[Array]:
    readers = value.consumers()
    is_clamped = len(readers) == 1 and readers[0].op_type in ("Clip", "Relu")
    name = readers[0].outputs[0].name if is_clamped else None
    return [arrays[name]] if name and name in arrays else []


def _dequantized(run: Run, value: ir.Value, arrays: Mapping[str, Array]) -> Array | None:
    """The operators that read a quantised tensor take its scale and zero point right after it."""
    for node, index in value.uses() if run.fact(value).dtype in _QUANTIZED else ():
        if node.op_type.startswith(("DequantizeLinear", "QGemm", "QLinear")):
            parameters = [*node.inputs[index + 1 :], None, None][:2]
            scale, zero = (_contents(run, each, arrays) for each in parameters)
            if scale is not None and scale.dtype.kind == "f" and scale.size == 1:
                steps = arrays[str(value.name)].astype(np.int32) - (
                    0 if zero is None else zero.item()
                )
                return np.asarray(steps * scale.item(), scale.dtype)
    return None
