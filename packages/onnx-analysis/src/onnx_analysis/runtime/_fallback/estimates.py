"""What shape propagation says of a model's main graph, for placing its nodes.

This module imports the analyses, so it is imported only if the disk cache lacks its answer.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import onnx_ir as ir

import graph_protocol as gp
from onnx_analysis._files.load import load
from onnx_analysis._macs import own_macs
from onnx_analysis._program import ModelIndex
from onnx_analysis._propagation import facts
from onnx_analysis._propagation.interpreter import propagate
from onnx_analysis._propagation.pins import Pins
from onnx_analysis._propagation.run import Run, Step, Unknown
from onnx_analysis.runtime._import.values import has_kernels

_WORK_PER_ELEMENT = 16
_TYPICAL_SIZE = 256


def estimate(encoded_model: bytes) -> dict[str, Any]:
    """The fields of each node's `Estimate`, and each value's encoded type where that is known."""
    program = ModelIndex(load(encoded_model))
    typical = propagate(program, Pins(program, _typical_shapes(program), assume=True))
    flat, steps = program.flat[program.main], map(typical.steps.__getitem__, program.main.nodes())
    general = propagate(program)
    return {
        "nodes": [(_work(x), _is_counted(x), _refusal(x, typical, flat)) for x in steps],
        "types": {
            value.name: fact.type_proto().SerializeToString().hex()
            for value in program.main.values()
            if (fact := general.fact(value)).dtype != facts.UNDEFINED
        },
    }


def _typical_shapes(program: ModelIndex) -> dict[str, list[int]]:
    """A size for each open dimension of the inputs: 1 for a batch, and for a decoder's tokens."""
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

    shapes = {name: [typical(x, axis) for axis in range(len(x))] for name, x in declared.items()}
    if any(name.startswith("past") for name in declared):
        _shorten_to_one_token(shapes, declared)
    return shapes


def _shorten_to_one_token(
    shapes: Mapping[str, list[int]], declared: Mapping[str, facts.Shape]
) -> None:
    """Nearly all of a decoder's calls bring one token. Its first input has the tokens."""
    first, dims = next(iter(declared.items()))
    if len(dims) not in (2, 3) or isinstance(tokens := dims[1], int):
        return
    shapes[first][1] = 1
    for name, shape in declared.items():
        for axis, dim in enumerate(shape):
            if tokens is not None and dim == tokens:
                shapes[name][axis] = 1


def _has_batch(shape: facts.Shape) -> bool:
    """The rows of a matrix that is square, or of known width, are taken to be many."""
    if len(shape) == 2:
        return shape[1] is None or (isinstance(shape[1], str) and shape[1] != shape[0])
    return len(shape) > 2


def _work(step: Step) -> int:
    work = _WORK_PER_ELEMENT * sum(math.prod(fact.sizes or [0]) for fact in step.results)
    with suppress(Unknown):
        work += own_macs(step)
    inner = step.nested.certain() if step.nested else ()
    return work + sum(_work(each) for run in inner for each in run.steps.values())


def _is_counted(step: Step) -> bool:
    try:
        own_macs(step)
    except Unknown:
        return False
    return all(fact.is_static for fact in step.results)


def _refusal(step: Step, run: Run, flat: gp.Graph[ir.Node, ir.Value]) -> str | None:
    for fact in map(run.fact, (*flat.reads(step.node), *flat.defines(step.node))):
        if fact.wrappers or not has_kernels(fact.dtype):
            return f"there are no kernels for {fact.type_name or 'values of unknown type'}"
        if fact.dtype == ir.DataType.BFLOAT16:
            return "ONNX Runtime cannot pass bfloat16 across a cut"
        if not fact.is_static:
            return "its shapes depend on the data"
    return None
