"""What a graph's metadata says of the values that it was traced with."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from irloom._torch.regions.indexing import extent, is_dense

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def example(argument: Any) -> Any:
    """A node's fake tensor or symbolic number. Any other argument is its own example."""
    return argument.meta.get("val") if isinstance(argument, fx.Node) else argument


def hint(number: Any) -> Any:
    """The value that a number had during tracing, or None if it depends on data. Adds no guard."""
    return number.node.hint if isinstance(number, _SYMBOLIC) else number


def is_number(value: Any) -> bool:
    return isinstance(value, (bool, int, float, *_SYMBOLIC))


def fills_storage(tensor: torch.Tensor) -> bool:
    """Whether a tensor starts its memory and leaves no gaps, as far as its sizes are known."""
    shape, strides = tuple(map(hint, tensor.shape)), tuple(map(hint, tensor.stride()))
    is_known = None not in shape and None not in strides
    return not hint(tensor.storage_offset()) and (not is_known or is_dense(shape, strides))


def sample(node: fx.Node) -> Any:
    """A real value like the node's example, or None if that depends on data."""
    value = example(node)
    if not isinstance(value, torch.Tensor):
        return hint(value)
    shape, strides = tuple(map(hint, value.shape)), tuple(map(hint, value.stride()))
    if None in shape or None in strides:
        return None
    size = extent(shape, strides) if all(shape) else 0
    return torch.ones(size, dtype=value.dtype, device=value.device).as_strided(shape, strides)
