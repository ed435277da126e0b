"""Plumbing that the irloom packages share. It is not public: siblings pin this exact version."""

from graph_protocol._findings import did_you_mean
from graph_protocol._support.commands import Commands, run_commands
from graph_protocol._support.files import atomic_path, check_outputs, write_text
from graph_protocol._support.meter import progress
from graph_protocol._support.output import (
    add_report_options,
    check_report_outputs,
    emit_findings,
    emit_report,
)
from graph_protocol._support.text import format_bytes, format_count, format_table, plural, printable

__all__ = [
    "Commands",
    "add_report_options",
    "atomic_path",
    "check_outputs",
    "check_report_outputs",
    "did_you_mean",
    "emit_findings",
    "emit_report",
    "format_bytes",
    "format_count",
    "format_table",
    "plural",
    "printable",
    "progress",
    "run_commands",
    "write_text",
]
