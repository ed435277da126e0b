"""The activations that take options, and gradients that torch's decompositions get differently."""

from __future__ import annotations

from gpu_vectorize._internal import Value, composites, op
from irloom._torch.aten import layouts
from irloom._torch.aten.elementwise.pointwise import pointwise

_GELUS = {"none": composites.gelu, "tanh": composites.tanh_gelu}

pointwise("gelu")(lambda x, approximate: _GELUS[approximate](x))
pointwise("gelu_backward")(lambda grad, x, approximate: _GELUS[approximate].gradient(grad, x))
pointwise("sigmoid_backward")(lambda grad, y: grad * (1 - y) * y)
pointwise("tanh_backward")(lambda grad, y: grad * op("fma", -y, y, 1))
pointwise("log_sigmoid_backward", ignore="buffer")(composites.log_sigmoid.gradient)
pointwise("hardshrink")(lambda x, width: (abs(x) <= width).select(0, x))
pointwise("hardshrink_backward softshrink_backward")(
    lambda grad, x, width: (abs(x) > width).select(grad, 0)
)
pointwise("leaky_relu", unrounded="negative_slope")(lambda x, slope: (x > 0).select(x, x * slope))


@pointwise("threshold", unrounded="threshold")
def _threshold(x: Value, threshold: Value, value: Value) -> Value:
    return (x <= threshold).select(value, x)


@pointwise("threshold_backward", unrounded="threshold", layout=layouts.led_by("self"))
def _threshold_backward(grad: Value, x: Value, threshold: Value) -> Value:
    return (x <= threshold).select(0, grad)


@pointwise("hardtanh_backward", unrounded="min_val max_val")
def _hardtanh_backward(grad: Value, x: Value, low: Value, high: Value) -> Value:
    return ((x > low) & (x < high)).select(grad, 0)


@pointwise("elu_backward", unrounded="alpha scale input_scale")
def _elu_backward(
    grad: Value, alpha: Value, scale: Value, input_scale: Value, is_result: bool, x: Value
) -> Value:
    below = x + alpha * scale if is_result else alpha * scale * op("exp", x * input_scale)
    return grad * (x > 0).select(scale, input_scale * below)


@pointwise("hardswish_backward")
def _hardswish_backward(grad: Value, x: Value) -> Value:
    return (x >= 3).select(grad, (x <= -3).select(0, grad * (x / 3 + 0.5)))


@pointwise("native_dropout_backward", "float")
def _dropout_backward(grad: Value, mask: Value, scale: float) -> Value:
    return grad * mask.cast(grad.type) * scale


@pointwise("softplus", unrounded="beta threshold")
def _softplus(x: Value, beta: Value, threshold: Value) -> Value:
    return (x * beta > threshold).select(x, composites.softplus(x * beta) / beta)


@pointwise("softplus_backward", unrounded="beta threshold")
def _softplus_backward(grad: Value, x: Value, beta: Value, threshold: Value) -> Value:
    return (x * beta > threshold).select(grad, composites.softplus.gradient(grad, x * beta))
