"""The regions of a training graph: stretches of it, each of about one layer.

A region holds its inputs until it ends, so longer ones would free the saved activations later than
eager does. Shorter ones would cost more calls. A model's layers then also share their plans.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable

import torch
from torch import fx

import fx_analysis as fa
from irloom._torch.regions.choosing.support import base_of, is_library_call


def stretches(
    graph: fx.Graph, supported: Collection[fx.Node], key: Callable[[fx.Node], Hashable]
) -> list[list[fx.Node]]:
    """Only nodes of equal `key` share one. Any other node can run before it or after it."""
    adapter, found = fa.FxGraph(graph), list[list[fx.Node]]()
    region_of: dict[fx.Node, list[fx.Node]] = {}
    current: defaultdict[Hashable, list[fx.Node]] = defaultdict(list)
    members: set[fx.Node] = set()
    waiting: set[fx.Node] = set()  # torch's nodes that must run after the current stretch
    layer: set[fx.Node] = set()  # the activations that its first matmul reads
    for node in graph.nodes:
        earlier = {*node.all_input_nodes, *adapter.after(node)}
        if node.target is operator.getitem and node in supported:
            region_of[node.all_input_nodes[0]].append(node)
            if node.all_input_nodes[0] in members:
                members.add(node)
            continue
        begins_layer = _is_layer(node) and layer.isdisjoint(_activations(node))
        if begins_layer or (node in supported and not waiting.isdisjoint(earlier)):
            found += current.values()
            current, members, waiting = defaultdict(list), set(), set()
            layer = _activations(node) if begins_layer else set()
        if node in supported:
            region_of[node] = current[key(node)]
            region_of[node].append(node)
            members.add(node)
        elif not (members.isdisjoint(earlier) and waiting.isdisjoint(earlier)):
            waiting.add(node)
    return [*found, *current.values()]


def _is_layer(node: fx.Node) -> bool:
    """A `bmm` is not, since the copies that give it its batch are better made by its own region."""
    return is_library_call(node) and node.target is not torch.ops.aten.bmm.default


def _activations(node: fx.Node) -> set[fx.Node]:
    """What the graph computes of a node's operands. Both gradients of a layer share one."""
    return {x for x in map(base_of, node.all_input_nodes) if x.op != "placeholder"}
