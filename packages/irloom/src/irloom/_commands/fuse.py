"""`irloom fuse`: fuse a saved program, and race it against eager on its example inputs."""

from __future__ import annotations

import argparse

from graph_protocol._cli import Commands

_DESCRIPTION = """
Fuse a program that torch.export.save wrote, and run its example inputs. Prints the regions, the
compile time, the time against eager and the largest error, and exits with 1 if the results differ
by more than rounding. Loading a .pt2 file can run code, so use only files that you trust.
"""


def add_command(commands: Commands) -> None:
    parser = commands.add_parser(
        "fuse", help="fuse a .pt2 model and compare it with eager", description=_DESCRIPTION
    )
    parser.add_argument("model", help="a .pt2 file")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    import fx_analysis as fa
    from irloom._commands.trial import report

    return report(fa.load(arguments.model), arguments.model, as_json=arguments.json)
