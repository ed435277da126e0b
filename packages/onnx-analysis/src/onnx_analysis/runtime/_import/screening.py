"""What can be said of a model before any input is known: whether it is sound, and has kernels."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from graph_protocol import InputError
from onnx_analysis._checks import names, structure, weights
from onnx_analysis._program import ModelIndex
from onnx_analysis._propagation import facts
from onnx_analysis.runtime._import.instructions import Body, Instruction
from onnx_analysis.runtime._import.tracer import refusal
from onnx_analysis.runtime._import.values import Unsupported, has_kernels

_CHECKS = (
    *(names.undefined_names, structure.order, structure.recursion, structure.call_arity),
    *(structure.untyped_inputs, weights.damaged_weights),
)


def require_valid(program: ModelIndex) -> None:
    """Raise `InputError` for a model that is too large, or that no runtime could run."""
    for finding in (finding for check in _CHECKS for finding in check(program)):
        if finding.severity == "error" and finding.code != "unsorted":
            raise InputError(f"{finding.location}: {finding.message}. {finding.remedy}", [finding])
    program.expanded_size()


def refusals(program: ModelIndex, bodies: Mapping[ir.Node | None, Body]) -> dict[ir.Node, str]:
    """The main graph's nodes that have no kernel whatever the shapes are, with the reasons."""
    found = {}
    flat = program.flat[program.main]
    for node in program.main.nodes():
        reasons = (_named(x, refusal(x)) for each in bodies[node] for x in each.walk())
        types = (_type_refusal(value) for value in flat.reads(node) if value.producer() is None)
        if reason := next(filter(None, (*reasons, *types)), None):
            found[node] = reason
    return found


def blamed(program: ModelIndex, error: Unsupported) -> dict[ir.Node, str]:
    """The nodes of the main graph to hand over, after a trace has failed."""
    instruction = error.instruction
    if not program.main.nodes():
        raise InputError(str(error)) from error
    if instruction is None or instruction.source is None:
        return dict.fromkeys(program.main.nodes(), str(error))
    return {instruction.source: _named(instruction, str(error)) or ""}


def _named(instruction: Instruction, reason: str | None) -> str | None:
    is_inner = (
        instruction.source is not None
        and instruction.source.op_type != instruction.op.rpartition(".")[2]
    )
    return f"it holds {instruction.op}, and {reason}" if reason and is_inner else reason


def _type_refusal(value: ir.Value) -> str | None:
    fact = facts.declared(value)
    if value.const_value is not None:
        fact = facts.Fact(value.const_value.dtype)
    is_plain = has_kernels(fact.dtype) and not fact.wrappers
    return None if is_plain else f"there are no kernels for {fact.type_name or 'maps'}"
