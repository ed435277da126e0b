"""The support check: which nodes of the main graph have no kernel, and why."""

from __future__ import annotations

from collections.abc import Mapping

from graph_protocol import InputError
from onnx_analysis.runtime._import.instructions import Body, Instruction
from onnx_analysis.runtime._import.tracer import refusal
from onnx_analysis.runtime._import.values import SUB_BYTE, Unsupported, has_kernels
from onnx_analysis.runtime._model import types
from onnx_analysis.runtime._model.index import Index
from onnx_analysis.runtime._model.records import Node


def refusals(index: Index, bodies: Mapping[Node | None, Body]) -> dict[Node, str]:
    """The nodes that have no kernel whatever the shapes are, with the reasons."""
    found, main = {}, index.main
    for node in main.nodes():
        reasons = (_named(x, refusal(x)) for each in bodies[node] for x in each.walk())
        typed = (_type_refusal(index, x) for x in main.reads(node) if x not in main.producers)
        if reason := next(filter(None, (*reasons, *typed)), None):
            found[node] = reason
    return found


def refusals_after(index: Index, error: Unsupported) -> dict[Node, str]:
    """The nodes that a failed trace has shown to have no kernel."""
    instruction = error.instruction
    if not index.main.nodes():
        raise InputError(str(error)) from error
    if instruction is None or instruction.source is None:
        return dict.fromkeys(index.main.nodes(), str(error))
    return {instruction.source: _named(instruction, str(error)) or ""}


def _named(instruction: Instruction, reason: str | None) -> str | None:
    is_inner = (
        instruction.source is not None
        and instruction.source.op_type != instruction.op.rpartition(".")[2]
    )
    return f"it holds {instruction.op}, and {reason}" if reason and is_inner else reason


def _type_refusal(index: Index, name: str) -> str | None:
    """`name` is that of a weight or an input."""
    if name in index.main.weights:
        code = index.main.weights[name].data_type
    else:
        code = types.element_code(index.input_types[name])
    if has_kernels(code) or (code in SUB_BYTE and name in index.main.weights):
        return None
    kind = types.element_name(code) if code else types.type_name(index.input_types.get(name))
    return f"there are no kernels for {kind}"
