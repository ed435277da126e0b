"""What the fuser makes of an exported program, and how long each part takes, in its report."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

import fx_analysis as fa
from fx_analysis._internal import Shapes, Sizes, bind_sizes, first_line, quiet, size_at
from gpu_vectorize._internal import Work, profiling
from graph_protocol import InputError, KernelRow, Report
from graph_protocol._internal import Launch, Reference, compiled, operator_launch, uncompiled
from irloom._torch.aten import Spec, Unsupported
from irloom._torch.capture.program import lift_state
from irloom._torch.regions.calling.region import FusedRegion
from irloom._torch.regions.choosing.support import does_work
from irloom._torch.regions.examples import example, tensors_in
from irloom._torch.regions.rewrite import Fuser, Fusion

# The key in a node's `meta` for its rows in the report. It outlasts the fuser's copying.
_ROWS = "irloom_rows"
_MOST_PROFILED_BYTES = 32 << 30


def inspect(
    program: ExportedProgram, shapes: Shapes, inputs: Callable[[], list[Any]] | None = None
) -> Report:
    """Analyse a program, and compile it as `irloom.fuse` does. With `inputs`, profile it too."""
    report = fa.analyze(program, shapes=shapes)
    if errors := [finding for finding in report.findings if finding.severity == "error"]:
        if inputs:
            raise InputError(f"{errors[0].location}: {errors[0].message}", errors)
        return uncompiled(report, "the program has errors")
    sizes = bind_sizes(program, shapes) if shapes else {}
    _note_rows(program, report)
    with quiet():
        unlifted = program.module()
    graph, weights = lift_state(unlifted)
    fusion = Fusion(Fuser(shares_plans=False))
    fused = fusion.fuse(fx.GraphModule(unlifted, graph))

    bodies = [planner.eager.graph for planner in fusion.planners]
    regions = [_rows(body.nodes) for body in bodies]
    reasons = {entry.node: entry.reason for entry in fusion.unfused}
    left = (node for module in _graph_modules(fused) for node in module.graph.nodes)
    fallbacks = {row: reasons[x.name] for x in left if x.name in reasons for row in _rows([x])}
    if inputs:
        _require_room(report)
        arguments = [*(operator.attrgetter(name)(unlifted) for name in weights), *inputs()]
        seconds, parts = _profile(fused, arguments)
        launches = list(_timed_launches(report, parts))
        reference = _eager(report, fx.GraphModule(unlifted, lift_state(unlifted)[0]), arguments)
        for planner, rows in zip(fusion.planners, regions, strict=True):
            fallbacks |= {row: reason for reason in planner.fallbacks for row in rows}
        return compiled(report, regions, fallbacks, launches, seconds=seconds, reference=reference)
    launches, unknown = [], None
    for planner, body in zip(fusion.planners, bodies, strict=True):
        try:
            specs = [_spec(example(node), sizes) for node in body.find_nodes(op="placeholder")]
            launches += map(_launch, planner.preview(specs))
        except Unsupported as reason:
            unknown = unknown or str(reason)
    return compiled(report, regions, fallbacks, launches, unknown=unknown)


def _note_rows(program: ExportedProgram, report: Report) -> None:
    """A row is known by its node's name, and those of the nested graphs around it."""
    paths: list[tuple[str, ...]] = []
    for scope in report.scopes:
        outer = () if scope.parent is None else paths[scope.parent]
        paths.append(outer if scope.owner is None else (*outer, scope.name))
    rows: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for index, row in enumerate(report.nodes):
        rows[".".join(paths[row.scope]), row.name].append(index)
    for path, module in program.graph_module.named_modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            node.meta[_ROWS] = tuple(rows[path, node.name])


def _rows(nodes: Iterable[Any]) -> list[int]:
    calls = (node for node in nodes if node.op.startswith("call_"))
    return sorted({row for node in calls for row in node.meta.get(_ROWS, ())})


