"""The normalisations. Each works in float32 or wider, and rounds its result once."""

from __future__ import annotations

from gpu_vectorize._functions import composites, op
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.ops import multiply, widened
from gpu_vectorize._tensor.ir.strides import ShapeError
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library.arrays import statistics
from gpu_vectorize._tensor.library.arrays.statistics import Axes


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """`x * weight + bias`, in the type of `x`."""
    weight, bias = (each and ops.cast(each, x.type) for each in (weight, bias))
    if weight and bias:
        return ops.map(lambda a, w, b: op("fma", a, w, b), x, weight, bias)
    x = multiply(x, weight) if weight else x
    return ops.map(lambda a, b: a + b, x, bias) if bias else x


def inverse_root(variance: Tensor, eps: float) -> Tensor:
    return ops.map(lambda v, eps: composites.rsqrt(v + eps), variance, eps)


def per_channel(x: Tensor, parameter: Tensor) -> Tensor:
    """One number for each channel, shaped to broadcast against (batch, channels, *space)."""
    return ops.reshape(parameter, (x.shape[1], *[1] * (x.ndim - 2)))


def standardized(
    x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """The scale is a tensor of its own, so that each element takes a subtraction and an FMA."""
    wide = widened(x)
    deviation = ops.map(lambda a, m: a - m, wide, ops.cast(mean, wide.type))
    scale = affine(ops.cast(rstd, wide.type), weight, None)
    return ops.cast(affine(deviation, scale, bias), x.type)


def layer_norm(
    x: Tensor, axes: Axes, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean, and the reciprocal of the standard deviation."""
    wide = widened(x)
    mean, variance = statistics.two_pass_moments(wide, axes)
    deviation, rstd = ops.map(lambda a, m: a - m, wide, mean), inverse_root(variance, eps)
    return ops.cast(affine(multiply(deviation, rstd), weight, bias), x.type), mean, rstd


def rms_norm(x: Tensor, axes: Axes, weight: Tensor | None, eps: float) -> Tensor:
    wide = widened(x)
    square = statistics.mean(multiply(wide, wide), axes)
    return ops.cast(affine(multiply(wide, inverse_root(square, eps)), weight, None), x.type)


def group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """As `layer_norm`, over groups of channels. The statistics have the shape (batch, groups)."""
    if groups < 1 or x.shape[1] % groups:
        raise ShapeError(f"{x.shape[1]} channels do not fall into {groups} groups")
    batch, width = x.shape[0], x.shape[1] // groups
    if x.ndim > 2 and x.strides[1] == 1 < x.strides[-1]:
        # Whole pixels fill the vectors, where the few channels of one group would not.
        each = statistics.moments(x, range(2, x.ndim))
        means, variances = (ops.reshape(y, (batch, groups, width)) for y in each)
        mean, between = statistics.two_pass_moments(means, [2])
        variance = ops.map(lambda a, b: a + b, statistics.mean(variances, [2]), between)
    else:
        mean, variance = statistics.moments(x.split_axis(1, groups, width), range(2, x.ndim + 1))
    mean, rstd = (ops.reshape(y, (batch, groups)) for y in (mean, inverse_root(variance, eps)))

    def by_channel(y: Tensor) -> Tensor:
        spread = y.unsqueeze(2).expand((batch, groups, width))
        return ops.reshape(spread, (*x.shape[:2], *[1] * (x.ndim - 2)))

    weight, bias = (each and per_channel(x, each) for each in (weight, bias))
    return standardized(x, by_channel(mean), by_channel(rstd), weight, bias), mean, rstd
