"""Shortcuts for calls on plain tensors that neither a tracer nor a transform is watching."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from gpu_vectorize._ir import Type
from gpu_vectorize._vectorize.arrays.torch.autograd import attach, needs_gradient
from gpu_vectorize._vectorize.arrays.torch.library import DTYPES, device_of, real_tensors
from gpu_vectorize._vectorize.arrays.torch.private import (
    has_storage,
    has_tracer,
    is_transformed,
    is_unwatched,
    likeness,
)
from gpu_vectorize._vectorize.calls.call import Call
from gpu_vectorize._vectorize.calls.geometry import Geometry
from gpu_vectorize._vectorize.calls.templates import ArrayClass, Templates


def _key(x: torch.Tensor) -> tuple[Hashable, ...] | None:
    is_differentiated = x.requires_grad and torch.is_grad_enabled()
    try:
        return x.dtype, x.shape, x.stride(), x.get_device(), type(x), is_differentiated
    except RuntimeError:  # it is sparse or nested
        return None


def _templates(call: Call) -> Templates | None:
    tensors = [x for x in call.values if isinstance(x, torch.Tensor)]
    if call.out is not None or has_tracer() or is_transformed() or not all(map(_is_real, tensors)):
        return None
    device = device_of(tensors)
    return Templates(
        real_tensors(device),
        "{0}.data_ptr()",
        functools.partial(_allocator, device),
        conditions=("(address := {0}.data_ptr()) and not address % {0}.itemsize",),
        guard=is_unwatched,
        likeness=likeness,
        attach=attach if needs_gradient(tensors) else None,
    )


def _is_real(x: torch.Tensor) -> bool:
    return x.layout == torch.strided and has_storage(x) and not x.is_meta


def _allocator(device: torch.device, type_: Type, geometry: Geometry) -> Callable[[], Any]:
    strides = [stride // type_.itemsize for stride in geometry.strides]
    return functools.partial(
        torch.empty_strided, geometry.shape, strides, dtype=DTYPES[type_], device=device
    )


CLASSES: dict[type, ArrayClass] = dict.fromkeys(
    (torch.Tensor, torch.nn.Parameter), ArrayClass(_key, _templates)
)
