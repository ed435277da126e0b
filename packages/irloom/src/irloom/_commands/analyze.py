"""`irloom analyze`: the report for a model of either format."""

from __future__ import annotations

import argparse
import dataclasses

from graph_protocol._cli import Commands, check_report_outputs, emit_report, progress
from irloom._commands.formats import add_model_parser, is_torch_file, refuse_onnx_options
from onnx_analysis import _cli as onnx_cli


def add_command(commands: Commands) -> None:
    parser = add_model_parser(commands, "analyze", "report a model's shapes, MACs and memory")
    onnx_cli.add_analyze_options(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    if not is_torch_file(arguments.model):
        return onnx_cli.run_analyze(arguments)
    refuse_onnx_options(arguments, "shape", "value")
    check_report_outputs(arguments, [arguments.model])
    with progress(f"Analysing {arguments.model}"):
        import fx_analysis as fa

        report = fa.analyze(fa.load(arguments.model))
    return emit_report(dataclasses.replace(report, title=arguments.model.name), arguments)
