"""Common subexpression elimination: work that each layer repeats, as on a mask, is done once."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from gpu_vectorize._tensor.ir.graph import TensorGraph, Translate, rewrite, translated
from gpu_vectorize._tensor.ir.nodes import Node, Scatter
from gpu_vectorize._tensor.ir.tensor import Tensor


def merge_repeats(graph: TensorGraph) -> TensorGraph:
    known: dict[Hashable, Node] = {}
    # A scatter overwrites its first operand, which must stay its own.
    written = {node.operands[0].node for node in graph.nodes() if isinstance(node, Scatter)}

    def rule(node: Node, translate: Translate) -> Tensor | None:
        if node in written:
            return None
        new = translated(node, translate)
        return known.setdefault((operation(new), new.operands), new).whole

    return rewrite(graph, rule)


def operation(node: Node) -> tuple[object, ...]:
    """Equal for nodes that compute the same from the same operands. As bytes, -0.0 is not 0.0."""
    attributes = node.attributes.values()
    exact = (x.tobytes() if isinstance(x, np.generic) else x for x in attributes)
    return type(node), node.type, node.shape, node.strides, *exact
