"""Finding the operator schemas behind a call, however the tracer spelled it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fx_analysis._private import NATIVE_NAMESPACES, OpOverload, OpOverloadPacket, has_kernel

_NAMESPACES = torch, torch.Tensor, torch.nn.functional, *NATIVE_NAMESPACES


def is_torch_function(target: Any) -> bool:
    """Whether `target` is one of torch's own tensor functions, and not a namesake."""
    name = getattr(target, "__name__", "")
    return any(getattr(namespace, name, None) is target for namespace in _NAMESPACES)


def overloads(node: fx.Node) -> tuple[OpOverload, ...]:
    """The operators that a call may resolve to, or none if it has no schema.

    An exported graph names one overload. A method or function stands for every overload of the ATen
    operator of its name, but for those with `out` arguments, which callers handle by keyword.
    """
    target = node.target
    if isinstance(target, OpOverload):
        return (target,)
    if isinstance(target, OpOverloadPacket):
        return _eager_overloads(target)
    if node.op == "call_method":
        return _named(str(target))
    if node.op == "call_function" and is_torch_function(target):
        return _named(getattr(target, "__name__", ""))
    return ()


def bind(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every parameter of the schema with its argument, its default, or None."""
    if "input" in kwargs:  # Python's name for what a schema calls `self`
        kwargs = {"self": kwargs["input"], **kwargs}
    return {
        name: args[n] if is_positional and n < len(args) else kwargs.get(name, default)
        for n, (name, default, is_positional) in enumerate(_parameters(operator))
    }


@functools.cache
def _parameters(operator: OpOverload) -> list[tuple[str, Any, bool]]:
    return [(x.name, x.default_value, not x.kwarg_only) for x in operator._schema.arguments]


def arguments(node: fx.Node, operator: OpOverload | None) -> dict[str, Any]:
    """A call's arguments by name. A function written in Python has its own order and defaults."""
    if inspect.isfunction(node.target):
        try:
            bound = _signature(node.target).bind(*node.args, **node.kwargs)
        except TypeError:
            return dict(node.kwargs)
        bound.apply_defaults()
        return bound.arguments
    return bind(operator, node.args, node.kwargs) if operator else dict(node.kwargs)


_signature = functools.cache(inspect.signature)


@functools.cache
def _named(name: str) -> tuple[OpOverload, ...]:
    packet = getattr(torch.ops.aten, name, None)
    return _eager_overloads(packet) if isinstance(packet, OpOverloadPacket) else ()


@functools.cache
def _eager_overloads(packet: OpOverloadPacket) -> tuple[OpOverload, ...]:
    # TorchScript adds overloads for lists and numbers, such as a `sort` that works in place.
    return tuple(
        operator
        for operator in (getattr(packet, name) for name in packet.overloads())
        if has_kernel(operator)
        and not any(parameter.is_out for parameter in operator._schema.arguments)
    )
