"""`irloom fuse`: compile a saved model, and race it against eager torch or ONNX Runtime."""

from __future__ import annotations

import argparse
from pathlib import Path

from graph_protocol import InputError
from graph_protocol._cli import Commands
from irloom._commands.formats import add_trust_option, is_torch_file, refuse_onnx_options
from irloom._commands.inputs import add_inputs_option, fitted, read_arrays
from onnx_analysis import _cli as onnx_cli

_DESCRIPTION = """
Compile a model and run it beside its reference: eager torch for a program that torch.export.save
wrote, and ONNX Runtime for an ONNX model. Prints what was compiled, the compile time, both times
and the largest error, and exits with 1 if the results differ by more than rounding. An input that
is not given is a .pt2 file's example. For an ONNX model it is random if it holds floats, and
otherwise all ones. With --quantize, it also prints the size of the weights and the relative error,
and a difference is expected: it exits with 1 only if a shape differs or a result is not finite.
"""


def add_command(commands: Commands) -> None:
    parser = commands.add_parser(
        "fuse", help="compile a model and race it against its reference", description=_DESCRIPTION
    )
    parser.add_argument("model", type=Path, metavar="MODEL", help="a .pt2, .onnx or ONNX text file")
    add_trust_option(parser)
    onnx_cli.add_pin_options(parser)
    add_inputs_option(parser)
    parser.add_argument(
        "--quantize", choices=("int8", "int4"), help="quantise a .pt2 file's linear layers"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    path, as_json = arguments.model, arguments.json
    pins, arrays = onnx_cli.read_pins(arguments), read_arrays(arguments.inputs)
    if not is_torch_file(path):
        if arguments.quantize:
            raise InputError(
                f"{path}: --quantize takes a .pt2 file. onnxruntime.quantization writes "
                "quantised ONNX files, which this command runs"
            )
        from irloom._commands.trials import onnx_trial

        return onnx_trial.report(path, pins, arrays, as_json=as_json)
    refuse_onnx_options(arguments, "value")
    import fx_analysis as fa
    from irloom._commands import torch_inputs
    from irloom._commands.comparing.comparison import blaming
    from irloom._commands.trials import torch_trial

    program = fa.load(path, arguments.trust)
    with blaming(path):
        arrays = fitted(arrays, torch_inputs.torch_dtypes(program))
        torch_inputs.set_examples(program, arrays, pins["shapes"])
    return torch_trial.report(program, str(path), as_json=as_json, quantize=arguments.quantize)
