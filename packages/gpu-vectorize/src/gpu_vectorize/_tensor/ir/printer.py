"""Tensor programs as text."""

from __future__ import annotations

from typing import Any

from gpu_vectorize._ir import Kernel
from gpu_vectorize._tensor.ir.graph import TensorGraph
from gpu_vectorize._tensor.ir.nodes import Node
from gpu_vectorize._tensor.ir.strides import row_major
from gpu_vectorize._tensor.ir.tensor import Tensor

_MOST_SHOWN_OPS = 3


def format_graph(graph: TensorGraph) -> str:
    """One node a line. A view is `[shape by strides from offset]`."""
    names = {node: f"%{n}" for n, node in enumerate([*graph.inputs(), *graph.nodes()])}

    def use(x: Tensor) -> str:
        if x.is_whole or not x.node.shape:
            return names[x.node]
        start = "" if repr(x.offset) == "0" else f" from {x.offset}"
        return f"{names[x.node]}[{_listed(x.shape)} by {_listed(x.strides)}{start}]"

    lines = [
        f"{name}: {_declaration(node)} = {_head(node)} {', '.join(map(use, node.operands))}"
        for node, name in names.items()
    ]
    lines.append(f"return {', '.join(map(use, graph.results))}")
    return "\n".join(map(str.rstrip, lines))


def _declaration(node: Node) -> str:
    is_plain = Tensor(node, node.shape, row_major(node.shape)).is_whole
    return f"{node.type}[{_listed(node.shape)}{'' if is_plain else f' by {_listed(node.strides)}'}]"


def _head(node: Node) -> str:
    shown = {name: x for name, x in node.attributes.items() if repr(x) not in ("()", "False")}
    attributes = ", ".join(_attribute(name, x) for name, x in shown.items())
    return type(node).__name__.lower() + (f"<{attributes}>" if attributes else "")


def _attribute(name: str, value: Any) -> str:
    if isinstance(value, Kernel):
        opcodes = [op.opcode for op in value.ops if op.opcode != "const"]
        return " ".join(opcodes) if 0 < len(opcodes) <= _MOST_SHOWN_OPS else value.name
    return name if value is True else f"{name}={value}"


def _listed(sizes: Any) -> str:
    return ", ".join(map(repr, sizes))
