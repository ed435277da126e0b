"""A report's graph in Graphviz's language. Ids are row numbers, so names appear only in labels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from graph_protocol._report.labels import scope_kind, tensor_type
from graph_protocol._support.text import format_count, format_seconds, printable, shorten

if TYPE_CHECKING:
    from graph_protocol._report.rows import NodeRow, Report, TensorRow

_LABEL_WIDTH = 80
_MAX_WEIGHTS = 6
_DEFAULTS = (
    'graph [fontname="Helvetica", fontsize=11, labelloc=t, labeljust=l, style=rounded];',
    'node [fontname="Helvetica", fontsize=10, shape=box, style="rounded,filled", fillcolor=white];',
    'edge [fontname="Helvetica", fontsize=9, color="#64748b"];',
)
_EDGE_STYLES = {
    "data": "",
    "capture": ' [style=dashed, color="#9333ea", fontcolor="#9333ea", label={value}]',
    "order": " [style=dotted]",
}
# Graphviz reads `\n` and `\N` in a label as commands, and `&lt;` as an entity.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def render_dot(report: Report) -> str:
    body = [
        *_DEFAULTS,
        f"label={_quote(report.title)};",
        *_clusters(report),
        *_edges(report),
        *_terminals(report),
    ]
    return "digraph report {\n" + "".join(f"  {line}\n" for line in body) + "}\n"


def _clusters(report: Report) -> Iterator[str]:
    """The nodes, inside one cluster for each scope below the main graph."""
    kind = "compiled" if report.compilation else "fusible"
    regions = {n: f"{kind} region {i}" for i, row in enumerate(report.regions) for n in row.nodes}
    # What a scope holds: finished lines, and the numbers of the scopes inside it.
    contents: defaultdict[int, list[str | int]] = defaultdict(list)
    weights = {weight.id: weight for weight in report.weights if weight.id is not None}
    for index, node in enumerate(report.nodes):
        read = [weights[tensor.id] for tensor in node.inputs if tensor.id in weights]
        attributes = _node_attributes(node, read, regions.get(index))
        contents[node.scope].append(f"n{index} [{attributes}];")
    for index, scope in enumerate(report.scopes):
        if scope.parent is not None:
            contents[scope.parent].append(index)

    pending = contents[0][::-1]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield item
            continue
        scope = report.scopes[item]
        label = _quote(f"{scope.name} ({scope_kind(scope)})")
        color = "#94a3b8" if scope.kind == "module" else "#9333ea"
        yield f'subgraph cluster_{item} {{ label={label}; color="{color}";'
        pending += ["}", *contents[item][::-1]]


def _node_attributes(node: NodeRow, weights: list[TensorRow], region: str | None) -> str:
    lines = [node.op, node.name, *map(tensor_type, node.outputs[:3])]
    lines += [f"{weight.name}: {tensor_type(weight)}" for weight in weights[:_MAX_WEIGHTS]]
    fill = ""
    if node.macs or "macs" in node.formulas:
        lines.append(f"{node.formulas.get('macs', format_count(node.macs))} MACs")
        fill = ', fillcolor="#dbeafe"'
    if region is not None:
        lines.append(region)
        fill = fill or ', fillcolor="#d1fae5"'
    if node.seconds:
        lines.append(format_seconds(node.seconds))
    return f"label={_quote(*lines)}{fill}"


def _edges(report: Report) -> Iterator[str]:
    for edge in report.edges:
        style = _EDGE_STYLES[edge.kind].format(value=_quote(edge.value or ""))
        yield f"n{edge.source} -> n{edge.target}{style};"
    # A nested graph hangs from the node that runs it, by its last node.
    last_nodes = {node.scope: index for index, node in enumerate(report.nodes)}
    for index, scope in enumerate(report.scopes):
        if scope.owner is not None and index in last_nodes:
            yield f'n{last_nodes[index]} -> n{scope.owner} [color="#9333ea", arrowhead=odiamond];'


def _terminals(report: Report) -> Iterator[str]:
    """The main graph's inputs and outputs, and their edges."""
    inputs = {t.id: f"i{index}" for index, t in enumerate(report.inputs) if t.id is not None}
    sources = {t.id: f"n{index}" for index, node in enumerate(report.nodes) for t in node.outputs}
    sources.update(inputs.items())
    for prefix, tensors in (("i", report.inputs), ("o", report.outputs)):
        for index, tensor in enumerate(tensors):
            if tensor.id is None:
                continue
            label = _quote(tensor.name, tensor_type(tensor))
            yield f'{prefix}{index} [label={label}, shape=oval, fillcolor="#fef3c7"];'
            if prefix == "o" and tensor.id in sources:
                yield f"{sources[tensor.id]} -> o{index};"
    for index, node in enumerate(report.nodes):
        read = dict.fromkeys(inputs[tensor.id] for tensor in node.inputs if tensor.id in inputs)
        yield from (f"{source} -> n{index};" for source in read)


def _quote(*lines: str) -> str:
    escaped = (shorten(printable(line), _LABEL_WIDTH).translate(_ESCAPES) for line in lines)
    return '"' + "\\n".join(escaped) + '"'
