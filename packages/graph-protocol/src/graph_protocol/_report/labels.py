"""Short descriptions of rows and findings, for a terminal and for Graphviz."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from graph_protocol._support.findings import Finding
from graph_protocol._support.text import plural, printable, shorten

if TYPE_CHECKING:
    from graph_protocol._report.rows import ScopeRow, TensorRow

_TAKEN = {True: "taken", False: "not taken", None: "undecided"}
_MAX_ITEMS = 1024
_GIVEN_WIDTH = 80


def tensor_type(tensor: TensorRow) -> str:
    """Such as `float32[batch, 128]`, with `?` for what is not known."""
    dtype = tensor.dtype or "?"
    if tensor.shape is None:
        return dtype
    return f"{dtype}[{', '.join('?' if size is None else str(size) for size in tensor.shape)}]"


def given_text(given: TensorRow) -> str:
    """Such as `float32[1, 576]`, `int64[] = 16000`, or for a named dimension `= 8`."""
    value = given.contents and f"= {shorten(given.contents, _GIVEN_WIDTH)}"
    words = [given.dtype and tensor_type(given), value]
    return " ".join(filter(None, words))


def list_text(items: Any, show: Callable[[Any], str] = str) -> str:
    """A sequence or flat array such as `[1, 2]`. A long one ends as in `7, ... (3,000 in all)]`."""
    rest = [f"... ({len(items):,} in all)"] if len(items) > _MAX_ITEMS else []
    return f"[{', '.join([*map(show, items[:_MAX_ITEMS]), *rest])}]"


def scope_kind(scope: ScopeRow) -> str:
    """Such as `module`, `branch, taken` or `loop, 8 iterations`."""
    if scope.kind == "branch":
        return f"branch, {_TAKEN[scope.taken]}"
    if scope.iterations is not None and scope.kind == "loop":
        return f"loop, {plural(scope.iterations, 'iteration')}"
    if "iterations" in scope.formulas:
        return f"loop, {scope.formulas['iterations']} iterations"
    return scope.kind


def format_finding(finding: Finding) -> str:
    """`str(finding)`, safe for a terminal. Only its first line starts at the margin."""
    first, *rest = printable(str(finding), keep="\n").split("\n")
    return "\n".join([first, *(line if line.startswith("  ") else f"  {line}" for line in rest)])


def count_findings(findings: Iterable[Finding]) -> str:
    """`1 error, 2 warnings` or `no findings`."""
    severities = [finding.severity for finding in findings]
    counts = [plural(severities.count(kind), kind) for kind in sorted(set(severities))]
    return ", ".join(counts) or "no findings"
