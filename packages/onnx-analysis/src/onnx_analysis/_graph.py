"""ONNX graphs as `graph_protocol.Graph`s."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import onnx_ir as ir

# The key in a nested graph's `meta` under which `load` leaves the graph around it.
ENCLOSING = "onnx_analysis.enclosing"


class OnnxGraph:
    """An `onnx_ir` graph, function or view, for the algorithms of `graph_protocol`.

    Initializers count as inputs, and omitted operands and results are left out. The adapter
    remembers what it has looked up, so make a new one after changing the graph.
    """

    def __init__(
        self,
        graph: ir.Graph | ir.Function | ir.GraphView,
        *,
        parent: OnnxGraph | None = None,
        owner: ir.Node | None = None,
        label: str | None = None,
    ) -> None:
        self.graph = graph.graph if isinstance(graph, ir.Function) else graph
        self.parent = parent
        self.owner = owner
        self.label = label or graph.name or "main"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OnnxGraph) and other.graph is self.graph

    def __hash__(self) -> int:
        return id(self.graph)

    def __repr__(self) -> str:
        return f"OnnxGraph({self.path()!r})"

    def nodes(self) -> Sequence[ir.Node]:
        return self._nodes

    def inputs(self) -> Sequence[ir.Value]:
        return list(dict.fromkeys([*self.graph.inputs, *self.graph.initializers.values()]))

    def outputs(self) -> Sequence[ir.Value]:
        return self._outputs

    def reads(self, node: ir.Node, /) -> Sequence[ir.Value]:
        return [value for value in node.inputs if value is not None]

    def defines(self, node: ir.Node, /) -> Sequence[ir.Value]:
        return [value for value in node.outputs if value.name != ""]

    def subgraphs(self, node: ir.Node, /) -> Sequence[OnnxGraph]:
        return list(self.bodies[node].values()) if node in self.bodies else ()

    def after(self, node: ir.Node, /) -> Sequence[ir.Node]:
        return ()

    def values(self) -> Iterator[ir.Value]:
        """Every value that this graph defines, in program order."""
        yield from self.inputs()
        for node in self._nodes:
            yield from self.defines(node)

    def path(self, node: ir.Node | None = None) -> str:
        """The way from the outermost graph to this one, or on to one of its nodes."""
        steps = [] if node is None else [node_label(node)]
        scope: OnnxGraph | None = self
        while scope is not None:
            steps.append(scope.label)
            if scope.owner is not None:
                steps.append(node_label(scope.owner))
            scope = scope.parent
        return "/".join(reversed(steps))

    @cached_property
    def bodies(self) -> Mapping[ir.Node, Mapping[str, OnnxGraph]]:
        """The nodes that hold graphs, and their graphs by attribute name."""
        found: dict[ir.Node, dict[str, OnnxGraph]] = {}
        for node in self._nodes:
            for attribute in node.attributes.values():
                for key, graph in graphs_of(attribute):
                    label = f"{key}({graph.name})" if graph.name else key
                    body = OnnxGraph(graph, parent=self, owner=node, label=label)
                    found.setdefault(node, {})[key] = body
        return found

    @cached_property
    def _nodes(self) -> tuple[ir.Node, ...]:
        return tuple(self.graph)

    @cached_property
    def _named(self) -> dict[str | None, ir.Value]:
        return {value.name: value for value in self.values()}

    @cached_property
    def _outputs(self) -> tuple[ir.Value, ...]:
        return tuple(map(self._returned, self.graph.outputs))

    def _returned(self, value: ir.Value) -> ir.Value:
        # Where a graph returns an outer value, onnx-ir makes an unconnected value of that name.
        if value.producer() is not None or value.is_graph_input() or value.is_initializer():
            return value
        scope = self._enclosing
        while scope is not None:
            if value.name in scope._named:
                return scope._named[value.name]
            scope = scope._enclosing
        return value

    @cached_property
    def _enclosing(self) -> OnnxGraph | None:
        if self.parent is None and ENCLOSING in self.graph.meta:
            return OnnxGraph(self.graph.meta[ENCLOSING])
        return self.parent


def graphs_of(attribute: ir.Attr) -> list[tuple[str, ir.Graph]]:
    """The graphs in an attribute, each with a key. A reference to another attribute has none."""
    if attribute.value is None:
        return []
    if attribute.type == ir.AttributeType.GRAPH:
        return [(attribute.name, attribute.value)]
    if attribute.type == ir.AttributeType.GRAPHS:
        return [(f"{attribute.name}[{i}]", graph) for i, graph in enumerate(attribute.value)]
    return []


def default_attributes(function: ir.Function) -> list[ir.Attr]:
    """The attributes that a function gives a default value."""
    return [attribute for attribute in function.attributes.values() if attribute.value is not None]


def default_bodies(function: ir.Function) -> dict[str, OnnxGraph]:
    """The graphs that a function has as default attribute values."""
    return {
        key: OnnxGraph(graph, label=f"{function.name}/{key}({graph.name})")
        for attribute in function.attributes.values()
        for key, graph in graphs_of(attribute)
    }


def node_label(node: ir.Node) -> str:
    """The node's name, or else its operator and first result."""
    return node.name or f"{node.op_type}({next((v.name for v in node.outputs if v.name), '')})"


def operator_name(node: ir.Node) -> str:
    """`MatMul` in the default domain, and `com.microsoft.Attention` in another."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type
