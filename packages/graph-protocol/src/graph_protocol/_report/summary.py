"""A report in a screen or two of plain text."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from graph_protocol._report.labels import (
    count_findings,
    format_finding,
    given_text,
    scope_kind,
    tensor_type,
)
from graph_protocol._report.names import abbreviate
from graph_protocol._support.text import (
    format_bytes,
    format_count,
    format_seconds,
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
_MAX_OPERATORS = 3
_NAME_WIDTH = 44
_FORMULA_WIDTH = 400
_SYMBOLIC = "symbolic"
# A loss counts if it is over these parts of all the kernels' time, and of the reference's own.
_LEAST_LOSS, _NOISE = 0.002, 0.1


def render_summary(report: Report) -> str:
    size = plural(len(report.nodes), "node")
    sections = (
        f"{printable(report.title)} ({report.format.upper()}, {size})",
        _totals(report),
        _given(report.given),
        _tensors("Input", report.inputs),
        _tensors("Output", report.outputs),
        _scopes(report),
        _decisions(report),
        _costliest_nodes(report),
        _slowest_kernels(report),
        _losses(report),
        _fallbacks(report),
        _tensors("Alive at the peak", sorted(report.peak_tensors, key=lambda t: -(t.nbytes or 0))),
        _findings(report),
    )
    return "\n\n".join(filter(None, sections))


def _totals(report: Report) -> str:
    remarks = dict(report.unknown)
    if report.peak_node is not None:
        name = shorten(printable(report.nodes[report.peak_node].name), 3 * _NAME_WIDTH)
        remarks.setdefault("peak_bytes", f"at {name}")
    remarks |= {key: f"= {shorten(text, _FORMULA_WIDTH)}" for key, text in report.formulas.items()}
    figures = (
        ("MACs", "macs", format_count(report.macs)),
        ("Parameters", "parameter_bytes", format_bytes(report.parameter_bytes)),
        ("Peak memory", "peak_bytes", format_bytes(report.peak_bytes)),
    )
    rows = [
        (name, _SYMBOLIC if key in report.formulas else figure, remarks.get(key, ""))
        for name, key, figure in figures
    ]
    return format_table([*rows, *_compiler_totals(report)], align="<>")


def _compiler_totals(report: Report) -> Iterator[tuple[str, str, str]]:
    known = [row.saved_bytes for row in report.regions if row.saved_bytes is not None]
    compilation, count = report.compilation, f"{len(report.regions):,}"
    bound = "at least " if compilation or len(known) < len(report.regions) else ""
    traffic = f"{bound}{format_bytes(sum(known))} of memory traffic"
    if compilation is None:
        if report.regions:
            yield "Fusible regions", count, f"would save {traffic}" if known else ""
        return
    if compilation.unknown and not report.regions:
        yield "Compiled regions", "unknown", compilation.unknown
        return
    size = plural(sum(len(region.nodes) for region in report.regions), "node")
    remark = f"with {size}" + (f", saving {traffic}" if any(known) else "")
    yield "Compiled regions", count, remark if report.regions else ""
    kernels = sum(kernel.runner == "irloom" for kernel in compilation.kernels)
    if compilation.unknown:
        yield "Kernels", f"{kernels:,} or more" if kernels else "unknown", compilation.unknown
    else:
        yield "Kernels", f"{kernels:,}", ""
    if compilation.seconds is not None:
        parts = format_seconds(sum(kernel.seconds or 0 for kernel in compilation.kernels))
        yield "Time", format_seconds(compilation.seconds), f"for a call; {parts} a step at a time"
    if compilation.seconds and (theirs := compilation.reference_seconds):
        ratio = f"{theirs / compilation.seconds:.2f}x irloom's time"
        yield _reference(report), format_seconds(theirs), f"for a call; {ratio}"


def _reference(report: Report) -> str:
    """The heading for the reference's times, if there are any."""
    name = (report.compilation and report.compilation.reference) or ""
    return name[:1].upper() + name[1:]


def _given(given: Sequence[TensorRow]) -> str:
    return _table(
        ("Given", "As"), "<<", _named([(t.name, given_text(t)) for t in given]), len(given)
    )


def _tensors(heading: str, tensors: Sequence[TensorRow]) -> str:
    rows = [(t.name, tensor_type(t), format_bytes(t.nbytes)) for t in tensors[:_MAX_ROWS]]
    return _table((heading, "Type", "Size"), "<<>", _named(rows), len(tensors))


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
    shown = sorted(ranked[:_MAX_SCOPES], key=paths.__getitem__)
    rows = []
    for index, short in zip(shown, _short(scopes[i].name for i in shown), strict=True):
        scope = scopes[index]
        macs = shorten(scope.formulas.get("macs", format_count(scope.macs)), 2 * _NAME_WIDTH)
        peak = _SYMBOLIC if "peak_bytes" in scope.formulas else format_bytes(scope.peak_bytes)
        sizes = format_bytes(scope.parameter_bytes), peak
        name = "  " * depths[index] + short
        time = [] if scopes[0].seconds is None else [_time(scope.seconds)]
        time += [_time(scope.reference_seconds)] if _reference(report) else []
        rows.append((name, scope_kind(scope), macs, *sizes, *time))
    every = "Scope", "Kind", "MACs", "Parameters", "Peak", "Time", _reference(report)
    header = every[: len(rows[0])]
    return _table(header, "<<>>>>>"[: len(header)], rows, len(scopes))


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
    rows = [(n.name, n.note) for i, n in _running(report).items() if i in owners and n.note]
    return _table(("Control flow", "Note"), "<<", _named(rows[:_MAX_ROWS]), len(rows))


