"""Elementwise operators. Narrow floats are computed in float32."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from gpu_vectorize._internal import Tensor, Value, call_ufunc, composites, functions, ir, op, ops
from onnx_analysis.runtime._import.ops.table import lowers, require_alike
from onnx_analysis.runtime._import.values import Term, Unsupported, element_type


def apply(formula: Callable[..., Value], *operands: Any) -> Tensor:
    """`formula` of tensors of one type, and of options. A number is rounded to that type."""
    require_alike(*(x for x in operands if isinstance(x, Tensor)))
    result = ops.map(formula, *(ops.widened(x) if isinstance(x, Tensor) else x for x in operands))
    return result if result.type == ir.boolean else ops.cast(result, operands[0].type)


def _formula(name: str, formula: Callable[..., Value], since: int = 1, **defaults: Any) -> None:
    """Enter a function of the operands' elements, and then of the attributes in `defaults`."""

    @lowers(name, since=since, takes=" ".join(defaults))
    def lower(*operands: Tensor, **attributes: Any) -> Tensor:
        return apply(formula, *operands, *(defaults | attributes).values())


def _is_float(x: Value) -> bool:
    return x.type.kind == "float"


def _in_floats(function: functions.MathFunction, x: Value) -> Value:
    return function(x if _is_float(x) or function.takes_integers else x.cast(ir.f64))


for _name, _function in functions.named_in("onnx").items():
    _formula(_name, functools.partial(_in_floats, _function))

_OPCODES = {
    "Add": "add", "Sub": "sub", "Mul": "mul", "Neg": "neg", "Abs": "abs", "Sqrt": "sqrt",
    "Floor": "floor", "Ceil": "ceil", "Round": "rint", "And": "and", "Or": "or", "Xor": "xor",
    "Not": "not", "BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor", "BitwiseNot": "not",
    "Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt", "GreaterOrEqual": "ge",
}  # fmt: skip
for _name, _opcode in _OPCODES.items():
    _formula(_name, functools.partial(op, _opcode))


def _divisor(b: Value) -> Value:
    if not _is_float(b):
        b.builder.check(b.ne(0), ZeroDivisionError, "the model divides an integer by zero")
    return b


def _modulo(a: Value, b: Value, fmod: int) -> Value:
    if fmod:
        return op("fmod" if _is_float(a) else "rem", a, _divisor(b))
    if _is_float(a):
        return call_ufunc("remainder", a, b)
    rest = op("rem", a, _divisor(b))
    return (rest.ne(0) & (rest < 0).ne(b < 0)).select(rest + b, rest)


def _is_infinite(x: Value, negative: int, positive: int) -> Value:
    return (x.eq(-math.inf) & bool(negative)) | (x.eq(math.inf) & bool(positive))


def _shrink(x: Value, bias: float, lambd: float) -> Value:
    x = x if _is_float(x) else x.cast(ir.f64)
    return (x < -lambd).select(x + bias, (x > lambd).select(x - bias, 0))


def _clip(x: Value, low: ir.Operand | None, high: ir.Operand | None) -> Value:
    x = x if low is None else op("maximum", low, x)
    return x if high is None else op("minimum", high, x)


def _elu(x: Value, alpha: float) -> Value:
    return (x < 0).select(op("expm1", x) * alpha, x)


def _leaky(x: Value, slope: ir.Operand) -> Value:
    return (x < 0).select(x * slope, x)


_GELUS = {"none": composites.gelu, "tanh": composites.tanh_gelu}
_SHIFTS = {"LEFT": "shl", "RIGHT": "shr"}

