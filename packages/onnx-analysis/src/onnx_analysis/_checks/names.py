"""Names that are missing, or defined more than once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from graph_protocol import Finding
from graph_protocol._support import did_you_mean
from onnx_analysis._files.convert import REPEATED_INITIALIZERS
from onnx_analysis._graph import OnnxGraph
from onnx_analysis._program import ModelIndex

FIX = "`check --fix`"
# Each suggestion searches every name.
_MOST_SUGGESTIONS = 5


class Clash(NamedTuple):
    """`value` in `scope` takes the name of `earlier`, which `home` defines."""

    scope: OnnxGraph
    value: ir.Value
    home: OnnxGraph
    earlier: ir.Value


def clashes(program: ModelIndex, *, later_too: bool = False) -> Iterator[Clash]:
    """Each definition of a name that is already in scope.

    ONNX lets a nested graph use a name that an outer graph defines only afterwards. With
    `later_too`, that is a clash as well.
    """
    positions = {node: i for scope in program.scopes for i, node in enumerate(scope.nodes())}
    defined: dict[OnnxGraph, dict[str | None, ir.Value]] = {}
    for scope in program.scopes:
        own = defined[scope] = {}
        for value in scope.values():
            if (earlier := own.setdefault(value.name, value)) is not value:
                yield Clash(scope, value, scope, earlier)
                continue
            inner = scope
            while inner.parent is not None and inner.owner is not None:
                if (outer := defined[inner.parent].get(value.name)) is not None:
                    node = outer.producer()
                    if later_too or node is None or positions[node] < positions[inner.owner]:
                        yield Clash(scope, value, inner.parent, outer)
                        break
                inner = inner.parent


def undefined_names(program: ModelIndex) -> Iterator[Finding]:
    undefined = {value for root in program.roots for value in program.captures[root]}
    if not undefined:
        return
    homes = {str(value.name): scope for scope in program.scopes for value in scope.values()}
    uses = [(s, n, v) for s, n in program.nodes() for v in s.reads(n) if v in undefined]
    returns = [(s, None, v) for s in program.scopes for v in s.outputs() if v in undefined]
    for count, (scope, node, value) in enumerate([*uses, *returns]):
        name = str(value.name)
        message = f"{name!r} is {'returned' if node is None else 'read'} but not defined"
        remedy = "Define it in this graph or one around it, or correct the name."
        if name in homes:
            message += f" in this scope; it is local to {homes[name].path()}"
        elif count < _MOST_SUGGESTIONS:
            message += did_you_mean(name, homes)
        yield Finding("error", "undefined-name", message, scope.path(node), remedy)


def returned_outer_values(program: ModelIndex) -> Iterator[Finding]:
    undefined = {value for root in program.roots for value in program.captures[root]}
    for scope, captured in program.captures.items():
        outer = set(captured) - undefined
        for value in filter(outer.__contains__, scope.outputs()):
            message = f"the graph returns the outer value {value.name!r} directly"
            remedy = f"Pass it through an Identity node, as {FIX} does."
            yield Finding("error", "returns-outer-value", message, scope.path(), remedy)


def redefined_names(program: ModelIndex) -> Iterator[Finding]:
    for scope in program.scopes:
        for name in scope.graph.meta.get(REPEATED_INITIALIZERS, ()):
            message = f"the initializer {name!r} is stored more than once"
            remedy = f"Remove all but one. {FIX} keeps the last."
            yield Finding("error", "duplicate-initializer", message, scope.path(), remedy)
    for scope, value, home, _ in clashes(program):
        location = scope.path(value.producer())
        if home == scope:
            message = f"{value.name!r} is defined more than once in this graph"
            remedy = f"Rename one. With {FIX}, each read keeps the nearest definition before it."
            yield Finding("error", "duplicate-name", message, location, remedy)
        else:
            # Runtimes agree on what a nested graph's input means, but not on anything else.
            is_input = value in scope.graph.inputs
            message = f"{value.name!r} shadows the value of that name in {home.path()}"
            remedy = f"Rename or remove the inner one. With {FIX}, this graph keeps its own value."
            yield Finding(
                "warning" if is_input else "error", "shadowed-name", message, location, remedy
            )


def repeated_node_names(program: ModelIndex) -> Iterator[Finding]:
    for scope in program.scopes:
        for name, count in Counter(node.name for node in scope.nodes() if node.name).items():
            if count > 1:
                message = f"{count} nodes are named {name!r}, which ONNX Runtime refuses"
                remedy = f"Give them different names, as {FIX} does."
                yield Finding("warning", "duplicate-node-name", message, scope.path(), remedy)
