"""Deciding which nodes are stored, and building a nest for each.

Nodes are taken from the last to the first, so every use of a node is known when its turn comes. A
map that the cost model favours is inlined into the nests that use it. Any other node gets a nest of
its own, and its users load it. Either way its operands become the uses of earlier nodes.

For `softmax(x * 2)`, that gives these nests, which `fusion` then joins into one:

    peak = max(x * 2)    e = exp(x * 2 - peak)    total = sum(e)    out = e / total
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate

from gpu_vectorize._tensor.ir.accesses import Cut, Split, operands_of
from gpu_vectorize._tensor.ir.nodes import (
    Address,
    Append,
    Concat,
    Element,
    Iota,
    Map,
    Node,
    Reduction,
    Scalar,
    TiledOp,
)
from gpu_vectorize._tensor.ir.strides import memory_order
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.schedule.costs import CostModel, is_worth_splitting
from gpu_vectorize._tensor.schedule.nests import Nest

# Compile time grows faster than a kernel's length, and a longer one saves next to no traffic.
MOST_ELEMENTS = 128
# Concatenations cut a nest into pieces, and each is a launch.
_MOST_PIECES = 16


@dataclass(eq=False)
class _Draft:
    """A nest that is still growing. `pieces` are all the drafts that store the same node."""

    nest: Nest
    pieces: list[_Draft]

    def uses(self, node: Node) -> list[Element]:
        return list(dict.fromkeys(x for x in self.nest.loads() if x.node is node))


def build_nests(order: Sequence[Node], outputs: Collection[Node]) -> dict[Node, list[Nest]]:
    """The nodes that are stored, in order, with the nests that do it.

    A node that has a launch of its own, such as a scatter, has none.
    """
    inliner, costs = _Inliner(), CostModel(order)
    needed = set(outputs)  # in memory
    stored: dict[Node, list[_Draft]] = {}
    for node in reversed(order):
        if isinstance(node, Map):
            needed.update(node.operands[n].node for n in node.stored)
        if isinstance(node, Map | Concat):
            if node in needed or not inliner.inline_everywhere(node, costs):
                stored[node] = inliner.own_nests(node)
        elif isinstance(node, Reduction):
            stored[node] = inliner.reduction_nest(node)
        elif isinstance(node, TiledOp):
            needed.update(x.node for x in node.operands)
            stored[node] = [_tiled_nest(node)]
        elif not isinstance(node, Iota | Scalar):
            needed.update(x.node for x in node.operands)
            if not isinstance(node, Address):
                stored[node] = []
    return {node: [draft.nest.coalesced() for draft in stored[node]] for node in reversed(stored)}


class _Inliner:
    def __init__(self) -> None:
        self._users: defaultdict[Node, dict[_Draft, None]] = defaultdict(dict)

    def inline_everywhere(self, node: Node, costs: CostModel) -> bool:
        """Inline a node into its users if that pays. False says that some user still loads it."""
        users = list(self._users.pop(node, ()))
        uses = [(draft.nest.loops, element) for draft in users for element in draft.uses(node)]
        has_room = not node.operands or all(len(d.nest.body) < MOST_ELEMENTS for d in users)
        if not (has_room and costs.is_worth_inlining(node, uses)):
            return False
        while users:
            draft = users[-1]
            elements = draft.uses(node)
            if not elements:
                users.pop()
                continue
            count = len(draft.pieces)
            if not self._compute(draft, elements[0], may_cut=count < _MOST_PIECES):
                return False
            users += draft.pieces[count:]
        return True

    def own_nests(self, node: Node) -> list[_Draft]:
        """The drafts that store a map or a concatenation. There is a loop for each axis."""
        axes = memory_order(node.shape, node.strides)
        parts: list[tuple[Tensor, Sequence[Tensor]]] = [(node.whole, node.operands)]
        if isinstance(node, Concat):
            starts = accumulate((x.shape[node.axis] for x in node.operands), initial=0)
            parts = [
                (Tensor(node, x.shape, node.strides, start * node.strides[node.axis]), [x])
                for start, x in zip(starts, node.operands, strict=False)
            ]
        if isinstance(node, Append):
            del parts[0]
        pieces: list[_Draft] = []
        for view, operands in parts:
            stored = _element(view, axes)
            pieces.append(_Draft(Nest(tuple(view.shape[a] for a in axes), [stored]), pieces))
            self._define(pieces[-1], stored, [_element(x, axes) for x in operands])
        return pieces

    def reduction_nest(self, node: Reduction) -> list[_Draft]:
        shape = node.operands[0].shape
        axes = memory_order(shape, *(x.strides for x in node.operands))
        result, operands = _element(node.whole, axes), [_element(x, axes) for x in node.operands]
        loops, row = tuple(shape[axis] for axis in axes), axes.index(*node.axes)
        draft = _Draft(Nest(loops, [result], row), [])
        draft.pieces.append(draft)
        self._define(draft, result, operands)
        return draft.pieces

    def _compute(self, draft: _Draft, element: Element, *, may_cut: bool) -> bool:
        """Compute an element, or change the loops so that it can be. False if neither works."""
        nest = draft.nest
        match operands_of(element, nest.loops):
            case list(operands):
                self._define(draft, element, operands)
            case Split(loop, factor) if loop != nest.row and is_worth_splitting(
                element, nest, loop, factor
            ):
                draft.nest = nest.split(loop, factor)
            case Cut(loop, position) if loop != nest.row and may_cut:
                draft.nest = nest.part(loop, 0, position)
                rest = _Draft(nest.part(loop, position, nest.loops[loop]), draft.pieces)
                draft.pieces.append(rest)
                for load in rest.nest.loads():
                    self._users[load.node][rest] = None
            case _:
                return False
        return True

    def _define(self, draft: _Draft, element: Element, operands: Sequence[Element]) -> None:
        draft.nest.body[element] = tuple(operands)
        for operand in operands:
            self._users[operand.node][draft] = None


def _tiled_nest(node: TiledOp) -> _Draft:
    axes = [axis for axis, size in enumerate(node.shape) if size > 1]
    result = _element(node.whole, axes)
    return _Draft(Nest(tuple(node.shape[a] for a in axes), [result], None, {result: ()}, node), [])


def _element(x: Tensor, axes: Sequence[int]) -> Element:
    return Element(x.node, x.offset, tuple(x.strides[a] if x.shape[a] > 1 else 0 for a in axes))
