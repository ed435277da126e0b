"""A report in a screen or two of plain text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from graph_protocol._report.labels import count_findings, format_finding, scope_kind, tensor_type
from graph_protocol._support.text import (
    format_bytes,
    format_count,
    format_table,
    plural,
    printable,
    shorten,
)

if TYPE_CHECKING:
    from graph_protocol._report.rows import NodeRow, Report, TensorRow

_MAX_ROWS = 8
_MAX_SCOPES = 16
_MAX_FINDINGS = 20
_NAME_WIDTH = 44


def render_summary(report: Report) -> str:
    size = plural(len(report.nodes), "node")
    sections = (
        f"{printable(report.title)} ({report.format.upper()}, {size})",
        _totals(report),
        _tensors("Input", report.inputs),
        _tensors("Output", report.outputs),
        _scopes(report),
        _decisions(report),
        _costliest_nodes(report),
        _tensors("Alive at the peak", sorted(report.peak_tensors, key=lambda t: -(t.nbytes or 0))),
        _findings(report),
    )
    return "\n\n".join(filter(None, sections))


def _totals(report: Report) -> str:
    remarks = dict(report.unknown)
    if report.peak_node is not None:
        remarks.setdefault("peak_bytes", f"at {_name(report.nodes[report.peak_node].name)}")
    rows = [
        ("MACs", format_count(report.macs), remarks.get("macs", "")),
        ("Parameters", format_bytes(report.parameter_bytes), remarks.get("parameter_bytes", "")),
        ("Peak memory", format_bytes(report.peak_bytes), remarks.get("peak_bytes", "")),
    ]
    if report.regions:
        known = [row.saved_bytes for row in report.regions if row.saved_bytes is not None]
        bound = "" if len(known) == len(report.regions) else "at least "
        saving = f"would save {bound}{format_bytes(sum(known))} of memory traffic" if known else ""
        rows.append(("Fusible regions", f"{len(report.regions):,}", saving))
    return format_table(rows, align="<>")


def _tensors(heading: str, tensors: Sequence[TensorRow]) -> str:
    rows = [(_name(t.name), tensor_type(t), format_bytes(t.nbytes)) for t in tensors[:_MAX_ROWS]]
    return _table((heading, "Type", "Size"), "<<>", rows, len(tensors))


def _scopes(report: Report) -> str:
    """The scopes as a tree, cut down to the costliest."""
    scopes = report.scopes
    if len(scopes) < 2:
        return ""
    depths: list[int] = []
    for scope in scopes:
        depths.append(0 if scope.parent is None else depths[scope.parent] + 1)
    # Whole levels where they fit, so that twelve equal layers do not lose out to the first's parts.
    ranked = sorted(range(len(scopes)), key=lambda i: (depths[i], -(scopes[i].macs or 0)))
    paths: dict[int | None, tuple[int, ...]] = {None: ()}
    for index in ranked[:_MAX_SCOPES]:
        paths[index] = (*paths[scopes[index].parent], index)
    rows = []
    for index in sorted(ranked[:_MAX_SCOPES], key=paths.__getitem__):
        scope = scopes[index]
        sizes = format_bytes(scope.parameter_bytes), format_bytes(scope.peak_bytes)
        name = "  " * depths[index] + _name(scope.name)
        rows.append((name, scope_kind(scope), format_count(scope.macs), *sizes))
    return _table(("Scope", "Kind", "MACs", "Parameters", "Peak"), "<<>>>", rows, len(scopes))


def _running(report: Report) -> dict[int, NodeRow]:
    """The nodes by position, without those in a branch that is not taken."""
    idle: set[int | None] = set()
    for index, scope in enumerate(report.scopes):
        if scope.taken is False or scope.iterations == 0 or scope.parent in idle:
            idle.add(index)
    return {index: node for index, node in enumerate(report.nodes) if node.scope not in idle}


def _decisions(report: Report) -> str:
    """What each branch and trip count follows from."""
    owners = {scope.owner for scope in report.scopes}
    rows = [(_name(n.name), n.note) for i, n in _running(report).items() if i in owners and n.note]
    return _table(("Control flow", "Note"), "<<", rows[:_MAX_ROWS], len(rows))


def _costliest_nodes(report: Report) -> str:
    costs = Counter({index: node.macs for index, node in _running(report).items() if node.macs})
    rows = [
        (_name(report.nodes[index].name), _name(report.nodes[index].op), format_count(macs))
        for index, macs in costs.most_common(_MAX_ROWS)
    ]
    return _table(("Costliest nodes", "Operator", "MACs"), "<<>", rows, len(costs))


def _findings(report: Report) -> str:
    errors_first = sorted(report.findings, key=lambda finding: finding.severity != "error")
    lines = [format_finding(finding) for finding in errors_first[:_MAX_FINDINGS]]
    return "\n".join([*lines, *_rest(len(errors_first) - len(lines)), count_findings(errors_first)])


def _table(header: Sequence[str], align: str, rows: Sequence[Sequence[str]], total: int) -> str:
    if not rows:
        return ""
    return "\n".join([format_table(rows, header=header, align=align), *_rest(total - len(rows))])


def _rest(count: int) -> list[str]:
    return [f"... and {count:,} more"] if count else []


def _name(name: str) -> str:
    return shorten(printable(name), _NAME_WIDTH)
