"""Math functions as shared subroutines, in kernels that use several.

A copy of `sin` takes 10 ms to compile, and a call of it a fraction of one. A copy is faster only
while its constants can stay in registers, so only in a kernel with one or two.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from gpu_vectorize._functions import APPROXIMATIONS, expand
from gpu_vectorize._functions.approximations.power import has_shortcut
from gpu_vectorize._ir import OPCODES, Builder, Kernel, Op, Subroutine, Type, Value, rewrite

_MOST_COPIES = 2
# Functions of one operand, such as its sine and cosine, share steps if they are copies.
_MOST_SHARING_COPIES = 16


def outline_math(kernel: Kernel, *, fma: bool) -> Kernel:
    """Turn math ops into calls, if the kernel has enough of them."""
    ops = [
        op
        for op in kernel.walk()
        if op.opcode in APPROXIMATIONS and not (op.opcode == "pow" and has_shortcut(*op.operands))
    ]
    if len(ops) <= _MOST_COPIES:
        return kernel
    users = Counter(op.operands[0] for op in ops)
    sharing = {op for op in ops if users[op.operands[0]] > 1}
    called = set(ops) - sharing if len(sharing) <= _MOST_SHARING_COPIES else set(ops)

    def rule(builder: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op not in called:
            return None
        type_ = op.result.type
        return builder.call(_function(op.opcode, type_, fma), operands, [type_])

    return rewrite(kernel, rule)


def _function(opcode: str, type_: Type, fma: bool) -> Subroutine:
    row = OPCODES[opcode]

    def build() -> Kernel:
        builder = Builder(opcode)
        result = builder.op(opcode, *(builder.parameter(type_) for _ in range(row.arity or 0)))
        return expand(builder.finish([result]), fma=fma)

    return Subroutine(f"{opcode}.{type_}", build, row.cost)
