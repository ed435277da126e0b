"""What a session makes of a model, and how long each part takes, in the model's report."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from gpu_vectorize._internal import Work, profiling
from graph_protocol import InputError, KernelRow, Report
from graph_protocol._internal import Launch, Reference, compiled, operator_launch, uncompiled
from onnx_analysis._analyze import analyze_by_node
from onnx_analysis._files.convert import scopes
from onnx_analysis._program import ModelIndex
from onnx_analysis._propagation.facts import Fact
from onnx_analysis._propagation.interpreter import propagate
from onnx_analysis._propagation.pins import Pins, Shapes, Values
from onnx_analysis.runtime import _onnxruntime
from onnx_analysis.runtime._api.options import SessionOptions
from onnx_analysis.runtime._engines import CompilingEngine
from onnx_analysis.runtime._fallback import runtime
from onnx_analysis.runtime._fallback.executor import Executor
from onnx_analysis.runtime._import.compiled import CompiledPartition
from onnx_analysis.runtime._import.values import Array, Unsupported, has_kernels
from onnx_analysis.runtime._model.reading import load_model
from onnx_analysis.runtime._model.records import Model, Node, bodies
from onnx_analysis.runtime._tools.examples import example_feed

# Planning folds constants, so it takes time and memory that the analysis alone never would.
_MOST_NODES = 20_000
_MOST_PLANNED_BYTES = 2 << 30
_OPEN_SHAPES = "the inputs' shapes are open; give --shape"
_NEEDS_A_RUN = "the rest depend on the data; --profile runs the model to find them"
# A suffix of a node's name, which stays recognisable when ONNX Runtime inlines a function.
_TAG = re.compile(r"#(\d+)#")

_Path = tuple[Node, ...]


def inspect(model: ir.Model, shapes: Shapes, values: Values, arrays: Mapping[str, Array]) -> Report:
    """Analyse a model, and plan it as a session would. Nothing is run."""
    shapes, values = _pinned_by(arrays, shapes, values)
    report, nodes = analyze_by_node(model, shapes, values)
    if len(report.nodes) > _MOST_NODES:
        return uncompiled(report, f"there are over {_MOST_NODES:,} nodes; use --profile")
    if any(finding.severity == "error" for finding in report.findings):
        return uncompiled(report, "the model has errors")
    try:
        return _Inspector(model, report, nodes).planned(shapes, values)
    except InputError as error:
        return uncompiled(report, str(error).partition("\n")[0])


def profile(model: ir.Model, shapes: Shapes, values: Values, arrays: Mapping[str, Array]) -> Report:
    """Analyse a model, and time it on `arrays` and made-up inputs."""
    feed = example_feed(model, arrays, shapes, values)
    report, nodes = analyze_by_node(model, *_pinned_by(arrays, shapes, values))
    return _Inspector(model, report, nodes).profiled(feed)


def _pinned_by(
    arrays: Mapping[str, Array], shapes: Shapes, values: Values
) -> tuple[Shapes, Values]:
    """The arrays add their shapes, and the values of flags and counts."""
    scalars = {k: x for k, x in arrays.items() if x.size == 1 and x.dtype.kind in "biu"}
    return {**{k: x.shape for k, x in arrays.items()}, **shapes}, {**scalars, **values}


class _Rows:
    """Finds the rows of a report. A node has one for each call of the function that it is in."""

    def __init__(self, report: Report, nodes: Sequence[Node]) -> None:
        self.report = report
        self.of_node: defaultdict[Node, list[int]] = defaultdict(list)
        self._by_path: dict[_Path, int] = {}
        self._within: defaultdict[Node, list[int]] = defaultdict(list)
        owners: list[int | None] = []
        idle: set[int | None] = set()
        for index, scope in enumerate(report.scopes):
            is_layer = scope.owner is None and scope.parent is not None
            owners.append(owners[scope.parent or 0] if is_layer else scope.owner)
            if scope.taken is False or scope.parent in idle:
                idle.add(index)
        paths: dict[int | None, _Path] = {None: ()}
        for index, (row, node) in enumerate(zip(report.nodes, nodes, strict=True)):
            path = paths[index] = (*paths[owners[row.scope]], node)
            if row.scope not in idle and node.op_type != "Constant":
                self._by_path[path] = index
                self._within[path[0]].append(index)
                self.of_node[node].append(index)

    def within(self, nodes: Iterable[Node]) -> list[int]:
        """The rows of some nodes of the main graph, and of all that runs inside them."""
        return [row for node in nodes for row in self._within[node]]

    def launch(self, work: Work) -> Launch:
        row = KernelRow(name=work.name, nodes=self._at(work.sources), nbytes=work.nbytes)
        return Launch(row, self._at(work.stored), work.role)

    def _at(self, paths: Iterable[Any]) -> tuple[int, ...]:
        """The nodes that define an operator have no rows, and count as that operator."""
        found = set()
        for path in paths:
            prefixes = (path[:length] for length in range(len(path), 0, -1))
            found.update([self._by_path[x] for x in prefixes if x in self._by_path][:1])
        return tuple(sorted(found))


class _Inspector(CompilingEngine):
    """`nodes` are those of the report's rows."""

    will_run = False

    def __init__(self, model: ir.Model, report: Report, nodes: Sequence[ir.Node]) -> None:
        super().__init__(load_model(model), SessionOptions(), fallback=True)
        own: dict[ir.Node, Node] = {}
        for scope, body in zip(scopes(model), bodies(self.index.model), strict=True):
            own.update(zip(scope.nodes(), body.node, strict=True))
        self._model, self._rows = model, _Rows(report, [own[node] for node in nodes])

    def planned(self, shapes: Shapes, values: Values) -> Report:
        report, program = self._rows.report, ModelIndex(self._model)
        run = propagate(program, Pins(program, shapes, values, assume=True))
        facts = {str(value.name): run.fact(value) for value in program.main.values()}
        inputs = [each.name for each in self.inputs]
        if reason := _obstacle(report, [facts[name] for name in inputs]):
            if self.refused:
                return uncompiled(report, reason)
            rows = self._rows.within(self.index.main.nodes())
            return compiled(report, [rows], {}, [], unknown=reason)
        while True:
            _, executor = self.prepare(inputs)
            try:
                previews = list(_previews(executor, facts))
            except Unsupported as error:
                self.place_again(error, executor)
            else:
                launches = [self._rows.launch(work) for plan, _ in previews for work in plan]
                unknown = None if all(is_whole for _, is_whole in previews) else _NEEDS_A_RUN
                return compiled(report, *self._placement(executor), launches, unknown=unknown)

    def profiled(self, feed: Mapping[str, Array]) -> Report:
        _onnxruntime.call_when_loaded("set_default_logger_severity", 4)  # it repeats the errors
        try:
            self.run(feed, {}, None)
        except InputError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no base class of their own
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"the model fails on these inputs: {cause}") from error
        seconds = profiling.time_whole(lambda: self.run(feed, {}, None))
        _, executor = self.prepare(feed)
        nodes = list(self._rows.of_node)
        for number, node in enumerate(nodes):
            node.name = f"#{number}#"
        arrays = dict(feed)
        launches: list[Launch] = []
        for partition in executor.partitions:
            given = [arrays[name] for name in partition.inputs]
            if isinstance(partition.run, CompiledPartition):
                launches += self._time_kernels(partition.run, given)
            else:
                assert partition.model is not None
                launches += self._time_operators(partition.model, partition.inputs, given, nodes)
            arrays.update(zip(partition.outputs, partition.run(given), strict=True))
        reference = self._reference(feed, nodes)
        report, placement = self._rows.report, self._placement(executor)
        return compiled(report, *placement, launches, seconds=seconds, reference=reference)

    def _reference(self, feed: Mapping[str, Array], nodes: Sequence[Node]) -> Reference | None:
        """The times of the whole model in ONNX Runtime, if that can run it."""
        names, given = list(feed), list(feed.values())
        try:
            whole = runtime.reference(self._model, names)
            whole(given)
        except Exception:  # ONNX Runtime's errors have no base class of their own
            return None
        seconds = profiling.time_whole(lambda: whole(given))
        times: defaultdict[int, float] = defaultdict(float)
        for launch in self._time_operators(self.index.model, names, given, nodes):
            for row in launch.row.nodes:
                times[row] += launch.row.seconds or 0
        return Reference("ONNX Runtime", seconds, times)

    def _placement(self, executor: Executor) -> tuple[list[list[int]], dict[int, str]]:
        within, fallback_nodes = self._rows.within, executor.fallback_nodes
        regions = [
            within(x.nodes) for x in executor.partitions if isinstance(x.run, CompiledPartition)
        ]
        fallbacks: dict[int, str] = {}
        for node, reason in fallback_nodes.items():
            rows = within([node])
            fallbacks |= dict.fromkeys(rows, f"it is inside {node.op_type}, which is not compiled")
            fallbacks |= dict.fromkeys(rows[:1], reason)
        return regions, fallbacks

    def _time_kernels(self, partition: CompiledPartition, given: list[Array]) -> Iterator[Launch]:
        for work, timing in profiling.time_parts(lambda: partition(given)).items():
            assert isinstance(work, Work)
            launch = self._rows.launch(work)
            yield launch._replace(row=dataclasses.replace(launch.row, **timing._asdict()))

    def _time_operators(
        self, model: Model, inputs: Sequence[str], given: list[Array], nodes: Sequence[Node]
    ) -> Iterator[Launch]:
        timings = runtime.profile(model, inputs, given)
        # Each call of a function has its own copy of a node, and its own row.
        copies = {node: itertools.cycle(rows) for node, rows in self._rows.of_node.items()}
        for (name, op), (launches, seconds) in timings.items():
            if op in ("If", "Loop", "Scan", "SequenceMap"):
                continue  # Their time is that of the nodes inside them.
            tag = _TAG.search(name)
            rows = [next(copies[nodes[int(tag[1])]])] if tag else []
            row = operator_launch(self._rows.report, rows, "onnxruntime")
            if not rows:  # a cast that ONNX Runtime added, or a part of an operator's definition
                row = dataclasses.replace(row, name=op, nbytes=None)
            yield Launch(dataclasses.replace(row, launches=launches, seconds=seconds), rows)


