"""`Loop` and `Scan`: as one counted loop of a plan, or else on the host over a compiled body.

A loop is counted if its number of iterations is known before it starts, its states keep their
shapes, and one trace goes through its whole body.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpu_vectorize._internal import CountedLoop, ShapeError, Size, Tensor, ops, sizes
from graph_protocol import InputError
from onnx_analysis.runtime._import import instructions
from onnx_analysis.runtime._import.instructions import Instruction
from onnx_analysis.runtime._import.values import Array, Term, Value
from onnx_analysis.runtime._model import types

# From the values of a body's parameters to its results, or None if one trace cannot give them.
TraceBody: TypeAlias = Callable[[Sequence[Value]], Sequence[Term] | None]

# Exporters write a loop that only its condition ends with a count such as the greatest integer.
_MOST_ITERATIONS = (1 << 31) - 2


class _Along(NamedTuple):
    """The axis that a sequence runs along."""

    axis: int
    is_reversed: bool


class _Form:
    """Both operators take states and then sequences, and give states and then sequences.

    A `Loop` has no sequence to read. Before its states, it takes a count and a condition. Its body
    takes the iteration's number and the condition, and gives the condition.
    """

    def __init__(self, loop: Instruction) -> None:
        self._attributes = {
            name: instructions.attribute_value(x)
            for name, x in loop.attributes.items()
            if name != "body"
        }
        self.is_scan, read = loop.op == "Scan", self._attributes.get("num_scan_inputs", 0)
        operands = len(loop.inputs) if self.is_scan else max(len(loop.inputs), 2)
        self.states = operands - (read if self.is_scan else 2)
        written = len(loop.results) - self.states - (not self.is_scan)
        fits = len(loop.parameters) == operands and len(loop.outputs) == self.states + written
        if not fits or min(self.states, written, read - self.is_scan) < 0:
            raise ShapeError("its body has other inputs or outputs than it needs")
        self.read, self.written = self._along("input", read), self._along("output", written)

    def _along(self, side: str, count: int) -> list[_Along]:
        axes, directions = (
            self._attributes.get(f"scan_{side}_{name}", [0] * count)
            for name in ("axes", "directions")
        )
        if not len(axes) == len(directions) == count:
            raise ShapeError(f"it needs an axis and a direction for each of {count} {side}s")
        return [_Along(axis, bool(x)) for axis, x in zip(axes, directions, strict=True)]


def _common_length(lengths: Sequence[Size]) -> Size:
    if any(length != lengths[0] for length in lengths):
        raise ShapeError(f"its sequences have the lengths {list(map(sizes.hint, lengths))}")
    return lengths[0]


def needs(loop: Instruction, operands: Sequence[Term | None]) -> list[int]:
    """The positions of the operands that must be known to tell a loop's count, and are not."""
    if loop.op == "Scan" or not operands or operands[0] is None:
        return []
    return [position for position, x in enumerate(operands[:2]) if x and x.array is None]


def counted(
    loop: Instruction, operands: Sequence[Term | None], trace_body: TraceBody
) -> list[Tensor] | None:
    """The results, or None if this is no counted loop."""
    form = _Form(loop)
    if form.is_scan:
        tensors = [x.tensor for x in operands if x]
        return _counted_scan(form, tensors[: form.states], tensors[form.states :], trace_body)
    (limit, condition), states = [*operands, None, None][:2], operands[2:]
    if limit is None or limit.array is None:
        return None
    count = limit.array.item()
    if not 0 < count <= _MOST_ITERATIONS or (condition is not None and not condition.number):
        return None
    native = CountedLoop(count)
    carried = [native.carry(x.tensor) for x in states if x]
    results = trace_body([native.slice(ops.iota(count)), np.array(True), *carried])
    if results is None or (condition is not None and not results[0].number):
        return None
    return _finished(form, native, carried, results[1:])


