"""Arithmetic, comparisons, logic and the math functions."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from gpu_vectorize._internal import call_ufunc, ir
from irloom._torch.aten.table import Call, pointwise
from irloom._torch.regions.tensors import Scalar, View

Value = ir.Value

_COMPARISONS = {
    "eq": "eq", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater",
    "ge": "greater_equal",
}  # fmt: skip


def apply(opcode: str, *operands: ir.Operand) -> Value:
    """Emit a plain IR op."""
    builder = next(operand.builder for operand in operands if isinstance(operand, Value))
    return builder.op(opcode, *operands)


def constant(like: Value, number: ir.Number) -> Value:
    return like.builder.const(number, like.type)


def is_float(x: Value) -> bool:
    return x.type.kind == "float"


def promoted(call: Call) -> torch.dtype:
    """The common type of the first two arguments, which is what a comparison is made in."""

    def example(argument: Any) -> Any:
        if not isinstance(argument, View):
            return argument
        if isinstance(argument.source, Scalar):
            return argument.source.value
        shape = (1,) * bool(argument.shape)
        return torch.empty(shape, dtype=argument.source.spec.dtype, device="cpu")

    first, second, *_ = call.arguments.values()
    return torch.result_type(example(first), example(second))


def own_dtype(call: Call) -> torch.dtype:
    """The type of the first argument."""
    first: View = next(iter(call.arguments.values()))
    return first.source.spec.dtype


def _boolean(call: Call) -> torch.dtype:
    return torch.bool


def _plain(names: str, opcode: str, **options: Any) -> None:
    pointwise(names, **options)(functools.partial(apply, opcode))


def _both(name: str) -> str:
    return f"{name}.Tensor {name}.Scalar"


_plain(_both("mul") + " " + _both("multiply"), "mul", unrounded="other")
_plain(_both("copysign"), "copysign")
_plain("neg negative", "neg")
_plain("abs absolute", "abs")
_plain("sqrt", "sqrt")
_plain("minimum min.other clamp_max clamp_max.Tensor", "minimum")
_plain("maximum max.other clamp_min clamp_min.Tensor", "maximum")
_plain(_both("bitwise_and") + " " + _both("__and__"), "and")
_plain(_both("bitwise_or") + " " + _both("__or__"), "or")
_plain(_both("bitwise_xor") + " " + _both("__xor__"), "xor")
_plain("bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar " + _both("__lshift__"), "shl")
_plain("bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar " + _both("__rshift__"), "shr")
for _opcode in ("and", "or", "xor"):
    _plain(f"logical_{_opcode}", _opcode, compute=_boolean)
for _opcode, _alias in _COMPARISONS.items():
    _plain(f"{_both(_opcode)} {_both(_alias)}", _opcode, compute=promoted)
for _opcode in ("exp", "log", "log2", "log10"):
    _plain(_opcode, _opcode, heavy=True)
for _opcode in ("exp2", "expm1", "log1p", "erf", "erfc"):
    _plain(f"{_opcode} special_{_opcode}", _opcode, heavy=True)
for _opcode in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    _plain(_opcode, _opcode, heavy=True)
    _plain(f"a{_opcode} arc{_opcode}", f"a{_opcode}", heavy=True)
_plain("atan2 arctan2", "atan2", heavy=True)
_plain("hypot", "hypot", heavy=True)

pointwise("square")(lambda x: x * x)
pointwise("reciprocal")(lambda x: 1 / x)
pointwise("rsqrt")(lambda x: 1 / apply("sqrt", x))
pointwise("floor")(lambda x: apply("floor", x) if is_float(x) else x)
pointwise("ceil")(lambda x: apply("ceil", x) if is_float(x) else x)
pointwise("trunc fix")(lambda x: apply("trunc", x) if is_float(x) else x)
pointwise("round")(lambda x: apply("rint", x) if is_float(x) else x)
pointwise("frac")(lambda x: x - apply("trunc", x))
pointwise("deg2rad")(lambda x: x * (math.pi / 180))
pointwise("rad2deg")(lambda x: x * (180 / math.pi))
pointwise("sign sgn")(lambda x: (x > 0).cast(x.type) - (x < 0).cast(x.type))
pointwise("logical_not", compute=_boolean)(lambda x: x.eq(0))
pointwise("isnan", compute=own_dtype)(lambda x: x.ne(x))
pointwise("isinf", compute=own_dtype)(lambda x: abs(x).eq(math.inf) if is_float(x) else x.ne(x))
pointwise("isfinite", compute=own_dtype)(lambda x: abs(x) < math.inf if is_float(x) else x.eq(x))
pointwise("fmin")(lambda a, b: ((a < b) | b.ne(b)).select(a, b))
pointwise("fmax")(lambda a, b: ((a > b) | b.ne(b)).select(a, b))
pointwise("addcmul", unrounded="value")(lambda x, a, b, value: x + value * a * b)
pointwise("addcdiv", unrounded="value")(lambda x, a, b, value: x + value * a / b)
pointwise("where.self where.ScalarSelf where.ScalarOther where.Scalar", alone=True)(Value.select)
pointwise(_both("masked_fill"), alone=True)(lambda x, mask, value: mask.select(value, x))


@pointwise("bitwise_not", takes_dtype=True)
def _bitwise_not(x: Value, dtype: torch.dtype) -> Value:
    return x.eq(0) if dtype == torch.bool else ~x


@pointwise(_both("add"))
def _add(a: Value, b: Value, alpha: Value) -> Value:
    if alpha.constant == 1:
        return a + b
    return apply("fma", b, alpha, a) if is_float(a) else a + b * alpha


@pointwise(_both("sub") + " " + _both("subtract"))
def _sub(a: Value, b: Value, alpha: Value) -> Value:
    return a - b if alpha.constant == 1 else _add(a, b, -alpha)


@pointwise(_both("rsub"))
def _rsub(a: Value, b: Value, alpha: Value) -> Value:
    return _sub(b, a, alpha)


def _divisor(b: Value) -> Value:
    if b.type.is_integer and not b.constant:
        b.builder.check(b.ne(0), RuntimeError, "ZeroDivisionError")
    return b


@pointwise(
    f"{_both('div')} {_both('divide')} {_both('true_divide')}"
    " div.Tensor_mode div.Scalar_mode divide.Tensor_mode divide.Scalar_mode",
    unrounded="other",
)
def _div(a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    if rounding_mode == "trunc":
        return apply("trunc", a / b) if is_float(a) else apply("quot", a, _divisor(b))
    return a / b


@pointwise("floor_divide floor_divide.Scalar", heavy=True, unrounded="other")
def _floor_divide(a: Value, b: Value) -> Value:
    return call_ufunc("floor_divide", a, _divisor(b))


@pointwise(_both("remainder") + " remainder.Scalar_Tensor", heavy=True)
def _remainder(a: Value, b: Value) -> Value:
    return call_ufunc("remainder", a, _divisor(b))


@pointwise(_both("fmod"), heavy=True)
def _fmod(a: Value, b: Value) -> Value:
    return apply("fmod" if is_float(a) else "rem", a, _divisor(b))


# The exponents that torch computes without `pow`, which shows at -0.0 and -inf.
_POWERS: dict[Any, Any] = {
    0: lambda x: constant(x, 1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: apply("sqrt", x),
    -0.5: lambda x: 1 / apply("sqrt", x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@pointwise("pow.Tensor_Scalar", heavy=lambda arguments: arguments["exponent"] not in _POWERS)
def _pow_scalar(x: Value, exponent: Value) -> Value:
    known = exponent.constant
    if known is not None and known in _POWERS and (is_float(x) or known >= 0):
        return _POWERS[known](x)  # type: ignore[no-any-return]
    return _pow(x, exponent)


@pointwise("pow.Tensor_Tensor pow.Scalar", heavy=True)
def _pow(x: Value, exponent: Value) -> Value:
    if is_float(x):
        return apply("pow", x, exponent)
    # A negative power of an integer is 0, except that 1 and -1 follow the exponent's parity.
    negative = exponent < 0
    power = call_ufunc("power", x, negative.select(exponent & 1, exponent))
    return (negative & abs(x).ne(1)).select(0, power)


@pointwise("clamp clamp.Tensor clip clip.Tensor hardtanh")
def clamp(x: Value, low: ir.Operand | None, high: ir.Operand | None) -> Value:
    if low is not None:
        x = apply("maximum", low, x)
    return x if high is None else apply("minimum", high, x)


@pointwise("lerp.Scalar lerp.Tensor", unrounded="weight")
def _lerp(start: Value, end: Value, weight: Value) -> Value:
    # Starting from the nearer end makes both ends exact.
    near = abs(weight) < 0.5
    return apply("fma", near.select(weight, weight - 1), end - start, near.select(start, end))


@pointwise("nan_to_num", takes_dtype=True)
def _nan_to_num(
    x: Value, nan: float | None, posinf: float | None, neginf: float | None, dtype: torch.dtype
) -> Value:
    if not is_float(x):
        return x
    largest = torch.finfo(dtype).max
    finite = x.eq(math.inf).select(largest if posinf is None else posinf, x)
    finite = x.eq(-math.inf).select(-largest if neginf is None else neginf, finite)
    return x.ne(x).select(nan or 0.0, finite)


@pointwise(
    "xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other"
    " special_xlogy special_xlogy.self_scalar special_xlogy.other_scalar",
    heavy=True,
)
def _xlogy(x: Value, y: Value) -> Value:
    return (x.eq(0) & y.eq(y)).select(0, x * apply("log", y))


@pointwise("logaddexp", heavy=True)
def _logaddexp(a: Value, b: Value) -> Value:
    return call_ufunc("logaddexp", a, b)
