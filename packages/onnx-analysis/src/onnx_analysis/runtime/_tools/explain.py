"""Where a model's nodes run, as text."""

from __future__ import annotations

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from graph_protocol._support import plural, printable
from onnx_analysis.runtime._fallback.executor import Partition
from onnx_analysis.runtime._model.records import Node

_WIDTH = 100


def explain(partitions: Sequence[Partition], fallback_nodes: Mapping[Node, str]) -> str:
    groups = [
        [node for node in partition.nodes if node.op_type != "Constant"] for partition in partitions
    ]
    compiled = sum(node not in fallback_nodes for nodes in groups for node in nodes)
    ours, theirs = plural(compiled, "node"), plural(len(fallback_nodes), "node")
    lines = [f"Compiled: {ours}. In ONNX Runtime: {theirs}."]
    for number, (partition, nodes) in enumerate(zip(partitions, groups, strict=True), 1):
        if nodes and nodes[0] in fallback_nodes:
            lines += [
                f"Stage {number}, in ONNX Runtime:",
                *by_reason({x: fallback_nodes[x] for x in nodes}),
            ]
        elif nodes:
            lines += [f"Stage {number}, compiled:", _indented(_tally(nodes))]
            names = dict.fromkeys(kernel.code.name for kernel in partition.run.kernels)
            lines.append(_indented(f"kernels so far: {', '.join(names) or 'none'}"))
    return "\n".join(lines)


def by_reason(reasons: Mapping[Node, str]) -> list[str]:
    groups: defaultdict[str, list[Node]] = defaultdict(list)
    for node, reason in reasons.items():
        groups[reason].append(node)
    return [_indented(f"{_tally(nodes)}: {reason}") for reason, nodes in groups.items()]


def _tally(nodes: Iterable[Node]) -> str:
    counts = Counter(node.operator for node in nodes).most_common()
    return ", ".join(
        f"{n}\N{NO-BREAK SPACE}x\N{NO-BREAK SPACE}{op}" if n > 1 else op for op, n in counts
    )


def _indented(text: str) -> str:
    text = printable(text, keep="\N{NO-BREAK SPACE}")
    filled = textwrap.fill(text, _WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8)
    return filled.replace("\N{NO-BREAK SPACE}", " ")
