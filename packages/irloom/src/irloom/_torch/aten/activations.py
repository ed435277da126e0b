"""Activation functions and their gradients."""

from __future__ import annotations

import math

from gpu_vectorize._internal import ir
from irloom._torch.aten.arithmetic import apply, clamp
from irloom._torch.aten.table import Call, Rule, opmath, pointwise, register
from irloom._torch.regions.tensors import Argument, Compute, Formula, Source

Value = ir.Value

_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805

pointwise("relu")(lambda x: (x < 0).select(0, x))
pointwise("relu6")(lambda x: clamp(x, 0, 6))
pointwise("threshold")(lambda x, threshold, value: (x <= threshold).select(value, x))
pointwise("leaky_relu", unrounded="negative_slope")(lambda x, slope: (x > 0).select(x, x * slope))
pointwise("hardsigmoid")(lambda x: clamp(x + 3, 0, 6) / 6)
pointwise("hardswish")(lambda x: x * clamp(x + 3, 0, 6) / 6)
pointwise("hardshrink")(lambda x, width: (abs(x) <= width).select(0, x))
pointwise("mish", heavy=True)(lambda x: x * apply("tanh", apply("log1p", apply("exp", x))))

pointwise("threshold_backward")(lambda grad, x, threshold: (x <= threshold).select(0, grad))
pointwise("sigmoid_backward")(lambda grad, y: grad * (1 - y) * y)
pointwise("tanh_backward")(lambda grad, y: grad * apply("fma", -y, y, 1))


@pointwise("sigmoid special_expit", heavy=True)
def _sigmoid(x: Value) -> Value:
    return 1 / (1 + apply("exp", -x))


@pointwise("silu", heavy=True)
def _silu(x: Value) -> Value:
    return x / (1 + apply("exp", -x))


def _gated(x: Value, gate: Value) -> Value:
    return x * _sigmoid(gate)


def _glu(call: Call) -> list[Source]:
    both, (dtype, shape, _) = call.arguments["self"], call.result
    axis = call.arguments["dim"] % len(shape)
    halves = both.narrow(axis, 0, shape[axis]), both.narrow(axis, shape[axis], 2 * shape[axis])
    formula = Formula("glu", _gated, (Argument(dtype, opmath(dtype)),) * 2, dtype)
    return [Compute(call.result, formula, halves, heavy=True)]


register("glu", Rule(_glu, alone=True))


@pointwise("silu_backward", heavy=True)
def _silu_backward(grad: Value, x: Value) -> Value:
    gate = _sigmoid(x)
    return grad * gate * apply("fma", x, 1 - gate, 1)


def _gelu_inner(x: Value, factor: float) -> Value:
    scale = factor * _GELU_SCALE
    return x * apply("fma", x * x, scale * _GELU_CUBIC, scale)


def _normal_cdf(x: Value) -> Value:
    return apply("fma", apply("erf", x * math.sqrt(0.5)), 0.5, 0.5)


@pointwise("gelu", heavy=True)
def _gelu(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 = sigmoid(2u), which is cheaper and does not cancel.
        return x / (1 + apply("exp", _gelu_inner(x, -2)))
    return x * _normal_cdf(x)


@pointwise("gelu_backward", heavy=True)
def _gelu_backward(grad: Value, x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        gate = _sigmoid(_gelu_inner(x, 2))
        slope = apply("fma", x * x, 6 * _GELU_SCALE * _GELU_CUBIC, 2 * _GELU_SCALE)
        return grad * apply("fma", x * gate * (1 - gate), slope, gate)
    density = apply("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * apply("fma", x, density, _normal_cdf(x))


@pointwise("softplus", heavy=True, unrounded="beta threshold")
def _softplus(x: Value, beta: Value, threshold: Value) -> Value:
    return (x * beta > threshold).select(x, apply("log1p", apply("exp", x * beta)) / beta)


@pointwise("softplus_backward", heavy=True, unrounded="beta threshold")
def _softplus_backward(grad: Value, x: Value, beta: Value, threshold: Value) -> Value:
    grown = apply("exp", x * beta)
    return (x * beta > threshold).select(grad, grad * grown / (grown + 1))


@pointwise("log_sigmoid", heavy=True)
def _log_sigmoid(x: Value) -> Value:
    return apply("minimum", x, 0) - apply("log1p", apply("exp", -abs(x)))


@pointwise("elu", heavy=True, unrounded="alpha scale input_scale")
def _elu(x: Value, alpha: ir.Operand, scale: ir.Operand, input_scale: ir.Operand) -> Value:
    return (x < 0).select(apply("expm1", x * input_scale) * (alpha * scale), x * scale)


pointwise("selu", heavy=True)(lambda x: _elu(x, _SELU_ALPHA, _SELU_SCALE, 1))
pointwise("celu", heavy=True, unrounded="alpha")(lambda x, alpha: _elu(x, alpha, 1, 1 / alpha))


@pointwise("elu_backward", heavy=True, unrounded="alpha scale input_scale")
def _elu_backward(
    grad: Value, alpha: Value, scale: Value, input_scale: Value, is_result: bool, x: Value
) -> Value:
    below = x + alpha * scale if is_result else alpha * scale * apply("exp", x * input_scale)
    return grad * (x > 0).select(scale, input_scale * below)


@pointwise("leaky_relu_backward", unrounded="negative_slope", ignore="self_is_result")
def _leaky_relu_backward(grad: Value, x: Value, slope: Value) -> Value:
    return (x > 0).select(grad, grad * slope)


@pointwise("hardtanh_backward", unrounded="min_val max_val")
def _hardtanh_backward(grad: Value, x: Value, low: Value, high: Value) -> Value:
    return ((x > low) & (x < high)).select(grad, 0)


@pointwise("native_dropout_backward")
def _dropout_backward(grad: Value, mask: Value, scale: float) -> Value:
    return grad * mask.cast(grad.type) * scale
