"""Growing a cache of keys and values in its own memory.

Eager's `cat` gives a tensor that shares nothing with the past. So the past's memory is taken over
only if nothing else can see it, and is otherwise copied, once, into memory that has room to spare.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from gpu_vectorize._internal import Shape, Size
from irloom._torch.private import empty_strided_cpu, is_only_user, reinterpret
from irloom._torch.regions.examples import example, is_number

# The key in a placeholder's `meta` which says that its tensor is part of a cache that the call
# updates, and that the cache may be given one with gaps.
CACHED = "irloom_cached"


class CacheSlots(NamedTuple):
    """The arguments of a region that a cache lets go of, and the results that may replace them."""

    arguments: tuple[int, ...] = ()
    results: tuple[int, ...] = ()


NO_SLOTS = CacheSlots()


def cache_slots(call: fx.Node) -> CacheSlots:
    """No other op may read either, since the graph was traced for tensors without gaps."""
    arguments = tuple(
        position
        for position, x in enumerate(call.all_input_nodes)
        if x.meta.get(CACHED) and all(y is call or _is_size(y) for y in x.users)
    )
    results: list[Any] = [x.args[1] for x in call.users if all(y.op == "output" for y in x.users)]
    return CacheSlots(arguments, tuple(sorted(results))) if arguments else NO_SLOTS


def _is_size(node: fx.Node) -> bool:
    return node.op != "output" and is_number(example(node))


class Grown(NamedTuple):
    """A result that begins with the argument `past`. It spans `extent` elements of `roomy`."""

    past: int
    shape: Shape
    strides: Shape
    extent: Size
    roomy: Shape
    axis: int

    def allocate(self, past: torch.Tensor) -> torch.Tensor:
        """The result, with the past in its place."""
        _, shape, strides, extent, roomy, axis = self
        if past.stride() == strides and past.is_inference() == torch.is_inference_mode_enabled():
            storage = past.untyped_storage()
            has_room = (past.storage_offset() + extent) * past.itemsize <= storage.nbytes()
            if has_room and is_only_user(storage):
                return reinterpret(past, shape, strides, 0)
        memory, length = empty_strided_cpu(roomy, strides, past.dtype), past.shape[axis]
        memory.narrow(axis, 0, length).copy_(past)
        memory.narrow(axis, length, roomy[axis] - length).zero_()  # `torch.save` writes it all
        return reinterpret(memory, shape, strides, 0)


def _references(values: Sequence[Any], positions: Collection[int]) -> list[int]:
    return [sys.getrefcount(values[n]) for n in positions]


# Of a tensor that only its cache and the list of a call's leaves refer to.
(_UNSHARED,) = _references([object()] * 2, [0])


def pin_shared(leaves: list[Any], cached: Collection[int]) -> list[torch.Tensor]:
    """A second tensor on the memory of each that the caller has kept, so that it is not taken."""
    counts = zip(cached, _references(leaves, cached), strict=True)
    return [leaves[position].detach() for position, count in counts if count > _UNSHARED]
