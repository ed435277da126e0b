"""A model's shapes and costs as a `Report`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import onnx_ir as ir

import graph_protocol as gp
from graph_protocol._support import collector_paused
from onnx_analysis._checks import findings_of
from onnx_analysis._costs import Amount, Costs, Weight
from onnx_analysis._describe import attributes_of, tensor_row
from onnx_analysis._files.load import TITLE
from onnx_analysis._graph import node_label
from onnx_analysis._layers import Layer, layers_of
from onnx_analysis._program import ModelIndex
from onnx_analysis._propagation.facts import total
from onnx_analysis._propagation.interpreter import propagate
from onnx_analysis._propagation.pins import Pins, Shapes, Values
from onnx_analysis._propagation.run import Nested, Run, Step


def analyze(
    model: ir.Model, shapes: Shapes | None = None, values: Values | None = None
) -> gp.Report:
    """Shapes, MACs and memory for the given inputs, without running the model or reading weights.

    `shapes` and `values` are keyed by input. A size can also be given for a named dimension, and a
    shape or value for a result in the main graph that depends on data. The report has the findings
    of `check` for these inputs. Raises `InputError` if they do not fit, or there is a cycle.
    """
    return analyze_by_node(model, shapes, values)[0]


@collector_paused()
def analyze_by_node(
    model: ir.Model, shapes: Shapes | None, values: Values | None
) -> tuple[gp.Report, list[ir.Node]]:
    """The report, and the node behind each of its rows."""
    program = ModelIndex(model)
    pins = Pins(program, shapes, values, assume=True)
    run = propagate(program, pins)
    findings = (*findings_of(program, run), *pins.findings)
    if cycles := [finding for finding in findings if finding.code == "cycle"]:
        raise gp.InputError(f"{cycles[0].location}: {cycles[0].message}", findings)

    costs = Costs(program)
    rows = _Rows(program, costs)
    main = rows.add_scope(run, gp.ScopeRow(name=program.main.label, kind="graph"), _Frame(run))
    parameter_bytes = sum(costs.parameters.values())
    rows.scopes[0] = replace(rows.scopes[0], parameter_bytes=parameter_bytes)
    macs, peak = costs.macs(run), costs.peak(run)
    peak_node, peak_tensors = (None, ()) if peak.value is None else rows.at_peak(run)
    report = gp.Report(
        title=model.meta.get(TITLE, program.main.label),
        format="onnx",
        macs=macs.value,
        parameter_bytes=parameter_bytes,
        peak_bytes=peak.value,
        unknown={k: a.unknown for k, a in (("macs", macs), ("peak_bytes", peak)) if a.unknown},
        formulas=_formulas(macs=macs, peak_bytes=peak),
        findings=findings,
        inputs=rows.tensors(main, (v for v in model.graph.inputs if v.const_value is None)),
        outputs=rows.tensors(main, program.main.outputs()),
        nodes=tuple(rows.nodes),
        scopes=tuple(rows.scopes),
        edges=tuple(rows.edges),
        peak_node=peak_node,
        peak_tensors=peak_tensors,
        weights=tuple(rows.weights.values()),
        given=tuple(_given(run, pins, shapes or {}, values or {})),
    )
    return report, rows.sources


def _formulas(**amounts: Amount) -> dict[str, str]:
    return {name: text for name, amount in amounts.items() if (text := amount.formula)}


def _given(run: Run, pins: Pins, shapes: Shapes, values: Values) -> Iterator[gp.TensorRow]:
    named = {value.name: value for value in run.scope.values()}
    for name in dict.fromkeys([*shapes, *values]):
        if name in named:
            yield tensor_row(name, run.fact(named[name]))
        else:
            yield gp.TensorRow(name=name, contents=str(pins.symbols.get(name, "?")))


@dataclass
class _Frame:
    """A run as it is turned into rows.

    `base` is the memory in use outside it, and `idle` the reason if it never happens. For each
    value, `sources` has the row that computes it, `weights` the stored tensor that it is, and
    `ids` its number in the report. `layers` are the scopes of the graph's modules, by parent.
    """

    run: Run
    base: int | None = 0
    idle: str | None = None
    scope: int = 0
    rows: dict[ir.Node, int] = field(default_factory=dict)
    sources: dict[ir.Value, int] = field(default_factory=dict)
    captured: set[ir.Value] = field(default_factory=set)
    weights: dict[ir.Value, ir.Value] = field(default_factory=dict)
    used: set[Weight] = field(default_factory=set)
    ids: dict[ir.Value, int] = field(default_factory=dict)
    layers: dict[tuple[int, Layer], int] = field(default_factory=dict)

    def inherit(self, value: ir.Value, outer: _Frame, known_as: ir.Value | None) -> None:
        if known_as in outer.ids:
            self.ids[value] = outer.ids[known_as]
        if known_as in outer.sources:
            self.sources[value] = outer.sources[known_as]
        if known_as in outer.weights:
            self.weights[value] = outer.weights[known_as]


class _Rows:
    def __init__(self, program: ModelIndex, costs: Costs) -> None:
        self._program = program
        self._costs = costs
        self._ids: dict[Hashable, int] = {}
        self._frames: dict[Run | None, _Frame] = {}
        self.nodes: list[gp.NodeRow] = []
        self.sources: list[ir.Node] = []
        self.scopes: list[gp.ScopeRow] = []
        self.edges: list[gp.EdgeRow] = []
        self.weights: dict[ir.Value, gp.TensorRow] = {}

    def tensors(self, frame: _Frame, values: Iterable[ir.Value | None]) -> tuple[gp.TensorRow, ...]:
        return tuple(
            gp.TensorRow(name="")
            if value is None or value in frame.run.omitted
            else tensor_row(str(value.name), frame.run.fact(value), frame.ids.get(value))
            for value in values
        )

    def add_scope(self, run: Run, row: gp.ScopeRow, frame: _Frame) -> _Frame:
        self._frames[run], frame.scope = frame, len(self.scopes)
        self.scopes.append(row)
        own = [value for value in run.scope.values() if value in self._costs.parameters]
        frame.weights.update(zip(own, own, strict=True))
        frame.used.update(own)
        self._number(frame, own)
        self._add_nodes(frame, nested=row.owner is not None)
        if (owner := row.owner) is not None:
            arguments = (v for v in run.scope.graph.inputs if v not in run.omitted)
            row = replace(
                row,
                inputs=self.tensors(frame, arguments),
                outputs=self.tensors(frame, run.scope.outputs()),
                captures=self.tensors(frame, self._program.captures[run.scope]),
            )
            self._add_edges((v for v in run.scope.outputs() if v in frame.captured), frame, owner)
        macs, peak = self._costs.macs(run), self._costs.peak(run)
        self.scopes[frame.scope] = replace(
            row,
            macs=macs.value,
            parameter_bytes=self._weigh(frame.used),
            peak_bytes=peak.value,
            unknown=row.unknown or macs.unknown or peak.unknown,
            formulas={**row.formulas, **_formulas(macs=macs, peak_bytes=peak)},
        )
        return frame

    def at_peak(self, main: Run) -> tuple[int | None, tuple[gp.TensorRow, ...]]:
        """The row of the innermost node at the peak of memory, and the values alive then."""
        alive = dict(self._costs.at_peak(main))
        # Only one iteration of a loop has rows, and it may not be this one.
        run = next(run for run in reversed(alive) if run in self._frames)
        node = self._costs.profile(run).peak_node
        frames = {home: self._frames.get(home) or _Frame(home) for home in alive}
        tensors = tuple(row for home in alive for row in self.tensors(frames[home], alive[home]))
        return None if node is None else self._frames[run].rows[node], tensors

    def _number(self, frame: _Frame, weights: list[ir.Value]) -> None:
        """Give ids to a graph's own values. An initializer keeps one id through all calls."""
        for value in frame.run.scope.values():
            key = value if value.is_initializer() else (frame.scope, value)
            frame.ids.setdefault(value, self._ids.setdefault(key, len(self._ids)))
        for value, row in zip(weights, self.tensors(frame, weights), strict=True):
            self.weights.setdefault(value, replace(row, nbytes=self._costs.parameters[value]))

    def _add_nodes(self, frame: _Frame, *, nested: bool) -> None:
        """The rows of a graph's nodes, and of its layers with the totals of the nodes in them."""
        stacks = layers_of(list(frame.run.steps), nested=nested)
        members: defaultdict[int, list[Step]] = defaultdict(list)
        weights: defaultdict[int, set[Weight]] = defaultdict(set)
        for node, step in frame.run.steps.items():
            path = [frame.scope]
            for layer in stacks.get(node, ()):
                path.append(self._layer_scope(frame, path[-1], layer))
            used = self._add_node(step, frame, path[-1])
            for scope in path[1:]:
                members[scope].append(step)
                weights[scope] |= used
        for scope, steps in members.items():
            nodes = [self.nodes[frame.rows[step.node]] for step in steps]
            macs = self._costs.total_macs(steps)
            # Like the graph's own peak, a layer's leaves out what the enclosing graphs hold.
            live = [node.live_bytes for node in nodes]
            peak = None if None in live else max(size or 0 for size in live) - (frame.base or 0)
            self.scopes[scope] = replace(
                self.scopes[scope],
                macs=macs.value,
                formulas=_formulas(macs=macs),
                parameter_bytes=self._weigh(weights[scope]),
                peak_bytes=peak,
                unknown=next(filter(None, (node.unknown for node in nodes)), None),
            )

    def _layer_scope(self, frame: _Frame, parent: int, layer: Layer) -> int:
        if (parent, layer) not in frame.layers:
            frame.layers[parent, layer] = len(self.scopes)
            row = gp.ScopeRow(name=layer.name, kind="module", parent=parent, note=layer.kind)
            self.scopes.append(row)
        return frame.layers[parent, layer]

    def _add_node(self, step: Step, frame: _Frame, scope: int) -> set[Weight]:
        """Add the rows of a node and of the graphs that it runs. Return the weights they use."""
        run, node = frame.run, step.node
        index = frame.rows[node] = len(self.nodes)
        self.sources.append(node)
        reads, results = run.scope.reads(node), run.scope.defines(node)
        self._add_edges(reads, frame, index)
        used: set[Weight] = {frame.weights[value] for value in reads if value in frame.weights}
        used |= {node} & self._costs.parameters.keys()
        macs = self._costs.step_macs(step)
        live = None if frame.idle else total([frame.base, self._costs.profile(run).timeline[node]])
        unknown = macs.unknown or frame.idle
        if live is None and not unknown:
            unknown = self._costs.peak(run).unknown or "a size in an enclosing graph is not known"
        self.nodes.append(
            gp.NodeRow(
                name=node_label(node),
                op=step.op,
                scope=scope,
                inputs=self.tensors(frame, node.inputs),
                outputs=self.tensors(frame, results),
                attributes=attributes_of(step),
                macs=macs.value,
                parameter_bytes=self._weigh(used),
                live_bytes=live,
                note=step.nested.note if step.nested else None,
                unknown=unknown,
                formulas=_formulas(macs=macs),
            )
        )
        if step.nested is not None:
            for key in step.nested.runs:
                used |= self._add_nested(step, step.nested, key, frame).used
            self.nodes[index] = replace(self.nodes[index], parameter_bytes=self._weigh(used))
        frame.used |= used
        frame.sources.update(dict.fromkeys(results, index))
        return used

    def _add_nested(self, step: Step, nested: Nested, key: str, outer: _Frame) -> _Frame:
        run, note = self._shown(nested, key)
        is_idle = key not in nested.possible or nested.iterations == 0
        frame = _Frame(
            run,
            base=total([outer.base, self._costs.around(outer.run, step)]),
            idle=outer.idle or (f"{run.scope.label} does not run" if is_idle else None),
        )
        if nested.kind == "function":
            for parameter, argument in zip(run.scope.graph.inputs, step.node.inputs, strict=False):
                frame.inherit(parameter, outer, argument)
        elif lexical := self._frames.get(step.bodies[key].run):
            frame.captured = run.facts.keys() - run.scope.values()
            for value in frame.captured:
                frame.inherit(value, lexical, value)
        trips = nested.symbolic_iterations
        row = gp.ScopeRow(
            name=run.scope.label,
            kind=nested.kind,
            parent=self.nodes[outer.rows[step.node]].scope,
            owner=outer.rows[step.node],
            iterations=nested.iterations,
            taken=None if nested.taken is None else nested.taken == key,
            note=note,
            unknown=nested.unknown,
            formulas={"iterations": str(trips)} if isinstance(trips, str) else {},
        )
        return self.add_scope(run, row, frame)

    def _shown(self, nested: Nested, key: str) -> tuple[Run, str | None]:
        """The run that stands for a nested graph. For a loop it is the costliest iteration."""
        if not nested.passes:
            return nested.runs[key], nested.note
        costs = [
            (self._costs.macs(r).value or 0, self._costs.peak(r).value or 0) for r in nested.passes
        ]
        index = costs.index(max(costs))
        if len(set(costs)) == 1:
            return nested.passes[index], nested.note
        spread = f"iterations take {min(costs)[0]:,} to {max(costs)[0]:,} MACs"
        note = f"{spread}; shown is the costliest, number {index}"
        return nested.passes[index], f"{nested.note}; {note}" if nested.note else note

    def _add_edges(self, reads: Iterable[ir.Value], frame: _Frame, target: int) -> None:
        self.edges += [
            gp.EdgeRow(
                source=frame.sources[value],
                target=target,
                value=value.name,
                kind="capture" if value in frame.captured else "data",
            )
            for value in dict.fromkeys(reads)
            if value in frame.sources
        ]

    def _weigh(self, weights: Iterable[Weight]) -> int:
        return sum(self._costs.parameters[value] for value in weights)