def _graph_modules(root: fx.GraphModule) -> Iterator[fx.GraphModule]:
    return (module for module in root.modules() if isinstance(module, fx.GraphModule))


def _spec(value: Any, sizes: Sizes) -> Any:
    is_tensor = isinstance(value, torch.Tensor)
    numbers = [
        size_at(x, sizes) for x in ((*value.shape, *value.stride()) if is_tensor else [value])
    ]
    if None in numbers:
        raise Unsupported("a size depends on the data; --profile runs the model to find it")
    if not is_tensor:
        return numbers[0]
    return Spec(value.dtype, tuple(numbers[: value.ndim]), tuple(numbers[value.ndim :]))


def _launch(work: Work) -> Launch:
    row = KernelRow(name=work.name, nodes=tuple(_rows(work.sources)), nbytes=work.nbytes)
    return Launch(row, _rows(work.stored), work.role)


def _require_room(report: Report) -> None:
    sizes = [report.peak_bytes, *(x.nbytes for x in report.inputs)]
    if max(filter(None, sizes), default=0) > _MOST_PROFILED_BYTES:
        raise InputError(f"a profile is limited to a peak of {_MOST_PROFILED_BYTES >> 30} GiB")


def _profile(
    module: fx.GraphModule, arguments: list[Any]
) -> tuple[float, dict[Hashable, profiling.Timing]]:
    """The time of a whole call, and of its parts."""
    places = {x.device.type for x in tensors_in(arguments)}
    if "meta" in places:
        raise InputError("the program is on the meta device, so it has no data to be profiled on")
    wait = torch.cuda.synchronize if "cuda" in places else tuple
    with torch.no_grad():
        try:
            module.forward(*arguments)
        except Exception as error:  # the program may hold any op, which may raise anything
            raise InputError(f"the program fails on these inputs: {first_line(error)}") from error
        seconds = profiling.time_whole(functools.partial(module.forward, *arguments), wait)
        return seconds, profiling.time_parts(lambda: _Timed(module).run(*arguments), wait)


def _eager(report: Report, module: fx.GraphModule, arguments: list[Any]) -> Reference:
    seconds, parts = _profile(module, arguments)
    owners = {scope.owner for scope in report.scopes}
    nodes = {}
    for part, timing in parts.items():
        rows = _rows([part]) if isinstance(part, fx.Node) else []
        nodes.update({row: timing.seconds / len(rows) for row in rows if row not in owners})
    return Reference("eager", seconds, nodes)


def _timed_launches(report: Report, parts: Mapping[Hashable, profiling.Timing]) -> Iterator[Launch]:
    owners = {scope.owner for scope in report.scopes}
    for part, timing in parts.items():
        if isinstance(part, Work):
            launch = _launch(part)
        elif isinstance(part, FusedRegion) and part.planner.fallbacks:
            rows = _rows(part.planner.eager.graph.nodes)
            launch = Launch(operator_launch(report, rows, "torch"), rows)
        elif isinstance(part, fx.Node) and does_work(part) and (rows := _rows([part])):
            if not owners.isdisjoint(rows):
                continue
            launch = Launch(operator_launch(report, rows, "torch"), rows)
        else:
            continue
        yield launch._replace(row=dataclasses.replace(launch.row, **timing._asdict()))


class _Timed(fx.Interpreter):
    """Runs a graph, and the bodies of its control flow, with a lap for each call."""

    def run_node(self, n: fx.Node) -> Any:
        stopwatch = profiling.Stopwatch.current.get()
        assert stopwatch is not None
        if not n.op.startswith("call_"):
            value = super().run_node(n)
            return _Timed(value).run if isinstance(value, fx.GraphModule) else value
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        call = getattr(self, n.op)
        with stopwatch.lap(self.fetch_attr(str(n.target)) if n.op == "call_module" else n):
            return call(n.target, args, kwargs)
