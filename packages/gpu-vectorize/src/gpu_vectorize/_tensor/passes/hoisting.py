"""Taking all work on frozen weights out of a program, so that it is done once.

That is above all the packing of a matmul's weights, but also a transposed filter or a batch norm's
scale. Each result becomes a new input, which the runtime prepares and shares between plans.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.graph import TensorGraph, Translate, rewrite
from gpu_vectorize._tensor.ir.interpreter import MOST_ELEMENTS
from gpu_vectorize._tensor.ir.nodes import (
    Address,
    Constant,
    Input,
    Iota,
    Loop,
    Node,
    Scalar,
    Scatter,
    TargetOp,
    TiledOp,
    Varying,
)
from gpu_vectorize._tensor.ir.sizes import is_static
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.passes.merging import operation

# A result may be this much larger than its weights. Beyond that, it is computed in each call.
_SPARE_BYTES = 1 << 16


class Prepared(NamedTuple):
    """The new input `stand_in` has the elements of `graph`'s result.

    Graphs of equal `key` compute the same from the same inputs, taken in their order.
    """

    stand_in: Node
    graph: TensorGraph
    sources: Sequence[Node]
    key: Hashable


def hoist_frozen_work(graph: TensorGraph) -> tuple[TensorGraph, list[Prepared]]:
    frozen = FrozenNodes()
    needed, roots = set(graph.outputs()), dict[Node, Prepared]()
    written = {node.operands[0].node for node in graph.nodes() if isinstance(node, Scatter)}
    factors = {x.node for node in graph.nodes() if isinstance(node, TiledOp) for x in node.operands}
    for node in reversed(graph.nodes()):
        if node not in needed:
            continue
        weights = frozen.weights(node)
        if (
            weights
            and node not in written
            and (node in factors or _is_worth_keeping(node, weights))
        ):
            roots[node] = _prepared(node)
        else:
            needed.update(x.node for x in node.operands)

    def rule(node: Node, translate: Translate) -> Tensor | None:
        return roots[node].stand_in.whole if node in roots else None

    return rewrite(graph, rule) if roots else graph, list(roots.values())[::-1]


class FrozenNodes:
    """Finds the nodes that are the same in every call."""

    def __init__(self) -> None:
        self._weights: dict[Node, frozenset[Node] | None] = {}

    def is_frozen(self, node: Node) -> bool:
        return bool(self.weights(node))

    def weights(self, node: Node) -> frozenset[Node] | None:
        """The frozen inputs that a node follows from, or None if it depends on anything else."""
        known, pending = self._weights, [node]
        while pending:
            if missing := [x.node for x in pending[-1].operands if x.node not in known]:
                pending += missing
            elif (each := pending.pop()) not in known:
                parts = [known[x.node] for x in each.operands]
                if isinstance(each, Input):
                    parts.append(frozenset([each]) if each.is_frozen else None)
                is_fixed = None not in parts and _is_static(each)
                is_fixed = is_fixed and not isinstance(each, Varying | Loop)
                known[each] = frozenset().union(*parts) if is_fixed else None  # type: ignore[arg-type]
        return known[node]


def _is_static(node: Node) -> bool:
    sizes = [size for x in node.operands for size in (*x.shape, *x.strides, x.offset)]
    value = [node.value] if isinstance(node, Scalar) else []
    return is_static(*node.shape, *node.strides, *sizes, *value)  # type: ignore[arg-type]


def _is_worth_keeping(node: Node, weights: frozenset[Node]) -> bool:
    if isinstance(node, Address | Iota | Scalar):
        return False
    room = _SPARE_BYTES + sum(x.size * x.type.itemsize for x in weights)
    return isinstance(node, TargetOp) or node.size * node.type.itemsize <= room


def fingerprint(x: Tensor) -> Hashable:
    """Equal for tensors that compute the same from the same constants, while those live."""
    key, sources = _structure(x.node)
    arrays = (source.memory for source in sources if isinstance(source, Constant))
    contents = tuple(y.tobytes() if y.size <= MOST_ELEMENTS else y.ctypes.data for y in arrays)
    return key, contents, x.shape, x.strides, x.offset


def _prepared(root: Node) -> Prepared:
    key, sources = _structure(root)
    stand_in = ops.placeholder(root.type, root.shape, root.strides).node
    return Prepared(stand_in, TensorGraph([root.whole]), sources, key)


def _structure(root: Node) -> tuple[Hashable, list[Node]]:
    """A key and the inputs. It lists nodes from the root, since plans make them in any order."""
    numbers: dict[Node, int] = {root: 0}
    visited, key = [root], list[Hashable]()
    for node in visited:
        for x in node.operands:
            if x.node not in numbers:
                numbers[x.node] = len(visited)
                visited.append(x.node)
        views = [(numbers[x.node], x.shape, x.strides, x.offset) for x in node.operands]
        key.append((operation(node), *views))
    return tuple(key), [node for node in visited if isinstance(node, Input)]
