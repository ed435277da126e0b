"""The LLVM instructions for each op without blocks or effects, on scalars and vectors alike."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from llvmlite import ir as ll

from gpu_vectorize._ir import FAST, Op, Type, f16, i32, i64, u32, u64
from gpu_vectorize._targets.llvm.values import (
    I1,
    constant,
    interleave,
    intrinsic,
    lanes_of,
    like,
    register_type,
    shuffle,
    vector_of,
)

# Neither `nnan` nor `ninf`: with those, a NaN would be undefined behaviour and not just a NaN.
_FAST_FLAGS = ("reassoc", "contract", "arcp", "nsz")


def _type(op: Op) -> Type:
    return op.operands[0].type


def _arithmetic(name: str, b: ll.IRBuilder, op: Op, x: ll.Value, y: ll.Value) -> ll.Value:
    if _type(op).kind == "float":
        return getattr(b, f"f{name}")(x, y, flags=_FAST_FLAGS if op.attribute == FAST else ())
    return getattr(b, name)(x, y)


def _neg(b: ll.IRBuilder, op: Op, x: ll.Value) -> ll.Value:
    return b.fneg(x) if _type(op).kind == "float" else b.sub(like(x, 0), x)


def _abs(b: ll.IRBuilder, op: Op, x: ll.Value) -> ll.Value:
    if _type(op).kind == "float":
        return intrinsic(b, "fabs", x)
    return intrinsic(b, "abs", x, I1(0)) if _type(op).kind == "int" else x


def _compare(symbol: str, b: ll.IRBuilder, op: Op, x: ll.Value, y: ll.Value) -> ll.Value:
    if _type(op).kind == "float":
        return (b.fcmp_unordered if symbol == "!=" else b.fcmp_ordered)(symbol, x, y)
    return (b.icmp_signed if _type(op).kind == "int" else b.icmp_unsigned)(symbol, x, y)


def _extreme(name: str, b: ll.IRBuilder, op: Op, x: ll.Value, y: ll.Value) -> ll.Value:
    if _type(op).kind != "float":
        return intrinsic(b, ("s" if _type(op).kind == "int" else "u") + name, x, y)
    # `x < y ? x : y` is one x86 instruction, and right unless x is NaN. A constant is known not
    # to be, and may go first if it is not a zero, whose sign would tell the order.
    first, second = (operand.constant for operand in op.operands)
    if second and second == second:
        x, y, first = y, x, second
    chosen = b.select(b.fcmp_ordered("<" if name == "min" else ">", x, y), x, y)
    if first is not None and first == first:
        return chosen
    return b.select(b.fcmp_unordered("uno", x, x), x, chosen)


def _divide(name: str, b: ll.IRBuilder, op: Op, x: ll.Value, y: ll.Value) -> ll.Value:
    type_, zero = _type(op), like(x, 0)
    signed = type_.kind == "int"
    # The divisors that trap are replaced by 1, which is right as it stands for MIN / -1.
    traps = by_zero = b.icmp_unsigned("==", y, zero)
    if signed:
        is_lowest = b.icmp_signed("==", x, like(x, -(1 << type_.bits - 1)))
        traps = b.or_(by_zero, b.and_(is_lowest, b.icmp_signed("==", y, like(y, -1))))
    y = b.select(traps, like(y, 1), y)
    if lanes_of(x) > 1 and type_.bits <= 32 and op.operands[1].constant is None:
        # There is no vector integer division, but a float quotient with twice the bits is never
        # rounded across an integer.
        real = vector_of(ll.DoubleType() if type_.bits == 32 else ll.FloatType(), lanes_of(x))
        widen, truncate = (b.sitofp, b.fptosi) if signed else (b.uitofp, b.fptoui)
        quotient = truncate(b.fdiv(widen(x, real), widen(y, real)), x.type)
    else:
        quotient = (b.sdiv if signed else b.udiv)(x, y)
    if name == "rem":
        return b.sub(x, b.mul(quotient, y))
    return b.select(by_zero, zero, quotient)


def _shift(name: str, b: ll.IRBuilder, op: Op, x: ll.Value, count: ll.Value) -> ll.Value:
    last = like(count, _type(op).bits - 1)
    if name == "lshr" and _type(op).kind == "int":
        return b.ashr(x, intrinsic(b, "umin", count, last))
    return b.select(b.icmp_unsigned("<=", count, last), getattr(b, name)(x, count), like(x, 0))


def _cast(b: ll.IRBuilder, op: Op, x: ll.Value) -> ll.Value:
    source, target = _type(op), op.result.type
    result = register_type(target, lanes_of(x))
    half = vector_of(ll.HalfType(), lanes_of(x))
    if source == f16:
        return b.fpext(b.bitcast(x, half), result)
    if target == f16:
        return b.bitcast(b.fptrunc(x, half), result)
    if target.kind == "bool":
        return _compare("!=", b, op, x, like(x, 0))
    if source.kind == target.kind == "float":
        return (b.fpext if target.bits > source.bits else b.fptrunc)(x, result)
    if source.kind == "float":
        return _float_to_integer(b, x, target)
    if target.kind == "float":
        return (b.sitofp if source.kind == "int" else b.uitofp)(x, result)
    if source.bits > target.bits:
        return b.trunc(x, result)
    return (b.sext if source.kind == "int" else b.zext)(x, result)


def _float_to_integer(b: ll.IRBuilder, x: ll.Value, target: Type) -> ll.Value:
    through = i64 if target.bits == 64 or target == u32 else i32
    wide, limit = register_type(through, lanes_of(x)), 1 << through.bits - 1
    if target == u64:
        # The upper half of the range converts after a shift down, which is undone in the integer.
        upper = b.fcmp_ordered(">=", x, like(x, limit))
        lower = _float_to_integer(b, b.select(upper, b.fsub(x, like(x, limit)), x), i64)
        return b.select(upper, b.xor(lower, like(lower, -limit)), lower)
    fits = b.fcmp_ordered("<", intrinsic(b, "fabs", x), like(x, limit))
    whole = b.select(fits, b.fptosi(x, wide), constant(wide, -limit))
    return b.trunc(whole, register_type(target, lanes_of(x)))


def _part(index: int, b: ll.IRBuilder, op: Op, z: ll.Value) -> ll.Value:
    if lanes_of(z) == 1:
        return b.extract_value(z, index)
    return shuffle(b, z, z, range(index, lanes_of(z), 2))


def make_complex(b: ll.IRBuilder, op: Op, real: ll.Value, imag: ll.Value) -> ll.Value:
    if lanes_of(real) > 1:
        return interleave(b, real, imag)
    empty = ll.Constant(register_type(op.result.type), None)
    return b.insert_value(b.insert_value(empty, real, 0), imag, 1)


def _intrinsic(name: str, b: ll.IRBuilder, op: Op, *operands: ll.Value) -> ll.Value:
    return intrinsic(b, name, *operands)


_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SAME_NAME = ("sqrt", "fma", "copysign", "floor", "ceil", "trunc", "rint")

# Each takes the LLVM builder, the op, and operands that are all scalars or all vectors.
INSTRUCTIONS: dict[str, Callable[..., ll.Value]] = {
    **{name: partial(_arithmetic, name) for name in ("add", "sub", "mul", "div")},
    **{name: partial(_compare, symbol) for name, symbol in _COMPARISONS.items()},
    **{name: partial(_intrinsic, name) for name in _SAME_NAME},
    "neg": _neg,
    "abs": _abs,
    "minimum": partial(_extreme, "min"),
    "maximum": partial(_extreme, "max"),
    "quot": partial(_divide, "quot"),
    "rem": partial(_divide, "rem"),
    "and": lambda b, op, x, y: b.and_(x, y),
    "or": lambda b, op, x, y: b.or_(x, y),
    "xor": lambda b, op, x, y: b.xor(x, y),
    "not": lambda b, op, x: b.xor(x, like(x, -1)),
    "shl": partial(_shift, "shl"),
    "shr": partial(_shift, "lshr"),
    "clz": lambda b, op, x: intrinsic(b, "ctlz", x, I1(0)),
    "popcount": partial(_intrinsic, "ctpop"),
    "real": partial(_part, 0),
    "imag": partial(_part, 1),
    "complex": make_complex,
    "const": lambda b, op: constant(register_type(op.result.type), op.attribute),
    "select": lambda b, op, condition, x, y: b.select(condition, x, y),
    "cast": _cast,
    "bitcast": lambda b, op, x: b.bitcast(x, register_type(op.result.type, lanes_of(x))),
}
