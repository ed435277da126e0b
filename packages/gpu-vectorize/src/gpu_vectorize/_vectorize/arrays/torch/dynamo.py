"""Where `torch.compile` stops reading our Python. This is imported only once Dynamo has been."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from gpu_vectorize._vectorize.arrays.torch.call import handle
from gpu_vectorize._vectorize.calls.call import Call
from gpu_vectorize._vectorize.calls.specializer import SPECIALIZERS, Specializer


def intercept(specializer: Specializer, call: Call, proceed: Callable[[Call], Any]) -> Any:
    """While Dynamo traces, a call on tensors becomes a node. Any other runs out of its sight."""
    if torch.compiler.is_dynamo_compiling() and any(
        isinstance(operand, torch.Tensor) for operand in call.operands
    ):
        return _inside_graph(specializer.name, call.values, call.names, call.out, call.where)
    return _outside_graph(proceed, call)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _inside_graph(name: str, values: Any, names: Any, out: Any, where: Any) -> Any:
    """A graph can hold tensors, numbers and text, so the function travels as its unique name."""
    return handle(None, SPECIALIZERS[name], Call(tuple(values), tuple(names), out, where))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outside_graph(proceed: Callable[[Call], Any], call: Call) -> Any:
    return proceed(call)
