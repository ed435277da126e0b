"""Types, shapes and arities, as propagation finds them.

A shape is only wrong in a run that is certain to happen: a branch may be meant for other inputs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import onnx_ir as ir

from graph_protocol import Finding
from onnx_analysis._propagation import control, facts
from onnx_analysis._propagation.facts import Fact, show_shape
from onnx_analysis._propagation.run import Run, Step

_BOOL, _INT64 = Fact(ir.DataType.BOOL), Fact(ir.DataType.INT64)
_FAULTS = {
    "invalid-node": ("{op} is malformed: {message}", "Make it match the operator in this opset."),
    "type-mismatch": ("{op} cannot take {message}", "Cast the operands to types that it accepts."),
    "shape-mismatch": ("{op} cannot take {message}", "Check the shapes of the model's inputs."),
}


def faults(run: Run, is_certain: bool) -> Iterator[Finding]:
    for step in run.faults:
        if step.fault and (is_certain or step.fault.code != "shape-mismatch"):
            template, remedy = _FAULTS[step.fault.code]
            message = template.format(op=step.op, message=step.fault.message)
            yield Finding("error", step.fault.code, message, run.scope.path(step.node), remedy)


def control_flow(run: Run, is_certain: bool) -> Iterator[Finding]:
    for step in run.steps.values():
        if step.op not in control.OPERATORS:
            continue
        location = run.scope.path(step.node)
        for message in control.arity_problems(step):
            remedy = f"Make the inputs and outputs of the {step.op} and its graphs agree."
            yield Finding("error", "arity-mismatch", message, location, remedy)
        for first, ours, second, theirs in _must_agree(step):
            if _differ_in_type(ours, theirs):
                message = f"{first} is {ours.type_name}, but {second} is {theirs.type_name}"
                yield Finding("error", "type-mismatch", message, location, "Cast one to the other.")
        roles = {"If": ["condition"], "Loop": ["trip count", "condition"]}.get(step.op, [])
        for role, fact in zip(roles, step.operands, strict=False):
            if is_certain and fact and math.prod(fact.sizes or ()) != 1:
                message = f"the {role} has the shape {show_shape(fact.sizes)}"
                remedy = "Reduce it to one element."
                yield Finding("error", "shape-mismatch", message, location, remedy)


def _must_agree(step: Step) -> Iterator[tuple[str, Fact, str, Fact]]:
    """The pairs of values, each with its description, that must have one type."""
    if step.nested is None or step.nested.kind == "graph":
        return
    returned = [run.results() for run in step.nested.runs.values()]
    if step.op == "If":
        yield "the condition", step.operand(0), "an If's condition", _BOOL
        for i, (then, otherwise) in enumerate(zip(*returned, strict=True)):
            yield f"result {i} of then_branch", then, "that of else_branch", otherwise
        return
    results = returned[0]
    if step.op == "Loop":
        limit, condition, *_ = [*step.operands, None, None]
        yield "the trip count", limit or _INT64, "a Loop's trip count", _INT64
        yield "the condition", condition or _BOOL, "a Loop's condition", _BOOL
        yield "the body's first result", results.pop(0), "a Loop's condition", _BOOL
    for i, initial in enumerate(control.body_operands(step)[: control.carried_count(step)]):
        yield f"carried value {i} on entry", initial, "after an iteration it", results[i]


def declarations(run: Run, is_certain: bool) -> Iterator[Finding]:
    # A function's declared types come from one call, and need not hold for the others.
    if run.call is not None:
        return
    for value in run.scope.values():
        if value.type is None:
            continue
        declared, found = facts.declared(value), run.fact(value)
        if _differ_in_type(declared, found):
            message = f"{value.name!r} is declared {declared.type_name} but is {found.type_name}"
            remedy = "Correct the declaration, or add a Cast."
            yield Finding(
                "error", "type-mismatch", message, run.scope.path(value.producer()), remedy
            )
        elif is_certain and _differ_in_shape(declared, found):
            shapes = f"{show_shape(declared.shape)} but is {show_shape(found.shape)}"
            message = f"{value.name!r} is declared {shapes}"
            remedy = "Correct the declaration, or make its sizes symbolic."
            yield Finding(
                "warning", "declared-shape", message, run.scope.path(value.producer()), remedy
            )


def _differ_in_type(first: Fact, second: Fact) -> bool:
    """A value may stand where an optional one is expected."""
    if facts.UNDEFINED in (first.dtype, second.dtype):
        return False
    kinds = {(fact.dtype, fact.wrappers.count("sequence")) for fact in (first, second)}
    return len(kinds) > 1


def _differ_in_shape(first: Fact, second: Fact) -> bool:
    if first.shape is None or second.shape is None or first.wrappers:
        return False
    pairs = zip(first.shape, second.shape, strict=False)
    differ = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
    return differ or len(first.shape) != len(second.shape)
