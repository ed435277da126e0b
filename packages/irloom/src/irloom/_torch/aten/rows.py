"""Reductions along trailing axes, softmax and the normalisations."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from gpu_vectorize._internal import ir
from irloom._torch.aten.arithmetic import apply, own_dtype
from irloom._torch.aten.table import Arguments, Call, Rule, opmath, register, rowwise
from irloom._torch.regions.indexing import contiguous
from irloom._torch.regions.tensors import Argument, Compute, Formula, Source, Spec, View

Value = ir.Value


def _dim(arguments: Arguments) -> set[int]:
    """The axes that `dim` names. Naming none means all."""
    rank = len(next(iter(arguments.values())).shape)
    dims = arguments.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return {dim % rank for dim in dims if rank}


def _normalized(arguments: Arguments) -> range:
    rank = len(arguments["input"].shape)
    return range(rank - len(arguments["normalized_shape"]), rank)


def _sum(x: Value) -> Value:
    return x.builder.reduce("add", x)


def _max(x: Value) -> Value:
    return x.builder.reduce("maximum", x)


def _min(x: Value) -> Value:
    return x.builder.reduce("minimum", x)


def _count(x: Value) -> Value:
    return x.builder.row_size().cast(x.type)


def _mean(x: Value) -> Value:
    return _sum(x) / _count(x)


_SHAPE = "dim keepdim"
rowwise("sum sum.dim_IntList", _dim, ignore=_SHAPE)(_sum)
rowwise("mean mean.dim", _dim, ignore=_SHAPE)(_mean)
rowwise("amax max max.dim", _dim, ignore=_SHAPE, results=1)(_max)
rowwise("amin min min.dim", _dim, ignore=_SHAPE, results=1)(_min)
rowwise("aminmax", _dim, ignore=_SHAPE)(lambda x: (_min(x), _max(x)))
rowwise("any any.dim any.dims", _dim, ignore=_SHAPE, compute=lambda call: torch.bool)(_max)
rowwise("all all.dim all.dims", _dim, ignore=_SHAPE, compute=lambda call: torch.bool)(_min)


def _var_mean(x: Value, correction: Value | bool | None) -> tuple[Value, Value]:
    """Two passes, since the mean of the squares cancels. `unbiased` is a correction of 0 or 1."""
    mean = _mean(x)
    freedom = apply("maximum", _count(x) - (1 if correction is None else correction), 0)
    return _sum((x - mean) * (x - mean)) / freedom, mean


def _std_mean(x: Value, correction: Value | bool | None) -> tuple[Value, Value]:
    variance, mean = _var_mean(x, correction)
    return apply("sqrt", variance), mean


_SPREADS = {"var": _var_mean, "var_mean": _var_mean, "std": _std_mean, "std_mean": _std_mean}
for _name, _formula in _SPREADS.items():
    _overloads = f"{_name} {_name}.dim {_name}.correction"
    rowwise(_overloads, _dim, alone=True, unrounded="correction", ignore=_SHAPE)(_formula)


_NORMS: dict[object, Callable[[Value], Value]] = {
    1: lambda x: _sum(abs(x)),
    2: lambda x: apply("sqrt", _sum(x * x)),
    math.inf: lambda x: _max(abs(x)),
}


def _refuse_order(arguments: Arguments) -> str | None:
    order = arguments["ord"]
    is_known = order is None or (isinstance(order, int | float) and order in _NORMS)
    return None if is_known else "only the 1-, 2- and infinity norms fuse"


def _refuse_matrix_norm(arguments: Arguments) -> str | None:
    is_matrix = arguments["ord"] is not None and len(_dim(arguments)) > 1
    return "it is a matrix norm" if is_matrix else _refuse_order(arguments)


@rowwise("linalg_vector_norm", _dim, ignore=_SHAPE, refuse=_refuse_order)
@rowwise("linalg_norm", _dim, ignore=_SHAPE, refuse=_refuse_matrix_norm)
def _vector_norm(x: Value, order: Value | None) -> Value:
    return _NORMS[2 if order is None else order.constant](x)


@rowwise("logsumexp special_logsumexp", _dim, alone=True, ignore=_SHAPE)
def _logsumexp(x: Value) -> Value:
    peak = _max(x)
    shift = abs(peak).eq(math.inf).select(0, peak)
    return apply("log", _sum(apply("exp", x - shift))) + shift


@rowwise("softmax.int _softmax special_softmax", _dim, alone=True, ignore="dim half_to_float")
def _softmax(x: Value) -> Value:
    weight = apply("exp", x - _max(x))
    return weight * (1 / _sum(weight))


@rowwise("_safe_softmax", _dim, alone=True, ignore="dim")
def _safe_softmax(x: Value) -> Value:
    return _max(x).eq(-math.inf).select(0, _softmax(x))


@rowwise(
    "log_softmax.int _log_softmax special_log_softmax", _dim, alone=True, ignore="dim half_to_float"
)
def _log_softmax(x: Value) -> Value:
    shifted = x - _max(x)
    return shifted - apply("log", _sum(apply("exp", shifted)))


@rowwise("_softmax_backward_data", _dim, compute=own_dtype, ignore="dim input_dtype")
def _softmax_backward(grad: Value, y: Value) -> Value:
    return y * (grad - _sum(grad * y))


@rowwise("_log_softmax_backward_data", _dim, compute=own_dtype, ignore="dim input_dtype")
def _log_softmax_backward(grad: Value, y: Value) -> Value:
    return grad - apply("exp", y) * _sum(grad)


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    if weight is None:
        return x if bias is None else x + bias
    return x * weight if bias is None else apply("fma", x, weight, bias)


def _rsqrt(x: Value) -> Value:
    return 1 / apply("sqrt", x)


@rowwise(
    "layer_norm native_layer_norm",
    _normalized,
    alone=True,
    unrounded="weight bias",
    ignore="normalized_shape cudnn_enable",
)
def _layer_norm(
    x: Value, weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, Value, Value]:
    variance, mean = _var_mean(x, False)
    rstd = _rsqrt(variance + eps)
    return _affine((x - mean) * rstd, weight, bias), mean, rstd


@rowwise(
    "native_layer_norm_backward",
    _normalized,
    unrounded="mean rstd weight",
    ignore="normalized_shape bias output_mask",
    results=1,
    refuse=lambda arguments: (
        None
        if list(arguments["output_mask"]) == [True, False, False]
        else "torch sums the weight's gradient down the columns in the same pass"
    ),
)
def _layer_norm_backward(
    grad: Value, x: Value, mean: Value, rstd: Value, weight: Value | None
) -> Value:
    grad, normal = _affine(grad, weight, None), (x - mean) * rstd
    return rstd * (grad - _mean(grad) - normal * _mean(grad * normal))


@rowwise(
    "rms_norm _fused_rms_norm",
    _normalized,
    alone=True,
    unrounded="weight",
    ignore="normalized_shape",
)
def _rms_norm(x: Value, weight: Value | None, eps: float | None) -> tuple[Value, Value]:
    rstd = _rsqrt(
        _mean(x * x) + (2.0 ** (-23 if x.type == ir.f32 else -52) if eps is None else eps)
    )
    return _affine(x * rstd, weight, None), rstd


def _channel_scale(variance: Value, weight: Value, eps: float) -> Value:
    return weight * _rsqrt(variance + eps)


def _shift_and_scale(x: Value, mean: Value, scale: Value, bias: Value) -> Value:
    return apply("fma", x - mean, scale, bias)


def _batch_norm(call: Call) -> list[Source | None]:
    """The scale is a tensor of its own, so that channels-last need not divide for each element."""
    given, result = call.arguments, call.result
    dtype = opmath(result.dtype)
    operand = Argument(dtype, dtype)

    def optional(name: str, default: int) -> tuple[Argument, list[View]]:
        absent = given[name] is None
        return (operand._replace(constant=default), []) if absent else (operand, [given[name]])

    def along_channels(view: View) -> View:
        for _ in result.shape[2:]:
            view = view.unsqueeze(1)
        return view.broadcast(result.shape)

    (weight, weights), (bias, biases) = optional("weight", 1), optional("bias", 0)
    channels = result.shape[1:2]
    scale = Compute(
        Spec(dtype, channels, contiguous(channels)),
        Formula("scale", _channel_scale, (operand, weight, given["eps"]), dtype),
        (given["running_var"], *weights),
        heavy=True,
    )
    statistics = map(along_channels, [given["running_mean"], View.whole(scale), *biases])
    formula = Formula("batch_norm", _shift_and_scale, (*[operand] * 3, bias), result.dtype)
    unused: list[Source | None] = [None] * (len(call.results) - 1)
    return [Compute(result, formula, (given["input"], *statistics)), *unused]


def _refuse_batch_statistics(arguments: Arguments) -> str | None:
    return "it takes statistics across the batch" if arguments.get("training") else None


register(
    "batch_norm _native_batch_norm_legit_no_training",
    Rule(_batch_norm, alone=True, refuse=_refuse_batch_statistics, results=1),
)
