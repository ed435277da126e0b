"""Order, cycles, calls, opsets and dead code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

import graph_protocol as gp
from graph_protocol import Finding
from onnx_analysis._checks.names import FIX
from onnx_analysis._files.convert import MAP_TYPE
from onnx_analysis._graph import OnnxGraph, node_label, operator_name
from onnx_analysis._program import ModelIndex
from onnx_analysis._propagation import contrib
from onnx_analysis._propagation.operators import schema_of

_NODES_SHOWN = 8


def order(program: ModelIndex) -> Iterator[Finding]:
    for scope, flat in program.flat.items():
        early = list(_early_reads(program, scope))
        groups = gp.strongly_connected_components(flat) if early else []
        group_of = {node: number for number, group in enumerate(groups) for node in group}
        reported = set()
        for node, value, producer in early:
            how = "reads" if value in scope.reads(node) else "captures"
            if group_of[node] != group_of[producer]:
                message = f"the node {how} {value.name!r} before {node_label(producer)} defines it"
                remedy = f"Sort the nodes, as {FIX} does."
                yield Finding("error", "unsorted", message, scope.path(node), remedy)
            elif group_of[node] not in reported:
                reported.add(group_of[node])
                members = _listed(groups[group_of[node]])
                message = f"the node {how} {value.name!r}, which closes a cycle of {members}"
                remedy = "Break the cycle; a value that feeds back belongs in a Loop or Scan."
                yield Finding("error", "cycle", message, scope.path(node), remedy)


def _early_reads(
    program: ModelIndex, scope: OnnxGraph
) -> Iterator[tuple[ir.Node, ir.Value, ir.Node]]:
    pending = set(scope.nodes())
    for node in scope.nodes():
        for value in dict.fromkeys(program.flat[scope].reads(node)):
            if (producer := value.producer()) is not None and producer in pending:
                yield node, value, producer
        pending.remove(node)


def _listed(nodes: Sequence[ir.Node]) -> str:
    more = f" and {len(nodes) - _NODES_SHOWN} more" if len(nodes) > _NODES_SHOWN else ""
    return ", ".join(map(node_label, nodes[:_NODES_SHOWN])) + more


def recursion(program: ModelIndex) -> Iterator[Finding]:
    for function in program.recursive:
        message = f"the function {function.name!r} calls itself, directly or through others"
        remedy = "ONNX functions cannot recurse; use a Loop."
        yield Finding("error", "recursive-function", message, function.name, remedy)


def unimported(program: ModelIndex) -> Iterator[tuple[OnnxGraph, ir.Node]]:
    """The first node, in the model and in each function, of each domain that it does not import."""
    seen = set()
    for scope in program.scopes:
        imported = program.opsets(scope)
        for node in scope.nodes():
            if (
                node.domain not in imported
                and (program.function_of[scope], node.domain) not in seen
            ):
                seen.add((program.function_of[scope], node.domain))
                yield scope, node


def opsets(program: ModelIndex) -> Iterator[Finding]:
    for scope, node in unimported(program):
        importer = "model" if program.function_of[scope] is None else "function"
        message = f"the {importer} imports no opset for the domain {node.domain or 'ai.onnx'!r}"
        remedy = f"Add it to opset_import. {FIX} does if the rest of the model shows the version."
        yield Finding("error", "missing-opset", message, scope.path(node), remedy)


def function_opsets(program: ModelIndex) -> Iterator[Finding]:
    """Runtimes inline a function, so its operators must mean the same in the model's opset."""
    versions, seen = program.opsets(program.main), set()
    for scope in program.scopes:
        function, imported = program.function_of[scope], program.opsets(scope)
        for node in scope.nodes() if function is not None else ():
            if (own := imported.get(node.domain)) is None or (function, node.domain) in seen:
                continue
            model = versions.setdefault(node.domain, own)
            schemas = (schema_of(node.domain, node.op_type, version) for version in (own, model))
            if len({schema and schema.since_version for schema in schemas}) > 1:
                seen.add((function, node.domain))
                where = f"in the function's opset {own} and in the model's opset {model}"
                message = f"{operator_name(node)} is not the same operator {where}"
                remedy = "Convert the function or the model, so that both import one version."
                yield Finding("error", "incompatible-opset", message, scope.path(node), remedy)


def unknown_operators(program: ModelIndex) -> Iterator[Finding]:
    """Operators that are missing from a domain which ONNX or the model defines."""
    domains = {"", "ai.onnx.ml", *(function.domain for function in program.functions)}
    seen = set(contrib.RULES)
    for scope in program.scopes:
        imported = program.opsets(scope)
        for node in scope.nodes():
            name, version = operator_name(node), imported.get(node.domain)
            if node.domain not in domains or version is None or name in seen:
                continue
            if not schema_of(node.domain, node.op_type, version) and program.callee(node) is None:
                seen.add(name)
                message = f"{name} is neither an operator of opset {version} nor a function"
                remedy = "Check its name and the opset, or upgrade the onnx package."
                yield Finding("warning", "unknown-operator", message, scope.path(node), remedy)


def call_arity(program: ModelIndex) -> Iterator[Finding]:
    for scope, node in program.nodes():
        if (function := program.callee(node)) is None:
            continue
        for kind in ("inputs", "outputs"):
            given, allowed = len(getattr(node, kind)), len(getattr(function, kind))
            if given > allowed:
                message = f"the call has {given} {kind}, but {function.name} has {allowed}"
                remedy = "Make the call match the function."
                yield Finding("error", "arity-mismatch", message, scope.path(node), remedy)


def untyped_inputs(program: ModelIndex) -> Iterator[Finding]:
    for value in program.main.graph.inputs:
        if value.type is None and value.const_value is None and MAP_TYPE not in value.meta:
            message, remedy = f"the input {value.name!r} has no type", "Declare its element type."
            yield Finding("error", "untyped-input", message, program.main.path(), remedy)


def find_dead(program: ModelIndex) -> list[tuple[OnnxGraph, ir.Node]]:
    """The nodes that no output needs. One that has no results can only be there for its effect."""
    dead = {node for root in program.roots for node in gp.dead_nodes(root, lambda n: not n.outputs)}
    return [(scope, node) for scope, node in program.nodes() if node in dead]


def dead_nodes(program: ModelIndex) -> Iterator[Finding]:
    for scope, node in find_dead(program):
        message, remedy = f"no output needs this {node.op_type}", f"Remove it, as {FIX} does."
        yield Finding("warning", "dead-node", message, scope.path(node), remedy)
