"""Which values feed which, slot by slot through `if` and `while`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from gpu_vectorize._ir.nodes import Kernel, Op
from gpu_vectorize._ir.opcodes import ROW_OPS, Effect
from gpu_vectorize._ir.values import Value

_Edges: TypeAlias = Mapping[Op | Value, Sequence[Op | Value]]


def needed(kernel: Kernel) -> set[Op | Value]:
    """The ops and values without which a result or an effect would change."""
    roots: list[Op | Value] = [op for op in kernel.walk() if op.effect == Effect.WRITES]
    roots += kernel.results
    return _reachable(_sources(kernel), roots)


def varying(kernel: Kernel, parameters: Iterable[Value]) -> set[Op | Value]:
    """What may differ between neighbouring elements, if just these parameters do.

    An `if` or `while` is in the set if its condition is. The counter of such a loop need not be:
    it is the same for all the elements that are still in the loop.
    """
    sources = _sources(kernel)
    sources.update((op, []) for op in kernel.ops if op.opcode == "reduce")
    sources.update((op, []) for op in kernel.walk() if op.opcode == "dim")
    roots: list[Op | Value] = [*parameters, *(op for op in kernel.ops if op.opcode == "scan")]
    return _reachable(_reversed(sources), roots)


def varying_between_rows(kernel: Kernel, roots: Iterable[Op | Value]) -> set[Op | Value]:
    """As `varying`, for elements at the same place in neighbouring rows."""
    row_ops = [op for op in kernel.ops if op.opcode in ROW_OPS]
    return _reachable(_reversed(_sources(kernel)), [*roots, *row_ops])


def _sources(kernel: Kernel) -> dict[Op | Value, list[Op | Value]]:
    sources: dict[Op | Value, list[Op | Value]] = {value: [] for value in kernel.arguments}
    for op in kernel.walk():
        sources[op] = [*op.operands]
        for result in op.results:
            sources[result] = [op]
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


def _reversed(edges: _Edges) -> _Edges:
    users: dict[Op | Value, list[Op | Value]] = {node: [] for node in edges}
    for node, sources in edges.items():
        for source in sources:
            users[source].append(node)
    return users


def _reachable(edges: _Edges, roots: Iterable[Op | Value]) -> set[Op | Value]:
    seen, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += edges[node]
    return seen
