"""Choosing the regions of a graph, and saying why each other op is left to torch."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import fx

import fx_analysis as fa
from irloom._torch.aten import op_name
from irloom._torch.regions.examples import example, tensors_in
from irloom._torch.regions.siblings import join_siblings
from irloom._torch.regions.support import Support, SupportCheck, does_work, is_library_call, writes


class Unfused(NamedTuple):
    """An op that torch runs: its node's name, its own name, and the reason."""

    node: str
    op: str
    reason: str


def select(
    graph: fx.Graph, *, is_training: bool = False
) -> tuple[list[list[fx.Node]], list[Unfused]]:
    """The regions that are worth fusing, and the other nodes that do any work."""
    check, supports = SupportCheck(), dict[fx.Node, Support]()
    for node in graph.nodes:
        if node.target is operator.getitem:
            whole = supports.get(node.all_input_nodes[0], Support("an item"))
            supports[node] = Support(whole.refusal, does_work=False)
        elif node.op.startswith("call_"):
            supports[node] = check.support(node)
    regions = []
    levels = _levels(graph) if is_training else {}
    connected = fa.partition(
        graph,
        lambda node: not supports[node].refusal,
        key=lambda node: (_device(node), levels.get(node)),
    )
    is_update = not is_training and _is_one_update(supports)
    for region in [[*supports]] if is_update else join_siblings(graph, connected, levels):
        working = [supports[node] for node in region if supports[node].does_work]
        if len(working) > 1 or any(support.gains_alone for support in working):
            regions.append(region)
        else:
            supports.update(dict.fromkeys(region, Support("alone, it is as fast in torch")))
    unfused = [
        Unfused(node.name, op_name(node.target), support.refusal)
        for node, support in supports.items()
        if support.refusal and does_work(node)
    ]
    return regions, unfused


def _is_one_update(supports: Mapping[fx.Node, Support]) -> bool:
    """Whether kernels take all of a graph that writes in place, as an optimiser's step does.

    Its parts for different weights are not connected, but one call is cheaper than many.
    """
    is_whole = not any(support.refusal for support in supports.values())
    return is_whole and any(map(writes, supports)) and len(set(map(_device, supports))) == 1


def _levels(graph: fx.Graph) -> dict[fx.Node, int]:
    """A region holds its inputs until it ends. To free them early, a layer's matmul begins a level.

    A `bmm` does not, since the copies that give it its batch are better made by its own region.
    """
    begins = (
        is_library_call(x) and x.target is not torch.ops.aten.bmm.default for x in graph.nodes
    )
    counts = accumulate(begins)
    return dict(zip(graph.nodes, map(int, counts), strict=True))


def _device(node: fx.Node) -> torch.device | None:
    return next((x.device for x in tensors_in(example(node))), None)
