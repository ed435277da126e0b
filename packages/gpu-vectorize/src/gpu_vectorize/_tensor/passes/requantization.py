"""Folding the scale of a `Quantize` into the scale of the integer sum before it.

    quantize(sum * a + bias, scale)  =  round(fma(sum, a / scale, bias / scale))

The new factors are hoisted, so an element costs one instruction where it cost a division and two
more. It is how integer engines define a quantised layer.
"""

from __future__ import annotations

from gpu_vectorize._functions import op
from gpu_vectorize._ir import Value, f32, i32
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.accesses import operand_views
from gpu_vectorize._tensor.ir.graph import TensorGraph, Translate, rewrite
from gpu_vectorize._tensor.ir.nodes import Map, Node, Quantize
from gpu_vectorize._tensor.ir.sizes import same
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library.layers import quantization


def fold_requantization(graph: TensorGraph) -> TensorGraph:
    def rule(node: Node, translate: Translate) -> Tensor | None:
        if not isinstance(node, Quantize):
            return None
        x, zero, scale = map(translate, node.operands)
        found = _scaled_sum(x) if scale.type == f32 else None
        if not found:
            return None
        total, *factors = found
        factor, bias = (ops.map(_quotient, ops.distinct(y), ops.distinct(scale)) for y in factors)
        return ops.map(_requantized, total, factor, bias, zero, *node.limits, strides=node.strides)

    return rewrite(graph, rule)


def _quotient(a: Value, b: Value) -> Value:
    return a / b


def _requantized(total: Value, factor: Value, bias: Value, zero: Value, *limits: int) -> Value:
    return quantization.saturated(op("fma", total.cast(f32), factor, bias), zero, *limits)


def _scaled_sum(x: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """An int32 tensor, a factor and a bias that give `x`. Those two must be far smaller."""
    bias = ops.scalar(0, f32)
    if (terms := _operands(x, "add")) and _is_broadcast(terms[1]):
        x, bias = terms
    factors = _operands(x, "mul")
    if factors and _is_broadcast(factors[1]) and (total := _operands(factors[0], "cast")):
        return (total[0], factors[1], bias) if total[0].type == i32 else None
    return None


def _operands(x: Tensor, opcode: str) -> list[Tensor]:
    """Those of a map in float32 that is just this op."""
    node = x.node
    if isinstance(node, Map) and node.type == f32:
        steps = [(each.opcode, each.operands) for each in node.kernel.ops]
        if steps == [(opcode, tuple(node.kernel.arguments))]:
            return views if isinstance(views := operand_views(x), list) else []
    return []


def _is_broadcast(x: Tensor) -> bool:
    return sum(not same(stride, 0) for stride in x.strides) <= 1
