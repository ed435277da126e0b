"""A description of the state that a call read.

Patterns say what was found along each path, and not which objects. So a list that is replaced by
an equal one still matches, and no pattern keeps a module or a tensor alive.

    self.scale * x + self.shifts[0]        Composite Model
                                             attributes: Table
                                               "scale":  Number 2.0
                                               "shifts": Composite list
                                                           items: Weight float32[8]

An object that is reached along two paths has one pattern, and must still be one object.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Set
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import torch

_T = TypeVar("_T")
Getter: TypeAlias = Callable[[Any], Any]


@dataclass(eq=False, slots=True)
class Pattern:
    """`name` is the path along which the value was first reached, as in `self.config.eps`."""

    name: str


@dataclass(eq=False, slots=True)
class Constant(Pattern):
    """A value without parts that can change, such as a string, a dtype or a class."""

    value: Any


@dataclass(eq=False, slots=True)
class Number(Constant):
    """An int or a float. One that is an input of the graph may have any value of its type."""

    is_input: bool = False
    is_copied: bool = False  # into the replica, which is what can make it an input


@dataclass(eq=False, slots=True)
class Token(Pattern):
    """The number under which a hook is registered, which differs each time that it is."""


@dataclass(eq=False, slots=True)
class Table(Pattern):
    """A dictionary of which only some entries were read: attributes, globals, or a class's members.

    `keys` are all that it had. A key that it gains matters only if it is among `names`, those that
    the call may have looked for. If the table `is_closed`, the call went through all of its keys.
    `owner` is the class whose members it has, if any.
    """

    keys: Collection[Any]
    names: Set[str]
    entries: dict[Any, Pattern] = field(default_factory=dict)
    is_closed: bool = False
    owner: type | None = None

    def key_that_differs(self, table: dict[Any, Any]) -> Any:
        """A key whose coming or going would have been noticed, or None."""
        keys = list(table)
        if self.is_closed:
            if keys == list(self.keys):
                return None
            return next(iter(set(keys).symmetric_difference(self.keys)), "__dict__")
        present = set(keys)
        gained = present.difference(self.keys) & self.names
        return next(iter(gained or self.entries.keys() - present), None)


@dataclass(eq=False, slots=True)
class Weight(Pattern):
    """A tensor. With no `signature`, the call only overwrote it, and any tensor will do.

    `values` is its `tolist()`, if the call looked at that.
    """

    signature: tuple[Any, ...] | None
    values: Any = None
    attributes: Table | None = None


@dataclass(eq=False, slots=True)
class Composite(Pattern):
    """A container, an object or a function.

    A container has `items`, and a dictionary has `keys` for them. A dictionary that is free to
    grow has a `registry` in their place. `fields` are any parts besides those and the `attributes`,
    such as slots and closure cells.
    """

    kind: type
    is_mutable: bool
    items: list[Pattern] | None = None
    keys: list[Pattern] | None = None
    registry: Table | None = None
    attributes: Table | None = None
    fields: dict[Getter, Pattern] = field(default_factory=dict)
    fields_may_change: bool = True


def signature(tensor: torch.Tensor) -> tuple[Any, ...]:
    """What a graph takes for granted about a weight."""
    is_strided = tensor.layout == torch.strided and not tensor.is_nested
    if not is_strided or torch.nn.parameter.is_lazy(tensor):
        return type(tensor), tensor.dtype, tensor.device, tensor.layout
    return type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride()


def is_same(value: Any, constant: Any) -> bool:
    """Equality that tells 1 from True, and 0.0 from -0.0."""
    if value is constant:
        return True
    if type(value) is not type(constant):
        return False
    if isinstance(value, float):
        return repr(value) == repr(constant)
    if type(value) is tuple:
        return len(value) == len(constant) and all(map(is_same, value, constant))
    return has_value(value) and bool(value == constant)


def has_value(x: Any) -> bool:
    """Whether an object is hashed by its value, which says that it never changes."""
    method: Any = type(x).__hash__
    is_hashed_by_value = method is not None and method is not object.__hash__
    return is_hashed_by_value and not isinstance(x, torch.Tensor | torch.nn.Module)


def attributes_of(x: Any) -> dict[str, Any]:
    """`vars(x)`, without running any of its code."""
    table: dict[str, Any] = object.__getattribute__(x, "__dict__")
    return table


def contents_of(container: Any) -> tuple[list[Any], list[Any]]:
    """The keys and the items of a container, at one instant and without running any of its code."""
    base = builtin_base(type(container))
    if isinstance(container, dict):
        pairs = list(base.items(container))
        return [key for key, _ in pairs], [item for _, item in pairs]
    return [], list(base.__iter__(container))


def once_per_class(function: Callable[[type], _T]) -> Callable[[type], _T]:
    return functools.lru_cache(1024)(function)


@once_per_class
def builtin_base(kind: type) -> Any:
    """The nearest class that is built into Python, which decides how instances are laid out."""
    return next(base for base in kind.__mro__ if base.__flags__ & _IMMUTABLE_TYPE)


_IMMUTABLE_TYPE = 1 << 8
