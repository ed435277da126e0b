"""C's math functions, with C's special values. The CPU inlines them, and CUDA calls libdevice.

A partial derivative takes a derivative `d`, the result `y` and the operands, and gives `d` times
the slope. Where a function has a corner, the choice of subgradient is torch's.
"""

from __future__ import annotations

import math

from gpu_vectorize._functions.approximations import (
    algebraic,
    error_function,
    exponential,
    gamma,
    hyperbolic,
    inverse_trigonometric,
    logarithm,
    power,
    trigonometric,
)
from gpu_vectorize._functions.record import MathFunction, op, primitive
from gpu_vectorize._functions.special.polygamma import digamma
from gpu_vectorize._ir import Value
from gpu_vectorize._passes.autodiff.derivative import Derivative

_LN2, _LN10 = math.log(2), math.log(10)
_ERF_SLOPE = 2 / math.sqrt(math.pi)
_TINY = 2.0**-126  # the reciprocal of anything larger is finite


def _over_squared_norm(d: Value, a: Value, b: Value, numerator: Value) -> Derivative:
    norm = hypot(a, b)
    return Derivative(d * (numerator / norm) / norm, norm.ne(0))


def _modulus(d: Value, y: Value, a: Value, b: Value) -> Value:
    return -d * op("rint", (a - y) / b)


