"""Pickles from before `_pickles` name private modules. This one stands in for those that are gone.

Two more of their names are in modules that still exist: `_python.syntax.Syntax`, and `_unpickle`
in `_vectorize.function`.
"""

import pickle
import sys
from typing import Any

from gpu_vectorize._pickles import find_stored

_GONE = """
    _call _call.function _frontend _frontend.errors _frontend.functions _frontend.syntax
    _python.jitted _python.signatures
"""


def forward_old_modules() -> None:
    for name in _GONE.split():
        sys.modules[f"gpu_vectorize.{name}"] = sys.modules[__name__]


def _unpickle(state: bytes) -> Any:
    return find_stored("vectorize")(*pickle.loads(state))


def __getattr__(name: str) -> Any:
    try:
        return find_stored(name)
    except pickle.UnpicklingError:
        raise AttributeError(name) from None
