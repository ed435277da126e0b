"""Choosing the regions of a graph, and saying why each other op is left to torch."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.node import map_arg

import fx_analysis as fa
from irloom._torch import aten as ops
from irloom._torch.aten.movement import RESHAPE
from irloom._torch.regions import devices
from irloom._torch.regions.examples import example, fills_storage, hint, is_number
from irloom._torch.regions.kernels import kernel_type
from irloom._torch.regions.siblings import join_siblings

# Compile time grows faster than a kernel's length, and a longer one saves next to no traffic.
_MOST_NODES = 128
# A row is one thread's work, so rows this long need to be about as many as the threads.
_LONG_ROW = 1 << 16
_LIBRARY_CALL = re.compile(
    r"(add|b|badd|addb)?mm|matmul|linear|conv(_transpose)?[123]d|convolution(_backward)?"
    r"|_?scaled_dot_product_\w+"
)


class Unfused(NamedTuple):
    """An op that torch runs: its node's name, its own name, and the reason."""

    node: str
    op: str
    reason: str


def select(graph: fx.Graph) -> tuple[list[list[fx.Node]], list[Unfused]]:
    """The regions that are worth fusing, and the other nodes that do any work."""
    calls = [node for node in graph.nodes if node.op.startswith("call_")]
    reasons: dict[fx.Node, str | None] = {}
    for node in calls:
        is_item = node.target is operator.getitem
        reasons[node] = reasons.get(_first(node), "an item") if is_item else _refusal(node)
    regions = []
    connected = fa.partition(graph, lambda n: not reasons[n], key=_device, max_size=_MOST_NODES)
    for region in join_siblings(graph, connected):
        if _pays(region):
            regions.append(region)
        else:
            reasons.update(dict.fromkeys(region, "alone, it is as fast in torch"))
    unfused = [
        Unfused(node.name, op_name(node), reason)
        for node, reason in reasons.items()
        if reason and does_work(node)
    ]
    return regions, unfused


def op_name(node: fx.Node) -> str:
    if isinstance(node.target, OpOverload):
        return str(node.target._schema.name).removeprefix("aten::")
    return getattr(node.target, "__name__", str(node.target))


def does_work(node: fx.Node) -> bool:
    """Whether a call does more than make a view or work out a size."""
    rule = ops.rule_for(node.target)
    if node.target is operator.getitem or is_number(example(node)):
        return False
    return rule is None or not (rule.lower is None or rule is RESHAPE)


def is_library_call(node: fx.Node) -> bool:
    """Whether a node is a matrix product, a convolution or attention."""
    is_aten = isinstance(node.target, OpOverload) and node.target.namespace == "aten"
    return is_aten and not _writes(node) and _LIBRARY_CALL.fullmatch(op_name(node)) is not None


def may_alias_first(node: fx.Node) -> bool:
    """Whether a fusable node may share memory with its first argument."""
    rule = ops.rule_for(node.target)
    if node.target is operator.getitem:
        return may_alias_first(_first(node))
    return rule is not None and (rule.may_alias or _writes(node))


def _first(node: fx.Node) -> Any:
    return node.args[0]


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def _tensors(*values: Any) -> list[torch.Tensor]:
    groups = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [item for group in groups for item in group if isinstance(item, torch.Tensor)]


def _device(node: fx.Node) -> torch.device | None:
    return next((tensor.device for tensor in _tensors(example(node))), None)


def _pays(region: list[fx.Node]) -> bool:
    rules = [ops.rule_for(node.target) for node in region if does_work(node)]
    return len(rules) > 1 or any(rule and rule.alone for rule in rules)


def _refusal(node: fx.Node) -> str | None:
    rule = ops.rule_for(node.target)
    if rule is None:
        return _why_no_rule(node)
    assert isinstance(node.target, OpOverload)
    if any(example(other) is None for other in (node, *node.all_input_nodes)):
        return "the graph does not record its types"
    arguments = ops.bind(ops.functional(node.target), *map_arg((node.args, node.kwargs), example))
    return (
        _refuse_types(node, rule, arguments)
        or (rule.refuse and rule.refuse(arguments))
        or (rule.axes and _refuse_rows(next(iter(arguments.values())), rule.axes(arguments)))
        or _refuse_results(node, rule)
        or _refuse_write(node)
    )


def _why_no_rule(node: fx.Node) -> str:
    if fa.effects(node).random:
        return "it draws from torch's random stream"
    if any(fa.FxGraph(node.graph).subgraphs(node)):
        return "the graphs that it holds are fused separately"
    if is_library_call(node):
        return "torch's tuned library does it best"
    return "there is no lowering for it"


def _refuse_types(node: fx.Node, rule: ops.Rule, arguments: dict[str, Any]) -> str | None:
    results = _tensors(example(node))[: rule.results]
    tensors = results + _tensors(*map(example, node.all_input_nodes))
    if any(isinstance(argument, complex) for argument in arguments.values()):
        return "kernels take no complex numbers"
    for tensor in tensors:
        if kernel_type(tensor.dtype) is None:
            return f"kernels have no {tensor.dtype}"
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
            return "a tensor is not plain strided memory"
        if tensor.device != tensors[0].device:
            return "its tensors are on different devices"
        if 0 in map(hint, tensor.shape):
            return "a tensor is empty"
    return devices.refusal(tensors[0].device)


def _refuse_rows(tensor: torch.Tensor, axes: Collection[int]) -> str | None:
    shape, strides = list(map(hint, tensor.shape)), list(map(hint, tensor.stride()))
    first = len(shape) - len(axes)
    if any(axis < first for axis in axes):
        return "it reduces along an axis that is not trailing"
    if None in shape or None in strides:
        return None
    row, count = math.prod(shape[first:]), math.prod(shape[:first])
    if row == 1:
        return "its rows have one element"
    if any(shape[i] > 1 and strides[i] != math.prod(shape[i + 1 :]) for i in axes):
        return "its rows are not contiguous, and torch reads those faster"
    if row >= _LONG_ROW and count < devices.fewest_rows(tensor.device):
        return "it has too few rows to keep the threads busy"
    return None


def _refuse_results(node: fx.Node, rule: ops.Rule) -> str | None:
    if isinstance(example(node), torch.Tensor):
        has_gaps = not (may_alias_first(node) or fills_storage(example(node)))
        return "its result has gaps" if has_gaps else None
    for user in node.users:
        index: Any = user.args[1] if user.target is operator.getitem else None
        if index is None or (rule.results is not None and index >= rule.results):
            return "it has a result that kernels do not compute"
    return None


def _refuse_write(node: fx.Node) -> str | None:
    if not _writes(node):
        return None
    base = _first(node)
    while base.op == "call_function" and may_alias_first(base):
        base = _first(base)
    sizes = {hint(tensor.numel()) for tensor in _tensors(example(node), example(base))}
    return "it writes to part of a tensor" if len(sizes) > 1 else None
