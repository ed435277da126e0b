"""The private functions of torch that calls on tensors use. Look here when torch changes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import guards
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.autograd import forward_ad

has_storage = torch._C._has_storage
_count_dispatch_modes = torch._C._len_torch_dispatch_stack


def has_tracer() -> bool:
    return bool(_count_dispatch_modes() or torch._C._is_tracing())


def is_transformed() -> bool:
    """Whether tensors may carry a tangent or a batch dimension beside their memory."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def count_forward_modes() -> int:
    return sum(level.key() == TransformType.Jvp for level in get_interpreter_stack() or ())


def likeness(x: torch.Tensor) -> Callable[..., bool]:
    """This compares dispatch keys, the thread's too, and so notices lazy views and transforms."""
    make: Any = guards.TensorGuards  # whose stubs are wrong
    check: Callable[..., bool] = make(x, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return check


def is_unwatched() -> bool:
    """Whether none of the modes is on that `likeness` overlooks."""
    return not _count_dispatch_modes() and forward_ad._current_level < 0
