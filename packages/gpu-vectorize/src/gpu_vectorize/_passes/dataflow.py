"""Which values feed which, slot by slot through `if` and `while`."""

from __future__ import annotations

from collections.abc import Iterable

from gpu_vectorize._ir.nodes import Kernel, Op
from gpu_vectorize._ir.opcodes import ROW_OPS, Effect
from gpu_vectorize._ir.values import Value
from graph_protocol import DependencyGraph, ancestors, descendants


def needed(kernel: Kernel) -> set[Op | Value]:
    """The ops and values without which a result or an effect would change."""
    roots: list[Op | Value] = [op for op in kernel.walk() if op.effect == Effect.WRITES]
    roots += kernel.results
    return set(ancestors(DependencyGraph(_sources(kernel)), roots))


def varying(kernel: Kernel, parameters: Iterable[Value]) -> set[Op | Value]:
    """What may differ between neighbouring elements, if just these parameters do.

    An `if` or `while` is in the set if its condition is. The counter of such a loop need not be:
    it is the same for all the elements that are still in the loop.
    """
    sources = _sources(kernel)
    sources.update((op, []) for op in kernel.ops if op.opcode == "reduce")
    roots: list[Op | Value] = [*parameters, *(op for op in kernel.ops if op.opcode == "scan")]
    return set(descendants(DependencyGraph(sources), roots))


def varying_between_rows(kernel: Kernel, roots: Iterable[Op | Value]) -> set[Op | Value]:
    """As `varying`, for elements at the same place in neighbouring rows."""
    folds = [op for op in kernel.ops if op.opcode in ROW_OPS]
    return set(descendants(DependencyGraph(_sources(kernel)), [*roots, *folds]))


def _sources(kernel: Kernel) -> dict[Op | Value, list[Op | Value]]:
    sources: dict[Op | Value, list[Op | Value]] = {value: [] for value in kernel.arguments}
    for op in kernel.walk():
        sources[op] = [*op.operands]
        sources.update((result, [op]) for result in op.results)
        if op.opcode == "if":
            for block in op.blocks:
                for result, yielded in zip(op.results, block.results, strict=True):
                    sources[result].append(yielded)
        elif op.opcode == "while":
            test, body = op.blocks
            sources[op] = [*test.results]
            for slot, state in enumerate(test.arguments):
                sources[state] = [op.operands[slot], body.results[slot]]
                sources[body.arguments[slot]] = [state]
                sources[op.results[slot]].append(state)
    return sources
