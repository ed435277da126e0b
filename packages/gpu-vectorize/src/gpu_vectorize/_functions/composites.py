"""Functions that are defined by other functions."""

from __future__ import annotations

import math

from gpu_vectorize._functions.primitives import erf, exp, log1p, tanh
from gpu_vectorize._functions.record import composite, op
from gpu_vectorize._functions.special.normal import normal_density
from gpu_vectorize._ir import Value

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@composite(aten="rsqrt", formula="rsqrt")
def rsqrt(x: Value) -> Value:
    return 1 / op("sqrt", x)


@composite(aten="relu", onnx="Relu", formula="relu", takes_integers=True)
def relu(x: Value) -> Value:
    return (x <= 0).select(0, x)


@composite(formula="lerp", takes_integers=True)
def lerp(start: Value, end: Value, weight: Value) -> Value:
    if start.type.is_integer:
        return start + weight * (end - start)
    # Starting from the nearer end makes both ends exact.
    near = abs(weight) < 0.5
    return op("fma", near.select(weight, weight - 1), end - start, near.select(start, end))


@composite(takes_integers=True)
def detach(x: Value) -> Value:
    """`x`, which depends on nothing as far as autodiff can see."""
    return x.builder.with_slopes(x, [], _no_slope)


def _no_slope(*_: object) -> Value:
    raise AssertionError("there is no input to take a slope along")


def _sigmoid_slope(x: Value) -> Value:
    lesser = sigmoid(-abs(x))
    return lesser * (1 - lesser)


@composite(
    _sigmoid_slope, scipy="expit", aten="sigmoid special_expit", onnx="Sigmoid", formula="sigmoid"
)
def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def _silu_slope(x: Value) -> Value:
    return sigmoid(x) * op("fma", x, 1 - sigmoid(x), 1)


@composite(_silu_slope, aten="silu", aten_backward="silu_backward", formula="silu")
def silu(x: Value) -> Value:
    return x / (1 + exp(-x))


@composite(sigmoid, scipy="softplus", onnx="Softplus", formula="softplus")
def softplus(x: Value) -> Value:
    return op("maximum", x, 0) + log1p(exp(-abs(x)))


@composite(scipy="log_expit", aten="log_sigmoid", formula="log_sigmoid")
def log_sigmoid(x: Value) -> Value:
    return -softplus(-x)


def _mish_slope(x: Value) -> Value:
    gate = tanh(softplus(x))
    return op("fma", x * sigmoid(x), 1 - gate * gate, gate)


@composite(_mish_slope, aten="mish", aten_backward="mish_backward", onnx="Mish", formula="mish")
def mish(x: Value) -> Value:
    return x * tanh(softplus(x))


def _gelu_gate(x: Value) -> Value:
    """`ndtr`, as torch computes it here: quickly, and with no relative accuracy in the tail."""
    return op("fma", erf(x * math.sqrt(0.5)), 0.5, 0.5)


@composite(lambda x: op("fma", x, normal_density(x), _gelu_gate(x)), onnx="Gelu", formula="gelu")
def gelu(x: Value) -> Value:
    return x * _gelu_gate(x)


def _tanh_gelu_slope(x: Value) -> Value:
    gate = sigmoid(x * op("fma", x * x, 2 * _GELU_SCALE * _GELU_CUBIC, 2 * _GELU_SCALE))
    inner_slope = op("fma", x * x, 6 * _GELU_SCALE * _GELU_CUBIC, 2 * _GELU_SCALE)
    return op("fma", x * gate * (1 - gate), inner_slope, gate)


@composite(_tanh_gelu_slope)
def tanh_gelu(x: Value) -> Value:
    # (1 + tanh(u)) / 2 = sigmoid(2u), which is cheaper and does not cancel.
    return x / (1 + exp(x * op("fma", x * x, -2 * _GELU_SCALE * _GELU_CUBIC, -2 * _GELU_SCALE)))


@composite(aten="hardsigmoid")
def hardsigmoid(x: Value) -> Value:
    return op("minimum", 6, op("maximum", 0, x + 3)) / 6


@composite(aten="hardswish", onnx="HardSwish", formula="hardswish")
def hardswish(x: Value) -> Value:
    return x * hardsigmoid(x)