_formula("Div", lambda a, b: a / b if _is_float(a) else op("quot", a, _divisor(b)))
_formula("Mod", _modulo, fmod=0)
_formula("BitShift", lambda a, b, direction: op(_SHIFTS[direction], a, b), direction=None)
_formula("Reciprocal", lambda x: 1 / x)
_formula("Sign", lambda x: (x > 0).select(1, (x < 0).select(-1, x)))
_formula("IsNaN", lambda x: x.ne(x))
_formula("IsInf", _is_infinite, detect_negative=1, detect_positive=1)
_formula("Gelu", lambda x, approximate: _GELUS[approximate](x), approximate="none")
_formula(
    "Swish", lambda x, a: composites.silu(x) if a == 1 else x * composites.sigmoid(x * a), alpha=1
)
_formula("LeakyRelu", _leaky, alpha=0.01)
_formula("PRelu", _leaky, since=7)
_formula("ThresholdedRelu", lambda x, alpha: (x > alpha).select(x, 0), alpha=1.0)
_formula("Elu", _elu, alpha=1.0)
_formula("Celu", lambda x, alpha: (x < 0).select(op("expm1", x / alpha) * alpha, x), alpha=1.0)
_formula("Selu", lambda x, alpha, gamma: _elu(x, alpha) * gamma, 6, alpha=1.6732632, gamma=1.050701)
_formula("HardSigmoid", lambda x, alpha, beta: _clip(x * alpha + beta, 0, 1), alpha=0.2, beta=0.5)
_formula("Softsign", lambda x: x / (1 + abs(x)))
_formula("Shrink", _shrink, bias=0.0, lambd=0.5)
lowers("Clip")(lambda x, min=None, max=None: apply(_clip, x, min, max))


def _folded(opcode: str, *operands: Tensor) -> Tensor:
    def step(a: Tensor, b: Tensor) -> Tensor:
        return apply(_BINARY[opcode], a, b)

    return functools.reduce(step, operands)


_BINARY = {opcode: functools.partial(op, opcode) for opcode in ("add", "minimum", "maximum", "div")}
lowers("Sum")(functools.partial(_folded, "add"))
lowers("Min")(functools.partial(_folded, "minimum"))
lowers("Max")(functools.partial(_folded, "maximum"))
lowers("Mean")(lambda *operands: apply(_BINARY["div"], _folded("add", *operands), len(operands)))


@lowers("Pow")
def _pow(x: Tensor, exponent: Term) -> Tensor:
    if exponent.number in (1, 2, 3) and len(exponent.shape) <= x.ndim:
        return apply(
            lambda a, n: functools.reduce(operator.mul, [a] * n), x, int(exponent.number or 1)
        )
    return ops.cast(ops.map(_power, ops.widened(x), ops.widened(exponent.tensor)), x.type)


def _power(x: Value, exponent: Value) -> Value:
    if not (_is_float(x) or _is_float(exponent)):
        # A negative power of an integer is 0, except that 1 and -1 follow the exponent's parity.
        negative = exponent < 0
        power = call_ufunc("power", x, negative.select(exponent & 1, exponent).cast(x.type))
        return (negative & abs(x).ne(1)).select(0, power)
    is_single = _is_float(x) and _is_float(exponent) and ir.f64 not in (x.type, exponent.type)
    working = ir.f32 if is_single else ir.f64
    return op("pow", x.cast(working), exponent.cast(working)).cast(x.type)


@lowers("Where")
def _where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    require_alike(x, y)
    return ops.cast(ops.map(Value.select, condition, ops.widened(x), ops.widened(y)), x.type)


# `saturate` and `round_mode` are for the 8-bit floats.
@lowers("Cast", since=6)
def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return ops.cast(x, element_type(to))


@lowers("CastLike")
def _cast_like(
    x: Term, like: Tensor, *, saturate: int = 1, round_mode: str = "up"
) -> Term | Tensor:
    return x if x.tensor.type == like.type else ops.cast(x.tensor, like.type)


@lowers("BitCast")
def _bit_cast(x: Tensor, *, to: int) -> Tensor:
    type_ = element_type(to)
    if ir.boolean in (x.type, type_):
        raise Unsupported("there is no kernel for the bits of a boolean")
    return ops.map(Value.bitcast, x, type_)


@lowers("Dropout", since=7)
def _dropout(
    x: Term, ratio: float = 0.5, training_mode: int = 0, *, seed: int = 0, opset: int
) -> tuple[Term, Tensor]:
    if training_mode and ratio:
        raise Unsupported("it draws random numbers")
    return x, ops.full(x.shape, 1, ir.boolean if opset >= 10 else x.tensor.type)
