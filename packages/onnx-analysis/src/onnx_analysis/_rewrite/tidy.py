"""Clean-ups that change a fresh copy in place. Each returns what it changed."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable

import onnx
import onnx_ir as ir

import graph_protocol as gp
from onnx_analysis._checks.names import Clash, clashes
from onnx_analysis._checks.structure import find_dead
from onnx_analysis._checks.weights import find_unused
from onnx_analysis._graph import OnnxGraph, graphs_of
from onnx_analysis._program import ModelIndex


def change(code: str, message: str, location: str) -> gp.Finding:
    """A record of a change, under the code of the finding that it mends."""
    return gp.Finding("warning", code, message, location)


class Names:
    """Hands out names that are not taken."""

    def __init__(self, taken: Iterable[str | None]) -> None:
        self._taken = set(taken)
        self._tried: Counter[str | None] = Counter()

    def like(self, name: str | None) -> str:
        while (candidate := f"{name}_{self._tried[name] + 1}") in self._taken:
            self._tried[name] += 1
        self._taken.add(candidate)
        return candidate

    def rename(self, value: ir.Value) -> None:
        value.const_value = value.const_value and own_copy(value.const_value)
        value.name = self.like(value.name)


def own_copy(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Naming a value names its tensor, which the original model shares."""
    if not isinstance(tensor, ir.serde.TensorProtoTensor):
        return copy.copy(tensor)
    proto = onnx.TensorProto()
    proto.CopyFrom(tensor.raw)
    return ir.serde.TensorProtoTensor(proto)


def finish(model: ir.Model) -> ir.Model:
    """Make a model that was cut or spliced minimal and valid."""
    program = ModelIndex(model)
    if drop_dead_nodes(program):
        program = ModelIndex(model)
    used = gp.ancestors(gp.DependencyGraph(program.calls), [None])
    for function in program.functions.keys() - used:
        del model.functions[function.identifier()]
    drop_unused_weights(program)
    rename_values(program, later_too=True)
    rename_nodes(program)
    # Until version 4, every initializer had to be an input as well.
    model.ir_version = max(model.ir_version, 4)
    return model


def drop_dead_nodes(program: ModelIndex) -> list[gp.Finding]:
    """If this changes anything, `program` is out of date."""
    changes = []
    for scope, node in find_dead(program):
        changes.append(change("dead-node", f"removed the unused {node.op_type}", scope.path(node)))
        remove(node)
    return changes


def remove(node: ir.Node) -> None:
    """Take a node out of its graph, and out of the uses of what it and its graphs read."""
    graph = node.graph
    assert isinstance(graph, ir.Graph)
    nested = (
        inner for a in node.attributes.values() for _, g in graphs_of(a) for inner in _all_nodes(g)
    )
    for reader in (node, *nested):
        for index in range(len(reader.inputs)):
            reader.replace_input_with(index, None)
    graph.remove(node)


def _all_nodes(graph: ir.Graph) -> list[ir.Node]:
    return [node for scope in gp.walk(OnnxGraph(graph)) for node in scope.nodes()]


def drop_unused_weights(program: ModelIndex) -> list[gp.Finding]:
    changes = []
    for scope, value in find_unused(program):
        assert isinstance(scope.graph, ir.Graph)
        del scope.graph.initializers[str(value.name)]
        changes.append(change("unused-weight", f"removed the unused {value.name!r}", scope.path()))
    return changes


def rename_values(program: ModelIndex, *, later_too: bool = False) -> list[gp.Finding]:
    """Give clashing values new names, though never the model's own inputs and outputs."""
    found = list(clashes(program, later_too=later_too))
    names = Names(value.name for scope in program.scopes for value in scope.values())
    interface = {*program.main.graph.inputs, *program.main.graph.outputs}
    changes = []
    for clash in found:
        value = clash.earlier if clash.value in interface else clash.value
        if value not in interface:
            old, location = value.name, clash.scope.path(value.producer())
            names.rename(value)
            code, choice = _choice(clash)
            changes.append(change(code, f"renamed {old!r} to {value.name!r}; {choice}", location))
    return changes


def _choice(clash: Clash) -> tuple[str, str]:
    if clash.home == clash.scope:
        return "duplicate-name", "each read keeps the nearest definition before it"
    choice = f"chose the inner value, not the outer one of {clash.home.path()}"
    if clash.value.is_initializer():
        choice += ". ONNX Runtime may have used the outer one, so its results can change"
    return "shadowed-name", choice


def rename_nodes(program: ModelIndex) -> list[gp.Finding]:
    changes = []
    for scope in program.scopes:
        names, seen = Names(node.name for node in scope.nodes()), set()
        for node in scope.nodes():
            if node.name and node.name in seen:
                location, node.name = scope.path(node), names.like(node.name)
                changes.append(change("duplicate-node-name", f"renamed to {node.name!r}", location))
            seen.add(node.name)
    return changes
