"""The values that nested graphs take from the graphs around them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

import graph_protocol as gp
from onnx_analysis._graph import OnnxGraph, default_bodies


class _OrderedSet(set[ir.Value]):
    """A real `set` that iterates over its first members in the order that they were given."""

    def __init__(self, values: Iterable[ir.Value] = ()) -> None:
        self._order = dict.fromkeys(values)
        super().__init__(self._order)

    def __iter__(self) -> Iterator[ir.Value]:
        yield from (value for value in self._order if value in self)
        yield from (value for value in super().__iter__() if value not in self._order)

    def __repr__(self) -> str:
        return f"{{{', '.join(map(repr, self))}}}" if self else "set()"


def analyze_implicit_usage(
    graph: ir.Graph | ir.Function | ir.GraphView,
) -> dict[ir.Graph, set[ir.Value]]:
    """For each graph nested in `graph`, the outer values that it or its descendants use.

    Returning a value uses it. Graphs come in program order, and each set iterates in order of first
    use. `graph` may itself be nested, and has no entry.
    """
    root = OnnxGraph(graph)
    defaults = default_bodies(graph).values() if isinstance(graph, ir.Function) else ()
    return {
        scope.graph: _OrderedSet(values)
        for top in (root, *defaults)
        for scope, values in gp.captures(top).items()
        if isinstance(scope, OnnxGraph) and isinstance(scope.graph, ir.Graph) and scope != root
    }
