"""Recognising the random generators of NumPy and of Python, without importing either."""

from __future__ import annotations

import sys
from typing import Any

_CLASSES = ("numpy.random", "Generator"), ("numpy.random", "RandomState"), ("random", "Random")


def is_generator(value: Any) -> bool:
    classes = (getattr(sys.modules.get(module), name, ()) for module, name in _CLASSES)
    return isinstance(value, tuple(classes))


def random_name(callee: Any) -> tuple[str, str] | None:
    """The module and the name of a member of `numpy.random` or `random`.

    Most are methods of a hidden generator, which must be neither inlined nor copied.
    """
    name = getattr(callee, "__name__", None) if callable(callee) else None
    for module in "numpy.random", "random":
        if isinstance(name, str) and getattr(sys.modules.get(module), name, None) is callee:
            return module, name
    return None
