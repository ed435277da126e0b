"""Tensors and their memory as eager has them, over a tensor IR that has only values."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from gpu_vectorize._internal import Shape, ShapeError, Tensor, ops, strides
from irloom._torch.aten.dtypes import DTYPES, Unsupported, type_of


class Spec(NamedTuple):
    """All that a plan knows of a tensor."""

    dtype: torch.dtype
    shape: Shape
    strides: Shape


@dataclass(eq=False)
class Storage:
    """`latest` is the alias that was written last, or else the tensor that the memory was made for.

    `input` is the placeholder of an argument's memory, whose first element is position 0.
    """

    input: Tensor | None = None
    root: Alias = None  # type: ignore[assignment]
    latest: Alias = None  # type: ignore[assignment]
    version: int = 0


@dataclass(eq=False)
class Alias:
    """A tensor object. `layout` is where eager has its elements, and `value` holds them.

    The two need not be laid out alike. `value` is stale if the storage has a later `version`.
    """

    storage: Storage
    layout: Tensor
    value: Tensor
    version: int = 0
    is_detached: bool = False

    @classmethod
    def new(cls, value: Tensor, strides: Shape) -> Alias:
        """A tensor with memory of its own."""
        storage = Storage()
        layout = ops.placeholder(value.type, value.shape, strides)
        storage.root = storage.latest = cls(storage, layout, value)
        return storage.root

    @classmethod
    def argument(cls, spec: Spec, *, is_frozen: bool = False) -> Alias:
        value = ops.placeholder(type_of(spec.dtype), spec.shape, spec.strides, is_frozen=is_frozen)
        alias = cls.new(value, spec.strides)
        alias.storage.input = value
        return alias

    @property
    def spec(self) -> Spec:
        return Spec(DTYPES[self.layout.type], self.layout.shape, self.layout.strides)

    def view(self, layout: Tensor, value: Tensor, *, detach: bool) -> Alias:
        return Alias(self.storage, layout, value, self.storage.version, self.is_detached or detach)

    def read(self) -> Tensor:
        if self.version != self.storage.version:
            # Laid out as eager has it, the new content can be read through eager's strides.
            latest = self.storage.latest
            content = ops.copy(latest.value, latest.layout.strides)
            self.value = replace(self.layout, node=content.node)
            self.version = self.storage.version
        return self.value

    def write(self, value: Tensor) -> None:
        whole, own = self.storage.root.layout, self.layout
        overlaps = (strides.overlaps_itself(x.shape, x.strides) for x in (whole, own))
        if own.size != whole.size or any(overlaps):
            raise Unsupported("it writes to part of a tensor")
        if value.shape != own.shape:
            raise ShapeError(f"a result of shape {value.shape} does not fit {own.shape}")
        self.storage.version += 1
        self.storage.latest, self.version = self, self.storage.version
        self.value = ops.cast(value, own.type)
