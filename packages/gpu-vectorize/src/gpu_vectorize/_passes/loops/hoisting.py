"""Moving out of loops the arithmetic of indices, and the choice between swapped arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gpu_vectorize._ir import ArrayType, Block, Builder, Kernel, Op, Value
from gpu_vectorize._ir.opcodes import BITS
from gpu_vectorize._ir.rewrite import Copier


def is_index_arithmetic(op: Op) -> bool:
    """Whether this is a pure op that gives an integer, a bool or an array."""
    if op.effect or op.blocks or op.opcode == "call":
        return False
    return op.result.has_core or op.result.type in BITS


def hoist_invariants(kernel: Kernel) -> Kernel:
    """Move each such op out of the loops that do not change its operands. LLVM moves the floats."""
    return _Hoister(kernel).kernel(kernel)


class _Hoister(Copier):
    """A value's depth is the number of loops around it."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(Builder(kernel.name))
        self._preheaders: list[Block] = []  # the new block that holds each enclosing loop
        self._depths: dict[Value, int] = {}

    def block(self, block: Block, arguments: Sequence[Value]) -> list[Value]:
        self._depths.update(dict.fromkeys(arguments, len(self._preheaders)))
        return super().block(block, arguments)

    def op(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        blocks = [*self._preheaders, self.builder.current_block]
        depth = len(self._preheaders)
        if is_index_arithmetic(op):
            depth = max((self._depths[x] for x in operands), default=0)
        if op.opcode == "while":
            self._preheaders = blocks
        with self.builder.inside(blocks[depth]):
            results = super().op(op, operands)
        self._preheaders = blocks[:-1]
        self._depths.update(dict.fromkeys(results, depth))
        return results


def select_arrays(kernel: Kernel) -> Kernel:
    """Turn a branch between two accesses into one access to a selected array.

    After `old, new = new, old` in a loop, the front end reads `old[i]` as `a[i] if flag else b[i]`.
    That becomes `(a if flag else b)[i]`, whose choice can leave the inner loops.
    """
    return _ArraySelector(Builder(kernel.name)).kernel(kernel)


class _ArraySelector(Copier):
    def op(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        if op.opcode != "if":
            return super().op(op, operands)
        b, types = self.builder, [result.type for result in op.results]
        sides = [self.nested(block) for block in op.blocks]
        first, second = map(_only_access, sides)
        declared = first and second and _common_array(first, second)
        if not (first and declared and second):
            return b.emit("if", operands, types, op.attribute, sides)
        for side in sides:
            for choice in side.ops[:-1]:
                b.append(choice)
        (array,) = b.emit("select", [*operands, first.operands[0], second.operands[0]], [declared])
        return b.emit(first.opcode, [array, *first.operands[1:]], types)


def _only_access(block: Block) -> Op | None:
    """The load or store that is all that a block does, but for selecting its array."""
    if not block.ops or block.ops[-1].opcode not in ("load", "store"):
        return None
    *choices, access = block.ops
    is_alone = all(op.opcode == "select" and op.result.has_core for op in choices)
    return access if is_alone and block.results == access.results else None


def _common_array(first: Op, second: Op) -> ArrayType | None:
    """The type that stands for both arrays, if the accesses differ in nothing else."""
    a, b = first.operands[0].declared, second.operands[0].declared
    assert isinstance(a, ArrayType) and isinstance(b, ArrayType)
    is_alike = first.opcode == second.opcode and first.operands[1:] == second.operands[1:]
    if not is_alike or a.element != b.element:
        return None
    return replace(a, shared=a.shared or b.shared)


def parameters_of(kernel: Kernel) -> dict[Value, frozenset[Value]]:
    """For each array, the parameters that it may be."""
    roots = {x: frozenset([x]) for x in kernel.arguments if x.has_core}
    for op in kernel.walk():
        if op.opcode == "select" and op.result.has_core:
            roots[op.result] = roots[op.operands[1]] | roots[op.operands[2]]
    return roots
