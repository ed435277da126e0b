"""Convolutions and their gradients on the CPU, in one to three dimensions."""

from __future__ import annotations

from collections.abc import Sequence

from gpu_vectorize._internal import (
    Shape,
    ShapeError,
    Tensor,
    Window,
    convolution,
    ops,
    statistics,
    strides,
)
from irloom._torch.aten import layouts
from irloom._torch.aten.dtypes import Unsupported
from irloom._torch.aten.layers.pooling import for_each_axis, sliding_windows
from irloom._torch.aten.layers.products import biased, require_kernels
from irloom._torch.aten.layouts import Arguments
from irloom._torch.aten.table import ALONE_ON_CPU, lowers


def _layout(shape: Shape, arguments: Arguments) -> Shape:
    """Eager adds any missing batch, and takes a 1-D input as a contiguous image of one row."""
    x, weight = arguments["input"], arguments["weight"]
    if x.ndim < weight.ndim:
        return _layout((1, *shape), {**arguments, "input": x.unsqueeze(0)})[1:]
    if len(shape) == 3 and layouts.looks_channels_last(weight.unsqueeze(2)):
        return shape[1] * shape[2], 1, shape[1]
    if len(shape) > 3 and any(map(layouts.looks_channels_last, (x, weight))):
        if len(shape) == 5 and (arguments.get("transposed") or max(arguments["dilation"]) > 1):
            raise Unsupported("the strides of its result depend on the kernel that torch picks")
        return strides.channels_last(shape)
    return layouts.contiguous(shape, {})


def _windows(
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> list[Window]:
    options = {"stride": stride, "padding": padding, "dilation": dilation, "ceil_mode": False}
    return sliding_windows(weight.ndim - 2, {"self": x, "kernel_size": weight.shape[2:], **options})


def _transposed_windows(x: Tensor, weight: Tensor, *options: Sequence[int]) -> list[Window]:
    """The options are the stride, the padding, the dilation and the padding of the result."""
    windows = []
    for length, size, step, pad, dilation, extra in zip(
        x.shape[2:], weight.shape[2:], *(for_each_axis(n, x.ndim - 2) for n in options), strict=True
    ):
        count = Window(size, step, dilation, pad, length).reach - 2 * pad + extra
        if count < 1:
            raise ShapeError(f"a padding of {pad} leaves nothing of a transposed convolution")
        windows.append(Window(size, step, dilation, pad, count))
    return windows


@lowers("convolution conv1d conv2d conv3d", layout=_layout, **ALONE_ON_CPU)
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    transposed: bool = False,
    output_padding: Sequence[int] = (0,),
) -> Tensor:
    require_kernels(x, weight)
    batch = x if x.ndim == weight.ndim else x.unsqueeze(0)
    if transposed:
        windows = _transposed_windows(batch, weight, stride, padding, dilation, output_padding)
        result = convolution.convolve_transposed(batch, weight, windows, groups)
    else:
        windows = _windows(batch, weight, stride, padding, dilation)
        result = convolution.convolve(batch, weight, windows, groups)
    result = biased(result, bias and ops.reshape(bias, (bias.size, *[1] * len(windows))), x.type)
    return result if batch is x else result.squeeze(0)


@lowers("convolution_backward", layout=_layout, **ALONE_ON_CPU)
def _convolution_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    groups: int,
    output_mask: Sequence[bool],
) -> list[Tensor | None]:
    """A convolution and its transpose are each other's gradients."""
    require_kernels(grad_output, input, weight)
    wide, narrow = (grad_output, input) if transposed else (input, grad_output)
    windows = _windows(wide, weight, stride, padding, dilation)
    windows = [x._replace(count=n) for x, n in zip(windows, narrow.shape[2:], strict=True)]
    if transposed:
        of_input = convolution.convolve(grad_output, weight, windows, groups)
    else:
        spread = [x._replace(count=n) for x, n in zip(windows, wide.shape[2:], strict=True)]
        of_input = convolution.convolve_transposed(grad_output, weight, spread, groups)
    of_weight = convolution.filter_gradient(wide, narrow, windows, groups)
    others = [0, *range(2, input.ndim)]
    of_bias = statistics.reduce("add", ops.widened(grad_output), others).squeeze(*others)
    pairs = zip((of_input, of_weight, of_bias), output_mask, strict=True)
    return [ops.cast(x, input.type) if is_wanted else None for x, is_wanted in pairs]
