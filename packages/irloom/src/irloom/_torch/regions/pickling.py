"""Pickling a fused graph as a list of nodes, without the fake tensors that it was traced with.

FX would save a graph's Python code, and trace that again to load it.
"""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import fx, nn
from torch.fx.node import map_aggregate, map_arg

from irloom._torch import private

# Any other operator is defined by code whose changes a saved program would not notice.
_KNOWN_NAMESPACES = ("aten", "higher_order", "irloom", "prim", "prims")


class _Result(int):
    """That of the node at this position."""


def reduce(x: Any) -> tuple[Any, ...] | None:
    """What `__reduce__` would give, for graphs and operators."""
    if isinstance(x, fx.GraphModule):
        return _module, _parts(x)
    if isinstance(x, private.OperatorBase):
        if x.namespace not in _KNOWN_NAMESPACES:  # type: ignore[attr-defined]
            raise pickle.PicklingError(f"a graph calls the custom operator {x}")
        return _operator, (f"{x.namespace}.{x.__name__}",)  # type: ignore[attr-defined]
    return None


def _operator(name: str) -> Any:
    return attrgetter(name)(torch.ops)


def _parts(module: fx.GraphModule) -> tuple[dict[str, Any], list[Any]]:
    results = {node: _Result(n) for n, node in enumerate(module.graph.nodes)}
    attributes, nodes = {}, []
    for node in results:
        if node.op in ("call_module", "get_attr"):
            attributes[node.target] = attrgetter(node.target)(module)
        args, kwargs = map_arg((node.args, node.kwargs), results.__getitem__)
        nodes.append((node.op, node.target, args, kwargs or None, node.name))
    return attributes, nodes


def _module(attributes: Mapping[str, Any], nodes: Sequence[Any]) -> fx.GraphModule:
    graph, made = fx.Graph(), list[fx.Node]()

    def argument(x: Any) -> Any:
        return made[x] if type(x) is _Result else x

    for op, target, args, kwargs, name in nodes:
        args, kwargs = map_aggregate((args, kwargs), argument)
        made.append(graph.create_node(op, target, args, kwargs, name))
    module = private.lazy_module(dict(attributes), graph)
    # As in a module that was just fused, a call finds its region without `Module.__getattr__`.
    vars(module).update({name: x for name, x in attributes.items() if isinstance(x, nn.Module)})
    return module
