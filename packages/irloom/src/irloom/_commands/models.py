"""`irloom analyze` and `irloom check`, which take a model of either format."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path

from graph_protocol import InputError
from graph_protocol._cli import (
    Commands,
    add_report_options,
    check_report_outputs,
    emit_findings,
    emit_report,
    progress,
)
from onnx_analysis import _cli as onnx_cli

_TRUST = "Loading a .pt2 file can run code, so use only files that you trust."


def add_command(commands: Commands) -> None:
    analyze = _add_parser(commands, "analyze", "report a model's shapes, MACs and memory")
    onnx_cli.add_pin_options(analyze)
    add_report_options(analyze)
    analyze.set_defaults(run=_analyze)

    check = _add_parser(commands, "check", "list a model's problems, or mend an ONNX model's")
    onnx_cli.add_check_options(check)
    check.set_defaults(run=_check)


def _add_parser(commands: Commands, name: str, summary: str) -> argparse.ArgumentParser:
    description = f"{summary[0].upper()}{summary[1:]}. {_TRUST}"
    parser = commands.add_parser(name, help=summary, description=description)
    parser.add_argument("model", type=Path, metavar="MODEL", help="a .pt2, .onnx or ONNX text file")
    return parser


def _analyze(arguments: argparse.Namespace) -> int:
    if not _is_torch(arguments.model):
        return onnx_cli.run_analyze(arguments)
    _refuse(arguments, "shape", "value")
    check_report_outputs(arguments, [arguments.model])
    with progress(f"Analysing {arguments.model}"):
        import fx_analysis as fa

        report = fa.analyze(fa.load(arguments.model))
    return emit_report(dataclasses.replace(report, title=arguments.model.name), arguments)


def _check(arguments: argparse.Namespace) -> int:
    if not _is_torch(arguments.model):
        return onnx_cli.run_check(arguments)
    _refuse(arguments, "fix", "output")
    with progress(f"Checking {arguments.model}"):
        import fx_analysis as fa

        findings = fa.check(fa.load(arguments.model))
    return emit_findings(findings, arguments.json, strict=arguments.strict)


def _is_torch(path: Path) -> bool:
    """Whether a file goes to torch's loader, which can run code in it.

    The name decides where it can, so a file that is called ONNX is only ever parsed. Otherwise the
    content does: all of torch's formats are zip archives.
    """
    suffix = path.suffix.lower()
    if suffix == ".pt2":
        return True
    from onnx_analysis._files.load import TEXT_FORMATS

    if "onnx" in path.name.lower() or suffix in (".ort", ".pb", *TEXT_FORMATS):
        return False
    # A pipe can be read only once, and an archive cannot come through one.
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def _refuse(arguments: argparse.Namespace, *options: str) -> None:
    for option in options:
        if getattr(arguments, option):
            raise InputError(f"{arguments.model}: --{option} is for ONNX models only")
