"""Math functions as subroutines, in kernels that use them so often that copies would be slow.

A copy of `sin` takes several milliseconds to compile, and a call of it a fraction of one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from gpu_vectorize._functions import APPROXIMATIONS, expand
from gpu_vectorize._functions.approximations.power import is_multiplied_out
from gpu_vectorize._ir import Builder, Kernel, Op, Subroutine, Type, Value, rewrite

# A kernel with up to this many math ops has a copy for each.
_MOST_COPIES = 48


def outline_math(kernel: Kernel, *, fma: bool) -> Kernel:
    """If the kernel has many math ops, turn those that it repeats into calls."""
    ops = {
        op: (op.opcode, op.result.type)
        for op in kernel.walk()
        if op.opcode in APPROXIMATIONS
        and not (op.opcode == "pow" and is_multiplied_out(op.operands[1]))
    }
    uses = Counter(ops.values())

    def rule(builder: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op not in ops or uses[ops[op]] <= 2:
            return None
        return builder.call(_function(*ops[op], len(operands), fma), operands, [op.result.type])

    return rewrite(kernel, rule) if len(ops) > _MOST_COPIES else kernel


def _function(opcode: str, type_: Type, arity: int, fma: bool) -> Subroutine:
    def build() -> Kernel:
        builder = Builder(opcode)
        result = builder.op(opcode, *(builder.parameter(type_) for _ in range(arity)))
        return expand(builder.finish([result]), fma=fma)

    return Subroutine(f"{opcode}.{type_}", build)
