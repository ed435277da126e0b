"""Weights that are damaged or unused."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from graph_protocol import Finding
from graph_protocol._support import format_bytes
from onnx_analysis._checks.names import FIX
from onnx_analysis._files.external import Damage
from onnx_analysis._files.tensors import (
    attribute_tensors,
    damage_of,
    stored_bytes,
    stored_tensors,
)
from onnx_analysis._graph import OnnxGraph
from onnx_analysis._program import ModelIndex

# The key in a value's `meta` under which onnx-ir keeps the names of its scale and zero point.
_ANNOTATION = "quant_parameter_tensor_names"
_REMEDIES = {
    "external-data-missing": "Put the file in the model's folder, under that name.",
    "external-data-truncated": "Download or export the weights again.",
    "external-data-outside": "Move the file into the model's folder, and correct the location.",
    **dict.fromkeys(["malformed-tensor", "truncated-tensor"], "Export the model again."),
}


def damaged_weights(program: ModelIndex) -> Iterator[Finding]:
    """One finding for each damaged file, however many tensors it should hold."""
    affected: defaultdict[Damage, list[tuple[OnnxGraph, str | None]]] = defaultdict(list)
    defaults = (
        (scope, None, tensor)
        for function, scope in program.functions.items()
        for tensor in attribute_tensors(function.attributes.values())
    )
    for scope, value, tensor in (*stored_tensors(program.scopes), *defaults):
        if damage := damage_of(tensor):
            affected[damage].append((scope, tensor.name if value is None else value.name))
    for damage, ((scope, name), *others) in affected.items():
        more = f" and {len(others):,} more" if others else ""
        message = f"cannot read {name!r}{more}: {damage.message}"
        yield Finding("error", damage.code, message, scope.path(), _REMEDIES[damage.code])


def find_unused(program: ModelIndex) -> list[tuple[OnnxGraph, ir.Value]]:
    """The initializers that nothing reads, apart from the defaults of inputs."""
    used = {value for scope, node in program.nodes() for value in scope.reads(node)}
    used.update(value for s in program.scopes for value in (*s.outputs(), *s.graph.inputs))
    unused = [
        (s, v) for s in program.scopes for v in s.graph.initializers.values() if v not in used
    ]
    annotations = (value.meta.get(_ANNOTATION, {}) for value in (used if unused else ()))
    annotated = {name for annotation in annotations for name in annotation.values()}
    return [(scope, value) for scope, value in unused if value.name not in annotated]


def unused_weights(program: ModelIndex) -> Iterator[Finding]:
    for scope, value in find_unused(program):
        size = None if value.const_value is None else stored_bytes(value.const_value)
        message = f"nothing reads the initializer {value.name!r} ({format_bytes(size)})"
        yield Finding(
            "warning", "unused-weight", message, scope.path(), f"Remove it, as {FIX} does."
        )
