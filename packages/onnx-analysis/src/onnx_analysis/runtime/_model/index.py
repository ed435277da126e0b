"""A model's scopes and functions, and the checks that any runtime would make of them."""

from __future__ import annotations

import functools
import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import graph_protocol as gp
from graph_protocol._support import did_you_mean
from onnx_analysis import _calls
from onnx_analysis.runtime._errors import InvalidArgument, InvalidGraph
from onnx_analysis.runtime._model import records, types, weights
from onnx_analysis.runtime._model.records import Body, Function, Graph, Model, Node, Type
from onnx_analysis.runtime._model.wire import encode


class Scope:
    """A graph or function as a `graph_protocol.Graph` of nodes and names, without nesting.

    A node reads its operands, and the names that its graphs capture.
    """

    def __init__(self, body: Body, path: str, depth: int = 1) -> None:
        if depth > _calls.MAX_DEPTH:
            raise _calls.too_deep()
        self.body, self.path = body, path
        self.weights = {weight.name: weight for weight in records.initializers(body)}
        self.parameters, self._outputs = _names(body.input), _names(body.output)
        self.children: dict[Graph, Scope] = {}
        self._reads: dict[Node, list[str]] = {}
        for node in body.node:
            reads = self._reads[node] = [name for name in node.input if name]
            for graph in records.graphs_in(node.attribute):
                place = f"{self.place(node)}/{graph.name}"
                self.children[graph] = Scope(graph, place, depth + 1)
                reads += self.children[graph].captures
        self.defined = [*self.inputs(), *(name for x in body.node for name in self.defines(x))]
        used = [*(name for reads in self._reads.values() for name in reads), *self._outputs]
        local = set(self.defined)
        self.captures: list[str] = [name for name in dict.fromkeys(used) if name not in local]

    def nodes(self) -> Sequence[Node]:
        return self.body.node

    def inputs(self) -> Sequence[str]:
        return list(dict.fromkeys([*self.parameters, *self.weights]))

    def outputs(self) -> Sequence[str]:
        return self._outputs

    def reads(self, node: Node, /) -> Sequence[str]:
        return self._reads[node]

    def defines(self, node: Node, /) -> Sequence[str]:
        return [name for name in node.output if name]

    def subgraphs(self, node: Node, /) -> Sequence[Scope]:
        return ()

    def after(self, node: Node, /) -> Sequence[Node]:
        return ()

    def place(self, node: Node | None) -> str:
        return f"{self.path}/{node.label}" if node else self.path

    @functools.cached_property
    def order(self) -> Sequence[Node]:
        """The nodes in running order."""
        return gp.topological_order(self)

    @functools.cached_property
    def producers(self) -> Mapping[str, Node]:
        return {name: node for node in self.nodes() for name in self.defines(node)}

    def walk(self) -> list[Scope]:
        return [self, *(scope for child in self.children.values() for scope in child.walk())]


def _names(values: Iterable[str | records.ValueInfo]) -> list[str]:
    return [value if isinstance(value, str) else value.name for value in values]


class Index:
    """Raises `InputError` for a model that is too large, or that no runtime could run."""

    def __init__(self, model: Model) -> None:
        self.model, self.opsets = model, opsets(model)
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        if len(self._functions) < len(model.functions):
            raise InvalidGraph("the model defines one of its functions twice")
        self.scopes: dict[Body, Scope] = {}
        calls: dict[Function | None, list[Function | None]] = {}
        sizes: Counter[Function | None] = Counter()
        for function, body in records.roots(model):
            root = Scope(body, body.name or "main")
            for scope in root.walk():
                self.scopes[scope.body] = scope
                sizes[function] += len(scope.nodes())
                calls.setdefault(function, []).extend(self._callees(scope))
                _require_ordered(scope)
            _require_defined(root)
        if recursive := _calls.recursive_functions(calls):
            name = recursive[0].name
            raise InvalidGraph(f"the function {name!r} calls itself, directly or through others")
        _calls.expanded_size(calls, sizes, inlining=True)
        self.main = self.scopes[model.graph]
        self.input_types = {info.name: self._input_type(info) for info in model.graph.input}

    def callee(self, node: Node) -> Function | None:
        """The model's own function that `node` calls."""
        return self._functions.get((node.domain, node.op_type, node.overload))

    def add_function(self, function: Function) -> Scope:
        """Index one of the functions that ONNX defines its operators by."""
        root = Scope(function, function.name)
        self.scopes |= {scope.body: scope for scope in root.walk()}
        return root

    @functools.cached_property
    def skeleton(self) -> bytes:
        """The encoded model without the data of its large tensors."""
        large = [x for x in records.tensors(self.model) if x.size > weights.MOST_SMALL]
        return encode(self.model, {tensor: weights.without_data(tensor) for tensor in large})

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for models of which an analysis finds the same."""
        return hashlib.sha256(self.skeleton).hexdigest()

    def _callees(self, scope: Scope) -> list[Function]:
        found = []
        for node in scope.nodes():
            if (function := self.callee(node)) is None:
                continue
            if len(node.input) > len(function.input) or len(node.output) > len(function.output):
                problem = f"the call has more inputs or outputs than {function.name}"
                raise InvalidGraph(f"{scope.place(node)}: {problem}")
            found.append(function)
        return found

    def _input_type(self, info: records.ValueInfo) -> Type:
        if info.type is not None and vars(info.type):
            return info.type
        if (default := self.main.weights.get(info.name)) is None:
            raise InvalidGraph(f"{self.main.path}: the input {info.name!r} has no type")
        return types.tensor_type(default.data_type, default.dims)


def opsets(importer: Model | Function) -> dict[str, int]:
    return _calls.opset_versions((each.domain, each.version) for each in importer.opset_import)


def _require_ordered(scope: Scope) -> None:
    if len(set(scope.defined)) < len(scope.defined):
        ((name, _),) = Counter(scope.defined).most_common(1)
        remedy = "`onnx_analysis.repair` gives each definition a name of its own"
        raise InvalidGraph(f"{scope.path}: {name!r} is defined twice; {remedy}")
    try:
        _ = scope.order
    except gp.CycleError as error:
        raise InvalidGraph(f"{scope.place(error.cycle[0])}: the node is in a cycle") from error


def _require_defined(root: Scope) -> None:
    for name in root.captures:
        reader = next((node for node in root.nodes() if name in root.reads(node)), None)
        problem = f"{name!r} is {'read' if reader else 'returned'} but not defined"
        raise InvalidArgument(f"{root.place(reader)}: {problem}{did_you_mean(name, root.defined)}")
