"""Constant folding, for tensors too small to be worth a kernel. `hoisting` takes the rest."""

from __future__ import annotations

from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.graph import TensorGraph, Translate, rewrite
from gpu_vectorize._tensor.ir.interpreter import Interpreter
from gpu_vectorize._tensor.ir.nodes import (
    Address,
    Constant,
    Dequantize,
    Iota,
    Node,
    Scalar,
    Scatter,
    Sliced,
)
from gpu_vectorize._tensor.ir.tensor import Tensor


def fold_constants(graph: TensorGraph) -> TensorGraph:
    """Fills and ranges stay as they are, since a kernel computes those for less than a load.

    So does a `Dequantize`, whose integers a target may want.
    """
    interpreter = Interpreter()
    nodes = graph.nodes()
    written = {node.operands[0].node for node in nodes if isinstance(node, Scatter)}
    indexed = {node.operands[0].node for node in nodes if isinstance(node, Address | Sliced)}
    # For each node that depends on a constant array, whether all those are frozen.
    frozen: dict[Node, bool] = {x: x.is_frozen for x in graph.inputs() if isinstance(x, Constant)}

    def rule(node: Node, translate: Translate) -> Tensor | None:
        sources = [frozen[x.node] for x in node.operands if x.node in frozen]
        if sources:
            frozen[node] = all(sources)
        if (
            isinstance(node, Iota | Scalar | Address | Dequantize)
            or node in written
            or not node.operands
        ):
            return None
        is_number = all(size == 1 for size in node.shape) and node not in indexed
        if not (sources or is_number) or (array := interpreter.evaluate(node.whole)) is None:
            return None
        if is_number and not node.type.is_narrow_float:
            return ops.scalar(array.item(), node.type).expand(node.shape)
        if array.dtype == object:
            return None
        return ops.constant(array, node.type, is_frozen=all(sources))

    return rewrite(graph, rule)
