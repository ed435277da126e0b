"""`irloom demo`: what `irloom fuse` does, on a small built-in transformer."""

from __future__ import annotations

import argparse

from graph_protocol._cli import Commands

_SUMMARY = "fuse a small built-in transformer and compare it with eager"


def add_command(commands: Commands) -> None:
    parser = commands.add_parser("demo", help=_SUMMARY, description=_SUMMARY.capitalize() + ".")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from irloom._commands.trials.torch_trial import report
    from irloom._commands.trials.transformer import exported

    return report(exported(), "a small transformer", as_json=arguments.json)
