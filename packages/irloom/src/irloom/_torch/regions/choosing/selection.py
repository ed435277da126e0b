"""Choosing the regions of a graph, and saying why each other op is left to torch."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import fx

import fx_analysis as fa
from irloom._torch.aten import op_name
from irloom._torch.regions.choosing.siblings import join_siblings
from irloom._torch.regions.choosing.stretches import stretches
from irloom._torch.regions.choosing.support import Support, SupportCheck, does_work, writes
from irloom._torch.regions.examples import example, tensors_in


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
    taken = [node for node, support in supports.items() if not support.refusal]
    if is_training:
        candidates = stretches(graph, set(taken), _device)
    elif _is_one_update(supports):
        candidates = [taken]
    else:
        connected = fa.partition(graph, set(taken).__contains__, key=_device)
        candidates = join_siblings(graph, connected)
    regions = []
    for region in candidates:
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


def _device(node: fx.Node) -> torch.device | None:
    return next((x.device for x in tensors_in(example(node))), None)
