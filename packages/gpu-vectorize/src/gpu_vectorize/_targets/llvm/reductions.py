"""The arithmetic of `reduce` and `scan`. A target decides how a row is spread over its lanes."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir as ll

from gpu_vectorize._ir import Combiner
from gpu_vectorize._targets.llvm.instructions import INSTRUCTIONS
from gpu_vectorize._targets.llvm.values import constant, lanes_of, register_type


def identity(combiner: Combiner, lanes: int = 1) -> list[ll.Value]:
    """The state that changes nothing."""
    pairs = zip(combiner.types, combiner.identity, strict=True)
    return [constant(register_type(type_, lanes), number) for type_, number in pairs]


def combine(
    builder: ll.IRBuilder, combiner: Combiner, first: Sequence[ll.Value], second: Sequence[ll.Value]
) -> list[ll.Value]:
    """Combine two states, whose parts are all scalars or all vectors of one length."""
    kernel, lanes = combiner.kernel, lanes_of(first[0])
    bound = dict(zip(kernel.arguments, (*first, *second), strict=True))
    for op in kernel.ops:
        if op.opcode == "const":
            bound[op.result] = constant(register_type(op.result.type, lanes), op.attribute)
        else:
            bound[op.result] = INSTRUCTIONS[op.opcode](builder, op, *map(bound.get, op.operands))
    return [bound[result] for result in kernel.results]
