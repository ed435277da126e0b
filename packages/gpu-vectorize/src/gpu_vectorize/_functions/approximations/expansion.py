"""The pass that replaces math ops, and the table that drives it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from gpu_vectorize._functions.approximations import (
    algebraic,
    error_function,
    exponential,
    hyperbolic,
    inverse_trigonometric,
    logarithm,
    power,
    trigonometric,
)
from gpu_vectorize._functions.approximations.floats import Floats
from gpu_vectorize._ir import Block, Builder, Kernel, Op, Type, Value, rewrite

# Each function takes a `Floats` and the op's operands. A math op with no row is left to the target.
EXPANSIONS: dict[str, Callable[..., Value]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "pow": power.pow_,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": inverse_trigonometric.asin,
    "acos": inverse_trigonometric.acos,
    "atan": inverse_trigonometric.atan,
    "atan2": inverse_trigonometric.atan2,
    "sinh": hyperbolic.sinh,
    "cosh": hyperbolic.cosh,
    "tanh": hyperbolic.tanh,
    "asinh": hyperbolic.asinh,
    "acosh": hyperbolic.acosh,
    "atanh": hyperbolic.atanh,
    "erf": error_function.erf,
    "erfc": error_function.erfc,
    "cbrt": algebraic.cbrt,
    "hypot": algebraic.hypot,
    "fmod": algebraic.fmod,
}


def expand(kernel: Kernel, *, fma: bool) -> Kernel:
    """Replace math ops with plain arithmetic that is within 2 ULP and has C's special values.

    `fma` says whether the target has a fused multiply-add; without one, no `fma` op is emitted.
    The new ops must be compiled as they stand, with no reassociation.
    """
    blocks = [kernel, *(block for op in kernel.walk() for block in op.blocks)]
    homes = {op: block for block in blocks for op in block.ops if op.opcode in EXPANSIONS}

    @functools.cache
    def tools(builder: Builder, type_: Type, home: Block) -> Floats:
        return Floats(builder, type_, fma)

    def rule(builder: Builder, op: Op, operands: Sequence[Value]) -> list[Value] | None:
        if op not in homes:
            return None
        return [EXPANSIONS[op.opcode](tools(builder, op.result.type, homes[op]), *operands)]

    return rewrite(kernel, rule) if homes else kernel
