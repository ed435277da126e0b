"""Reading the world outside a function, and noting what was read so that it can be checked."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any

import numpy as np

ABSENT = object()


class Keywords(dict[str, Any]):
    """The `**kwargs` of an inlined call. Nothing outside can change them, so they need no guard."""


def same(a: Any, b: Any) -> bool:
    """Whether two constants would compile alike. Unlike `==`, it tells 0.0 from -0.0 and from 0."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, float):
        return (a == b or (a != a and b != b)) and math.copysign(1, a) == math.copysign(1, b)
    if isinstance(a, complex):
        return same(a.real, b.real) and same(a.imag, b.imag)
    if isinstance(a, np.generic):
        return bool(a.tobytes() == b.tobytes())
    if isinstance(a, tuple):
        alike = getattr(a, "sites", None) == getattr(b, "sites", None)  # two lists are distinct
        return alike and len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, MethodType):
        return a.__func__ is b.__func__ and a.__self__ is b.__self__
    return isinstance(a, int | str | range | BuiltinMethodType) and a == b


def _unchanged(now: Any, then: tuple[Any, ...]) -> bool:
    return len(now) == len(then) and all(map(operator.is_, now, then))


class Guards:
    """Each method reads something, and adds the condition that it still holds that value.

    The attributes in `pinned`, each an owner, a name and a value, are read from there instead.
    """

    def __init__(self, pinned: Iterable[tuple[Any, str, Any]] = ()) -> None:
        self._pinned = {(id(owner), name): value for owner, name, value in pinned}
        self._conditions: dict[Hashable, str] = {}
        self._scope: dict[str, Any] = {"same": same, "unchanged": _unchanged}

    def item(self, mapping: Any, key: Hashable) -> Any:
        """An entry of a mapping, or `ABSENT`."""
        value = mapping.get(key, ABSENT)
        if value is ABSENT:
            self._add((id(mapping), key), "{1} not in {0}", mapping, key)
        else:
            self._expect((id(mapping), key), "{0}[{1}]", value, mapping, key)
        return value

    def attribute(self, owner: Any, name: str) -> Any:
        """An attribute, or `ABSENT`. The name is an identifier."""
        if (id(owner), name) in self._pinned:
            return self._pinned[id(owner), name]
        if isinstance(owner, ModuleType) and name in vars(owner):
            return self.item(vars(owner), name)
        try:
            value = getattr(owner, name)
        except (AttributeError, ValueError):  # an empty cell raises ValueError
            return ABSENT
        self._expect((id(owner), ".", name), "{0}." + name, value, owner)
        return value

    def contents(self, items: Any) -> tuple[Any, ...]:
        """The items of a list or a set."""
        snapshot = tuple(items)
        self._add(id(items), "unchanged({0}, {1})", items, snapshot)
        return snapshot

    def truth(self, x: Any) -> bool:
        """Whether an object is true."""
        answer = bool(x)
        self._add((id(x), bool), "bool({0}) is {1}", x, answer)
        return answer

    def array(self, array: np.ndarray[Any, Any]) -> None:
        """The contents of an array."""
        state = array.shape, array.dtype, array.tobytes()
        self._add(id(array), "({0}.shape, {0}.dtype, {0}.tobytes()) == {1}", array, state)

    def compile(self) -> Callable[[], bool]:
        """One function that tests every condition. It runs on each call, so it has no loop."""
        test = " and ".join(self._conditions.values()) or "True"
        text = f"def hold():\n try: return {test}\n except Exception: return False"
        exec(text, self._scope)  # the text has no values in it, only names for them
        hold: Callable[[], bool] = self._scope.pop("hold")
        return hold

    def _expect(self, key: Hashable, read: str, value: Any, *objects: Any) -> None:
        old = f"{{{len(objects)}}}"
        self._add(key, f"({read} is {old} or same({read}, {old}))", *objects, value)

    def _add(self, key: Hashable, template: str, *objects: Any) -> None:
        if key not in self._conditions and not isinstance(objects[0], Keywords):
            names = [f"_{len(self._scope) + n}" for n in range(len(objects))]
            self._scope.update(zip(names, objects, strict=True))
            self._conditions[key] = template.format(*names)
