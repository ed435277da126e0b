"""Short descriptions of rows, for the summary and for Graphviz."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graph_protocol._support.text import plural

if TYPE_CHECKING:
    from graph_protocol._report.rows import ScopeRow, TensorRow

_TAKEN = {True: "taken", False: "not taken", None: "undecided"}


def tensor_type(tensor: TensorRow) -> str:
    """Such as `float32[batch, 128]`, with `?` for what is not known."""
    dtype = tensor.dtype or "?"
    if tensor.shape is None:
        return dtype
    return f"{dtype}[{', '.join('?' if size is None else str(size) for size in tensor.shape)}]"


def scope_kind(scope: ScopeRow) -> str:
    """Such as `module`, `branch, taken` or `loop, 8 iterations`."""
    if scope.kind == "branch":
        return f"branch, {_TAKEN[scope.taken]}"
    if scope.iterations is not None and scope.kind == "loop":
        return f"loop, {plural(scope.iterations, 'iteration')}"
    return scope.kind
