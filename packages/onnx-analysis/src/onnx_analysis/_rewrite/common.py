"""What `extract` and `specialize` share."""

from __future__ import annotations

import onnx_ir as ir

from graph_protocol import InputError
from onnx_analysis._checks import findings_of, names, structure
from onnx_analysis._program import ModelIndex
from onnx_analysis._propagation import facts
from onnx_analysis._propagation.facts import Fact
from onnx_analysis._propagation.run import Run

# With one of these, what the model computes is undefined or open to two readings.
AMBIGUOUS = frozenset(
    {"arity-mismatch", "cycle", "duplicate-initializer", "duplicate-name"}
    | {"incompatible-opset", "recursive-function", "shadowed-name", "undefined-name"}
)
_CHECKS = (
    *(names.undefined_names, names.redefined_names),
    *(structure.order, structure.recursion, structure.call_arity, structure.function_opsets),
)


def refuse(program: ModelIndex, run: Run, codes: frozenset[str]) -> None:
    """Raise `InputError` if the model has an error with one of these codes."""
    findings = findings_of(program, run, _CHECKS)
    errors = [f for f in findings if f.severity == "error" and f.code in codes]
    if errors:
        first = errors[0]
        more = f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
        raise InputError(f"{first.location}: {first.message}{more}. {first.remedy}", errors)


def declare(value: ir.Value, fact: Fact) -> None:
    """Give a model's input or output the type in `fact`, and keep what else it declares."""
    fact = facts.fill(fact, facts.declared(value))
    if fact.dtype != facts.UNDEFINED:
        value.type = value.type or fact.ir_type()
        value.shape = None if fact.shape is None else ir.Shape(fact.shape)
