"""What the irloom commands share. It is not public: siblings pin this exact version."""

from graph_protocol._cli.commands import Commands, run_commands
from graph_protocol._cli.output import (
    add_report_options,
    check_report_outputs,
    emit_findings,
    emit_report,
    progress,
)

__all__ = [
    "Commands",
    "add_report_options",
    "check_report_outputs",
    "emit_findings",
    "emit_report",
    "progress",
    "run_commands",
]
