"""The private modules and functions of torch that the fuser uses. Look here when torch changes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import guards
from torch._decomp import decomposition_table, pre_autograd_decomposition_table
from torch._ops import OpOverload
from torch.autograd import forward_ad, profiler
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "OpOverload",
    "TorchDispatchMode",
    "decomposition_table",
    "pre_autograd_decomposition_table",
    "pytree",
]

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_TRACING_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())
_guards: Any = guards  # whose stubs are wrong

assume: Callable[..., None] = torch._check
count_dispatch_modes = torch._C._len_torch_dispatch_stack
has_storage = torch._C._has_storage
no_torch_function: Any = torch._C._disabled_torch_function_impl
# Half the cost of `torch.empty_strided`, since it goes around the dispatcher.
empty_strided_cpu: Callable[..., torch.Tensor] = _guards._empty_strided_cpu
# A tensor on another's memory that autograd does not take for a view of it.
reinterpret: Callable[..., torch.Tensor] = _guards._reinterpret_tensor


def likeness(*tensors: torch.Tensor) -> Callable[..., bool]:
    """A test, in C++, that other tensors have these types, layouts and dispatch keys.

    The keys include the thread's own, so it also notices autocast and function transforms. It
    overlooks tracing modes, and fails if a tensor is given twice.
    """
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_tracing() -> bool:
    return (
        torch._C._is_tracing()
        or any(map(torch._C._get_dispatch_mode, _TRACING_MODES))
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or is_forward_mode()


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def aot_backend(**compilers: Any) -> Callable[..., Any]:
    """A backend that lowers a graph to ATen, splits off its backward pass and compiles both."""
    # Dynamo takes seconds to import, and a loaded model runs without it.
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    return aot_autograd(
        **compilers,
        # Saves fewer tensors for the backward pass, by recomputing what is cheap once fused.
        partition_fn=min_cut_rematerialization_partition,
        # Writes to inputs stay in the graph, where a kernel makes them in place.
        keep_inference_input_mutations=True,
    )


def forward_metadata() -> Any:
    """What AOTAutograd knows of the graph that is being compiled, or None."""
    context = torch._guards.TracingContext.try_get()
    return context and context.fw_metadata