def _costliest_nodes(report: Report) -> str:
    costs = Counter({index: node.macs for index, node in _running(report).items() if node.macs})
    rows = [
        (report.nodes[index].name, _short([report.nodes[index].op])[0], format_count(macs))
        for index, macs in costs.most_common(_MAX_ROWS)
    ]
    return _table(("Costliest nodes", "Operator", "MACs"), "<<>", _named(rows), len(costs))


def _slowest_kernels(report: Report) -> str:
    kernels = report.compilation.kernels if report.compilation else ()
    timed = sorted((k for k in kernels if k.seconds), key=lambda kernel: -(kernel.seconds or 0))
    whole = sum(kernel.seconds or 0 for kernel in timed)
    rows = []
    for kernel in timed[:_MAX_SCOPES]:
        place = "" if kernel.main_node is None else _place(report, report.nodes[kernel.main_node])
        name = shorten(kernel.name, _NAME_WIDTH // 2 + 6)
        name += "" if kernel.runner == "irloom" else f" ({kernel.runner})"
        name += f" x {kernel.launches:,}" if (kernel.launches or 0) > 1 else ""
        seconds = kernel.seconds or 0
        costs = format_count(kernel.macs), format_bytes(kernel.nbytes)
        times = format_seconds(seconds), f"{seconds / whole:.1%}"
        theirs = [_time(kernel.reference_seconds)] if _reference(report) else []
        rows.append((place, name, *costs, *times, *theirs))
    header = ["Slowest, at node", "Kernel", "MACs", "Bytes", "Time", "Share"]
    header += filter(None, [_reference(report)])
    return _table(header, "<<".ljust(len(header), ">"), _named(rows), len(timed))


def _losses(report: Report) -> str:
    """The nodes whose kernels, with their packing, take longer than the reference does."""
    if not (report.compilation and report.compilation.reference):
        return ""
    ours: defaultdict[int, float] = defaultdict(float)
    theirs: defaultdict[int, float] = defaultdict(float)
    for kernel in report.compilation.kernels:
        if kernel.runner == "irloom" and kernel.main_node is not None:
            ours[kernel.main_node] += kernel.seconds or 0
            if kernel.reference_seconds is not None:
                theirs[kernel.main_node] += kernel.reference_seconds
    least = _LEAST_LOSS * sum(ours.values())
    lost = {node: ours[node] - seconds for node, seconds in theirs.items()}
    slower = [node for node in lost if lost[node] > max(least, _NOISE * theirs[node])]
    slower.sort(key=lambda node: -lost[node])
    rows = [
        (_place(report, report.nodes[n]), *map(_time, (ours[n], theirs[n], lost[n])))
        for n in slower[:_MAX_ROWS]
    ]
    header = "Slower in irloom, at node", "Time", _reference(report), "Lost"
    return _table(header, "<>>>", _named(rows), len(slower))


def _place(report: Report, node: NodeRow) -> str:
    """A node's name, after its module's unless it says that already."""
    scope = report.scopes[node.scope]
    is_plain = scope.kind == "module" and scope.name not in node.name
    return f"{scope.name}/{node.name}" if is_plain else node.name


def _fallbacks(report: Report) -> str:
    by_reason: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for node in _running(report).values():
        if node.fallback:
            by_reason[node.fallback][node.op] += 1
    rows = []
    for reason, ops in by_reason.items():
        names = [shorten(op, _NAME_WIDTH) for op, _ in ops.most_common(_MAX_OPERATORS)]
        listed = ", ".join([*names, "..."] if len(ops) > len(names) else names)
        rows.append((listed, f"{ops.total():,}", reason))
    return _table(("Not compiled", "Nodes", "Reason"), "<><", rows[:_MAX_ROWS], len(rows))


def _findings(report: Report) -> str:
    errors_first = sorted(report.findings, key=lambda finding: finding.severity != "error")
    lines = [format_finding(finding) for finding in errors_first[:_MAX_FINDINGS]]
    return "\n".join([*lines, *_rest(len(errors_first) - len(lines)), count_findings(errors_first)])


def _table(header: Sequence[str], align: str, rows: Sequence[Sequence[str]], total: int) -> str:
    if not rows:
        return ""
    return "\n".join([format_table(rows, header=header, align=align), *_rest(total - len(rows))])


def _time(seconds: float | None) -> str:
    return format_seconds(seconds) if seconds else "-"


def _rest(count: int) -> list[str]:
    return [f"... and {count:,} more"] if count else []


def _named(rows: Sequence[Sequence[str]]) -> list[Sequence[str]]:
    """`rows` with the names in their first column shortened."""
    return [(name, *row[1:]) for name, row in zip(_short(r[0] for r in rows), rows, strict=True)]


def _short(names: Iterable[str]) -> list[str]:
    return abbreviate(map(printable, names), _NAME_WIDTH)
