"""Pinning a model's inputs, and removing the branches and the arithmetic that this decides."""

from __future__ import annotations

import onnx_ir as ir

from graph_protocol._support import collector_paused
from onnx_analysis._program import ModelIndex
from onnx_analysis._propagation.interpreter import propagate
from onnx_analysis._propagation.pins import Pins, Shapes, Values
from onnx_analysis._propagation.run import Run
from onnx_analysis._rewrite import fold, tidy
from onnx_analysis._rewrite.common import AMBIGUOUS, declare, refuse
from onnx_analysis._rewrite.copier import Copier


@collector_paused()
def specialize(
    model: ir.Model, shapes: Shapes | None = None, values: Values | None = None
) -> ir.Model:
    """A copy of `model` for inputs of these shapes and values, without the Ifs that they decide.

    An input with a given value becomes a constant, and is no longer an input. A function is inlined
    where a call decides an If in it, and constants and shape arithmetic are folded.
    Raises `InputError` if the model cannot take these inputs.
    """
    program = ModelIndex(model)
    pins = Pins(program, shapes, values, cautious=True)
    run = propagate(program, pins)
    refuse(program, run, AMBIGUOUS | {"shape-mismatch"})

    visit: set[Run] = set()
    inline: set[Run] = set()
    _plan(run, visit, inline)
    copier = Copier(program, visit, inline)
    frame, body = copier.main(run)
    inputs = []
    for value in model.graph.inputs:
        copy, fact = frame.get(value), run.fact(value)
        declare(copy, fact)
        default = value.const_value
        if default is not None and value in pins:
            is_outgrown = tuple(default.shape) != fact.shape
            if is_outgrown or pins.is_constant(value):
                body.initializers.remove(copy)
                copy.const_value = None
        if pins.is_constant(value):
            assert fact.data is not None
            copy.const_value = ir.Tensor(fact.data, fact.dtype, name=copy.name)
            body.initializers.append(copy)
        elif copy.const_value is None or model.ir_version >= 4:
            inputs.append(copy)
    outputs = [frame.get(value) for value in model.graph.outputs]
    for copy, fact in zip(outputs, run.results(), strict=True):
        declare(copy, fact)
    result = tidy.finish(copier.model(body, inputs, outputs))
    fold.fold(result)
    return tidy.finish(result)


def _plan(run: Run, visit: set[Run], inline: set[Run]) -> bool:
    """Choose the runs below `run` to follow and to inline. Returns whether any If is decided."""
    decides = False
    for nested in run.nested.values():
        for key in () if nested.kind == "graph" else nested.possible:
            inner = nested.runs[key]
            # A runtime refuses to load a model in which it can see that a node must fail.
            if inner.fails():
                continue
            visit.add(inner)
            has_decision = _plan(inner, visit, inline) or nested.taken is not None
            if has_decision and (nested.taken is not None or nested.kind == "function"):
                inline.add(inner)
            decides = decides or has_decision
    return decides