# fmt: off
exp: MathFunction = primitive(
    "exp", 16, exponential.exp, lambda d, y, x: d * y,
    numpy="exp", math="exp", aten="exp", onnx="Exp",
)
exp2: MathFunction = primitive(
    "exp2", 16, exponential.exp2, lambda d, y, x: d * y * _LN2,
    numpy="exp2", math="exp2", scipy="exp2", aten="exp2 special_exp2",
)
expm1: MathFunction = primitive(
    "expm1", 16, exponential.expm1, lambda d, y, x: d * exp(x),
    numpy="expm1", math="expm1", scipy="expm1", aten="expm1 special_expm1", onnx="Expm1",
)
log: MathFunction = primitive(
    "log", 16, logarithm.log, lambda d, y, x: d / x,
    numpy="log", aten="log", onnx="Log",
)
log2: MathFunction = primitive(
    "log2", 16, logarithm.log2, lambda d, y, x: d / (x * _LN2),
    numpy="log2", math="log2", aten="log2",
)
log10: MathFunction = primitive(
    "log10", 16, logarithm.log10, lambda d, y, x: d / (x * _LN10),
    numpy="log10", math="log10", aten="log10",
)
log1p: MathFunction = primitive(
    "log1p", 16, logarithm.log1p, lambda d, y, x: d / (1 + x),
    numpy="log1p", math="log1p", scipy="log1p", aten="log1p special_log1p", onnx="Log1p",
)
sin: MathFunction = primitive(
    "sin", 24, trigonometric.sin, lambda d, y, x: d * cos(x),
    numpy="sin", math="sin", aten="sin", onnx="Sin",
)
cos: MathFunction = primitive(
    "cos", 24, trigonometric.cos, lambda d, y, x: -d * sin(x),
    numpy="cos", math="cos", aten="cos", onnx="Cos",
)
tan: MathFunction = primitive(
    "tan", 24, trigonometric.tan, lambda d, y, x: d * (1 + y * y),
    numpy="tan", math="tan", aten="tan", onnx="Tan",
)
asin: MathFunction = primitive(
    "asin", 24, inverse_trigonometric.asin, lambda d, y, x: d / op("sqrt", (1 - x) * (1 + x)),
    numpy="arcsin", math="asin", aten="asin arcsin", onnx="Asin",
)
acos: MathFunction = primitive(
    "acos", 24, inverse_trigonometric.acos, lambda d, y, x: -d / op("sqrt", (1 - x) * (1 + x)),
    numpy="arccos", math="acos", aten="acos arccos", onnx="Acos",
)
atan: MathFunction = primitive(
    "atan", 24, inverse_trigonometric.atan, lambda d, y, x: d / (1 + x * x),
    numpy="arctan", math="atan", aten="atan arctan", onnx="Atan",
)
atan2: MathFunction = primitive(
    "atan2", 48, inverse_trigonometric.atan2,
    lambda d, y, a, b: _over_squared_norm(d, a, b, b),
    lambda d, y, a, b: _over_squared_norm(d, a, b, -a),
    numpy="arctan2", math="atan2", aten="atan2 arctan2",
)
sinh: MathFunction = primitive(
    "sinh", 24, hyperbolic.sinh, lambda d, y, x: d * cosh(x),
    numpy="sinh", math="sinh", aten="sinh", onnx="Sinh",
)
cosh: MathFunction = primitive(
    "cosh", 24, hyperbolic.cosh, lambda d, y, x: d * sinh(x),
    numpy="cosh", math="cosh", aten="cosh", onnx="Cosh",
)
tanh: MathFunction = primitive(
    "tanh", 24, hyperbolic.tanh, lambda d, y, x: d * ((1 - y) * (1 + y)),
    numpy="tanh", math="tanh", aten="tanh", onnx="Tanh",
)
asinh: MathFunction = primitive(
    "asinh", 48, hyperbolic.asinh, lambda d, y, x: d / hypot(x, 1),
    numpy="arcsinh", math="asinh", aten="asinh arcsinh", onnx="Asinh",
)
acosh: MathFunction = primitive(
    "acosh", 48, hyperbolic.acosh, lambda d, y, x: d / (op("sqrt", x - 1) * op("sqrt", x + 1)),
    numpy="arccosh", math="acosh", aten="acosh arccosh", onnx="Acosh",
)
atanh: MathFunction = primitive(
    "atanh", 48, hyperbolic.atanh, lambda d, y, x: d / ((1 - x) * (1 + x)),
    numpy="arctanh", math="atanh", aten="atanh arctanh", onnx="Atanh",
)
erf: MathFunction = primitive(
    "erf", 24, error_function.erf, lambda d, y, x: d * (_ERF_SLOPE * exp(-(x * x))),
    math="erf", scipy="erf", aten="erf special_erf", onnx="Erf",
)
erfc: MathFunction = primitive(
    "erfc", 48, error_function.erfc, lambda d, y, x: d * (-_ERF_SLOPE * exp(-(x * x))),
    math="erfc", scipy="erfc", aten="erfc special_erfc",
)
cbrt: MathFunction = primitive(
    "cbrt", 24, algebraic.cbrt, lambda d, y, x: d / (3 * y * y),
    numpy="cbrt", math="cbrt", scipy="cbrt",
)
hypot: MathFunction = primitive(
    "hypot", 48, algebraic.hypot,
    lambda d, y, a, b: Derivative(d * (a / y), y.ne(0)),
    lambda d, y, a, b: Derivative(d * (b / y), y.ne(0)),
    numpy="hypot", aten="hypot",
)
pow_: MathFunction = primitive(
    "pow", 48, power.pow_,
    lambda d, y, a, b: Derivative(d * (b * pow_(a, b - 1)), b.ne(0) | (abs(a) > _TINY)),
    lambda d, y, a, b: Derivative(d * (y * log(a)), a.ne(0) | (b < 0)),
    numpy="float_power",
)
fmod: MathFunction = primitive(
    "fmod", 48, algebraic.fmod, lambda d, y, a, b: d, _modulus,
    numpy="fmod", math="fmod",
)
remainder: MathFunction = primitive(
    "remainder", 48, None, lambda d, y, a, b: d, _modulus,
    math="remainder",
)
lgamma: MathFunction = primitive(
    "lgamma", 96, gamma.lgamma, lambda d, y, x: d * digamma(x),
    math="lgamma", scipy="gammaln", aten="lgamma special_gammaln",
)
tgamma: MathFunction = primitive(
    "tgamma", 96, gamma.tgamma, lambda d, y, x: d * (y * digamma(x)),
    math="gamma", scipy="gamma",
)
