"""Taking the packing of frozen weights out of a plan, so that it is done once."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from gpu_vectorize._tensor.ir.graph import TensorGraph
from gpu_vectorize._tensor.ir.nodes import Input, Iota, Node, Pack
from gpu_vectorize._tensor.library.contraction import is_constant


class Frozen(NamedTuple):
    """The panels of one input. Equal `key`s give equal panels of it, in any plan."""

    source: Node
    key: Hashable
    pack: Node
    stand_in: Node


def take_frozen(outputs: Sequence[Node]) -> list[Frozen]:
    """Put a new input in the place of each packing of a constant."""
    frozen: dict[Node, Frozen] = {}
    for node in TensorGraph(outputs).nodes():
        if isinstance(node, Pack) and node not in outputs and is_constant(node.operands[0].node):
            key: list[Hashable] = []
            source: Node = node
            while not isinstance(source, Input):
                key.append((source.shape, source.strides, getattr(source, "kernel", None)))
                key += ((x.shape, x.strides, x.offset) for x in source.operands)
                source = next(x.node for x in source.operands if not isinstance(x.node, Iota))
            frozen[node] = Frozen(
                source, tuple(key), node, Input(node.type, node.shape, node.strides, ())
            )
        elif any(x.node in frozen for x in node.operands):
            node.operands = tuple(
                dataclasses.replace(x, node=frozen[x.node].stand_in) if x.node in frozen else x
                for x in node.operands
            )
    return list(frozen.values())
