"""Which inputs and dimensions a value follows from, and why a shape is not known."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_analysis._graph import node_label
from onnx_analysis._propagation.facts import (
    MOST_NAMES,
    UNDEFINED,
    Fact,
    Origin,
    merge_origins,
    show_shape,
)
from onnx_analysis._propagation.operators import Operators, schema
from onnx_analysis._propagation.rules import shape_axes
from onnx_analysis._propagation.run import Run, Step, Unknown


def of_input(name: str, fact: Fact) -> Fact:
    traced = fact.with_origin(Origin((f"the value of input {name!r}",), (name,)))
    if "sequence" in fact.wrappers:
        return traced.unknown_because(f"the length of input {name!r} is not known")
    return traced.unknown_because(f"input {name!r} is {show_shape(fact.shape)}; give its shape")


def trace(step: Step, run: Run, operators: Operators) -> list[Fact]:
    """The results of a step that holds no graphs, with their origins."""
    operands = [fact for fact in step.operands if fact is not None]
    merged = merge_origins([fact.origin for fact in operands])
    if not step.fault and (cause := _measurement(step, run, operators)):
        merged = merged._replace(causes=(cause,))
    settled = Origin(merged.causes, merged.inputs) if merged.reason_unknown else merged

    traced = []
    for result in step.results:
        if not result.is_static:
            reason = (
                merged.reason_unknown
                if merged.reason_unknown and not step.fault
                else _new_reason(step)
            )
            traced.append(result.with_origin(merged._replace(reason_unknown=reason)))
        elif merged.reason_unknown and result.data is None and _lacks_a_shape(step, operands):
            traced.append(result.with_origin(merged))
        else:
            traced.append(result.with_origin(settled))
    return traced


def describe(fact: Fact) -> str:
    """What a value's contents follow from."""
    return _listed(fact.origin.causes) or "constants of the model"


def _lacks_a_shape(step: Step, operands: list[Fact]) -> bool:
    """Whether the result's contents are unknown for want of a shape."""
    return step.op in ("Shape", "Size") or any(
        f.is_static and f.origin.reason_unknown for f in operands
    )


def _new_reason(step: Step) -> str:
    label = node_label(step.node)
    if step.fault:
        return f"{label} cannot take its operands"
    if schema(step) is None:
        return f"the model declares no shape for the unknown operator {step.op} at {label}"
    if any(fact.dtype == UNDEFINED for fact in (*step.results, *filter(None, step.operands))):
        return f"{label} takes or gives a map, or a value of unknown type"
    pairs = zip(step.node.inputs, step.operands, strict=True)
    unread = {value.name: fact for value, fact in pairs if value and fact and fact.data is None}
    # Of a Reshape's operands, it is the integer one whose contents matter.
    names = [name for name, fact in unread.items() if fact.dtype.is_integer()] or list(unread)
    if not names:
        return f"ONNX infers no size for the result of {label}"
    return f"the size of {label}'s result depends on the contents of {names[-1]!r}"


def _measurement(step: Step, run: Run, operators: Operators) -> str | None:
    """The dimensions that a step reads off a tensor, directly or by picking from a Shape."""
    if step.op not in ("Shape", "Size", "Gather", "Slice") or not step.has(0):
        return None
    source = run.scope.reads(step.node)[0].producer()
    shape = run.steps.get(source) if source is not None and source.op_type == "Shape" else None
    if step.op == "Shape":
        shape = step
    elif shape is None or shape.fault or not shape.has(0):
        return f"the size of {_subject(step)}" if step.op == "Size" else None
    elif step.op == "Size":
        return f"the rank of {_subject(shape)}"
    try:
        axes = shape_axes(shape) if shape is step else operators.move(step, [shape_axes(shape)])
    except Unknown:
        axes = _literal_index(step)
    if axes is None or len(axes) != 1:
        return f"the shape of {_subject(shape)}"
    return f"dimension {axes[0]} of {_subject(shape)}"


def _literal_index(step: Step) -> list[int] | None:
    index = step.operand(1).scalar if step.op == "Gather" else None
    return None if index is None else [index]


def _subject(step: Step) -> str:
    """A step's first operand, and the model inputs behind it."""
    value: ir.Value | None = step.node.inputs[0]
    name, inputs = value and value.name, step.operand(0).origin.inputs
    if inputs == (name,):
        return f"input {name!r}"
    return f"{name!r} (from {_listed([repr(i) for i in inputs])})" if inputs else repr(name)


def _listed(names: Sequence[str]) -> str:
    *others, last = [*names[:-1], "more"] if len(names) == MOST_NAMES else names or [""]
    return f"{', '.join(others)} and {last}" if others else last
