"""Splitting a call's arguments or results into tensors and a hashable skeleton, and joining them.

Besides pytrees it opens transformers' key-value caches, which `forward` updates in place. Their
attributes are taken as they are, so no kind of cache needs code of its own.
"""

from __future__ import annotations

import enum
import sys
import types
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from irloom._torch.aten import Unsupported
from irloom._torch.private import pytree

_PLAIN = (
    bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.layout,
    torch.memory_format, enum.Enum, type, types.FunctionType,
)  # fmt: skip
_LEAVES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


class _Node(NamedTuple):
    """A container, with `context` as its pytree has it. Only `text` is compared, and not that."""

    kind: type
    text: Hashable
    children: tuple[Any, ...]
    context: _Opaque


class _Opaque:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Opaque)

    def __hash__(self) -> int:
        return 0


class _Object(NamedTuple):
    """A cache. One that is met again has no `attributes`."""

    kind: type
    number: int
    attributes: tuple[tuple[str, Any], ...] | None


class _Plain(NamedTuple):
    text: str  # since 1 == True, and 0.0 == -0.0
    value: Any


def _cache_classes() -> tuple[type, ...]:
    module = sys.modules.get("transformers.cache_utils")
    names = "Cache", "CacheLayerMixin", "LinearAttentionCacheLayerMixin"
    return tuple(getattr(module, name) for name in names if hasattr(module, name))


class Flattener:
    """In a skeleton, an int is the position of a leaf. A tensor that is met twice is one leaf.

    `objects` are the caches so far, and `cached` the positions of the leaves inside them. Ints in a
    cache are leaves too, since they count tokens.
    """

    def __init__(self, objects: Sequence[Any] = ()) -> None:
        self.leaves: list[Any] = []
        self.objects = list(objects)
        self.cached: set[int] = set()
        self._positions: dict[int, int] = {}
        self._opened: set[int] = set()

    def flatten(self, x: Any, in_cache: bool = False) -> Any:
        kind = type(x)
        if isinstance(x, _LEAVES) or (in_cache and kind is int):
            fresh = len(self.leaves)
            position = fresh if kind is int else self._positions.setdefault(id(x), fresh)
            if position == fresh:
                self.leaves.append(x)
            if in_cache:
                self.cached.add(position)
            return position
        if kind is tuple or kind is list:
            return _Node(kind, None, tuple([self.flatten(y, in_cache) for y in x]), _NO_CONTEXT)
        if isinstance(x, _PLAIN):
            return _Plain(repr(x), x)
        if isinstance(x, _cache_classes()):
            return self._open(x)
        if (node := pytree.SUPPORTED_NODES.get(pytree._get_node_type(x))) is None:
            raise Unsupported(f"a graph cannot take or give a {kind.__name__}")
        children, context = node.flatten_fn(x)
        parts = tuple([self.flatten(y, in_cache) for y in children])
        return _Node(node.type, repr(context), parts, _Opaque(context))

    def _open(self, x: Any) -> _Object:
        number = next((n for n, known in enumerate(self.objects) if known is x), len(self.objects))
        self.objects[number : number + 1] = [x]
        if number in self._opened:
            return _Object(type(x), number, None)
        self._opened.add(number)
        attributes = tuple([(name, self.flatten(y, True)) for name, y in vars(x).items()])
        return _Object(type(x), number, attributes)


_NO_CONTEXT = _Opaque(None)


def unflatten(skeleton: Any, leaves: Sequence[Any], objects: dict[int, Any]) -> Any:
    """Caches that are among `objects` already are updated, and any others are added to them."""
    kind = type(skeleton)
    if kind is int:
        return leaves[skeleton]
    if kind is _Plain:
        return skeleton.value
    if kind is _Node:
        children = [unflatten(x, leaves, objects) for x in skeleton.children]
        if skeleton.context is _NO_CONTEXT:
            return skeleton.kind(children)
        return pytree.SUPPORTED_NODES[skeleton.kind].unflatten_fn(children, skeleton.context.value)
    if skeleton.number not in objects:
        objects[skeleton.number] = object.__new__(skeleton.kind)
    cache = objects[skeleton.number]
    vars(cache).update(
        [(name, unflatten(x, leaves, objects)) for name, x in skeleton.attributes or ()]
    )
    return cache
