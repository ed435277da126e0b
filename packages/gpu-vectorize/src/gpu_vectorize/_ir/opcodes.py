"""The op set: what each op takes, gives, means and roughly costs.

Every op without an effect is total, so it may run on a branch that is not taken. Operands are
never promoted: a front end writes each conversion as a `cast`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from gpu_vectorize._ir.types import TYPES, Type, boolean, f32, f64, scalar_type


class Effect(IntEnum):
    """How freely an op may be moved."""

    NONE = 0  # may be dropped, merged or run speculatively
    READS = 1  # may be dropped if unused, but runs only where and when the program says
    WRITES = 2  # must run


@dataclass(frozen=True)
class Opcode:
    """One row of the op set.

    A *plain* op has `arity` operands of one type from `accepts`, and one result whose type
    `gives` derives. Any other has a builder method and a verifier rule of its own. `cost` counts
    simple instructions.
    """

    arity: int | None = None
    accepts: frozenset[Type] = frozenset()
    gives: Callable[[Type], Type] = lambda operand: operand
    cost: int = 1
    effect: Effect = Effect.NONE


FLOATS = frozenset({f32, f64})
INTEGERS = frozenset(type_ for type_ in TYPES.values() if type_.is_integer)
COMPLEX = frozenset(type_ for type_ in TYPES.values() if type_.kind == "complex")
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {boolean}
ORDERED = NUMBERS | {boolean}

# The opcodes of C's math functions. Each is entered by its record, in `_functions`.
MATH: dict[str, Opcode] = {}

OPCODES: dict[str, Opcode] = {
    # Integers wrap. Floats round once per op, unless the attribute is FAST.
    **dict.fromkeys(("add", "sub", "mul"), Opcode(2, NUMBERS)),
    **dict.fromkeys(("neg", "abs"), Opcode(1, NUMBERS)),
    "div": Opcode(2, FLOATS, cost=6),
    "sqrt": Opcode(1, FLOATS, cost=8),
    "fma": Opcode(3, FLOATS),
    "copysign": Opcode(2, FLOATS, cost=2),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint"), Opcode(1, FLOATS)),
    # NaN if either operand is; the second operand if they compare equal.
    **dict.fromkeys(("minimum", "maximum"), Opcode(2, NUMBERS, cost=2)),
    # Truncating division. A zero divisor gives 0 for both, and MIN / -1 wraps.
    **dict.fromkeys(("quot", "rem"), Opcode(2, INTEGERS, cost=24)),
    **dict.fromkeys(("and", "or", "xor"), Opcode(2, BITS)),
    "not": Opcode(1, BITS),
    # A count that is negative, or the width or more, shifts every bit out. `shr` keeps a sign.
    **dict.fromkeys(("shl", "shr"), Opcode(2, INTEGERS)),
    **dict.fromkeys(("clz", "popcount"), Opcode(1, INTEGERS, cost=8)),
    # Only `ne` is true for a NaN.
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), Opcode(2, ORDERED, lambda _: boolean)),
    **dict.fromkeys(("real", "imag"), Opcode(1, COMPLEX, lambda whole: whole.part)),
    "complex": Opcode(2, FLOATS, lambda part: scalar_type("complex", part.bits * 2)),
    "const": Opcode(cost=0),
    "select": Opcode(),
    "cast": Opcode(),
    "bitcast": Opcode(cost=0),
    "slopes": Opcode(cost=0),
    "exact": Opcode(effect=Effect.READS),  # it may fail where it was not meant to run
    "low_bits": Opcode(cost=0),
    "random": Opcode(cost=12, effect=Effect.WRITES),
    "lookup": Opcode(cost=8),
    "call": Opcode(cost=8),
    "if": Opcode(),
    "while": Opcode(effect=Effect.READS),  # it may not end where it was not meant to run
    "check": Opcode(effect=Effect.WRITES),
    "dim": Opcode(cost=0),
    "load": Opcode(cost=8, effect=Effect.READS),
    "store": Opcode(cost=8, effect=Effect.WRITES),
    "gather": Opcode(cost=8),
    "reduce": Opcode(),
    "scan": Opcode(cost=8),
}

# The attribute of float arithmetic that may be reassociated and contracted.
FAST = "fast"
MAY_BE_FAST = frozenset({"add", "sub", "mul", "div"})
# The attributes of an `add` or a `mul` that takes one more term into a library's reduction. The
# terms may be taken in any order. With the second, a float64 sum need be no better than float32's.
ANY_ORDER, LIKE_FLOAT32 = "any order", "like float32"
# The attribute of an `if` whose condition is seldom true.
RARE = "rare"
# The attribute of a `while` that is known to end within about a thousand iterations.
BRIEF = "brief"
# The attribute of a counted `while` that is a strip of a long loop; see `_passes.loops.splitting`.
STRIP = "strip"
# The attribute of a counted `while` whose iterations are independent up to the end of the last loop
# in each, and may run that far on any thread; see `_passes.loops.parallel`.
PARALLEL = "parallel"
# The attribute of the outermost loop of a matmul, which the target may replace.
MATMUL = "matmul"
# The ops that look along a row.
ROW_OPS = ("reduce", "scan")


def define_math_opcode(name: str, arity: int, cost: int) -> None:
    OPCODES[name] = MATH[name] = Opcode(arity, FLOATS, cost=cost)
