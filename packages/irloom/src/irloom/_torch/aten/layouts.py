"""The strides that eager torch gives a new tensor.

Kernels may lay out their intermediates as they like. These strides decide only what a view
aliases, and how a region's results are stored. Each rule takes the result's shape and the op's
arguments, in which tensors have eager's layouts.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

from gpu_vectorize._internal import Shape, Tensor, ops, replaced, strides
from irloom._torch.aten.dtypes import Unsupported
from irloom._torch.private import OpOverload

Arguments: TypeAlias = Mapping[str, Any]
Layout: TypeAlias = Callable[[Shape, Arguments], Shape]


def first_tensor(arguments: Arguments) -> Tensor:
    return next(x for x in arguments.values() if isinstance(x, Tensor))


def contiguous(shape: Shape, arguments: Arguments) -> Shape:
    return strides.row_major(shape)


def is_contiguous(x: Tensor) -> bool:
    return strides.same_layout(x.shape, x.strides, strides.row_major(x.shape))


def elementwise(shape: Shape, arguments: Arguments) -> Shape:
    """The order of the operands, as TensorIterator finds it."""
    operands = [x for x in arguments.values() if isinstance(x, Tensor) and x.shape]
    if all(x.ndim == len(shape) and x.shape == shape and is_contiguous(x) for x in operands):
        return strides.row_major(shape)
    return ops.strides_like(shape, [x.expand(shape) for x in operands])


def led_by(name: str) -> Layout:
    """As `elementwise`, for a kernel that takes this argument as its first operand."""
    return lambda shape, arguments: elementwise(shape, {name: arguments[name], **arguments})


def requested(shape: Shape, arguments: Arguments) -> Shape:
    """That of `memory_format`, which by default is contiguous."""
    is_image = arguments.get("memory_format") in (torch.channels_last, torch.channels_last_3d)
    return strides.channels_last(shape) if is_image else strides.row_major(shape)


def preserved(shape: Shape, arguments: Arguments) -> Shape:
    """That of `memory_format`, which by default keeps the order of the first tensor."""
    memory_format, x = arguments.get("memory_format"), first_tensor(arguments)
    if memory_format not in (None, torch.preserve_format) or x.ndim != len(shape):
        return requested(shape, arguments)
    if x.shape == shape and strides.is_dense(shape, x.strides):
        return x.strides
    return strides.dense_strides(shape, strides.memory_order(x.shape, x.strides))


def scattered_into(shape: Shape, arguments: Arguments) -> Shape:
    """That of `slice_scatter` and the like, which copy even the gaps between the elements."""
    x = arguments["self"]
    if not (strides.is_dense(shape, x.strides) or 0 in x.strides):
        raise Unsupported("its result keeps the gaps of its input")
    return preserved(shape, arguments)


def looks_channels_last(x: Tensor) -> bool:
    """`suggest_memory_format`: strides grow from the channels through the pixels to the batch."""
    if x.ndim not in (4, 5) or not x.strides[1]:
        return False
    reach = 0
    for axis in (1, *reversed(range(2, x.ndim)), 0):
        if x.strides[axis] < reach or (axis == 0 and reach == x.strides[1]):
            return False
        reach = x.strides[axis] * x.shape[axis]
    return True


def suggested(shape: Shape, arguments: Arguments) -> Shape:
    """Channels last if the input looks so, and otherwise contiguous."""
    x = arguments.get("input") or arguments.get("self") or first_tensor(arguments)
    is_image = x.ndim == len(shape) and looks_channels_last(x)
    return strides.channels_last(shape) if is_image else strides.row_major(shape)


def concatenated(shape: Shape, arguments: Arguments) -> Shape:
    is_image = len(shape) in (4, 5) and all(map(looks_channels_last, arguments["tensors"]))
    return strides.channels_last(shape) if is_image else strides.row_major(shape)


def stacked(shape: Shape, arguments: Arguments) -> Shape:
    """Unless the new axis is the last, torch concatenates the tensors and views the result."""
    parts, axis = arguments["tensors"], arguments["dim"] % len(shape)
    if axis == parts[0].ndim:
        return concatenated(shape, {"tensors": [x.unsqueeze(axis) for x in parts]})
    joined = replaced(parts[0].shape, axis, shape[axis] * shape[axis + 1])
    return strides.reshaped_strides(joined, concatenated(joined, arguments), shape) or ()


def _like_operands(shape: Shape, arguments: Arguments) -> Shape:
    """As `elementwise`, for a result that may have been reduced, as a loss is."""
    operands = {
        name: x
        for name, x in arguments.items()
        if isinstance(x, Tensor)
        and x.ndim <= len(shape)
        and all(own in (1, size) for own, size in zip(x.shape[::-1], shape[::-1], strict=False))
    }
    return elementwise(shape, operands)


_KERNEL_LAYOUTS: dict[str, Layout | None] = {
    name: layout
    for layout, names in {
        suggested: """max_unpool2d native_batch_norm_backward native_group_norm_backward
            pixel_shuffle pixel_unshuffle channel_shuffle reflection_pad2d_backward
            reflection_pad3d_backward""",
        _like_operands: """mse_loss mse_loss_backward smooth_l1_loss huber_loss _prelu_kernel
            hardsigmoid_backward leaky_relu_backward
            binary_cross_entropy_with_logits soft_margin_loss""",
        preserved: "glu",
        contiguous: """mvlgamma nll_loss_forward nll_loss2d_forward nll_loss2d_backward""",
        None: "rot90 _unsafe_masked_index_put_accumulate",
    }.items()
    for name in names.split()
}


def of_kernel(op: OpOverload, defined: Tensor, arguments: Arguments) -> Shape:
    """The strides of an op that eager has a kernel for, given those that its definition gave.

    torch's definitions are not exact about strides. So unless the op's rule is known, or its
    definition agrees with the usual one, the op stays with torch.
    """
    usual = _like_operands if torch.Tag.pointwise in op.tags else None
    name = op.overloadpacket.__name__
    if layout := _KERNEL_LAYOUTS.get(name, usual):
        return layout(defined.shape, arguments)
    if name in _KERNEL_LAYOUTS:
        return preserved(defined.shape, {"self": defined})
    if strides.is_dense(defined.shape, defined.strides) and not is_contiguous(defined):
        raise Unsupported("the strides of its result are not known for these inputs")
    return strides.row_major(defined.shape)
