"""`irloom compare`: where two models part ways on the same inputs."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from graph_protocol import InputError
from graph_protocol._cli import Commands, progress
from graph_protocol._support import format_table, plural, printable
from irloom._commands.formats import add_trust_option, is_torch_file
from irloom._commands.inputs import add_inputs_option, read_arrays
from onnx_analysis import _cli as onnx_cli

if TYPE_CHECKING:
    from irloom._commands.comparing.comparison import Comparison, Difference, Model

_DESCRIPTION = """
Run two models on the same inputs, and name the first tensor at which they diverge. Tensors are
paired by the modules that they lie in and by their operators, so the models may be of different
formats. Exits with 1 if an output differs.
"""


def add_command(commands: Commands) -> None:
    parser = commands.add_parser(
        "compare",
        help="find the first tensor at which two models diverge",
        description=_DESCRIPTION,
    )
    parser.add_argument("first", type=Path, metavar="A", help="a .pt2, .onnx or ONNX text file")
    parser.add_argument("second", type=Path, metavar="B", help="the model to compare it with")
    add_trust_option(parser)
    onnx_cli.add_pin_options(parser)
    add_inputs_option(parser)
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="FRACTION",
        help="the error allowed, against a tensor's largest value (default: 0.001 for float32)",
    )
    parser.add_argument("--all", action="store_true", help="list every tensor that was compared")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from irloom._commands.comparing.comparison import compare

    if arguments.tolerance is not None and not 0 <= arguments.tolerance < math.inf:
        raise InputError(f"--tolerance must be a number from 0 up, not {arguments.tolerance}")
    paths, pins = (arguments.first, arguments.second), onnx_cli.read_pins(arguments)
    with progress(f"Comparing {paths[0]} with {paths[1]}"):
        arrays = read_arrays(arguments.inputs)
        models = [_load(path, arguments.trust) for path in paths]
        found = compare(models, arrays, pins, arguments.tolerance)
    print(_json(found) if arguments.json else _text(found, paths, in_full=arguments.all))
    return 0 if found.matches else 1


def _load(path: Path, trust: bool) -> Model:
    from irloom._commands.comparing.comparison import Model, blaming

    if is_torch_file(path):
        import fx_analysis as fa
        from irloom._commands.comparing.torch_recording import TorchRecorder
        from irloom._commands.torch_inputs import torch_dtypes

        program = fa.load(path, trust)
        with blaming(path):
            return Model(path, TorchRecorder(program), torch_dtypes(program))
    import onnx_analysis as oa
    from onnx_analysis.runtime._internal import OnnxRecorder, input_dtypes

    model = oa.load(path)
    return Model(path, OnnxRecorder(model), input_dtypes(model))


def _text(found: Comparison, paths: Sequence[Path], *, in_full: bool) -> str:
    inputs = {name: x for feed in reversed(found.feeds) for name, x in feed.items()}
    rows = [(name, f"{x.dtype.name}{list(x.shape)}") for name, x in inputs.items()]
    sections = [
        format_table(rows, header=("Input", "Type")) if rows else "",
        _table("Tensor", found.tensors) if in_full else "",
        _table("Output", found.outputs),
        printable(_verdict(found, paths), keep="\n"),
    ]
    return "\n\n".join(filter(None, sections))


def _table(heading: str, differences: Sequence[Difference]) -> str:
    rows = [
        (
            f"{each.name} / {each.partner}" if _is_renamed(each) else each.name,
            *("" if x is None else f"{x:.2g}" for x in (each.largest_error, each.relative_error)),
            "matches" if each.matches else f"DIFFERS: {each.reason}" if each.reason else "DIFFERS",
        )
        for each in differences
    ]
    header = (heading, "Largest error", "Relative", "Verdict")
    return format_table(rows, header=header, align="<>><") if rows else ""


def _is_renamed(difference: Difference) -> bool:
    return difference.partner not in (None, difference.name)


def _verdict(found: Comparison, paths: Sequence[Path]) -> str:
    lines = [f"The outputs of {paths[0]} and {paths[1]} {'match' if found.matches else 'differ'}."]
    if found.tensors:
        close = sum(tensor.matches for tensor in found.tensors)
        lines.append(
            f"They have {plural(len(found.tensors), 'tensor')} in common; {close:,} match."
        )
    if first := found.first:
        source = f" ({first.partner!r} in {paths[1]})" if _is_renamed(first) else ""
        source += f", from {first.node}" if first.node else ""
        extent = (
            first.reason
            or f"off by {first.largest_error:.2g} ({first.relative_error:.2g} relative)"
        )
        lines.append(f"The first to diverge is {first.name!r}{source}: {extent}.")
    return "\n".join(lines)


def _json(found: Comparison) -> str:
    record = {
        "matches": found.matches,
        "first_divergence": found.first and found.first._asdict(),
        "inputs": [
            [{"name": name, "dtype": x.dtype.name, "shape": x.shape} for name, x in feed.items()]
            for feed in found.feeds
        ],
        "outputs": [each._asdict() for each in found.outputs],
        "tensors": [each._asdict() for each in found.tensors],
    }
    return json.dumps(record, indent=2)
