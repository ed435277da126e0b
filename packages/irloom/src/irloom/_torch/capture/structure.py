"""Splitting a call's arguments or results into leaves and a hashable skeleton, and joining them.

Besides pytrees it opens transformers' key-value caches, which `forward` updates in place. Their
attributes are taken as they are, so no kind of cache needs code of its own.

`Flattener` finds a skeleton. `matcher` and `builder` turn one into straight-line code, since a
decoding step has a hundred leaves and little time.
"""

from __future__ import annotations

import enum
import re
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from irloom._torch.aten import Unsupported
from irloom._torch.capture.source import Source
from irloom._torch.private import pytree

_PLAIN = (
    bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.layout,
    torch.memory_format, enum.Enum, type, types.FunctionType,
)  # fmt: skip
_SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class _Leaf(NamedTuple):
    kind: type
    position: int


class _Plain(NamedTuple):
    text: str  # since 1 == True, and 0.0 == -0.0
    value: Any


@dataclass(frozen=True)
class _Node:
    """A container, with `context` as its pytree has it. Only the `text` of that is compared."""

    kind: type
    children: tuple[Any, ...]
    text: str = ""
    context: Any = field(default=None, compare=False)


class _Object(NamedTuple):
    """A cache. One that is met again has no `attributes`."""

    kind: type
    number: int
    attributes: tuple[tuple[str, Any], ...] | None


def _cache_classes() -> tuple[type, ...]:
    module = sys.modules.get("transformers.cache_utils")
    names = "Cache", "CacheLayerMixin", "LinearAttentionCacheLayerMixin"
    return tuple(getattr(module, name) for name in names if hasattr(module, name))


class Flattener:
    """The leaves are the tensors, ints and floats. A tensor that is met twice is one leaf.

    `paths` say where each leaf was found. `objects` are the caches so far. `cached` has the role of
    each leaf inside them, by its position: the layers of one class in one cache have the same role.
    `code` has the functions and the classes that were met.
    """

    def __init__(self, objects: Sequence[Any] = ()) -> None:
        self.leaves: list[Any] = []
        self.paths: list[str] = []
        self.objects = list(objects)
        self.cached: dict[int, Hashable] = {}
        self.code: list[Any] = []
        self._positions: dict[int, int] = {}
        self._opened: set[int] = set()

    def flatten(self, x: Any, path: str = "", role: Hashable = None) -> Hashable:
        kind = _SYMBOLIC.get(type(x), type(x))
        if isinstance(x, torch.Tensor):
            position = self._positions.setdefault(id(x), len(self.leaves))
            return self._leaf(_Leaf(torch.Tensor, position), x, path, role)
        if kind is int or kind is float or isinstance(x, torch.SymBool):
            return self._leaf(_Leaf(kind, len(self.leaves)), x, path, role)
        if isinstance(x, _PLAIN):
            if callable(x):
                self.code.append(x)
            return _Plain(repr(x), x)
        if isinstance(x, _cache_classes()):
            return self._open(x, path)
        if (node := pytree.SUPPORTED_NODES.get(pytree._get_node_type(x))) is None:
            raise Unsupported(f"a graph cannot take or give a {kind.__name__}")
        children, context = node.flatten_fn(x)
        keys = context if kind is dict else range(len(children))
        parts = [
            self.flatten(child, f"{path}[{key!r}]", role)
            for key, child in zip(keys, children, strict=True)
        ]
        return _Node(node.type, tuple(parts), repr(context), context)

    def _leaf(self, leaf: _Leaf, x: Any, path: str, role: Hashable) -> _Leaf:
        if leaf.position == len(self.leaves):
            self.leaves.append(x)
            self.paths.append(path)
        if role:
            self.cached[leaf.position] = role
        return leaf

    def _open(self, x: Any, path: str) -> _Object:
        number = next((n for n, known in enumerate(self.objects) if known is x), len(self.objects))
        self.objects[number : number + 1] = [x]
        if number in self._opened:
            return _Object(type(x), number, None)
        self._opened.add(number)
        self.code.append(type(x))
        role: Any = type(x), re.sub(r"\[\d+\]$", "", path)
        attributes = [
            (name, self.flatten(y, f"{path}.{name}", role)) for name, y in vars(x).items()
        ]
        return _Object(type(x), number, tuple(attributes))


