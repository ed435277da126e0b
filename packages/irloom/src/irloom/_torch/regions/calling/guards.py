"""Telling whether kernels apply to a call, and quickly whether it is like the last one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

from irloom._torch import private

Guard: TypeAlias = Callable[[Sequence[Any]], bool]

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def never(arguments: Sequence[Any]) -> bool:
    return False


def obstacle(arguments: Sequence[Any]) -> str | None:
    """Why a call must go through torch's own ops, which do more here than compute values."""
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    if private.is_tracing():
        return "the call is being traced"
    if private.is_transformed():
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


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether kernels can read a tensor."""
    return type(tensor) in _PLAIN_TYPES and _is_plain_memory(tensor)


def unwrapped(tensors: Iterable[Any]) -> Iterator[torch.Tensor]:
    """With the tensors that a subclass wraps in its place, where they are plain attributes."""
    for x in tensors:
        names = x.__tensor_flatten__()[0] if private.is_wrapper(x) else []
        if names and vars(x).keys() >= set(names):
            yield from unwrapped(vars(x)[name] for name in names)
        else:
            yield x


def _is_plain_memory(tensor: torch.Tensor) -> bool:
    return (
        tensor.layout == torch.strided
        and private.has_storage(tensor)
        and not (tensor.is_nested or tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor())
    )


def guard(arguments: Sequence[Any], *, any_sizes: bool = False) -> Guard:
    """A test that a later call has this one's types, layouts and numbers, and no obstacle.

    With `any_sizes`, the sizes, the strides and the numbers may be others.
    """
    likeness = private.likeness_but_for_sizes if any_sizes else private.likeness
    summary: Callable[[Any], object] = type if any_sizes else repr
    firsts: dict[int, int] = {}  # where each tensor first stands, since the check takes it once
    repeats, others = [], []
    for i, argument in enumerate(arguments):
        if not isinstance(argument, torch.Tensor):
            others.append((i, summary(argument)))
        elif (first := firsts.setdefault(id(argument), i)) != i:
            repeats.append((i, first))
    tensors = list(firsts.values())
    check = likeness(*(arguments[i] for i in tensors))
    is_grad_enabled, count_modes = torch.is_grad_enabled, private.count_dispatch_modes
    grad, default = is_grad_enabled(), torch.get_default_dtype()

    def same_tensors(now: Sequence[Any]) -> bool:
        return (
            check(*now)
            and is_grad_enabled() is grad
            and torch.get_default_dtype() is default
            and not count_modes()
            and not private.is_forward_mode()
        )

    def same_arguments(now: Sequence[Any]) -> bool:
        return (
            all(summary(now[i]) == known for i, known in others)
            and all(now[i] is now[first] for i, first in repeats)
            and same_tensors([now[i] for i in tensors])
        )

    return same_arguments if others or repeats else same_tensors
