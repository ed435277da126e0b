"""Lints. Each is a function from one graph to its problems, and a row of `_LINTS`."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import fx

from fx_analysis._devices import devices, is_conversion, own_transfers, same_device
from fx_analysis._graph import dead_nodes, early_uses, find_cycle
from fx_analysis._nodes import GraphLike, bodies, example, graph_of, nodes_in, op_name, tensors_in
from fx_analysis._schemas import overloads
from graph_protocol import CycleError, Finding
from graph_protocol._support import plural

Problems = Iterator[tuple[fx.Node, str]]

_WAITS_FOR_VALUES = frozenset({"is_nonzero", "item", "numpy", "tolist", "unique", "while_loop"})
_INDEXING = frozenset({"getitem", "index", "index_put", "index_put_", "setitem"})


def check(graph: GraphLike) -> list[Finding]:
    """The problems of a graph and of those nested in it, with errors first."""
    paths = {graph_of(graph): ""}
    scopes = list(paths)
    for scope in scopes:
        for node in scope.nodes:
            for name, body in bodies(node).items():
                if body not in paths:
                    paths[body] = f"{paths[scope]}{name}/"
                    scopes.append(body)
    return [
        Finding(lint.severity, lint.code, message, paths[scope] + node.name, lint.remedy)
        for lint in _LINTS
        for scope in scopes
        for node, message in lint.find(scope)
    ]


def _cycle(graph: fx.Graph) -> Problems:
    if early_uses(graph) and (cycle := find_cycle(graph)):
        yield cycle[0], str(CycleError(cycle))


def _undefined(graph: fx.Graph) -> Problems:
    own = set(graph.nodes)
    for node, operand in early_uses(graph):
        if operand not in own:
            yield node, f"uses {operand}, which is not in this graph"


def _unsorted(graph: fx.Graph) -> Problems:
    own = set(graph.nodes)
    for node, operand in early_uses(graph):
        if operand in own:
            yield node, f"uses {operand} before it is defined"


def _mixed_devices(graph: fx.Graph) -> Problems:
    placed = devices(graph)
    for node in graph.nodes:
        computes = overloads(node) or getattr(node.target, "__module__", None) == "_operator"
        if not computes or is_conversion(node) or op_name(node).endswith("_as"):
            continue
        operands = node.all_input_nodes
        if op_name(node) in _INDEXING:
            # Indices may stay on the host.
            operands = [n for n in operands if n not in nodes_in(node.args[1:2])]
        seen = [(n, d) for n in operands if (d := placed.get(n)) and not _is_host_scalar(n, d)]
        for operand, device in seen[1:]:
            if not same_device(seen[0][1], device):
                yield node, f"{seen[0][0]} is on {seen[0][1]}, but {operand} is on {device}"
                break


def _is_host_scalar(node: fx.Node, device: torch.device) -> bool:
    recorded = tensors_in(example(node))
    return device.type == "cpu" and bool(recorded) and not any(t.dim() for t in recorded)


def _dead(graph: fx.Graph) -> Problems:
    """One finding for each dead end, which covers the dead nodes that lead to it."""
    ends: dict[fx.Node, fx.Node] = {}
    for node in reversed(dead_nodes(graph)):
        end = next((ends[user] for user in node.users if user in ends), None)
        # Tracers unpack every result of an operator, wanted or not, and that costs nothing.
        unpacks = node.target is operator.getitem and isinstance(node.args[1], int)
        if node.graph is graph and (end or not unpacks):
            ends[node] = end or node
    for node, count in reversed(Counter(ends.values()).items()):
        others = f", or the {plural(count - 1, 'node')} leading to it" if count > 1 else ""
        yield node, f"nothing needs this result{others}"


def _host_sync(graph: fx.Graph) -> Problems:
    for move in own_transfers(devices(graph)):
        asynchronous = move.node.kwargs.get("non_blocking") or True in move.node.args[2:4]
        if move.target.type == "cpu" and move.source.type != "meta" and not asynchronous:
            yield move.node, f"the host waits for {move.source} to send it {move.value}"
    for node in graph.nodes:
        if node.op in ("call_function", "call_method") and _needs_values(node):
            yield node, f"{op_name(node)} makes the host wait for a tensor's values"


def _needs_values(node: fx.Node) -> bool:
    name = op_name(node)
    if name in _INDEXING:
        masks = [t for index in nodes_in(node.args[1:2]) for t in tensors_in(example(index))]
        return name in ("getitem", "index") and any(mask.dtype == torch.bool for mask in masks)
    if node.target in (bool, float, int, torch.ops.higher_order.cond):
        return any(tensors_in(example(operand)) for operand in nodes_in(node.args[:1]))
    if name == "where":
        return len(node.args) == 1 and not node.kwargs
    if name == "repeat_interleave":
        counts = [t for n in nodes_in(node.args[:2][-1:]) for t in tensors_in(example(n))]
        return bool(counts) and node.kwargs.get("output_size") is None
    tags = {tag for candidate in overloads(node) for tag in candidate.tags}
    by_tag = tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return bool(by_tag) or name in _WAITS_FOR_VALUES


@dataclass(frozen=True)
class _Lint:
    code: str
    severity: Literal["error", "warning"]
    find: Callable[[fx.Graph], Problems]
    remedy: str


_LINTS = (
    _Lint("cycle", "error", _cycle, "Replace one of these operands."),
    _Lint("undefined-name", "error", _undefined, "Copy the node in, or pass it as an input."),
    _Lint("use-before-definition", "error", _unsorted, "Call fx_analysis.sort(graph)."),
    _Lint("mixed-devices", "error", _mixed_devices, "Move one operand with .to(device)."),
    _Lint("dead-node", "warning", _dead, "Erase fx_analysis.dead_nodes(graph), last first."),
    _Lint(
        "host-sync",
        "warning",
        _host_sync,
        "This stalls an accelerator. Keep the value in a tensor of fixed shape on the device.",
    ),
)
