"""The `_foreach` ops of optimisers, as one ordinary op for each tensor.

On the CPU torch runs them as just such loops. Unrolled, all of a weight's ops fuse into one kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from irloom._torch.private import OpOverload, pytree

aten = torch.ops.aten

_SAME_NAME = """abs add clamp_max clamp_min copy div exp lerp log mul neg pow reciprocal rsqrt sign
    sqrt sub"""
# What each op does to one tensor.
_ELEMENT_OPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(aten, name) for name in _SAME_NAME.split()},
    "addcdiv": lambda x, a, b, value=1: aten.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: aten.addcmul(x, a, b, value=value),
    "maximum": aten.clamp_min,
    "minimum": aten.clamp_max,
    "norm": lambda x, ord=2, dtype=None: aten.linalg_vector_norm(x, ord, dtype=dtype),
}


@functools.cache
def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    """For AOTAutograd, which applies them as it traces."""
    table: dict[OpOverload, Callable[..., Any]] = {}
    for name, function in _ELEMENT_OPS.items():
        packet = getattr(aten, f"_foreach_{name}")
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            packs_numbers = name.startswith("addc") and op is packet.Tensor
            if not (op._schema.is_mutable or packs_numbers):
                table[op] = functools.partial(_unrolled, function)
    return table


def _unrolled(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """On a GPU, one launch of torch's takes many tensors, so the op stays whole there."""
    if not all(x.is_cpu for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor)):
        return NotImplemented
    count = next(len(x) for x in args if isinstance(x, list | tuple))
    columns = [x if isinstance(x, list | tuple) else [x] * count for x in args]
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]