def _counted_scan(
    form: _Form, states: Sequence[Tensor], sequences: Sequence[Tensor], trace_body: TraceBody
) -> list[Tensor] | None:
    ordered = []
    for x, (axis, is_reversed) in zip(sequences, form.read, strict=True):
        if not x.ndim:
            raise ShapeError("a sequence has no axes")
        x = x.move_axis(x.axis(axis), 0)
        ordered.append(x.flip(0) if is_reversed else x)
    native = CountedLoop(_common_length([x.shape[0] for x in ordered]))
    carried = list(map(native.carry, states))
    results = trace_body([*carried, *map(native.slice, ordered)])
    return None if results is None else _finished(form, native, carried, results)


def _finished(
    form: _Form, native: CountedLoop, carried: Sequence[Tensor], results: Sequence[Term]
) -> list[Tensor] | None:
    tensors = [x.tensor for x in results]
    if any((x.type, x.shape) != (y.type, y.shape) for x, y in zip(carried, tensors, strict=False)):
        return None
    finals, stacks = native.finish(tensors[: form.states], tensors[form.states :])
    for x, (axis, is_reversed) in zip(stacks, form.written, strict=True):
        finals.append((x.flip(0) if is_reversed else x).move_axis(0, axis))
    return finals


class HostLoop:
    """Calls a compiled `body` for each iteration, on its parameters and then what it captures."""

    def __init__(
        self, loop: Instruction, body: Callable[[list[Array]], list[Array]], place: str
    ) -> None:
        self._loop, self._form, self._body, self._place = loop, _Form(loop), body, place

    def __call__(self, operands: Sequence[Any], captured: list[Array]) -> list[Array]:
        form = self._form
        states, rows = (self._scan if form.is_scan else self._repeat)(operands, captured)
        for number, (axis, is_reversed) in enumerate(form.written):
            parts = [row[number] for row in (reversed(rows) if is_reversed else rows)]
            if len(shapes := {x.shape for x in parts}) > 1:
                problem = f"a scan output has the shapes {sorted(shapes)} in different iterations"
                raise InputError(f"{self._place}: {problem}")
            stack = np.stack(parts) if parts else self._no_rows(number)
            states.append(np.ascontiguousarray(np.moveaxis(stack, 0, axis)))
        return states

    def _repeat(
        self, operands: Sequence[Any], captured: list[Array]
    ) -> tuple[list[Array], list[list[Array]]]:
        """Without a condition to start with, that of the body is ignored."""
        (limit, first), states = [*operands, None, None][:2], list(operands[2:])
        condition, rows = np.array(True) if first is None else first, []
        for number in itertools.count() if limit is None else range(limit.item()):
            if first is not None and not condition.item():
                break
            given = [np.array(number, np.int64), condition, *states, *captured]
            condition, *results = self._body(given)
            states = results[: len(states)]
            rows.append(results[len(states) :])
        return states, rows

    def _scan(
        self, operands: Sequence[Any], captured: list[Array]
    ) -> tuple[list[Array], list[list[Array]]]:
        states, rows, sequences = list(operands[: self._form.states]), [], []
        for x, (axis, is_reversed) in zip(operands[len(states) :], self._form.read, strict=True):
            sequences.append(np.moveaxis(x, axis, 0)[:: -1 if is_reversed else 1])
        for number in range(len(sequences[0])):
            elements = map(operator.itemgetter((number, ...)), sequences)
            results = self._body([*states, *(x.copy() for x in elements), *captured])
            states = results[: len(states)]
            rows.append(results[len(states) :])
        return states, rows

    def _no_rows(self, number: int) -> Array:
        """An empty scan output, of the type and the sizes that the body declares."""
        graph = self._loop.attributes["body"].g
        assert graph is not None
        declared = graph.output[number - len(self._form.written)].type
        code = types.element_code(declared) if declared else 0
        shape = [n if isinstance(n, int) else 0 for n in types.shape_of(declared) or ()]
        return np.empty((0, *shape), types.dtype_of(code or types.FLOAT))
