"""Turning `MatMul`, `Conv` and `Attention` into what the CPU launches."""

from __future__ import annotations

from gpu_vectorize._targets.cpu.lowering.attention import lower_attention
from gpu_vectorize._targets.cpu.lowering.convolution import lower_convolution, lower_filter_gradient
from gpu_vectorize._targets.cpu.lowering.factors import Context
from gpu_vectorize._targets.cpu.lowering.grouped import lower_grouped
from gpu_vectorize._targets.cpu.lowering.matmul import lower_matmul
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._tensor.ir.graph import TensorGraph, Translate, rewrite
from gpu_vectorize._tensor.ir.nodes import (
    Attention,
    Conv,
    FilterGradient,
    GroupedMatMul,
    MatMul,
    Node,
)
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.passes.hoisting import FrozenNodes


def lower(graph: TensorGraph, processor: Processor, *, speculate: bool) -> TensorGraph:
    context = Context(processor, FrozenNodes().is_frozen, speculate)
    looped = graph.nodes_in_loops()

    def rule(node: Node, translate: Translate) -> Tensor | None:
        if not isinstance(node, MatMul | GroupedMatMul | Conv | FilterGradient | Attention):
            return None
        first, second, *others = map(translate, node.operands)
        if isinstance(node, MatMul):
            if node in looped and node.operands[1].node not in looped:
                return lower_matmul(first, second, _with_invariant(context, second.node))
            return lower_matmul(first, second, context)
        if isinstance(node, GroupedMatMul):
            return lower_grouped(first, second, others[0])
        if isinstance(node, Conv):
            return lower_convolution(first, second, node.windows, node.groups, context)
        if isinstance(node, FilterGradient):
            return lower_filter_gradient(first, second, node.windows, node.groups, context)
        return lower_attention(node, [first, second, *others], context)

    return rewrite(graph, rule)


def _with_invariant(context: Context, invariant: Node) -> Context:
    """To a loop, what it does not change is as good as frozen: it is packed once, beforehand."""
    return context._replace(is_frozen=lambda node: node is invariant or context.is_frozen(node))
