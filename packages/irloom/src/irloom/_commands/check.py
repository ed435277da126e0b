"""`irloom check`: the findings for a model of either format."""

from __future__ import annotations

import argparse

from graph_protocol._cli import Commands, emit_findings, progress
from irloom._commands.formats import add_model_parser, is_torch_file, refuse_onnx_options
from onnx_analysis import _cli as onnx_cli


def add_command(commands: Commands) -> None:
    parser = add_model_parser(commands, "check", "list a model's problems, or mend an ONNX model's")
    onnx_cli.add_check_options(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    if not is_torch_file(arguments.model):
        return onnx_cli.run_check(arguments)
    refuse_onnx_options(arguments, "fix", "output")
    with progress(f"Checking {arguments.model}"):
        import fx_analysis as fa

        findings = fa.check(fa.load(arguments.model, arguments.trust))
    return emit_findings(findings, arguments.json, strict=arguments.strict)
