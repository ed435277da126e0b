"""Everything that can be wrong with a model. A check is a function in one of the two tables."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_ir as ir

from graph_protocol import Finding
from graph_protocol._support import collector_paused
from onnx_analysis._checks import names, structure, types, weights
from onnx_analysis._program import ModelIndex
from onnx_analysis._propagation.interpreter import propagate
from onnx_analysis._propagation.run import Run

ModelCheck = Callable[[ModelIndex], Iterable[Finding]]

# These look at the whole model as it is written.
MODEL_CHECKS: tuple[ModelCheck, ...] = (
    names.undefined_names,
    names.returned_outer_values,
    names.redefined_names,
    names.repeated_node_names,
    structure.order,
    structure.recursion,
    structure.opsets,
    structure.function_opsets,
    structure.unknown_operators,
    structure.call_arity,
    structure.untyped_inputs,
    structure.dead_nodes,
    weights.damaged_weights,
    weights.unused_weights,
)
# These look at one run, and are told whether it is certain to happen.
RUN_CHECKS: tuple[Callable[[Run, bool], Iterable[Finding]], ...] = (
    types.faults,
    types.control_flow,
    types.declarations,
)


@collector_paused()
def check(model: ir.Model) -> list[Finding]:
    """Every problem of the model, errors first. Each has its scope path and a remedy."""
    program = ModelIndex(model)
    return findings_of(program, propagate(program))


def findings_of(
    program: ModelIndex, main: Run, model_checks: Iterable[ModelCheck] = MODEL_CHECKS
) -> list[Finding]:
    found = [finding for test in model_checks for finding in test(program)]
    certain = dict.fromkeys(main.certain())
    for run in {**certain, **dict.fromkeys(main.walk())}:
        found += [finding for test in RUN_CHECKS for finding in test(run, run in certain)]
    # A function's problems come up again at each call, and a loop's in each iteration.
    return sorted(dict.fromkeys(found), key=lambda finding: finding.severity)
