"""What the commands that take a model of either format have in common."""

from __future__ import annotations

import argparse
from pathlib import Path

from graph_protocol import InputError
from graph_protocol._cli import Commands
from onnx_analysis._cli import has_onnx_name


def add_model_parser(commands: Commands, name: str, summary: str) -> argparse.ArgumentParser:
    description = f"{summary[0].upper()}{summary[1:]}."
    parser = commands.add_parser(name, help=summary, description=description)
    parser.add_argument("model", type=Path, metavar="MODEL", help="a .pt2, .onnx or ONNX text file")
    add_trust_option(parser)
    return parser


def add_trust_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust",
        action="store_true",
        help="let a .pt2 file run code, as its custom operators and pickled objects need to",
    )


def is_torch_file(path: Path) -> bool:
    """Whether a file is read as a .pt2 archive, which `--trust` allows to run code.

    The name decides where it can, so a file that is called ONNX is only ever parsed. Otherwise the
    content does: all of torch's formats are zip archives.
    """
    if path.suffix.lower() == ".pt2":
        return True
    if has_onnx_name(path):
        return False
    # A pipe can be read only once, and an archive cannot come through one.
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def refuse_onnx_options(arguments: argparse.Namespace, *options: str) -> None:
    for option in options:
        if getattr(arguments, option):
            raise InputError(f"{arguments.model}: --{option} is for ONNX models only")
