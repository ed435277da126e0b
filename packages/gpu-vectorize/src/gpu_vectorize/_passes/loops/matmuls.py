"""Finding the loops that the front end makes of `a @ b`, so that the target can replace them.

    for i in range(m):
        for j in range(n):
            for k in range(depth): total += a[i, k] * b[k, j]    # in any order
            out[i, j] = total

The operands may be transposed or sliced. Without the outer loop, this is a vector times a matrix.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from gpu_vectorize._ir import Block, Kernel, Op, Value, f32, f64
from gpu_vectorize._ir.opcodes import ANY_ORDER, LIKE_FLOAT32, MATMUL
from gpu_vectorize._passes.extents import counted
from gpu_vectorize._passes.loops.hoisting import hoist_invariants, parameters_of, select_arrays
from gpu_vectorize._passes.loops.notes import Notes
from gpu_vectorize._passes.loops.typical import Lengths, Typical
from gpu_vectorize._passes.simplify import simplify

# A smaller matmul is better off with one in each lane, or as part of a tensor program.
_LEAST_SIDE, LEAST_TERMS = 8, 1 << 15


class Matmul(NamedTuple):
    """`loops` go from the outermost. `right` is the load that moves with the last but one."""

    loops: tuple[Op, ...]
    left: Op
    right: Op
    store: Op


def matmul_of(loop: Op) -> Matmul | None:
    """The matmul that a loop is, if it is one. Invariant arithmetic must have been hoisted."""
    loops = [loop]
    while len(inner := [op for op in loops[-1].blocks[1].ops if op.blocks]) == 1:
        loops += inner
        if inner[0].opcode != "while":
            return None
    forms = [counted(op) for op in loops]
    if [len(op.operands) for op in loops] not in ([1, 1, 2], [1, 2]) or not all(forms):
        return None
    counters = [
        op.blocks[1].arguments[form.slot] for op, form in zip(loops, forms, strict=True) if form
    ]
    definitions, (*_, depth) = loop.blocks[1].definitions(), loops
    slot = 1 - depth.blocks[1].arguments.index(counters[-1])
    ends = [
        x
        for op, form in zip(loops, forms, strict=True)
        if form
        for x in (op.operands[form.slot], form.bound)
    ]
    effects = [op for op in loop.blocks[1].walk() if op.effect and not op.blocks]
    if [op.opcode for op in effects] != ["load", "load", "store"] or any(
        x in definitions or x in counters for x in ends
    ):
        return None

    first, second, store = effects
    total = definitions.get(depth.blocks[1].results[slot])
    product = total and definitions.get(_unconverted(total.operands[-1], definitions))
    if not (
        total
        and product
        and (total.opcode, product.opcode) == ("add", "mul")
        and total.attribute in (ANY_ORDER, LIKE_FLOAT32)
        and total.operands[0] is depth.blocks[1].arguments[slot]
        and depth.operands[slot].constant == 0
        and set(product.operands) == {first.result, second.result}
        and _unconverted(store.operands[-1], definitions) is depth.results[slot]
        and store.operands[0].type == first.result.type in (f32, f64)
    ):
        return None

    moves = [_counters_in(op, counters, definitions) for op in effects]
    *rows, j, k = counters
    if moves[2] != {*rows, j}:
        return None
    if moves[:2] == [{*rows, k}, {k, j}]:
        return Matmul(tuple(loops), first, second, store)
    return Matmul(tuple(loops), second, first, store) if moves[:2] == [{k, j}, {*rows, k}] else None


def _unconverted(value: Value, definitions: Mapping[Value, Op]) -> Value:
    op = definitions.get(value)
    return (
        op.operands[0]
        if op and op.opcode == "cast" and op.operands[0].type in (f32, f64)
        else value
    )


def _counters_in(
    access: Op, counters: list[Value], definitions: Mapping[Value, Op]
) -> set[Value] | None:
    """Those that an address is a linear function of, or None if it is no such function."""
    found: set[Value] = set()
    pending = list(access.operands[: -1 if access.opcode == "store" else None])
    for value in pending:
        if value in counters:
            found.add(value)
        elif op := definitions.get(value):
            moving = [x for x in op.operands if x in definitions or x in counters]
            if op.opcode not in ("add", "sub") and (op.opcode, len(moving)) != ("mul", 1):
                return None
            pending += moving
    return found


def find_matmuls(block: Block) -> Iterator[Matmul]:
    for op in block.ops:
        if op.opcode == "while" and (found := matmul_of(op)):
            yield found
        else:
            for inner in op.blocks:
                yield from find_matmuls(inner)


def large_matmul_test(kernel: Kernel) -> Callable[[Lengths], bool]:
    """A test of whether the microkernel is the best way to run a kernel on some shapes."""
    if not any(op.attribute in (ANY_ORDER, LIKE_FLOAT32) for op in kernel.walk()):
        return lambda lengths: False
    kernel = simplify(hoist_invariants(select_arrays(simplify(kernel))))
    nests = [x.loops for x in find_matmuls(kernel) if len(x.loops) == 3]

    def is_large(lengths: Lengths) -> bool:
        sides = [[*map(Typical(kernel, lengths).trips, loops)] for loops in nests]
        return any(min(each) >= _LEAST_SIDE and math.prod(each) >= LEAST_TERMS for each in sides)

    return is_large


def mark_matmuls(kernel: Kernel, lengths: Lengths, notes: Notes) -> None:
    """Give the outermost loop of each the attribute MATMUL, unless it is typically small."""
    roots, typical = parameters_of(kernel), Typical(kernel, lengths)
    for loops, left, right, store in find_matmuls(kernel):
        read = roots[left.operands[0]] | roots[right.operands[0]]
        is_large = math.prod(map(typical.trips, loops)) >= LEAST_TERMS
        if is_large and read.isdisjoint(roots[store.operands[0]]):
            loops[0].attribute = MATMUL
            notes.add(loops[0], "a matmul, by the microkernel")
