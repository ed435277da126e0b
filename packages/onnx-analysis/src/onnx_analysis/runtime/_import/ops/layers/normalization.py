"""The normalisations. All work in float32 or wider, whatever `stash_type` asks for."""

from __future__ import annotations

from gpu_vectorize._internal import (
    Ints,
    Tensor,
    Window,
    normalization,
    op,
    ops,
    pooling,
    statistics,
)
from onnx_analysis.runtime._import.ops.table import axes_of, lowers
from onnx_analysis.runtime._import.values import Unsupported, element_type


def _trailing(x: Tensor, axis: int) -> range:
    return range(x.axis(axis), x.ndim)


@lowers("LayerNormalization")
def _layer_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    result, *saved = normalization.layer_norm(x, _trailing(x, axis), scale, bias, epsilon)
    return [result, *(ops.cast(each, element_type(stash_type)) for each in saved)]


@lowers("RMSNormalization")
def _rms_norm(
    x: Tensor,
    scale: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    return ops.cast(
        normalization.rms_norm(x, _trailing(x, axis), scale, epsilon), (scale or x).type
    )


@lowers("GroupNormalization", since=21)
def _group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    return normalization.group_norm(x, num_groups, scale, bias, epsilon)[0]


@lowers("InstanceNormalization")
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return _group_norm(x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


@lowers("BatchNormalization", since=9)
def _batch_norm(
    x: Tensor,
    *parameters: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    outputs: list[bool],
) -> Tensor:
    if training_mode or any(outputs[1:]):
        raise Unsupported("there is no kernel for its training mode")
    batch = x if x.ndim > 1 else x.unsqueeze(1)
    scale, bias, mean, variance = (normalization.per_channel(batch, each) for each in parameters)
    rstd = normalization.inverse_root(ops.widened(variance), epsilon)
    return ops.reshape(normalization.standardized(batch, mean, rstd, scale, bias), x.shape)


@lowers("MeanVarianceNormalization")
def _mean_variance_norm(x: Tensor, *, axes: Ints = (0, 2, 3)) -> Tensor:
    """ONNX's own definition subtracts the square of the mean, which cancels where that is large."""
    wide = ops.widened(x)
    mean, variance = statistics.two_pass_moments(wide, axes_of(x, axes))
    result = ops.map(lambda a, m, v: (a - m) / (op("sqrt", v) + 1e-9), wide, mean, variance)
    return ops.cast(result, x.type)


@lowers("LRN")
def _local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    wide = ops.widened(x).move_axis(1, -1)
    window = Window(max(size, 1), 1, 1, (size - 1) // 2, x.shape[1])
    energy = pooling.pool("add", ops.multiply(wide, wide), [window])
    options = alpha / size, beta, bias
    result = ops.map(lambda a, e, k, p, c: a * op("pow", e * k + c, -p), wide, energy, *options)
    return ops.cast(result, x.type).move_axis(x.ndim - 1, 1)
