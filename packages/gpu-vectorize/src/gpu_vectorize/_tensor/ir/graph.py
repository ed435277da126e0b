"""A tensor program as a `graph_protocol.Graph`, and as text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

from gpu_vectorize._tensor.ir.nodes import Concat, Input, Map, Node, Origin, Reduction, Scalar
from gpu_vectorize._tensor.ir.tensor import Tensor


class TensorGraph:
    """All that `outputs` need. A node is also the value that it defines."""

    def __init__(self, outputs: Iterable[Node]) -> None:
        self._outputs = list(outputs)
        seen, pending = set(self._outputs), list(self._outputs)
        while pending:
            for operand in pending.pop().operands:
                if operand.node not in seen:
                    seen.add(operand.node)
                    pending.append(operand.node)
        ordered = sorted(seen, key=attrgetter("serial"))
        self._inputs: list[Node] = [node for node in ordered if isinstance(node, Input)]
        self._nodes = [node for node in ordered if not isinstance(node, Input)]

    def nodes(self) -> Sequence[Node]:
        return self._nodes

    def inputs(self) -> Sequence[Node]:
        return self._inputs

    def outputs(self) -> Sequence[Node]:
        return self._outputs

    def reads(self, node: Node, /) -> Sequence[Node]:
        return [operand.node for operand in node.operands]

    def defines(self, node: Node, /) -> Sequence[Node]:
        return [node]

    def subgraphs(self, node: Node, /) -> Sequence[TensorGraph]:
        return []

    def after(self, node: Node, /) -> Sequence[Node]:
        return []

    def __str__(self) -> str:
        names = {node: f"%{n}" for n, node in enumerate([*self._inputs, *self._nodes])}

        def use(x: Tensor) -> str:
            view = "" if x.is_whole else f"[{x.shape} by {x.strides} from {x.offset}]"
            return names[x.node] + view

        lines = [
            f"{name}: {node.type}{list(node.shape)} = {_head(node)} "
            + ", ".join(map(use, node.operands))
            for node, name in names.items()
        ]
        lines.append(f"return {', '.join(names[node] for node in self._outputs)}")
        return "\n".join(map(str.rstrip, lines))


def _head(node: Node) -> str:
    kind = type(node).__name__.lower()
    match node:
        case Map(kernel=kernel):
            return f"{kind} {kernel.name}"
        case Reduction(combiner=combiner, axes=axes):
            return f"{kind} {combiner} along {list(axes)}"
        case Concat(axis=number) | Scalar(value=number):
            return f"{kind} {number}"
    return kind


def claim(origin: Origin, results: Iterable[Tensor]) -> Iterator[Node]:
    """Give `origin` to the nodes behind `results` that have none yet, and yield each."""
    pending = list(results)
    while pending:
        node = pending.pop().node
        if node.origin is None and not isinstance(node, Input):
            node.origin = origin
            pending += node.operands
            yield node
