"""Which values need a derivative, and whether each has one."""

from __future__ import annotations

from collections.abc import Iterable

from gpu_vectorize._ir import ROW_OPS, Kernel, Op, Value
from gpu_vectorize._passes.autodiff.rules import PARTIALS, partials_of
from graph_protocol import DependencyGraph, InputError, ancestors, descendants

_BITS = "it works on the bits of a float, as frexp, nextafter and spacing do"
_OBSTACLES = {"bitcast": _BITS, **dict.fromkeys(ROW_OPS, "it reduces a row")}


class GradientError(InputError, NotImplementedError):
    """A kernel has no derivative that can be computed."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"cannot differentiate {name}: {reason}")
        self._parts = name, reason

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), self._parts


def active_values(kernel: Kernel, inputs: Iterable[Value], outputs: Iterable[Value]) -> set[Value]:
    """The values through which a small change of the inputs can reach the outputs.

    An array counts as one value, whatever the indices.
    """
    graph = DependencyGraph(_sources(kernel))
    active = set(descendants(graph, inputs)).intersection(ancestors(graph, outputs))
    for op in kernel.walk():
        if op.opcode in _OBSTACLES and not active.isdisjoint(op.results):
            raise GradientError(kernel.name, _OBSTACLES[op.opcode])
        tested = op.blocks[0].walk() if op.opcode == "while" else ()
        if any(x.opcode == "store" and x.operands[0] in active for x in tested):
            raise GradientError(kernel.name, "the test of a `while` makes or changes an array")
    return active


def _sources(kernel: Kernel) -> dict[Value, list[Value]]:
    sources: dict[Value, list[Value]] = {value: [] for value in kernel.arguments}
    for op in kernel.walk():
        if op.opcode == "if":
            for slot, result in enumerate(op.results):
                sources[result] = [block.results[slot] for block in op.blocks]
        elif op.opcode == "while":
            test, body = op.blocks
            for slot, result in enumerate(op.results):
                sources[result] = [op.operands[slot], body.results[slot]]
                sources[body.arguments[slot]], sources[test.arguments[slot]] = [result], []
        elif op.opcode == "load":
            sources[op.result] = [op.operands[0]]
        elif op.opcode == "store":
            sources[op.operands[0]].append(op.operands[-1])
        elif op.opcode in _OBSTACLES:
            sources.update((result, [*op.operands]) for result in op.results)
        elif op.results:
            sources[op.result] = _continuous_operands(op)
    return sources


def _continuous_operands(op: Op) -> list[Value]:
    """Integers are followed too, since one may hold the bits of a float and become one again."""
    kind = op.result.type.kind
    if kind == "float" and (op.opcode in PARTIALS or op.opcode == "slopes"):
        pairs = zip(op.operands, partials_of(op), strict=True)
        return [operand for operand, partial in pairs if partial and operand.type.kind == kind]
    if op.result.type.is_integer and op.opcode not in ("dim", "lookup"):
        return [operand for operand in op.operands if operand.type.is_integer]
    return []
