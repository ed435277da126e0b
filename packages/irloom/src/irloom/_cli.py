"""The `irloom` command. Each subcommand imports its heavy dependencies only when it runs."""

from __future__ import annotations

from collections.abc import Sequence

from graph_protocol._cli import Commands, run_commands
from irloom._commands import analyze, check, compare, compile, demo, doctor, fuse
from kernel_codegen import _cli as ops_cli
from onnx_analysis import _cli as onnx_cli

_DESCRIPTION = "Analyse PyTorch and ONNX models, and compile tensor programs to native code."


def add_commands(commands: Commands) -> None:
    for module in (demo, fuse, analyze, check, compare):
        module.add_command(commands)
    onnx_cli.add_commands(commands, ["extract", "specialize"])
    compile.add_command(commands)
    _add_ops(commands)
    doctor.add_command(commands)


def _add_ops(commands: Commands) -> None:
    parser = commands.add_parser(
        "ops",
        help="turn YAML entries into PyTorch operators",
        description="Turn YAML entries into PyTorch operators.",
    )
    ops_cli.add_commands(parser.add_subparsers(title="commands", metavar="COMMAND", required=True))


def main(argv: Sequence[str] | None = None) -> int:
    return run_commands("irloom", _DESCRIPTION, add_commands, argv)
