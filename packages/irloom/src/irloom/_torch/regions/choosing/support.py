"""Whether kernels can stand in for one node. The test is to lower it on its examples."""

from __future__ import annotations

import functools
import operator
import re
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.node import map_aggregate

import fx_analysis as fa
from gpu_vectorize._internal import Scatter, ShapeError, TensorGraph, arithmetic_of, strides
from irloom._torch import aten
from irloom._torch.private import OpOverload
from irloom._torch.regions import devices
from irloom._torch.regions.examples import described, example, hint, is_number, tensors_in

_LIBRARY_CALL = re.compile(
    r"(add|b|badd|addb)?mm|matmul|linear|conv(_transpose)?[123]d|convolution(_backward)?"
    r"|_?scaled_dot_product_\w+"
)
# Below this cost for one element, an op is bound by memory, in torch as in a kernel.
_COSTLY = 12
# A kernel may write all of so small a tensor, to update some of its elements.
_MOST_REWRITTEN = 1 << 14
# What stands in for a size that depends on data.
_SOME_SIZE = 2


class Support(NamedTuple):
    """`refusal` is why torch must run a node. With `gains_alone`, a kernel for just it pays."""

    refusal: str | None = None
    does_work: bool = True
    gains_alone: bool = False


def is_library_call(node: fx.Node) -> bool:
    """Whether a node is a matrix product, a convolution or attention."""
    is_aten = isinstance(node.target, OpOverload) and node.target.namespace == "aten"
    name = aten.op_name(node.target)
    if node.target is aten.layers.gradients.attention_backward:
        return True
    return is_aten and not writes(node) and _LIBRARY_CALL.fullmatch(name) is not None


def writes(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def may_alias_first(node: fx.Node) -> bool:
    """Whether a node is known to share memory with its first argument, at least at times."""
    if node.target is operator.getitem:
        return may_alias_first(node.all_input_nodes[0])
    rule = aten.rule_for(node.target)
    if rule is None:
        return isinstance(node.target, OpOverload) and bool(node.target.is_view)
    return rule.alias is not None or (writes(node) and not rule.writes)


def base_of(node: fx.Node) -> fx.Node:
    """The node that made the memory which this one may show."""
    while node.op == "call_function" and may_alias_first(node):
        node = node.all_input_nodes[0]
    return node


def does_work(node: fx.Node) -> bool:
    """Whether a call does more than make a view or work out a size."""
    rule = aten.rule_for(node.target)
    if node.target is operator.getitem or is_number(example(node)):
        return False
    return not (rule.is_view if rule else may_alias_first(node))


class SupportCheck:
    """Gives supports. A model's layers ask the same questions, so it remembers its answers."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], tuple[Support, list[Any]]] = {}

    def support(self, node: fx.Node) -> Support:
        if reason := _refuse_kind(node) or _refuse_tensors(node) or _refuse_write(node):
            return Support(reason)
        device = tensors_in(example(node))[0].device
        specs = map_aggregate((node.args, node.kwargs), lambda x: _guessed(example(x)))
        key = node.target, device, repr(specs)
        if key not in self._known:
            self._known[key] = _lowered(node, device)
        support, results = self._known[key]
        return support._replace(refusal=support.refusal or _refuse_results(node, results))


def _guessed(value: Any) -> Any:
    if (known := described(value)) is not None or value is None:
        return known
    if not isinstance(value, torch.Tensor):
        return _SOME_SIZE
    shape = tuple(_SOME_SIZE if hint(size) is None else hint(size) for size in value.shape)
    return aten.Spec(value.dtype, shape, strides.row_major(shape))


def _lowered(node: fx.Node, device: torch.device) -> tuple[Support, list[Any]]:
    @functools.cache
    def argument(given: fx.Node) -> Any:
        value = _guessed(example(given))
        return aten.Alias.argument(value) if isinstance(value, aten.Spec) else value

    try:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), argument)
        result = aten.Tracer(device).call(node.target, args, kwargs)
    except (aten.Unsupported, ShapeError) as error:
        is_tuned = is_library_call(node) and "no lowering" in str(error)
        return Support(aten.LIBRARY_IS_BEST if is_tuned else str(error)), []
    rule = aten.rule_for(node.target)
    nodes = TensorGraph(x.read() for x in aten.aliases_in(result)).nodes()
    if device.type == "cuda" and any(isinstance(x, Scatter) for x in nodes):
        return Support(aten.LIBRARY_IS_BEST), []  # it has atomics, and ours is serial
    gains = bool(rule and rule.alone) or arithmetic_of(nodes) >= _COSTLY
    results = list(result) if isinstance(result, list | tuple) else [result]
    return Support(None, does_work(node), gains), [
        x.spec if isinstance(x, aten.Alias) else None for x in results
    ]


def _refuse_kind(node: fx.Node) -> str | None:
    if any(fa.FxGraph(node.graph).subgraphs(node)):
        return "the graphs that it holds are fused separately"
    if fa.effects(node).random:
        return "it draws from torch's random stream"
    if any(example(other) is None for other in node.all_input_nodes):
        return "the graph does not record its types"
    if not isinstance(node.target, OpOverload) or not tensors_in(example(node)):
        return "there is no lowering for it"
    if not all(
        is_number(x) or isinstance(x, torch.Tensor) for x in map(example, node.all_input_nodes)
    ):
        return "it takes something that is neither a tensor nor a number"
    return None


def _refuse_tensors(node: fx.Node) -> str | None:
    tensors = tensors_in(example(node), *map(example, node.all_input_nodes))
    for x in tensors:
        if x.dtype.is_complex:
            return "kernels take no complex numbers"
        if x.dtype not in aten.TYPES:
            return f"kernels have no {x.dtype}"
        if x.layout != torch.strided or x.is_nested or x.is_neg():
            return "a tensor is not plain strided memory"
        if x.device != tensors[0].device:
            return "its tensors are on different devices"
    return devices.refusal(tensors[0].device)


def _refuse_results(node: fx.Node, results: list[Any]) -> str | None:
    """Each result that is used must have been lowered, and to what the graph expects."""
    expected = example(node)
    if isinstance(expected, torch.Tensor):
        pairs = [(results[0], expected)]
    elif all(user.target is operator.getitem for user in node.users):
        pairs = [(results[user.args[1]], example(user)) for user in node.users]  # type: ignore[index]
    else:
        return "its results are used as one list"
    for spec, wanted in pairs:
        if spec is None or wanted is None:
            return "it has a result that kernels do not compute"
        if spec.dtype != wanted.dtype or (described(wanted) or spec).shape != spec.shape:
            return "its lowering gives another type or shape than torch does"
    return None


def _refuse_write(node: fx.Node) -> str | None:
    if not (writes(node) and may_alias_first(node)):
        return None
    rule, size = aten.rule_for(node.target), hint(example(node).numel())
    if rule and rule.is_sparse and (size is None or size > _MOST_REWRITTEN):
        return "torch updates just those elements in place"
    sizes = {hint(x.numel()) for x in tensors_in(example(node), example(base_of(node)))}
    return "it writes to part of a tensor" if len(sizes) > 1 else None
