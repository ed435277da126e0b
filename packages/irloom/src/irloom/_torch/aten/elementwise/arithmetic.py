"""Arithmetic, comparisons, logic and the math functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from gpu_vectorize._internal import Tensor, Value, call_ufunc, functions, ir, op, ops
from irloom._torch.aten import layouts
from irloom._torch.aten.dtypes import DTYPES, Unsupported
from irloom._torch.aten.elementwise.pointwise import pointwise
from irloom._torch.aten.table import lowers

_COMPARISONS = {
    "eq": "eq", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater",
    "ge": "greater_equal",
}  # fmt: skip


def is_float(x: Value) -> bool:
    return x.type.kind == "float"


def _plain(names: str, opcode: str, *arguments: Any, **options: Any) -> None:
    pointwise(names, *arguments, **options)(functools.partial(op, opcode))


def _both(*names: str) -> str:
    return " ".join(f"{name}.Tensor {name}.Scalar" for name in names)


for _name, _function in functions.named_in("aten").items():
    pointwise(_name, "common" if _function.takes_integers else "float")(_function)
for _name, _function in functions.named_in("aten_backward").items():
    pointwise(_name)(_function.gradient)

_plain(_both("mul", "multiply"), "mul", unrounded="other")
_plain(_both("copysign"), "copysign", "float")
_plain("neg negative", "neg")
_plain("abs absolute", "abs")
_plain("sqrt", "sqrt", "float")
_plain("minimum min.other clamp_max clamp_max.Tensor", "minimum")
_plain("maximum max.other clamp_min clamp_min.Tensor", "maximum")
_plain("bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar " + _both("__lshift__"), "shl")
_plain("bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar " + _both("__rshift__"), "shr")
for _opcode in ("and", "or", "xor"):
    _plain(_both(f"bitwise_{_opcode}", f"__{_opcode}__"), _opcode)
    _plain(f"logical_{_opcode}", _opcode, "logical")
for _opcode, _alias in _COMPARISONS.items():
    _plain(_both(_opcode, _alias), _opcode, "compare")

pointwise("reciprocal", "float")(lambda x: 1 / x)
pointwise("floor")(lambda x: op("floor", x) if is_float(x) else x)
pointwise("ceil")(lambda x: op("ceil", x) if is_float(x) else x)
pointwise("trunc fix")(lambda x: op("trunc", x) if is_float(x) else x)
pointwise("round")(lambda x: op("rint", x) if is_float(x) else x)
pointwise("frac")(lambda x: x - op("trunc", x))
pointwise("sign sgn")(lambda x: (x > 0).cast(x.type) - (x < 0).cast(x.type))
pointwise("signbit", "compare")(lambda x: (op("copysign", 1, x) if is_float(x) else x) < 0)
pointwise("logical_not", "logical")(lambda x: x.eq(0))
pointwise("isnan", "compare")(lambda x: x.ne(x))
pointwise("isinf", "compare")(lambda x: abs(x).eq(math.inf) if is_float(x) else x.ne(x))
pointwise("isfinite", "compare")(lambda x: abs(x) < math.inf if is_float(x) else x.eq(x))
pointwise("fmin")(lambda a, b: ((a < b) | b.ne(b)).select(a, b))
pointwise("fmax")(lambda a, b: ((a > b) | b.ne(b)).select(a, b))
pointwise("addcmul", unrounded="value")(lambda x, a, b, value: x + value * a * b)
pointwise("addcdiv", unrounded="value")(lambda x, a, b, value: x + value * a / b)
pointwise("where.self", alone=True)(Value.select)
pointwise("lerp.Scalar lerp.Tensor", unrounded="weight")(functions.composites.lerp)
pointwise("logaddexp")(functools.partial(call_ufunc, "logaddexp"))
pointwise("logaddexp2")(functools.partial(call_ufunc, "logaddexp2"))
pointwise("angle", "float")(
    lambda x: x.ne(x).select(x, (x < 0).select(x.builder.const(math.pi, x.type), 0))
)
pointwise("gcd")(functools.partial(call_ufunc, "gcd"))
pointwise("bitwise_not", takes_type=True)(lambda x, type_: x.eq(0) if type_ == ir.boolean else ~x)


@pointwise(
    _both("masked_fill"),
    "first",
    unrounded="value",
    takes_type=True,
    layout=layouts.contiguous,
    alone=True,
)
def _masked_fill(x: Value, mask: Value, value: Value, type_: ir.Type) -> Value:
    largest = torch.finfo(DTYPES[type_]).max if type_.is_narrow_float else math.inf
    if largest < math.inf and (value.constant is None or abs(value.constant) > largest):
        fits = ~((abs(value) > largest) & (abs(value) < math.inf))
        x.builder.check(
            fits, RuntimeError, f"value cannot be converted to {DTYPES[type_]} without overflow"
        )
    return mask.select(value, x)


@pointwise(_both("add"))
def _add(a: Value, b: Value, alpha: Value) -> Value:
    if alpha.constant == 1:
        return a + b
    return op("fma", b, alpha, a) if is_float(a) else a + b * alpha


@pointwise(_both("sub", "subtract"))
def _sub(a: Value, b: Value, alpha: Value) -> Value:
    return a - b if alpha.constant == 1 else _add(a, b, -alpha)


pointwise(_both("rsub"), layout=layouts.led_by("other"))(lambda a, b, alpha: _sub(b, a, alpha))


DIVISION_BY_ZERO = ir.Failure(RuntimeError, "ZeroDivisionError")


def _divisor(b: Value) -> Value:
    if b.type.is_integer and not b.constant:
        b.builder.check(b.ne(0), DIVISION_BY_ZERO.exception, DIVISION_BY_ZERO.message)
    return b


_plain(_both("div", "divide", "true_divide"), "div", "float", unrounded="other")


@pointwise("floor_divide floor_divide.Scalar", unrounded="other")
def _floor_divide(a: Value, b: Value) -> Value:
    return call_ufunc("floor_divide", a, _divisor(b))


@pointwise(
    "div.Tensor_mode div.Scalar_mode divide.Tensor_mode divide.Scalar_mode",
    lambda arguments: "common" if arguments["rounding_mode"] else "float",
    unrounded="other",
    takes_type=True,
)
def _divide(a: Value, b: Value, rounding_mode: str | None, type_: ir.Type) -> Value:
    if rounding_mode != "trunc":
        return _floor_divide(a, b) if rounding_mode else a / b
    if not is_float(a):
        return op("quot", a, _divisor(b))
    # Between two tensors of a half type, the quotient is rounded before it is truncated.
    return op("trunc", a / b if b.constant is not None else (a / b).cast(type_).cast(a.type))


@pointwise(_both("remainder") + " remainder.Scalar_Tensor")
def _remainder(a: Value, b: Value) -> Value:
    return call_ufunc("remainder", a, _divisor(b))


@pointwise(_both("fmod"))
def _fmod(a: Value, b: Value) -> Value:
    return op("fmod" if is_float(a) else "rem", a, _divisor(b))


# The exponents that torch computes without `pow`, which shows at -0.0 and -inf.
_POWERS: dict[Any, Callable[[Value], Value]] = {
    0: lambda x: x.builder.const(1, x.type),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: op("sqrt", x),
    -0.5: functions.composites.rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@pointwise("pow.Tensor_Scalar", takes_type=True)
def _pow_scalar(x: Value, exponent: Value, type_: ir.Type) -> Value:
    known = exponent.constant
    is_plain = type_ == ir.f16 and known in (0.5, -0.5)
    if known is not None and known in _POWERS and (is_float(x) or known >= 0) and not is_plain:
        return _POWERS[known](x)
    return _pow(x, exponent)


@pointwise("pow.Tensor_Tensor pow.Scalar")
def _pow(x: Value, exponent: Value) -> Value:
    if is_float(x):
        return op("pow", x, exponent)
    # A negative power of an integer is 0, except that 1 and -1 follow the exponent's parity.
    negative = exponent < 0
    power = call_ufunc("power", x, negative.select(exponent & 1, exponent))
    return (negative & abs(x).ne(1)).select(0, power)


@pointwise("polygamma special_polygamma", "float", in_place=False)
def _polygamma(order: int, x: Value) -> Value:
    if not 0 <= order <= functions.polygamma.HIGHEST_ORDER:
        raise Unsupported(f"kernels have no polygamma of order {order}")
    return functions.polygamma.polygamma(order)(x)


@pointwise("special_spherical_bessel_j0", "float")
def _spherical_j0(x: Value) -> Value:
    return abs(x).eq(math.inf).select(0, x.eq(0).select(1, op("sin", x) / x))


@pointwise("nextafter", takes_type=True)
def _nextafter(x: Value, toward: Value, type_: ir.Type) -> Value:
    if type_ not in (ir.f32, ir.f64):
        raise Unsupported(f"kernels take no steps in {type_}")
    return call_ufunc("nextafter", x, toward)


@lowers("frexp.Tensor", layout=layouts.preserved)
def _frexp(x: Tensor) -> list[Tensor]:
    if x.type not in (ir.f32, ir.f64):
        raise Unsupported(f"kernels do not split a {x.type}")
    return [ops.map(_frexp_part, x, 0, x.type), ops.map(_frexp_part, x, 1, ir.i32)]


def _frexp_part(x: Value, number: int, type_: ir.Type) -> Value:
    return functions.loops.frexp(x)[number].cast(type_)


@pointwise("logit special_logit", "float", takes_type=True)
def _logit(x: Value, eps: float | None, type_: ir.Type) -> Value:
    if eps is not None and eps >= 0:
        low = x.builder.const(eps, type_).cast(x.type)
        high = (1 - low).cast(type_).cast(x.type)
        x = (x < low).select(low, (x > high).select(high, x))
    return functions.entropy.logit(x)


@pointwise("clamp clamp.Tensor clip clip.Tensor hardtanh")
def clamp(x: Value, low: ir.Operand | None, high: ir.Operand | None) -> Value:
    if low is not None:
        x = op("maximum", low, x)
    return x if high is None else op("minimum", high, x)


@pointwise("nan_to_num", takes_type=True)
def _nan_to_num(
    x: Value, nan: float | None, posinf: float | None, neginf: float | None, type_: ir.Type
) -> Value:
    if not is_float(x):
        return x
    largest = torch.finfo(DTYPES[type_]).max
    finite = x.eq(math.inf).select(largest if posinf is None else posinf, x)
    finite = x.eq(-math.inf).select(-largest if neginf is None else neginf, finite)
    return x.ne(x).select(nan or 0.0, finite)