def matcher(skeleton: Any) -> Callable[[Any], tuple[list[Any], list[Any]] | None]:
    """A function that gives a value's leaves and caches, or None if it has another skeleton.

    It does not check that leaves which were distinct tensors still are.
    """
    source = Source("match", "value")
    leaves: list[str] = []
    objects: list[str] = []

    def match(part: Any, name: str) -> None:
        if isinstance(part, _Plain):
            value = source.constant(part.value)
            is_equal = f"type({name}) is type({value}) and {name} == {value}"
            source.require(f"{name} is {value} or {is_equal}")
        elif isinstance(part, _Leaf) and part.position < len(leaves):
            source.require(f"{name} is {leaves[part.position]}")
        elif isinstance(part, _Leaf):
            leaves.append(name)
            kind = source.constant(part.kind)
            is_tensor = part.kind is torch.Tensor
            source.require(
                f"isinstance({name}, {kind})" if is_tensor else f"type({name}) is {kind}"
            )
        elif isinstance(part, _Node):
            match_all(part.children, _children(source, part, name))
        elif part.attributes is None:
            source.require(f"{name} is {objects[part.number]}")
        else:
            objects.append(name)
            source.require(f"type({name}) is {source.constant(part.kind)}")
            table = source.variable(f"{name}.__dict__")
            source.require(f"[*{table}] == {source.constant([key for key, _ in part.attributes])}")
            match_all([child for _, child in part.attributes], f"{table}.values()")

    def match_all(children: Sequence[Any], expression: str) -> None:
        for child, name in zip(children, source.unpack(expression, len(children)), strict=True):
            match(child, name)

    match(skeleton, "value")
    source.add(f"objects = [{', '.join(objects)}]")
    if len(objects) > 1:
        source.require(f"len(set(map(id, objects))) == {len(objects)}")
    source.add(f"return [{', '.join(leaves)}], objects")
    return source.compile()


def _children(source: Source, node: _Node, name: str) -> str:
    """Check that a variable is a container like `node`, and give an expression for its children."""
    kind = source.constant(node.kind)
    if node.kind in (list, tuple):
        source.require(f"type({name}) is {kind} and len({name}) == {len(node.children)}")
        return name
    if node.kind is dict and all(type(key) is str for key in node.context):
        source.require(f"type({name}) is {kind} and [*{name}] == {source.constant(node.context)}")
        return f"{name}.values()"
    source.require(f"{source.constant(pytree._get_node_type)}({name}) is {kind}")
    flatten = source.constant(pytree.SUPPORTED_NODES[node.kind].flatten_fn)
    children, context = source.unpack(f"{flatten}({name})", 2)
    source.require(f"len({children}) == {len(node.children)}")
    source.require(f"repr({context}) == {source.constant(node.text)}")
    return children


def builder(skeleton: Any, known: int = 0) -> Callable[[Sequence[Any], Sequence[Any]], Any]:
    """A function that makes a value from its leaves. It updates the first `known` caches."""
    source = Source("build", "leaves, objects")
    objects = {number: f"objects[{number}]" for number in range(known)}

    def build(part: Any) -> str:
        if isinstance(part, _Leaf):
            return f"leaves[{part.position}]"
        if isinstance(part, _Plain):
            return source.constant(part.value)
        if isinstance(part, _Node):
            children = "".join(f"{build(child)}, " for child in part.children)
            if part.kind in (list, tuple):
                return source.variable(f"[{children}]" if part.kind is list else f"({children})")
            unflatten = source.constant(pytree.SUPPORTED_NODES[part.kind].unflatten_fn)
            return source.variable(f"{unflatten}([{children}], {source.constant(part.context)})")
        if part.number not in objects:
            objects[part.number] = source.variable(f"object.__new__({source.constant(part.kind)})")
        if part.attributes:
            table = source.variable(f"{objects[part.number]}.__dict__")
            for key, child in part.attributes:
                source.add(f"{table}[{source.constant(key)}] = {build(child)}")
        return objects[part.number]

    source.add(f"return {build(skeleton)}")
    return source.compile()
