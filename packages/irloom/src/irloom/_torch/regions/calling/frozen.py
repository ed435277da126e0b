"""Telling frozen weights apart, so that what was packed from one is never taken for another's.

An address is not enough, since a new weight may be given the memory of an old one.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gpu_vectorize._internal import Source
from irloom._torch.private import plain_tensors
from irloom._torch.regions.calling.guards import unwrapped

_VERSION = attrgetter("_version")
# The count of each wrapper's writes, by its first part. torch cannot convert a wrapper that has a
# weak reference.
_passed_on = WeakIdKeyDictionary()


class FrozenTensors:
    """A weight is its storage and its place there. A write that torch counts makes it a new one."""

    def fingerprint(self, arrays: Sequence[torch.Tensor]) -> Hashable:
        storages = map(id, map(torch.Tensor.untyped_storage, arrays))
        return *storages, *map(torch.Tensor.data_ptr, arrays), *write_counts(arrays)

    def source(self, array: torch.Tensor) -> Source:
        storage, address = array.untyped_storage(), array.data_ptr()
        state = address, *write_counts([array])
        return Source(address, (id(storage), array.storage_offset()), state, storage)


def _counted(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Those whose writes torch counts."""
    return [x for x in tensors if not x.is_inference()]


def write_counts(tensors: Sequence[torch.Tensor]) -> list[int]:
    with plain_tensors():
        try:
            return list(map(_VERSION, tensors))
        except RuntimeError:  # an inference tensor has none
            return [0 if x.is_inference() else x._version for x in tensors]


def pass_on_writes(wrapper: Any) -> int:
    """Count a write to a tensor subclass against the tensors that it wraps, as torch does not."""
    (count,), parts = write_counts([wrapper]), list(unwrapped([wrapper]))
    if _passed_on.setdefault(parts[0], count) != count:
        torch.autograd.graph.increment_version(_counted(parts))
        _passed_on[parts[0]] = count
    return count
