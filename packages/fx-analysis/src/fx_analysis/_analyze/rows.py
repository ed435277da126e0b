"""The rows of a `Report`: nodes, scopes, edges, regions and tensors."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx

from fx_analysis._analyze.amounts import Amount, excess, known, largest, reason, total
from fx_analysis._analyze.fusion import regions
from fx_analysis._analyze.kernels import Fakes
from fx_analysis._analyze.run import NodeRun, Run
from fx_analysis._analyze.tensors import Tensors, attributes_of
from fx_analysis._nodes import bodies, nodes_in, op_name, tensors_in
from graph_protocol import EdgeRow, Finding, NodeRow, RegionRow, ScopeRow

# The root, and what export records for the nodes that its own passes add.
_NO_MODULE = ("", "_empty_nn_module_stack_from_metadata_hook")


@dataclass
class _Scope:
    """A scope's row before its totals are known, and the steps of its own graph that it covers."""

    row: ScopeRow
    steps: list[NodeRun] = field(default_factory=list)
    live: list[Amount] = field(default_factory=list)

    def finished(self, fakes: Fakes) -> ScopeRow:
        macs, peak = total(step.macs for step in self.steps), largest(self.live)
        weights = fakes.weight_bytes(block for step in self.steps for block in step.read)
        return replace(
            self.row,
            macs=known(macs),
            parameter_bytes=known(weights),
            peak_bytes=known(peak),
            unknown=self.row.unknown or reason(macs, weights, peak),
        )


@dataclass(frozen=True)
class Context:
    """What a nested graph inherits: a place, open modules, memory in use, its operands' rows."""

    location: str = ""
    modules: frozenset[str] = frozenset()
    live: Amount = 0
    sources: dict[fx.Node, int] = field(default_factory=dict)


class Rows:
    def __init__(self, fakes: Fakes) -> None:
        self.fakes = fakes
        self.tensors = Tensors(fakes)
        self.nodes: list[NodeRow] = []
        self.scopes: list[_Scope] = []
        self.edges: list[EdgeRow] = []
        self.regions: list[RegionRow] = []
        self.findings: list[Finding] = []
        self._modules: dict[tuple[int, str], int] = {}
        self._number: dict[fx.Node, int] = {}

    def peak_node(self, run: Run) -> int | None:
        if run.peak_step is None or known(run.peak) is None:
            return None
        return self._number[run.peak_step.node]

    def add_scope(self, row: ScopeRow) -> int:
        self.scopes.append(_Scope(row))
        return len(self.scopes) - 1

    def add_graph(self, run: Run, scope: int, context: Context) -> None:
        for step in run.steps:
            self._add_node(run, step, scope, context)
            self._add_edges(run, step.node, context)
            self._add_bodies(run, step, context)
        for region, saved in regions(run):
            members = tuple(self._number[node] for node in region)
            self.regions.append(RegionRow(nodes=members, saved_bytes=known(saved)))

    def _add_node(self, run: Run, step: NodeRun, scope: int, context: Context) -> None:
        node, live = step.node, total([context.live, step.live])
        path = [scope]
        for name, kind in _modules(node).items():
            if name not in context.modules:
                path.append(self._module_scope(path[-1], name, kind))
        for index in path:
            self.scopes[index].steps.append(step)
            self.scopes[index].live.append(live)
        self._number[node] = len(self.nodes)
        self.nodes.append(
            NodeRow(
                name=node.name,
                op=op_name(node),
                scope=path[-1],
                inputs=self.tensors.operands(run, node),
                outputs=self.tensors.of(run, [node]),
                attributes=attributes_of(run, node),
                macs=known(step.macs),
                parameter_bytes=known(self.fakes.weight_bytes(step.read)),
                live_bytes=known(live),
                device=next((str(t.device) for t in tensors_in(run.values[node])), None),
                unknown=reason(step.macs, live),
            )
        )
        if step.failure:
            location = context.location + node.name
            self.findings.append(Finding("warning", "unknown-cost", step.failure, location))

    def _module_scope(self, parent: int, name: str, kind: str) -> int:
        if (parent, name) not in self._modules:
            row = ScopeRow(name=name, kind="module", parent=parent, note=kind or None)
            self._modules[parent, name] = self.add_scope(row)
        return self._modules[parent, name]

    def _add_edges(self, run: Run, node: fx.Node, context: Context) -> None:
        target, operands = self._number[node], dict.fromkeys(node.all_input_nodes)
        for operand in operands:
            if operand in context.sources:
                source = context.sources[operand]
                edge = EdgeRow(source=source, target=target, value=operand.name, kind="capture")
                self.edges.append(edge)
            elif operand in self._number:
                source = self._number[operand]
                self.edges.append(EdgeRow(source=source, target=target, value=operand.name))
        for earlier in run.adapter.after(node):
            if earlier not in operands:
                source = self._number[earlier]
                self.edges.append(EdgeRow(source=source, target=target, kind="order"))

    def _add_bodies(self, run: Run, step: NodeRun, context: Context) -> None:
        owner = self._number[step.node]
        for body, inner in step.bodies:
            passed = list(zip(body.graph.find_nodes(op="placeholder"), body.operands, strict=True))
            self.tensors.pass_in(run, inner, passed)
            row = ScopeRow(
                name=body.name,
                kind=body.kind,
                parent=self.nodes[owner].scope,
                owner=owner,
                iterations=known(body.iterations) if body.kind == "loop" else None,
                taken=body.taken if body.kind == "branch" else None,
                unknown=reason(body.iterations),
                outputs=self.tensors.of(inner, inner.adapter.outputs()),
                captures=self.tensors.of(run, dict.fromkeys(nodes_in(list(body.operands)))),
            )
            results = () if body.kind == "loop" else step.allocated
            own = total([step.scratch, run.size(*results)])
            sources = {
                placeholder: source
                for placeholder, operand in passed
                if isinstance(operand, fx.Node)
                and (source := context.sources.get(operand, self._number.get(operand))) is not None
            }
            nested = Context(
                location=f"{context.location}{body.name}/",
                modules=context.modules.union(_modules(step.node)),
                live=total([context.live, excess(step.live, own)]),
                sources=sources,
            )
            self.add_graph(inner, self.add_scope(row), nested)


def _modules(node: fx.Node) -> dict[str, str]:
    """The path and class of each submodule that `node` runs in, outermost first."""
    found = {}
    for path, kind in node.meta.get("nn_module_stack", {}).values():
        # Dynamo spells a path as Python source: L['self']._modules['layers'][0]
        path = re.sub(r"^[LG]\['\w+'\]|\._modules", "", path)
        path = re.sub(r"\['?(\w+)'?\]", r".\1", path).lstrip(".")
        found[path] = class_name(kind)
    if not found and node.op == "call_module" and not bodies(node):
        found[str(node.target)] = op_name(node)
    return {path: kind for path, kind in found.items() if path not in _NO_MODULE}


def class_name(kind: Any) -> str:
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2]
