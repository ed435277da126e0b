"""Where regions must end, to save planning time or memory. Most graphs have no such place."""

from __future__ import annotations

import torch
from torch import fx

from irloom._torch.aten import op_name
from irloom._torch.regions.examples import example, tensors_in
from irloom._torch.regions.support import is_library_call


def find_stages(graph: fx.Graph, *, frees_early: bool) -> dict[fx.Node, int]:
    """The stage of each node. No region spans two.

    A region holds all its inputs until it ends, so with `frees_early` each product begins a stage.

    A graph with dynamic sizes is planned again for each new size. There, each attention ends a
    stage, so that a model's layers become equal regions and share one plan.
    """
    if not (frees_early or any(map(_symbols, graph.nodes))):
        return {}
    stages, number = {}, 0
    for node in graph.nodes:
        number += frees_early and is_library_call(node)
        stages[node] = number
        number += _is_attention(node)
    return stages


def cache_dependents(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that depend on the length of a key-value cache.

    That length is new for each token, and a plan would cost more than these few ops. It is known
    by being a size of an attention's keys, and of no other product.
    """
    calls = [node for node in graph.nodes if is_library_call(node)]
    products = [node for node in calls if not _is_attention(node)]
    of_keys = set().union(*(_symbols(x.all_input_nodes[:2][-1]) for x in calls if _is_attention(x)))
    of_products = set().union(*map(_symbols, products))
    if not products or of_keys <= of_products:
        return set()
    grown = {node for node in graph.nodes if _symbols(node) - of_products}
    return grown.union(*(node.users for node in grown))


def _is_attention(node: fx.Node) -> bool:
    return "scaled_dot_product" in op_name(node.target)


def _symbols(node: fx.Node) -> set[object]:
    sizes: list[object] = [size for x in tensors_in(example(node)) for size in x.shape]
    sizes.append(example(node))
    return {
        s for size in sizes if isinstance(size, torch.SymInt) for s in size.node.expr.free_symbols
    }
