"""Joining regions that only share an input, so that one kernel reads it for all of them."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import fx

import fx_analysis as fa
import graph_protocol as gp
from irloom._torch.regions.examples import example, hint

# A larger region is bound by arithmetic, and would gain nothing.
_MOST_NODES = 24
_MOST_SIBLINGS = 6


class _Fork(NamedTuple):
    """A stand-in for an input. Regions that read it are connected through it."""

    value: fx.Node


def join_siblings(graph: fx.Graph, regions: list[list[fx.Node]]) -> list[list[fx.Node]]:
    """Partition again, over a graph in which each region is one node and each shared input too."""
    members = {region[0]: region for region in regions}
    step = {node: region[0] for region in regions for node in region}
    readers: defaultdict[fx.Node, dict[fx.Node, None]] = defaultdict(dict)
    for node, region in step.items():
        for read in node.all_input_nodes:
            if read not in step and len(members[region]) <= _MOST_NODES and _streams(node, read):
                readers[read][region] = None
    shared = {value: found for value, found in readers.items() if len(found) > 1}
    if not shared:
        return regions

    adapter = fa.FxGraph(graph)
    needs: dict[fx.Node | _Fork, list[fx.Node | _Fork]] = {_Fork(value): [] for value in shared}
    devices = {fork: example(value).device for fork, value in zip(needs, shared, strict=True)}
    for node in adapter.nodes():
        own = step.get(node, node)
        earlier = (
            step.get(other, other) for other in (*node.all_input_nodes, *adapter.after(node))
        )
        needs.setdefault(own, []).extend(other for other in earlier if other is not own)
    for value, siblings in shared.items():
        for region in siblings:
            needs[region].append(_Fork(value))
            devices[region] = example(value).device
    groups = gp.partition(
        gp.DependencyGraph(needs), devices.__contains__, key=devices.get, max_size=_MOST_SIBLINGS
    )
    joined = [
        [node for item in group if isinstance(item, fx.Node) for node in members.pop(item)]
        for group in groups
    ]
    return [*filter(None, joined), *members.values()]


def _streams(node: fx.Node, read: fx.Node) -> bool:
    """Whether a node reads an input in full, rather than broadcasting something small."""
    result, operand = example(node), example(read)
    if not (isinstance(result, torch.Tensor) and isinstance(operand, torch.Tensor)):
        return False
    made, taken = hint(result.numel()), hint(operand.numel())
    return made is not None and taken is not None and taken >= made
