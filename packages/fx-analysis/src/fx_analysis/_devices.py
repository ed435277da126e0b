"""Where each node's result lives, and where data moves between devices."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

import graph_protocol as gp
from fx_analysis._calls import PLAIN_ATTRIBUTES
from fx_analysis._graph import FxGraph
from fx_analysis._nodes import GraphLike, attribute, example, graph_of, op_name, tensors_in
from fx_analysis._private import pytree
from fx_analysis._schemas import overloads

CPU = torch.device("cpu")

_DEVICE_METHODS = frozenset({"cpu", "cuda", "ipu", "mtia", "xpu"})
# Conversions that follow another operand, and that operand's position.
_TAKES_DEVICE_OF = {"to": 1, "type_as": 1, "copy": 0, "copy_": 0}
_CONVERSIONS = {*_DEVICE_METHODS, *_TAKES_DEVICE_OF, "_to_copy", "as_tensor", "device_put", "type"}
_HOST_VALUES = frozenset({"dim", "item", "numel", "numpy", "size", "stride", "sym_size", "tolist"})


@dataclass(frozen=True)
class Transfer:
    """`node` copies `value` from the device `source` to the device `target`."""

    node: fx.Node
    value: fx.Node
    source: torch.device
    target: torch.device


def device_type(graph: GraphLike | None) -> str:
    """The type of the first accelerator that the graph uses anywhere, or else `"cpu"`.

    The evidence is tracing metadata, attributes, the weights of called modules, conversions such as
    `.cuda()` and device arguments, in nested graphs too. A graph with `meta` tensors and no
    accelerator gives `"meta"`.
    """
    scopes = [] if graph is None else nested_graphs(graph)
    kinds = [d.type for scope in scopes for node in scope.nodes for d in _mentioned(node)]
    return min(kinds, key=lambda kind: (kind == "cpu", kind == "meta"), default="cpu")


def devices(graph: GraphLike) -> dict[fx.Node, torch.device | None]:
    """The device of each node's result, or None if that is unknown or the result is no tensor.

    Without metadata, a node is on the device that it asks for, or else on that of its operands.
    """
    found: dict[fx.Node, torch.device | None] = {}
    for node in graph_of(graph).nodes:
        recorded = example(node)
        if recorded is not None:
            found[node] = _main([tensor.device for tensor in tensors_in(recorded)])
        else:
            found[node] = _requested(node) or _inherited(node, found)
    return found


def transfers(graph: GraphLike) -> list[Transfer]:
    """The copies from one known device to another, here and in nested graphs."""
    return [move for scope in nested_graphs(graph) for move in own_transfers(devices(scope))]


def own_transfers(placed: dict[fx.Node, torch.device | None]) -> Iterator[Transfer]:
    for node, target in placed.items():
        if target is None or not is_conversion(node) or not node.all_input_nodes:
            continue
        value = node.all_input_nodes[-1 if op_name(node) in ("copy", "copy_") else 0]
        source = placed.get(value)
        if source and not same_device(source, target):
            yield Transfer(node, value, source, target)


def is_conversion(node: fx.Node) -> bool:
    return node.op in ("call_function", "call_method") and op_name(node) in _CONVERSIONS


def same_device(a: torch.device, b: torch.device) -> bool:
    """A device without an index is the current one, which may be any."""
    return a.type == b.type and (a.index == b.index or None in (a.index, b.index))


def nested_graphs(graph: GraphLike) -> list[fx.Graph]:
    return [scope.graph for scope in gp.walk(FxGraph(graph)) if isinstance(scope, FxGraph)]


def _mentioned(node: fx.Node) -> Iterator[torch.device]:
    if requested := _requested(node):
        yield requested
    for leaf in pytree.tree_leaves([example(node), node.args, node.kwargs, _weights(node)]):
        if isinstance(leaf, torch.Tensor):
            yield leaf.device
        elif isinstance(leaf, torch.device):
            yield leaf


def _requested(node: fx.Node) -> torch.device | None:
    """The device that a call names in its own arguments."""
    named = [node.kwargs.get("device")]
    if node.target is torch.device:
        named += node.args[:1]
    elif node.op == "call_method" and node.target in _DEVICE_METHODS:
        given = _parse([*node.args[1:], *named][0])
        index = "" if given is None or given.index is None else f":{given.index}"
        return torch.device(f"{node.target}{index}")
    elif op_name(node) in ("to", "device_put"):
        named += node.args[1:2]
    elif node.op == "call_method" and node.target == "type":
        # Such as "torch.cuda.FloatTensor", or that class.
        named += ["cuda" for kind in node.args[1:2] if "torch.cuda." in str(kind)]
    return next(filter(None, map(_parse, named)), None)


def _parse(device: Any) -> torch.device | None:
    if type(device) is int and device >= 0:
        accelerator = torch.accelerator.current_accelerator()
        return torch.device(accelerator.type if accelerator else "cuda", device)
    if not isinstance(device, str | torch.device):
        return None
    try:
        return torch.device(device)
    except RuntimeError:
        return None


def _inherited(node: fx.Node, found: dict[fx.Node, torch.device | None]) -> torch.device | None:
    name = op_name(node)
    if node.op in ("placeholder", "get_attr", "output") or name in _HOST_VALUES:
        return None
    if node.target is getattr and node.args[1] in PLAIN_ATTRIBUTES:
        return None
    position = _TAKES_DEVICE_OF.get(name, len(node.args))
    for model in (node.kwargs.get("device"), *node.args[position : position + 1]):
        if isinstance(model, fx.Node) and (model := _device_source(model)):
            return found.get(model)
    operands = [found.get(operand) for operand in node.all_input_nodes]
    if not operands and overloads(node):
        return CPU
    known = [*filter(None, operands), *(weight.device for weight in _weights(node))]
    # A CPU operand beside one of unknown device may be a scalar that goes along with it.
    return None if None in operands and _main(known) == CPU else _main(known)


def _device_source(node: fx.Node) -> fx.Node | None:
    """The tensor behind the argument of `.to(y)` or `.to(y.device)`, but not of `.to(y.dtype)`."""
    if node.target is not getattr:
        return node
    return node.all_input_nodes[0] if node.args[1] == "device" else None


def _main(candidates: list[torch.device]) -> torch.device | None:
    return min(candidates, key=lambda device: device.type == "cpu", default=None)


def _weights(node: fx.Node) -> list[torch.Tensor]:
    module = attribute(node) if node.op == "call_module" else None
    return [*module.parameters(), *module.buffers()] if isinstance(module, nn.Module) else []
