"""Writing each `Softmax` that no pattern has taken as maps and reductions."""

from __future__ import annotations

import math

from gpu_vectorize._functions.primitives import exp
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.graph import TensorGraph, Translate, rewrite
from gpu_vectorize._tensor.ir.nodes import MaskedRows, Node, Softmax
from gpu_vectorize._tensor.ir.sizes import Ints
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library.arrays import statistics


def decompose(graph: TensorGraph) -> TensorGraph:
    def rule(node: Node, translate: Translate) -> Tensor | None:
        if not isinstance(node, Softmax):
            return None
        return decomposed_softmax(translate(node.operands[0]), node.axes, node.masked_rows)

    return rewrite(graph, rule)


def decomposed_softmax(x: Tensor, axes: Ints, masked_rows: MaskedRows) -> Tensor:
    peak = statistics.reduce("maximum", x, axes)
    if masked_rows == "empty":
        weight = ops.map(lambda a, p: exp(a - p.eq(-math.inf).select(0, p)), x, peak)
        scale = ops.map(lambda s: s.eq(0).select(0, 1 / s), statistics.reduce("add", weight, axes))
    else:
        weight = ops.map(lambda a, p: exp(a - p), x, peak)
        scale = ops.map(lambda s: 1 / s, statistics.reduce("add", weight, axes))
    result = ops.multiply(weight, scale)
    return ops.map(lambda w: w.ne(w).select(0, w), result) if masked_rows == "all" else result
