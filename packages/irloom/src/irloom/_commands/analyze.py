"""`irloom analyze`: the report for a model of either format, with what the compiler makes of it."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path

from graph_protocol import InputError, Report
from graph_protocol._cli import Commands, check_report_outputs, emit_report, progress
from irloom._commands.formats import (
    add_model_parser,
    is_torch_file,
    read_arrays,
    refuse_onnx_options,
)
from onnx_analysis import _cli as onnx_cli


def add_command(commands: Commands) -> None:
    summary = "report a model's shapes, MACs, memory and compiled regions"
    parser = add_model_parser(commands, "analyze", summary)
    onnx_cli.add_analyze_options(parser)
    parser.add_argument(
        "--profile", action="store_true", help="run the compiled model, and time each kernel"
    )
    parser.add_argument(
        "--inputs", type=Path, metavar="FILE", help="an .npz file of named inputs for --profile"
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    if arguments.inputs and not arguments.profile:
        raise InputError("--inputs has the data to run on, so it needs --profile")
    analyze = _torch_report if is_torch_file(arguments.model) else _onnx_report
    with progress(f"Analysing {arguments.model}"):
        report = analyze(arguments)
    return emit_report(report, arguments)


def _torch_report(arguments: argparse.Namespace) -> Report:
    refuse_onnx_options(arguments, "value", "inputs")
    shapes = onnx_cli.read_pins(arguments)["shapes"]
    check_report_outputs(arguments, [arguments.model])
    import fx_analysis as fa

    program = fa.load(arguments.model, arguments.trust)
    from irloom._torch.inspection import inspect

    report = inspect(program, shapes, profile=arguments.profile)
    return dataclasses.replace(report, title=arguments.model.name)


def _onnx_report(arguments: argparse.Namespace) -> Report:
    pins = onnx_cli.read_pins(arguments)
    check_report_outputs(arguments, filter(None, [arguments.model, arguments.inputs]))
    model = onnx_cli.load_for_report(arguments)
    from onnx_analysis.runtime._internal import inspect, profile

    if not arguments.profile:
        return inspect(model, **pins)
    return profile(model, **pins, arrays=read_arrays(arguments.inputs) if arguments.inputs else {})
