"""`irloom analyze`: the report for a model of either format, with what the compiler makes of it."""

from __future__ import annotations

import argparse
import dataclasses
import functools

from graph_protocol import Report
from graph_protocol._cli import Commands, check_report_outputs, emit_report, progress
from irloom._commands.formats import (
    add_model_parser,
    is_torch_file,
    refuse_onnx_options,
)
from irloom._commands.inputs import add_inputs_option, fitted, read_arrays
from onnx_analysis import _cli as onnx_cli


def add_command(commands: Commands) -> None:
    summary = "report a model's shapes, MACs, memory and compiled regions"
    parser = add_model_parser(commands, "analyze", summary)
    onnx_cli.add_analyze_options(parser)
    parser.add_argument(
        "--profile",
        action="store_true",
        help="time each kernel of the compiled model, beside eager torch or ONNX Runtime",
    )
    add_inputs_option(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    check_report_outputs(arguments, filter(None, [arguments.model, arguments.inputs]))
    analyze = _torch_report if is_torch_file(arguments.model) else _onnx_report
    with progress(f"Analysing {arguments.model}"):
        report = analyze(arguments)
    return emit_report(report, arguments)


def _torch_report(arguments: argparse.Namespace) -> Report:
    refuse_onnx_options(arguments, "value")
    shapes, arrays = onnx_cli.read_pins(arguments)["shapes"], read_arrays(arguments.inputs)
    import fx_analysis as fa

    program = fa.load(arguments.model, arguments.trust)
    from irloom._commands.torch_inputs import choose_inputs, torch_dtypes, with_shapes_of
    from irloom._torch.inspection import inspect

    arrays = fitted(arrays, torch_dtypes(program))
    inputs = functools.partial(choose_inputs, program, arrays, shapes)
    report = inspect(program, with_shapes_of(arrays, shapes), inputs if arguments.profile else None)
    return dataclasses.replace(report, title=arguments.model.name)


def _onnx_report(arguments: argparse.Namespace) -> Report:
    pins, arrays = onnx_cli.read_pins(arguments), read_arrays(arguments.inputs)
    model = onnx_cli.load_for_report(arguments)
    from onnx_analysis.runtime._internal import input_dtypes, inspect, profile

    analyze = profile if arguments.profile else inspect
    return analyze(model, **pins, arrays=fitted(arrays, input_dtypes(model)))
