"""Old names of private modules. Pickles from earlier releases still use them."""

import importlib
import sys

_MOVED = {
    "_call": "_vectorize",
    "_call.function": "_vectorize.function",
    "_frontend": "_python",
    "_frontend.errors": "_python.errors",
    "_frontend.functions": "_python.functions",
    "_frontend.syntax": "_python.syntax",
}


def forward_old_names() -> None:
    for old, new in _MOVED.items():
        sys.modules[f"gpu_vectorize.{old}"] = importlib.import_module(f"gpu_vectorize.{new}")
