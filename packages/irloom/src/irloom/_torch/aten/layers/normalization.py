"""Softmax and the normalisations. Each works in float32 or wider, and rounds once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch

from gpu_vectorize._internal import (
    Shape,
    ShapeError,
    Tensor,
    Value,
    ir,
    normalization,
    ops,
    statistics,
)
from irloom._torch.aten import layouts
from irloom._torch.aten.arrays.views import axes_of
from irloom._torch.aten.dtypes import type_of, widened
from irloom._torch.aten.layouts import Arguments
from irloom._torch.aten.table import Rule, by_name, lowers, register
from irloom._torch.private import OpOverload


def _softmaxes(names: str, compute: Callable[[Tensor, Sequence[int]], Tensor]) -> None:
    @lowers(names)
    def lower(
        x: Tensor, dim: int, dtype: torch.dtype | None = None, half_to_float: bool = False
    ) -> Tensor:
        type_ = type_of(dtype) if dtype else ir.f32 if half_to_float else x.type
        return ops.cast(compute(widened(ops.cast(x, type_)), axes_of(x, dim)), type_)


_softmaxes("softmax.int _softmax special_softmax", statistics.softmax)
_softmaxes("log_softmax.int _log_softmax special_log_softmax", statistics.log_softmax)
_softmaxes("_safe_softmax", partial(statistics.softmax, masked_rows="empty"))


@lowers("_softmax_backward_data")
def _softmax_backward(x: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    grad, y = widened(x), widened(output)
    total = statistics.reduce("add", ops.multiply(grad, y), axes_of(x, dim))
    return ops.cast(ops.map(lambda g, y, t: y * (g - t), grad, y, total), type_of(input_dtype))


def _trailing(x: Tensor, shape: Sequence[int]) -> range:
    if x.shape[x.ndim - len(shape) :] != tuple(shape):
        raise ShapeError(f"the shape {x.shape} does not end in {shape}")
    return range(x.ndim - len(shape), x.ndim)


def _statistic_type(x: Tensor, *parameters: Tensor | None) -> ir.Type:
    """On the CPU, saved statistics have the type of the parameters."""
    return next((each.type for each in parameters if each), x.type)


@lowers("native_layer_norm")
def _native_layer_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> list[Tensor]:
    result, *saved = normalization.layer_norm(x, _trailing(x, normalized_shape), weight, bias, eps)
    return [result, *(ops.cast(each, _statistic_type(x, weight, bias)) for each in saved)]


@lowers("layer_norm")
def _layer_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    return _native_layer_norm(x, normalized_shape, weight, bias, eps)[0]


@lowers("native_layer_norm_backward")
def _layer_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    output_mask: Sequence[bool],
) -> list[Tensor | None]:
    axes, grad, rstd = _trailing(input, normalized_shape), widened(grad_out), widened(rstd)

    def normal() -> Tensor:  # built for each reader, since it costs less than to store it
        return ops.map(lambda a, m, r: (a - m) * r, widened(input), widened(mean), rstd)

    def over_batch(x: Tensor, like: Tensor | None) -> Tensor | None:
        total = statistics.reduce("add", x, range(axes.start)).squeeze(*range(axes.start))
        return like and ops.cast(total, like.type)

    scaled, along_row = normalization.affine(grad, weight, None), normal()
    means = [statistics.mean(x, axes) for x in (scaled, ops.multiply(scaled, along_row))]
    result = ops.map(lambda r, g, n, a, b: r * (g - a - n * b), rstd, scaled, along_row, *means)
    results = (
        ops.cast(result, input.type),
        over_batch(ops.multiply(grad, normal()), weight),
        over_batch(grad, bias),
    )
    return [x if is_wanted else None for x, is_wanted in zip(results, output_mask, strict=True)]


@lowers("rms_norm", layout=layouts.suggested)
def _rms_norm(
    x: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, eps: float | None
) -> Tensor:
    if eps is None:
        eps = 2.0 ** (-52 if x.type == ir.f64 else -23)
    return normalization.rms_norm(x, _trailing(x, normalized_shape), weight, eps)


def _batch_norm_layout(shape: Shape, arguments: Arguments) -> Shape:
    is_plain = layouts.is_contiguous(arguments["input"])
    return (layouts.contiguous if is_plain else layouts.suggested)(shape, arguments)


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    training: bool = False,
) -> list[Tensor | None]:
    """The result, the saved mean and inverse deviation, and the new running statistics."""
    saved = _statistic_type(x, weight, bias, running_mean)
    weight, bias = (each and normalization.per_channel(x, each) for each in (weight, bias))
    if not training:
        assert running_mean and running_var
        rstd = normalization.inverse_root(widened(normalization.per_channel(x, running_var)), eps)
        result = normalization.standardized(
            x, normalization.per_channel(x, running_mean), rstd, weight, bias
        )
        return [result, *[ops.full((0,), 0, saved)] * 2, running_mean, running_var]

    axes = [0, *range(2, x.ndim)]
    count = statistics.count(x, axes)
    if count == 1:
        raise ShapeError("batch statistics need more than one value for each channel")
    mean, variance = statistics.moments(x, axes)
    rstd = normalization.inverse_root(variance, eps)

    unbiased = statistics.corrected(variance, count, 1)

    def moved(running: Tensor | None, batch: Tensor) -> Tensor | None:
        weights = ops.scalar(momentum, ir.f64), ops.scalar(1 - momentum, ir.f64)
        return running and ops.map(_running_average, running, batch.squeeze(*axes), *weights)

    return [
        normalization.standardized(x, mean, rstd, weight, bias),
        *(ops.cast(each.squeeze(*axes), saved) for each in (mean, rstd)),
        moved(running_mean, mean),
        moved(running_var, unbiased),
    ]


def _running_average(old: Value, new: Value, new_weight: Value, old_weight: Value) -> Value:
    return (new * new_weight + old.cast(ir.f64) * old_weight).cast(old.type)


def _batch_norms(names: str, picked: Sequence[int], writes: tuple[str, ...] = ()) -> None:
    whole = by_name(_batch_norm)

    def lower(op: OpOverload, arguments: Arguments) -> list[Tensor | None]:
        results = whole(op, arguments)
        return [results[n] for n in picked]

    register(names, Rule(lower, _batch_norm_layout, writes=writes, alone=True))


_RUNNING = "running_mean", "running_var"
_batch_norms("batch_norm", (0, 3, 4), _RUNNING)
_batch_norms("native_batch_norm _native_batch_norm_legit", range(5), _RUNNING)
_batch_norms("_native_batch_norm_legit_functional", range(5))
_batch_norms("_native_batch_norm_legit_no_training _native_batch_norm_legit.no_stats", range(3))


@lowers("native_group_norm", layout=layouts.suggested)
def _native_group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, group: int, eps: float
) -> list[Tensor]:
    result, *saved = normalization.group_norm(x, group, weight, bias, eps)
    return [result, *(ops.cast(each, _statistic_type(x, weight, bias)) for each in saved)]


@lowers("group_norm", layout=layouts.suggested)
def _group_norm(
    x: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    return _native_group_norm(x, weight, bias, num_groups, eps)[0]
