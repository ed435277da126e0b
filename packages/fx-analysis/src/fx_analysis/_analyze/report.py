"""The entry point: from a program to its `Report`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from fx_analysis._analyze.amounts import known, reason
from fx_analysis._analyze.inputs import prepare
from fx_analysis._analyze.kernels import Fakes
from fx_analysis._analyze.rows import Context, Rows, class_name
from fx_analysis._analyze.run import Run
from fx_analysis._analyze.storage import blocks_of
from fx_analysis._check import check
from fx_analysis._load import quiet
from fx_analysis._shapes import Shapes, bind_sizes
from graph_protocol import InputError, Report, ScopeRow


def analyze(
    program: ExportedProgram | nn.Module,
    example_inputs: Any = None,
    *,
    shapes: Shapes | None = None,
) -> Report:
    """The costs and problems of one inference pass, worked out on fake tensors.

    `example_inputs` is a tuple of arguments, a dictionary of keywords or one tensor, and only its
    shapes matter. An exported program defaults to its own, and a `GraphModule` to those that its
    tracer recorded. Any other module is exported first. In place of examples, `shapes` sets an
    exported program's dynamic sizes by input, as in `{"x": (8, None)}`. Raises `InputError` if the
    inputs do not fit or the graph cannot run in any order.
    """
    fakes = Fakes()
    if shapes:
        if example_inputs is not None or not isinstance(program, ExportedProgram):
            raise TypeError("shapes are for an exported program, in place of example inputs")
        fakes.sizes = bind_sizes(program, shapes)
    graph, arguments = prepare(program, example_inputs, fakes)
    findings = check(graph)
    if fatal := [finding for finding in findings if finding.code in ("cycle", "undefined-name")]:
        raise InputError(f"{fatal[0].location}: {fatal[0].message}", fatal)
    with quiet(), torch.no_grad(), fakes.mode:
        run = Run(graph, arguments, fakes, outermost=True)

    title = _title(program, graph)
    rows = Rows(fakes)
    rows.add_graph(run, rows.add_scope(ScopeRow(name=title, kind="graph")), Context())
    totals = {"macs": run.macs, "parameter_bytes": fakes.weight_bytes(), "peak_bytes": run.peak}
    scopes = [scope.finished(fakes) for scope in rows.scopes]
    scopes[0] = replace(
        scopes[0], parameter_bytes=known(fakes.weight_bytes()), peak_bytes=known(run.peak)
    )
    inputs = [n for n in graph.find_nodes(op="placeholder") if _is_input(run, n)]
    return Report(
        title=title,
        format="fx",
        macs=known(run.macs),
        parameter_bytes=known(fakes.weight_bytes()),
        peak_bytes=known(run.peak),
        unknown={name: why for name, count in totals.items() if (why := reason(count))},
        findings=(*findings, *rows.findings),
        inputs=rows.tensors.of(run, inputs),
        outputs=rows.tensors.of(run, run.adapter.outputs()),
        nodes=tuple(rows.nodes),
        scopes=tuple(scopes),
        edges=tuple(rows.edges),
        regions=tuple(rows.regions),
        peak_node=rows.peak_node(run),
        peak_tensors=tuple(rows.tensors.at_peak(run)),
        weights=rows.tensors.weights(),
        given=() if example_inputs is None and not shapes else rows.tensors.of(run, inputs),
    )


def _title(program: Any, graph: fx.Graph) -> str:
    if isinstance(program, ExportedProgram):
        for node in graph.nodes:
            for path, kind in node.meta.get("nn_module_stack", {}).values():
                if not path:
                    return class_name(kind)
    return type(program).__name__


def _is_input(run: Run, placeholder: fx.Node) -> bool:
    return not any(map(run.fakes.is_weight, blocks_of(run.values[placeholder])))
