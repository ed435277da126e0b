"""How deep a function may call itself. Each level is inlined, and so is a copy of its body.

A call that constants decide on costs no level: `power(x, 5)` unfolds to its end. One that only the
run decides on, as in `if x < 0: return 1 - cdf(-x)`, does. Below the last level the call raises.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Hashable

from gpu_vectorize._python.control.context import Context
from gpu_vectorize._python.source import FunctionNode
from gpu_vectorize._python.ufuncs import Unsupported

MAX_CALL_DEPTH = 48
# By the number of places at which a function calls itself. Any with more gets the last of these.
_LEVELS = {1: 8, 2: 3, 3: 2}


def check_depth(context: Context, key: Hashable, node: FunctionNode) -> None:
    """Refuse a call that is too deep, now or when it is reached."""
    name = getattr(node, "name", "<lambda>")
    depths = [depth for active, depth in context.active if active == key]
    if len(context.active) == MAX_CALL_DEPTH:
        endless = f"`{name}` calls itself over {MAX_CALL_DEPTH} deep, and kernels have no stack"
        nested = f"calls are nested over {MAX_CALL_DEPTH} deep"
        raise Unsupported(endless if depths else nested, "Use a loop.")
    if depths:
        callees = [each.func for each in ast.walk(node) if isinstance(each, ast.Call)]
        places = sum(isinstance(each, ast.Name) and each.id == name for each in callees)
        allowed = _LEVELS[min(max(places, 1), len(_LEVELS))]
        levels = sum(a < b for a, b in itertools.pairwise([*depths, context.depth]))
        message = f"in a kernel `{name}` can call itself only {allowed} deep; use a loop"
        context.require(levels <= allowed, RecursionError, message)
