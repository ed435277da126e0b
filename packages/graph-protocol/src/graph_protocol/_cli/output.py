"""How commands hand over reports and findings."""

from __future__ import annotations

import argparse
import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from graph_protocol._report.labels import count_findings, format_finding
from graph_protocol._report.schema import findings_to_json
from graph_protocol._support import meter
from graph_protocol._support.files import check_outputs, write_text
from graph_protocol._support.findings import Finding

if TYPE_CHECKING:
    from graph_protocol._report.rows import Report

# A command also reports to a log, which someone may be following.
progress = functools.partial(meter.progress, to_files=True)


def add_report_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `check_report_outputs` and `emit_report` read."""
    group = parser.add_argument_group("output")
    group.add_argument("--json", action="store_true", help="print JSON instead of the summary")
    group.add_argument("--dot", type=Path, metavar="FILE", help="write the graph for Graphviz")
    group.add_argument("--html", type=Path, metavar="FILE", help="write an offline report page")
    group.add_argument("--force", action="store_true", help="replace files that exist")


def check_report_outputs(
    arguments: argparse.Namespace, inputs: Iterable[str | os.PathLike[str]]
) -> None:
    """`check_outputs` for `--dot` and `--html`. Call it before the analysis."""
    check_outputs([arguments.dot, arguments.html], inputs, force=arguments.force)


def emit_report(report: Report, arguments: argparse.Namespace) -> int:
    """Write the files asked for and print the report. The exit status is 1 if it holds an error."""
    # Checked again, as a file may have appeared during the analysis.
    check_report_outputs(arguments, inputs=())
    for path, render in ((arguments.dot, report.to_dot), (arguments.html, report.to_html)):
        if path is not None:
            write_text(path, render())
    print(report.to_json() if arguments.json else report)
    return _exit_status(report.findings)


def emit_findings(
    findings: Iterable[Finding], as_json: bool = False, *, strict: bool = False
) -> int:
    """Print findings and their count. The exit status is 1 for an error, or if `strict` for any."""
    found = list(findings)
    if as_json:
        print(findings_to_json(found))
    else:
        print(*map(format_finding, found), count_findings(found), sep="\n")
    return 1 if strict and found else _exit_status(found)


def _exit_status(findings: Iterable[Finding]) -> int:
    return int(any(finding.severity == "error" for finding in findings))
