"""Each plain op of the kernel IR as a C++ expression. The helpers are those of `scalars.h`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from gpu_vectorize._internal import ir

CPP_TYPES = {
    ir.boolean: "bool",
    ir.f32: "float",
    ir.f64: "double",
    **{type_: f"{type_.kind}{type_.bits}_t" for type_ in ir.TYPES.values() if type_.is_integer},
}


class Level(IntEnum):
    """How tightly an expression binds. Below a sum, everything gets parentheses as an operand."""

    LOOSE = 0
    SUM = 1
    PRODUCT = 2
    PREFIX = 3
    ATOM = 4


class Code(NamedTuple):
    text: str
    level: Level = Level.ATOM

    def at(self, level: int) -> str:
        """The text, for a place that needs an expression which binds at least so tightly."""
        return self.text if self.level >= level else f"({self.text})"


Rule: TypeAlias = Callable[[ir.Op, Sequence[Code]], Code]


def literal(number: ir.Number, type_: ir.Type) -> Code:
    """A constant that has exactly this type."""
    if type_ == ir.boolean:
        return Code("true" if number else "false")
    if type_.is_integer:
        return _integer(int(number), type_)
    if math.isfinite(number):
        text = repr(abs(number)) if type_ == ir.f64 else f"{abs(type_.dtype.type(number))!s}f"
    else:
        text = f"{CPP_TYPES[type_]}({'NAN' if math.isnan(number) else 'INFINITY'})"
    return Code(f"-{text}", Level.PREFIX) if math.copysign(1, number) < 0 else Code(text)


def _integer(number: int, type_: ir.Type) -> Code:
    if type_.kind == "int" and number == -(1 << type_.bits - 1):
        text = f"INT{type_.bits}_MIN"
    else:
        text = f"{number:#x}u" if type_.kind == "uint" and number > 4096 else str(number)
    if type_ == ir.i32:
        return Code(text, Level.PREFIX if number < 0 else Level.ATOM)
    return Code(text.rstrip("u") + "u" if type_ == ir.u32 else f"{CPP_TYPES[type_]}({text})")


def _call(function: str) -> Rule:
    """A call. `{}` in the function's name stands for the result's type."""

    def rule(op: ir.Op, operands: Sequence[Code]) -> Code:
        name = function.format(CPP_TYPES[op.result.type])
        return Code(f"{name}({', '.join(operand.text for operand in operands)})")

    return rule


def _infix(symbol: str, level: Level = Level.LOOSE) -> Rule:
    def rule(op: ir.Op, operands: Sequence[Code]) -> Code:
        left, right = operands
        text = f"{left.at(max(level, Level.SUM))} {symbol} {right.at(level + 1)}"
        return _narrowed(op, Code(text, level))

    return rule


def _prefix(symbol: str) -> Rule:
    return lambda op, operands: _narrowed(
        op, Code(symbol + operands[0].at(Level.ATOM), Level.PREFIX)
    )


def _narrowed(op: ir.Op, code: Code) -> Code:
    """C++ widens small integers to `int`, and the IR does not."""
    type_ = op.result.type
    return _call("{}")(op, [code]) if type_.is_integer and type_.bits < 32 else code


def _by_kind(kind: str, special: Rule, usual: Rule) -> Rule:
    return lambda op, operands: (special if op.operands[-1].type.kind == kind else usual)(
        op, operands
    )


def _arithmetic(plain: Rule, wrapping: str) -> Rule:
    """An operator, unless it could overflow a signed integer, which C++ leaves undefined."""

    def rule(op: ir.Op, operands: Sequence[Code]) -> Code:
        is_safe = op.result.type in (ir.f32, ir.f64, ir.u32, ir.u64)
        return (plain if is_safe else _call(wrapping))(op, operands)

    return rule


def _shift(symbol: str, total: str) -> Rule:
    def rule(op: ir.Op, operands: Sequence[Code]) -> Code:
        count, bits = op.operands[1].constant, op.result.type.bits
        if count is None or not 0 <= count < bits:
            return _call(total)(op, operands)
        return _narrowed(op, Code(f"{operands[0].at(Level.PREFIX)} {symbol} {count}", Level.LOOSE))

    return rule


def _cast(op: ir.Op, operands: Sequence[Code]) -> Code:
    truncates = op.operands[0].type.kind == "float" and op.result.type.is_integer
    return _call("to_integer<{}>" if truncates else "{}")(op, operands)


_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_STANDARD = ("sqrt", "fma", "copysign", "floor", "ceil", "trunc", "rint")

EXPRESSIONS: dict[str, Rule] = {
    "const": lambda op, _: literal(op.attribute, op.result.type),
    "add": _arithmetic(_infix("+", Level.SUM), "wrap_add"),
    "sub": _arithmetic(_infix("-", Level.SUM), "wrap_sub"),
    "mul": _arithmetic(_infix("*", Level.PRODUCT), "wrap_mul"),
    "neg": _arithmetic(_prefix("-"), "wrap_neg"),
    "div": _infix("/", Level.PRODUCT),
    "abs": _by_kind("float", _call("std::fabs"), _call("wrap_abs")),
    "minimum": _call("minimum"),
    "maximum": _call("maximum"),
    "quot": _call("quotient"),
    "rem": _call("residue"),
    "and": _by_kind("bool", _call("both"), _infix("&")),
    "or": _by_kind("bool", _call("either"), _infix("|")),
    "xor": _by_kind("bool", _infix("!="), _infix("^")),
    "not": _by_kind("bool", _prefix("!"), _prefix("~")),
    "shl": _shift("<<", "shift_left"),
    "shr": _shift(">>", "shift_right"),
    "clz": _call("leading_zeros"),
    "popcount": _call("count_ones"),
    "select": _call("where"),
    "cast": _cast,
    "bitcast": _call("bit_cast<{}>"),
    **{opcode: _infix(symbol) for opcode, symbol in _COMPARISONS.items()},
    **{opcode: _call(f"std::{opcode}") for opcode in _STANDARD},
    **{opcode: _call(f"math.{opcode}") for opcode in ir.MATH},
}

# The names that these expressions use, and that a variable must not hide.
HELPERS = (
    "wrap_add", "wrap_sub", "wrap_mul", "wrap_neg", "wrap_abs", "minimum", "maximum", "quotient",
    "residue", "both", "either", "shift_left", "shift_right", "leading_zeros", "count_ones",
    "where", "to_integer", "bit_cast", "math",
)  # fmt: skip
