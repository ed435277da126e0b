"""Recognising attention that is written as a matmul, maps, a softmax and another matmul.

Whatever the maps do to the scores becomes the score modifier, in the same order and so with the
same rounding. The steps may be views of each other that regroup the batch, as torch's `bmm` needs.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from gpu_vectorize._ir import Kernel, Value, f32, inline
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.graph import TensorGraph, Translate, rewrite
from gpu_vectorize._tensor.ir.nodes import (
    Address,
    Map,
    MaskedRows,
    MatMul,
    Node,
    Scalar,
    Softmax,
    is_copy,
)
from gpu_vectorize._tensor.ir.sizes import Shape, same, same_sizes
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library.layers.attention import ScoreModifier, attend

_MOST_MAPS = 6  # between the first matmul and the softmax


@dataclass(frozen=True)
class _Inlined:
    """A map's kernel, as a function of the operand at `position` and then of the others."""

    kernel: Kernel
    position: int

    def __call__(self, score: Value, *others: Value) -> Value:
        arguments = *others[: self.position], score, *others[self.position :]
        return inline(score.builder, self.kernel, arguments)[0]


def fuse_attention(graph: TensorGraph) -> TensorGraph:
    readers = graph.count_readers()

    def rule(node: Node, translate: Translate) -> Tensor | None:
        if not (isinstance(node, MatMul) and (weights := _weights(node.operands[0], readers))):
            return None
        softmax, masked_rows = weights
        if not (found := _scores(softmax.operands[0], _MOST_MAPS)):
            return None
        product, steps = found

        def regrouped(x: Tensor) -> Tensor:
            return ops.reshape(translate(x), (*softmax.shape[:-2], *x.shape[-2:]))

        modifiers = [
            ScoreModifier(
                _Inlined(step.kernel, position),
                [regrouped(x) for n, x in enumerate(step.operands) if n != position],
            )
            for step, position in steps
        ]
        query, keys, value = map(regrouped, (*product.operands, node.operands[1]))
        result = attend(query, keys.transpose(-1, -2), value, modifiers, masked_rows)
        return ops.reshape(result, node.shape)

    return rewrite(graph, rule)


def _matrices(x: Tensor) -> Node | None:
    """The node, if a view shows the same matrices in the same order."""
    node = x.node
    if x.ndim < 2 or not same_sizes(x.shape[-2:], node.shape[-2:]) or not same(x.size, node.size):
        return None
    view = node.whole.view(x.shape)
    return node if view and same(x.offset, 0) and _same_strides(x, view.strides) else None


def _same_strides(x: Tensor, strides: Shape) -> bool:
    triples = zip(x.shape, x.strides, strides, strict=True)
    return all(same(own, other) or size == 1 for size, own, other in triples)


def _weights(x: Tensor, readers: Counter[Node]) -> tuple[Softmax, MaskedRows] | None:
    """The softmax of rows that only `x` shows, perhaps copied or with its NaNs set to zero."""
    node, cleared = _matrices(x), False
    while isinstance(node, Map) and readers[node] == 1:
        if is_copy(node):
            node = _matrices(node.operands[0])
        elif not cleared and _clears_nans(node):
            node, cleared = _matrices(node.operands[2]), True
        else:
            return None
    if not isinstance(node, Softmax) or node.type != f32 or readers[node] != 1 + cleared:
        return None
    if node.axes != (len(node.shape) - 1,):
        return None
    return node, "all" if cleared else node.masked_rows


def _clears_nans(node: Map) -> bool:
    """Whether a node is `where(isnan(w), 0, w)`."""
    if [op.opcode for op in node.kernel.ops] != ["select"] or len(node.operands) != 3:
        return False
    if node.kernel.ops[0].operands != tuple(node.kernel.arguments):
        return False
    condition, zero, weights = node.operands
    test = condition.node
    return (
        isinstance(zero.node, Scalar)
        and zero.node.value == 0
        and isinstance(test, Map)
        and condition.is_whole
        and [(op.opcode, len(set(op.operands))) for op in test.kernel.ops] == [("ne", 1)]
        and len(test.operands) == 1
        and test.operands[0].node is _matrices(test.operands[0]) is weights.node
    )


def _scores(x: Tensor, budget: int) -> tuple[Node, list[tuple[Map, int]]] | None:
    """The matmul behind some logits, and each map since, with the operand that has the scores."""
    node = _matrices(x)
    if isinstance(node, MatMul):
        return node, []
    if not (budget and isinstance(node, Map)) or node.type != f32 or node.kernel.effect:
        return None
    if any(isinstance(each.node, Address) for each in node.operands):
        return None
    for position, operand in enumerate(node.operands):
        if found := _scores(operand, budget - 1):
            return found[0], [*found[1], (node, position)]
    return None
