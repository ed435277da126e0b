"""What a graph's metadata says of the values that it was traced with."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from irloom._torch.aten import Spec

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def example(argument: Any) -> Any:
    """A node's fake tensor or symbolic number. Any other argument is its own example."""
    return argument.meta.get("val") if isinstance(argument, fx.Node) else argument


def hint(number: Any) -> Any:
    """The value that a number had during tracing, or None if it depends on data. Adds no guard."""
    return number.node.hint if isinstance(number, _SYMBOLIC) else number


def is_number(value: Any) -> bool:
    return isinstance(value, (bool, int, float, *_SYMBOLIC))


def tensors_in(*values: Any) -> list[torch.Tensor]:
    groups = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [item for group in groups for item in group if isinstance(item, torch.Tensor)]


def described(value: Any) -> Any:
    """An example as a `Spec` or a plain number, or None if it depends on data."""
    if not isinstance(value, torch.Tensor):
        return hint(value)
    shape, strides = tuple(map(hint, value.shape)), tuple(map(hint, value.stride()))
    return None if None in shape or None in strides else Spec(value.dtype, shape, strides)


def call_with_example(graph: fx.Graph, op: Any, *args: Any) -> fx.Node:
    """Add a call to a graph, with the example that its arguments' examples give."""
    node = graph.call_function(op, args)
    node.meta["val"] = op(*fx.node.map_arg(args, example))
    return node
