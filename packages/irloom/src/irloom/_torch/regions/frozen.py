"""Telling frozen weights apart, so that what was packed from one is never taken for another's.

An address is not enough, since a new weight may be given the memory of an old one.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from operator import attrgetter

import torch

from gpu_vectorize._internal import Source

_VERSION = attrgetter("_version")


class FrozenTensors:
    """A weight is its storage and its place there. A write that torch counts makes it a new one."""

    def fingerprint(self, arrays: Sequence[torch.Tensor]) -> Hashable:
        storages = map(id, map(torch.Tensor.untyped_storage, arrays))
        counted = arrays if not any(map(torch.Tensor.is_inference, arrays)) else _counted(arrays)
        return *storages, *map(torch.Tensor.data_ptr, arrays), *map(_VERSION, counted)

    def source(self, array: torch.Tensor) -> Source:
        storage, address = array.untyped_storage(), array.data_ptr()
        state = address, *map(_VERSION, _counted([array]))
        return Source(address, (id(storage), array.storage_offset()), state, storage)


def _counted(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Those whose writes torch counts."""
    return [x for x in tensors if not x.is_inference()]
