"""Cutting a graph into stages, which no region spans. Most graphs are one stage."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import fx

from irloom._torch.aten import op_name
from irloom._torch.regions.examples import example, tensors_in
from irloom._torch.regions.support import is_library_call


def find_stages(graph: fx.Graph, *, frees_early: bool) -> dict[fx.Node, Hashable]:
    """A key for each node.

    A region holds all its inputs until it ends, so with `frees_early` each product begins a stage.

    A graph with dynamic sizes is planned again for each new size. There, each attention ends a
    stage, so that a model's layers become equal regions and share one plan. What depends on the
    length of a key-value cache is kept apart from the rest, whose plans then serve every token.
    """
    symbols = {node: _symbols(node) for node in graph.nodes}
    if not (frees_early or any(symbols.values())):
        return {}
    products = [node for node in graph.nodes if is_library_call(node) and not _is_attention(node)]
    of_products = set().union(*(symbols[node] for node in products))
    has_attention = any(map(_is_attention, graph.nodes))
    stages: dict[fx.Node, Hashable] = {}
    number = 0
    for node in graph.nodes:
        number += frees_early and is_library_call(node)
        touched = symbols[node].union(*map(symbols.__getitem__, node.all_input_nodes))
        stages[node] = number, has_attention and not touched <= of_products
        number += _is_attention(node)
    return stages


def _is_attention(node: fx.Node) -> bool:
    return "scaled_dot_product" in op_name(node.target)


def _symbols(node: fx.Node) -> set[object]:
    sizes = (size for x in tensors_in(example(node)) for size in x.shape)
    return {
        s for size in sizes if isinstance(size, torch.SymInt) for s in size.node.expr.free_symbols
    }
