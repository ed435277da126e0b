"""Finding the arguments whose memory a region may take for its results."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from irloom._torch.aten import is_composite, rule_for
from irloom._torch.regions.choosing.support import is_library_call, may_alias_first
from irloom._torch.regions.examples import example, is_number


def dead_arguments(graph: fx.Graph, regions: Mapping[Any, fx.Graph]) -> dict[fx.Node, list[int]]:
    """For each call of a region, the arguments that no one can read afterwards.

    Only memory that a library call or a region allocated counts, and only while every op that has
    seen it is known to keep no hold on it. `regions` maps a call's target to the region's graph.
    """
    owner: dict[fx.Node, fx.Node] = {}  # the node that allocated a value's memory
    last_reader: dict[fx.Node, fx.Node] = {}
    escaped: set[fx.Node] = set()
    unknown: set[fx.Node] = set()  # regions whose results may alias anything that they touch
    calls = [node for node in graph.nodes if node.op == "call_module" and node.target in regions]
    is_region = set(calls).__contains__
    for node in graph.nodes:
        reads = [owner[read] for read in node.all_input_nodes if read in owner]
        last_reader.update(dict.fromkeys(reads, node))
        first: Any = node.args[0] if node.args else None
        if node.target is operator.getitem and is_region(first):
            origin = _origin(regions[first.target], first, node.args[1])
            if origin is None:
                escaped.update(owner[read] for read in first.all_input_nodes if read in owner)
                escaped.update(owner[other] for other in first.users if other in owner)
                unknown.add(first)
            elif first not in unknown and (origin.graph is not graph or origin in owner):
                owner[node] = owner.get(origin, origin)
        elif is_library_call(node):
            if isinstance(example(node), torch.Tensor):
                owner[node] = node
        elif node.op == "call_function" and may_alias_first(node):
            if first in owner:
                owner[node] = owner[first]
        elif not (is_region(node) or (node.op != "output" and is_number(example(node)))):
            escaped.update(reads)

    def is_dead(argument: fx.Node, call: fx.Node) -> bool:
        memory = owner.get(argument)
        return (
            memory is not None
            and memory not in escaped
            and last_reader[memory] is call
            and [owner.get(other) for other in call.all_input_nodes].count(memory) == 1
            and _same_size(example(argument), example(memory))
        )

    return {
        call: [i for i, argument in enumerate(call.all_input_nodes) if is_dead(argument, call)]
        for call in calls
    }


def _origin(region: fx.Graph, call: fx.Node, index: Any) -> fx.Node | None:
    """The region's node that allocates one of its results, or the argument that it may alias.

    It is None for an op that eager runs as other ops, since that may return any of its arguments.
    """
    results: Any = region.output_node().args[0]
    node: Any = results[index]
    while node.op == "call_function" and may_alias_first(node):
        node = node.args[0]
    if node.op == "placeholder":
        return call.all_input_nodes[region.find_nodes(op="placeholder").index(node)]
    op = node.args[0].target if node.target is operator.getitem else node.target
    if rule_for(op) is None and is_composite(op):
        return None
    return node  # type: ignore[no-any-return]


def _same_size(first: Any, second: Any) -> bool:
    are_tensors = isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)
    return are_tensors and statically_known_true(first.numel() == second.numel())
