"""The pass that replaces primitives with their approximations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from gpu_vectorize._functions.approximations.floats import Floats
from gpu_vectorize._functions.record import FUNCTIONS
from gpu_vectorize._ir import Block, Builder, Kernel, Op, Type, Value, rewrite

# Each function takes a `Floats` and the op's operands. A math op with no row is left to the target.
APPROXIMATIONS: dict[str, Callable[..., Value]] = {
    name: f.approximation for name, f in FUNCTIONS.items() if f.approximation
}


def expand(kernel: Kernel, *, fma: bool, calls: bool = False) -> Kernel:
    """Replace math ops with plain arithmetic that is within 2 ULP and has C's special values.

    `fma` says whether the target has a fused multiply-add; without one, no `fma` op is emitted.
    The new ops must be compiled as they stand, with no reassociation. With `calls`, long paths
    that seldom run become `call` ops.
    """
    blocks = [kernel, *(block for op in kernel.walk() for block in op.blocks)]
    homes = {op: block for block in blocks for op in block.ops if op.opcode in APPROXIMATIONS}

    @functools.cache
    def tools(builder: Builder, type_: Type, home: Block) -> Floats:
        return Floats(builder, type_, fma, calls)

    def rule(builder: Builder, op: Op, operands: Sequence[Value]) -> list[Value] | None:
        if op not in homes:
            return None
        return [APPROXIMATIONS[op.opcode](tools(builder, op.result.type, homes[op]), *operands)]

    return rewrite(kernel, rule) if homes else kernel
