"""Whose code a function or a class is, which decides how closely its state is followed."""

from __future__ import annotations

import enum
import functools
import sys
import sysconfig
from collections.abc import Mapping
from typing import Any

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_RUNTIME = frozenset({
    "fx_analysis", "functorch", "gpu_vectorize", "graph_protocol", "irloom", "mpmath", "numpy",
    "sympy", "torch", "torchgen",
})  # fmt: skip
_TORCH_LAYERS = ("torch.nn.", "torch.ao.nn.", "torch.backends.mha.")


class Author(enum.Enum):
    # Python itself, and the machinery that traces. Its globals are no part of a model.
    RUNTIME = enum.auto()
    # An installed package, or torch's layers. It may fill its own caches and registries.
    LIBRARY = enum.auto()
    # Any other code. A graph must do all that it does.
    USER = enum.auto()


def author_of_globals(namespace: Mapping[str, Any]) -> Author:
    return _author(str(namespace.get("__name__")), namespace.get("__file__") or "")


def author_of_class(kind: type) -> Author:
    module = sys.modules.get(kind.__module__)
    return author_of_globals(vars(module)) if module else _author(kind.__module__, "")


@functools.cache
def _author(module: str, file: str) -> Author:
    package = module.partition(".")[0]
    if f"{module}.".startswith(_TORCH_LAYERS):
        return Author.LIBRARY
    if package in _RUNTIME:
        return Author.RUNTIME
    if "site-packages" in file or "dist-packages" in file or package == "transformers":
        return Author.LIBRARY
    if package in sys.stdlib_module_names and (not file or file.startswith(_STANDARD_LIBRARY)):
        return Author.RUNTIME
    return Author.USER
