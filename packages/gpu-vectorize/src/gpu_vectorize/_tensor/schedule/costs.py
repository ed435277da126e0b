"""The cost model: whether a map is computed again by each reader, or stored once and loaded.

Costs count simple instructions for one element, as `Op.cost` does.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from gpu_vectorize._tensor.ir.nodes import (
    Address,
    Attention,
    Concat,
    Conv,
    Element,
    Iota,
    Map,
    MatMul,
    Node,
    Reduction,
    Scalar,
    Scatter,
    Softmax,
)
from gpu_vectorize._tensor.ir.sizes import Shape, Size, typical
from gpu_vectorize._tensor.schedule.nests import Nest

_LOAD, _STORE = 2, 10
# This much work hides behind the memory traffic of any loop.
_FREE = 6
# A broadcast counts as this many repeats whatever its length, so that all sizes get the same code.
_BROADCAST_REPEATS = 8
# Each use is a copy of the code. The bound also keeps scheduling linear in the graph.
_MOST_USES = 8
_SHORT_LOOP = 32


class CostModel:
    """Knows what computing each node's element costs, with the maps that would come along."""

    def __init__(self, order: Sequence[Node]) -> None:
        readers = Counter(read for node in order for read in {x.node for x in node.operands})
        self._costs: dict[Node, float] = {}
        for node in order:
            if isinstance(node, Map | Concat):
                loaded = {node.operands[n].node for n in getattr(node, "stored", ())}
                others = {x.node for x in node.operands} - loaded
                shares = [_LOAD * len(loaded), *(self._share(x, node, readers[x]) for x in others)]
                own = node.kernel.cost + sum(shares) if isinstance(node, Map) else max(shares)
                self._costs[node] = own

    def _share(self, operand: Node, reader: Node, readers: int) -> float:
        if isinstance(operand, Iota | Scalar):
            return 0
        cost = self._costs.get(operand, _LOAD)
        will_be_stored = cost > _FREE + _STORE and (
            readers > 1 or typical(operand.size) < typical(reader.size)
        )
        return _LOAD if will_be_stored else cost

    def is_worth_inlining(self, node: Node, uses: Iterable[tuple[Shape, Element]]) -> bool:
        """`uses` are the elements of the node that readers want, each with the reader's loops."""
        evaluations = [_evaluations(loops, element.strides) for loops, element in uses]
        if not node.operands:
            return True
        repeats = sum(evaluations) / typical(node.size) - 1
        waste = max(repeats, 0) * max(self._costs[node] - _FREE, 0)
        return len(evaluations) <= _MOST_USES and waste <= _STORE


def is_worth_splitting(element: Element, nest: Nest, loop: int, factor: Size) -> bool:
    """Whether to split a loop for an element. A small node is not worth a short inner loop."""
    is_short = typical(factor) < _SHORT_LOOP and math.prod(nest.loops[loop + 1 :]) == 1
    return not (is_short and typical(element.node.size) * _BROADCAST_REPEATS <= typical(nest.size))


def arithmetic_of(nodes: Sequence[Node]) -> float:
    """The cost of some nodes for one element, apart from moving it. A reduction is costly."""
    maps = (node for node in nodes if isinstance(node, Map))
    indexes = any(isinstance(node, Address | Scatter) for node in nodes)
    if any(isinstance(node, Reduction | Softmax | MatMul | Conv | Attention) for node in nodes):
        return math.inf
    return 0 if indexes else sum(node.kernel.cost for node in maps)


def _evaluations(loops: Shape, strides: Shape) -> int:
    """How often an element is computed. Targets hoist it out of inner loops that it ignores."""
    steps = [(typical(n), typical(step)) for n, step in zip(loops, strides, strict=True) if n > 1]
    while steps and not steps[-1][1]:
        steps.pop()
    distinct = math.prod(size for size, stride in steps if stride)
    return distinct if all(stride for _, stride in steps) else distinct * _BROADCAST_REPEATS
