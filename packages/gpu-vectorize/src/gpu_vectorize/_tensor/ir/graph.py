"""A tensor program as a graph, and the rewriting that every pass is built on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import TypeAlias

from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.nodes import (
    Final,
    Input,
    Iota,
    Node,
    Origin,
    Scalar,
    Stacked,
    Varying,
)
from gpu_vectorize._tensor.ir.sizes import same
from gpu_vectorize._tensor.ir.tensor import Tensor


class TensorGraph:
    """All that `results` need, in program order. It is a `graph_protocol.Graph`.

    A node is also the value that it defines. `order` is that of creation, unless it is given.
    """

    def __init__(self, results: Iterable[Tensor], order: Iterable[Node] | None = None) -> None:
        self.results = tuple(results)
        needed = _ancestors(self.results, ())
        ordered = _by_creation(needed) if order is None else [x for x in order if x in needed]
        self._inputs: list[Node] = [node for node in ordered if isinstance(node, Input)]
        self._nodes = [node for node in ordered if not isinstance(node, Input)]

    def nodes(self) -> Sequence[Node]:
        return self._nodes

    def inputs(self) -> Sequence[Node]:
        return self._inputs

    def outputs(self) -> Sequence[Node]:
        return [x.node for x in self.results]

    def reads(self, node: Node, /) -> Sequence[Node]:
        return [operand.node for operand in node.operands]

    def defines(self, node: Node, /) -> Sequence[Node]:
        return [node]

    def subgraphs(self, node: Node, /) -> Sequence[TensorGraph]:
        return []

    def after(self, node: Node, /) -> Sequence[Node]:
        return []

    def nodes_in_loops(self) -> set[Node]:
        """Those that follow from a loop's states or slices, up to its results."""
        found: set[Node] = set()
        for node in self._nodes:
            follows = found and any(x.node in found for x in node.operands)
            if isinstance(node, Varying) or (follows and not isinstance(node, Final | Stacked)):
                found.add(node)
        return found

    def count_readers(self) -> Counter[Node]:
        """How many nodes read each node. Being a result counts as one more."""
        reads = (read for node in self._nodes for read in {x.node for x in node.operands})
        return Counter([*reads, *set(self.outputs())])


def _ancestors(tensors: Iterable[Tensor], known: Collection[Node]) -> set[Node]:
    found: set[Node] = set()
    pending = list(tensors)
    while pending:
        if (node := pending.pop().node) not in found and node not in known:
            found.add(node)
            pending += node.operands
    return found


def _by_creation(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=attrgetter("serial"))


# From a tensor of the old graph to the same view in the new one.
Translate: TypeAlias = Callable[[Tensor], Tensor]
# Given a node of the old graph, give its elements as a new tensor of its shape, or None to keep it.
Rule: TypeAlias = Callable[[Node, Translate], Tensor | None]


def rewrite(graph: TensorGraph, rule: Rule) -> TensorGraph:
    """A graph in which `rule` has had its turn at each node. What is no longer needed is gone."""
    successors: dict[Node, Node] = {}
    order = dict.fromkeys(graph.inputs())

    def translate(x: Tensor) -> Tensor:
        new = successors.get(x.node)
        return x if new is None else Tensor(new, x.shape, x.strides, x.offset)

    for node in graph.nodes():
        if (result := rule(node, translate)) is not None:
            new = _in_place_of(node, result)
            added = _by_creation(_ancestors([new.whole], order))
            for each in added:
                each.origin = each.origin or node.origin
            order.update(dict.fromkeys(added))
        else:
            new = translated(node, translate)
            order[new] = None
        if new is not node:
            successors[node] = new
    return TensorGraph(map(translate, graph.results), order)


def translated(node: Node, translate: Translate) -> Node:
    """The same operation on the new graph's operands."""
    operands = tuple(map(translate, node.operands))
    is_unchanged = all(new is old for new, old in zip(operands, node.operands, strict=True))
    return node if is_unchanged else node.with_operands(operands)


def _in_place_of(node: Node, result: Tensor) -> Node:
    """A node with the elements of `result`, at the positions where views of `node` look."""
    is_laid_out = Tensor(node, result.shape, result.strides, result.offset).is_whole
    fits = is_laid_out and same(result.node.size, node.size)
    if fits and (type(result.node) is type(node) or not isinstance(result.node, Iota)):
        return result.node
    if isinstance(result.node, Scalar) and same(node.size, 1):
        return result.node
    return ops.copy(result, node.strides).node


def claim(origin: Origin, results: Iterable[Tensor]) -> Iterator[Node]:
    """Give `origin` to the nodes behind `results` that have none yet, and yield each."""
    pending = list(results)
    while pending:
        node = pending.pop().node
        if node.origin is None and not isinstance(node, Input):
            node.origin = origin
            pending += node.operands
            yield node
