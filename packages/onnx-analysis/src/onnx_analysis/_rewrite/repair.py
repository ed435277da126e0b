"""Mending what `check` finds, where that is safe."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator

import onnx_ir as ir

from graph_protocol import Finding
from graph_protocol._support import collector_paused
from onnx_analysis._checks import names, structure
from onnx_analysis._program import ModelIndex
from onnx_analysis._rewrite import tidy
from onnx_analysis._rewrite.copier import Copier

_logger = logging.getLogger("onnx_analysis")

# What a plain copy of the model does about these findings.
_MENDED_BY_COPYING = {
    "unsorted": "sorted the nodes",
    "returns-outer-value": "inserted an Identity",
    "duplicate-initializer": "kept the last",
}


@collector_paused()
def repair(model: ir.Model, on_change: Callable[[Finding], object] | None = None) -> ir.Model:
    """A copy of `model` without the problems that can be mended. `check` it for those that remain.

    Each change goes to `on_change`, or else to the log, as a `Finding` with the code of the problem
    and a message that says what was done. The model's inputs and outputs stay as they are.
    """
    program = ModelIndex(model)
    copier = Copier(program)
    frame, body = copier.main(None)
    inputs, outputs = (
        map(frame.get, values) for values in (model.graph.inputs, model.graph.outputs)
    )
    result = copier.model(body, list(inputs), list(outputs))
    changes = [*_changes_of_copy(program), *tidy.drop_dead_nodes(ModelIndex(result))]
    pruned = ModelIndex(result)
    for mend in (tidy.drop_unused_weights, tidy.rename_values, tidy.rename_nodes, _import_opsets):
        changes += mend(pruned)
    for change in changes:
        if on_change is None:
            _logger.warning("%s: %s", change.location, change.message)
        else:
            on_change(change)
    return result


def _changes_of_copy(program: ModelIndex) -> Iterator[Finding]:
    order = list(structure.order(program))
    # A graph that has a cycle is copied as it stands.
    has_cycle = any(finding.code == "cycle" for finding in order)
    found = [*names.returned_outer_values(program), *names.redefined_names(program)]
    for finding in found if has_cycle else [*order, *found]:
        if finding.code in _MENDED_BY_COPYING:
            message = f"{_MENDED_BY_COPYING[finding.code]}, as {finding.message}"
            yield tidy.change(finding.code, message, finding.location)


def _import_opsets(program: ModelIndex) -> Iterator[Finding]:
    """Import a missing domain if the rest of the model agrees on its version."""
    for scope, node in list(structure.unimported(program)):
        imports = [program.opsets(root) for root in program.roots]
        versions = {opsets[node.domain] for opsets in imports if node.domain in opsets}
        if not versions and node.domain and program.callee(node) is not None:
            versions = {1}
        if len(versions) == 1:
            function, version = program.function_of[scope], versions.pop()
            importer = program.model if function is None else function
            importer.opset_imports[node.domain] = version
            message = f"imported version {version} of the domain {node.domain or 'ai.onnx'!r}"
            yield tidy.change("missing-opset", message, scope.path(node))
