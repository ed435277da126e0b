"""A whole model's scopes and functions, looked up once for all the analyses that need them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TypeAlias, cast

import onnx_ir as ir

import graph_protocol as gp
from onnx_analysis import _calls
from onnx_analysis._graph import OnnxGraph, default_bodies

Flat: TypeAlias = "gp.Graph[ir.Node, ir.Value]"


class ModelIndex:
    """A snapshot of `model`. Its roots are the main graph, the functions and their default graphs.

    `scopes` has every graph, each after its parent.
    """

    def __init__(self, model: ir.Model) -> None:
        if not isinstance(model, ir.Model):
            raise TypeError(f"expected an onnx_ir.Model from load(), not {type(model).__name__}")
        self.model = model
        self.main = OnnxGraph(model.graph)
        self.functions = {function: OnnxGraph(function) for function in model.functions.values()}
        self.defaults = {function: default_bodies(function) for function in self.functions}
        self.roots: dict[OnnxGraph, ir.Function | None] = {self.main: None}
        for function, body in self.functions.items():
            self.roots.update(dict.fromkeys([body, *self.defaults[function].values()], function))

        self.function_of: dict[OnnxGraph, ir.Function | None] = {}
        for root, holder in self.roots.items():
            self.function_of.update(dict.fromkeys(cast("list[OnnxGraph]", gp.walk(root)), holder))
        self.scopes = list(self.function_of)
        self._orders: dict[OnnxGraph, Sequence[ir.Node]] = {}
        self._limit_depth()

    def nodes(self) -> Iterator[tuple[OnnxGraph, ir.Node]]:
        """Every node with its scope."""
        return ((scope, node) for scope in self.scopes for node in scope.nodes())

    def order(self, scope: OnnxGraph) -> Sequence[ir.Node]:
        """The nodes in running order, or as they stand if they have a cycle."""
        if scope not in self._orders:
            try:
                self._orders[scope] = gp.topological_order(self.flat[scope])
            except gp.CycleError:
                self._orders[scope] = scope.nodes()
        return self._orders[scope]

    def opsets(self, scope: OnnxGraph) -> dict[str, int]:
        """The version of each domain that the nodes of `scope` may use."""
        function = self.function_of[scope]
        imports = (self.model if function is None else function).opset_imports
        return _calls.opset_versions(imports.items())

    def callee(self, node: ir.Node) -> ir.Function | None:
        """The model's own function that `node` calls."""
        return self.model.functions.get(node.op_identifier()) if self.functions else None

    @cached_property
    def flat(self) -> Mapping[OnnxGraph, Flat]:
        """Each scope's view from `graph_protocol.flatten`."""
        found = {scope: view for root in self.roots for scope, view in gp.flatten(root).items()}
        return cast("dict[OnnxGraph, Flat]", found)

    @cached_property
    def captures(self) -> Mapping[OnnxGraph, tuple[ir.Value, ...]]:
        """What each scope takes from outside. For a root, these are undefined values."""
        found = {scope: used for root in self.roots for scope, used in gp.captures(root).items()}
        return cast("dict[OnnxGraph, tuple[ir.Value, ...]]", found)

    @cached_property
    def calls(self) -> Mapping[ir.Function | None, list[ir.Function | None]]:
        """The callee of each call in each function. None stands for the main graph."""
        calls: dict[ir.Function | None, list[ir.Function | None]]
        calls = {holder: [] for holder in self.roots.values()}
        for scope, node in self.nodes() if self.functions else ():
            if (callee := self.callee(node)) is not None:
                calls[self.function_of[scope]].append(callee)
        return calls

    @cached_property
    def recursive(self) -> Sequence[ir.Function]:
        """The functions that call themselves, directly or not."""
        return _calls.recursive_functions(self.calls)

    def expanded_size(self, *, inlining: bool = True) -> int:
        """How many nodes the model would have with every call inlined. It may raise for that."""
        sizes = dict.fromkeys(self.calls, 0)
        for scope, function in self.function_of.items():
            sizes[function] += len(scope.nodes())
        return _calls.expanded_size(self.calls, sizes, inlining=inlining)

    def _limit_depth(self) -> None:
        depths: dict[OnnxGraph | None, int] = {None: 0}
        for scope in self.scopes:
            depths[scope] = depths[scope.parent] + 1
        if max(depths.values()) > _calls.MAX_DEPTH:
            raise _calls.too_deep()
