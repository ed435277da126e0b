"""Telling whether kernels apply to a call, and quickly whether it is like the last one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

Guard: TypeAlias = Callable[[Sequence[Any]], bool]

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_TRACING_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())


def never(arguments: Sequence[Any]) -> bool:
    return False


def obstacle(arguments: Sequence[Any]) -> str | None:
    """Why a call must go through torch's own ops, which do more here than compute values."""
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    if _is_tracing():
        return "the call is being traced"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "a function transform or forward-mode differentiation is active"
    if any(type(tensor) not in _PLAIN_TYPES for tensor in tensors):
        return "an input is a tensor subclass"
    if not all(map(_is_plain_memory, tensors)):
        return "an input is not a plain strided tensor"
    if any(torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")):
        return "autocast is on"
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return "gradients are being recorded; use torch.no_grad(), or torch.compile to train"
    return None


def _is_tracing() -> bool:
    return (
        torch._C._is_tracing()
        or any(map(torch._C._get_dispatch_mode, _TRACING_MODES))
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )


def _is_plain_memory(tensor: torch.Tensor) -> bool:
    return (
        tensor.layout == torch.strided
        and torch._C._has_storage(tensor)
        and not (tensor.is_nested or tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor())
    )


def guard(arguments: Sequence[Any]) -> Guard:
    """A test that a later call has this one's types, layouts and numbers, and no obstacle.

    `TensorGuards` compares types, layouts and dispatch keys in C++. The keys include the thread's
    own, so it also notices autocast and function transforms. It overlooks tracing modes.
    """
    tensors = [i for i, argument in enumerate(arguments) if isinstance(argument, torch.Tensor)]
    others = [(i, repr(a)) for i, a in enumerate(arguments) if not isinstance(a, torch.Tensor)]
    check = TensorGuards(
        *(arguments[i] for i in tensors), dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    is_grad_enabled, count_modes = torch.is_grad_enabled, torch._C._len_torch_dispatch_stack
    grad, default = is_grad_enabled(), torch.get_default_dtype()

    def same_tensors(now: Sequence[Any]) -> bool:
        return (
            check(*now)
            and is_grad_enabled() is grad
            and torch.get_default_dtype() is default
            and not count_modes()
            and forward_ad._current_level < 0
        )

    def same_arguments(now: Sequence[Any]) -> bool:
        same_others = all(repr(now[i]) == text for i, text in others)
        return same_others and same_tensors([now[i] for i in tensors])

    return same_arguments if others else same_tensors
