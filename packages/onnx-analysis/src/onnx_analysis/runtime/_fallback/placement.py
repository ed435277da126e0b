"""Deciding which nodes of the main graph go to ONNX Runtime, and the partitions that this leaves.

A cut costs a call, a change of thread pool, and the layouts that either side would have kept across
it. So besides the nodes that have no kernel, ONNX Runtime gets every region that is too small to
make up for that. In `a -> Unique -> b -> c`, the shapes of `b` and `c` depend on the data, so they
may have next to no work: they go too, and `a` stays only if it is large.

Work is estimated at typical sizes, so that no call changes where later ones run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import graph_protocol as gp
from onnx_analysis.runtime._import.ops import RULES
from onnx_analysis.runtime._model.cache import cached
from onnx_analysis.runtime._model.index import Index, Scope
from onnx_analysis.runtime._model.records import Node, Type
from onnx_analysis.runtime._model.wire import decode

# Work is counted in multiply-accumulates. A core does this many in about a millisecond.
_LEAST_WORK = 50_000_000
_RANDOM = {"Dropout", "Multinomial", *(name for name in RULES if name.startswith("Random"))}
_DETERMINISTIC = {*RULES, "Constant", "DequantizeLinear", "QuantizeLinear"} - _RANDOM


class Estimate(NamedTuple):
    """A node's work, whether that is all of it, and why its types or shapes suit no kernel."""

    work: int
    is_counted: bool
    refusal: str | None


class Placement(NamedTuple):
    """The nodes that ONNX Runtime runs, each with the reason, and the types at the cuts.

    Each of its partitions would start threads of its own. So only that of the `parallel` nodes
    may, and the others have so little work that they run on the calling thread.
    """

    reasons: Mapping[Node, str]
    parallel: Collection[Node] = ()
    types: Mapping[str, Type] = {}


def whole(main: Scope, reason: str, refused: Mapping[Node, str]) -> Placement:
    """Every node in ONNX Runtime."""
    nodes = [node for node in main.nodes() if node.op_type != "Constant"]
    return Placement({**dict.fromkeys(nodes, reason), **refused}, nodes)


def place(index: Index, refused: Mapping[Node, str]) -> Placement:
    """ONNX Runtime gets the `refused` nodes, and those that are not worth a cut."""
    main, reasons = index.main, dict(refused)
    found = cached(f"estimates {index.fingerprint}", lambda: _estimate(index))
    estimates = {node: Estimate(*x) for node, x in zip(main.nodes(), found["nodes"], strict=True)}
    constants = constant_values(main, ())
    for node in main.order:
        if node in reasons or node.op_type == "Constant":
            continue
        if any(x in constants and main.producers.get(x) in reasons for x in main.reads(node)):
            reasons[node] = "ONNX Runtime computes its weights"
        elif reason := estimates[node].refusal:
            reasons[node] = reason
    kept = {node for node in main.nodes() if node not in reasons and node.op_type != "Constant"}
    for region in gp.partition(main, kept.__contains__):
        in_each_call = (node for node in region if not constants.issuperset(main.defines(node)))
        if sum(estimates[node].work for node in in_each_call) < _LEAST_WORK:
            reasons |= dict.fromkeys(region, "too little work to be worth a cut")

    groups = list(partitions(main, reasons))
    heavy = [
        number
        for number, nodes in enumerate(groups)
        if nodes[0] in reasons and _is_heavy([estimates[node] for node in nodes])
    ]
    span = groups[heavy[0] : heavy[-1] + 1] if heavy else []
    parallel = [node for nodes in span for node in nodes]
    for node in parallel:
        reasons.setdefault(node, "it lies between large parts that ONNX Runtime runs")

    types = dict(index.input_types)
    for nodes in partitions(main, reasons):
        for name in inputs_of(main, nodes):
            if name in found["types"] and name not in types:
                types[name] = decode(Type, bytes.fromhex(found["types"][name]))
            elif name not in types and name not in constants:
                return whole(main, f"the type of {name!r} is not known, to cut there", refused)
    return Placement(reasons, parallel, types)


def _estimate(index: Index) -> Any:
    from onnx_analysis.runtime._fallback.estimates import estimate

    return estimate(index.skeleton)


def _is_heavy(estimates: Collection[Estimate]) -> bool:
    """Whether some nodes are worth threads. Work that cannot be counted may be."""
    is_counted = all(each.is_counted for each in estimates)
    return not is_counted or sum(each.work for each in estimates) >= _LEAST_WORK


def constant_values(main: Scope, fed: Collection[str]) -> set[str]:
    """The values of the main graph that follow from the weights, but for those that are `fed`."""
    found = set(main.weights).difference(fed)
    for node in main.order:
        if node.operator in _DETERMINISTIC and found.issuperset(main.reads(node)):
            found.update(node.output)
    return found


def partitions(main: Scope, fallback_nodes: Mapping[Node, str]) -> Iterator[list[Node]]:
    """The nodes but the Constants, in runs that alternate between the sides. Each runs at once."""
    levels: dict[Node | None, int] = {}
    members: defaultdict[int, list[Node]] = defaultdict(list)
    for node in main.order:
        if node.op_type != "Constant":
            level = max((levels.get(main.producers.get(x), 0) for x in main.reads(node)), default=0)
            levels[node] = level + (level + (node in fallback_nodes)) % 2
            members[levels[node]].append(node)
    return (members[level] for level in sorted(members))


def inputs_of(main: Scope, nodes: Collection[Node]) -> list[str]:
    """The values that some nodes read, and that none of them defines."""
    own = {name for node in nodes for name in node.output}
    return list(dict.fromkeys(x for node in nodes for x in main.reads(node) if x not in own))