def _obstacle(report: Report, facts: Sequence[Fact]) -> str | None:
    """Why no plan is made."""
    if any(fact.wrappers or not has_kernels(fact.dtype) for fact in facts):
        return "an input is not a numeric tensor"
    if not all(fact.is_static for fact in facts):
        return _OPEN_SHAPES
    tensors = (x for node in report.nodes for x in (*node.inputs, *node.outputs))
    sizes = [report.parameter_bytes, report.peak_bytes, *(x.nbytes for x in tensors)]
    if max(filter(None, sizes), default=0) > _MOST_PLANNED_BYTES:
        return f"the weights or the peak are over {_MOST_PLANNED_BYTES >> 30} GiB; use --profile"
    return None


def _stand_in(fact: Fact) -> Array:
    """The value if that is known. Zeros take no memory until they are read."""
    return np.zeros(fact.sizes or (), fact.dtype.numpy()) if fact.data is None else fact.data


def _previews(
    executor: Executor, facts: Mapping[str, Fact]
) -> Iterator[tuple[Sequence[Work], bool]]:
    for partition in executor.partitions:
        if isinstance(partition.run, CompiledPartition):
            known = [n for n, x in enumerate(partition.inputs) if facts[x].data is not None]
            yield partition.run.preview([_stand_in(facts[x]) for x in partition.inputs], known)
