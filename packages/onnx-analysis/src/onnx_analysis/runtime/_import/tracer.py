"""Running instructions on terms, for one class of input shapes.

Every operator becomes tensor IR, shape arithmetic too. Where a rule needs the elements of an
operand, as a Reshape does, they are evaluated, and may be symbolic sizes. A trace stops at an
instruction that needs a value which only a run can give, such as an If on the data, and
at a loop that is not counted.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpu_vectorize._internal import (
    Compiler,
    Interpreter,
    Origin,
    ShapeError,
    Size,
    Tensor,
    Weights,
    claim,
    ir,
    ops,
    sizes,
)
from graph_protocol import InputError
from onnx_analysis.runtime._import import instructions, loops
from onnx_analysis.runtime._import.instructions import Body, Instruction, Slot
from onnx_analysis.runtime._import.ops import RULES
from onnx_analysis.runtime._import.ops.table import NEWEST_OPSET, attribute_name
from onnx_analysis.runtime._import.values import Array, Call, SubByte, Term, Unsupported, Value
from onnx_analysis.runtime._model.index import Index
from onnx_analysis.runtime._model.records import Type
from onnx_analysis.runtime._model.types import Shape, shape_of

# What a rule raises for operands or attributes of the wrong size or value. Their number and their
# types are checked against the schema first, so any other error is a fault of the rule's.
_MALFORMED = (ValueError, LookupError, ArithmeticError, ir.VerificationError)
# ONNX Runtime has these in the default domain, even where ONNX does not.
_IN_EVERY_OPSET = "LayerNormalization", "SimplifiedLayerNormalization"


def refusal(instruction: Instruction) -> str | None:
    """Why an instruction cannot be compiled, whatever its operands are."""
    if instruction.op in ("Constant", "If") or instructions.is_defined_by_function(instruction):
        return None
    if instruction.op in instructions.LOOPS:
        is_old = instruction.op == "Scan" and instruction.opset < 9
        return f"there is no kernel for it in opset {instruction.opset}" if is_old else None
    return _rule_refusal(instruction)


def _rule_refusal(instruction: Instruction) -> str | None:
    rule, schema = RULES.get(instruction.op), instruction.schema
    is_contrib = "." in instruction.op
    if rule is None or not (schema or is_contrib or instruction.op in _IN_EVERY_OPSET):
        return "there is no kernel for it"
    is_newer = (
        schema.since_version > NEWEST_OPSET if schema else is_contrib and instruction.opset > 1
    )
    if instruction.opset < rule.since or is_newer:
        return f"there is no kernel for it in opset {instruction.opset}"
    unknown = set(map(attribute_name, instruction.attributes)) - rule.attributes
    return f"there is no kernel for its attribute {min(unknown)!r}" if unknown else None


@dataclass
class Context:
    """What all the traces of a model share. `types` are those of the inputs, and at the cuts."""

    index: Index
    compiler: Compiler
    has_fallback: bool
    types: dict[str, Type]
    prepared: Weights = field(default_factory=Weights)
    constants: dict[Instruction, Array | SubByte] = field(default_factory=dict)
    definitions: dict[Instruction, Body] = field(default_factory=dict)
    generators: dict[Instruction, np.random.Generator] = field(default_factory=dict)

    def declared_shape(self, name: Slot) -> Shape | None:
        """Some exporters name every size that they do not know `?`."""
        shape = shape_of(self.types.get(name)) if isinstance(name, str) else None
        return shape and tuple(None if size == "?" else size for size in shape)

    def constant(self, instruction: Instruction) -> Array | SubByte:
        """The same array for every trace, since what is prepared from a weight is found by it."""
        if instruction not in self.constants:
            self.constants[instruction] = instructions.constant_value(instruction)
        return self.constants[instruction]


class _Stop(Exception):
    """The trace ends, for want of the values of some slots. With none, the host runs a loop."""

    def __init__(self, needed: Sequence[Slot]) -> None:
        self.needed = needed


class Tracer:
    """`pending` holds the instructions that are still to run, with the next one last.

    `seeds` are further inputs of the program, each with the function that draws it.
    """

    def __init__(self, context: Context, pending: Iterable[Instruction]) -> None:
        self._context, self._interpreter = context, Interpreter()
        self.terms: dict[Slot, Term] = {}
        self.pending = list(pending)
        self.seeds: dict[Tensor, Callable[[], Array]] = {}
        self._kept: list[Slot] = []

    def term(self, value: Term | Value) -> Term:
        """A tensor without elements depends on nothing, so no kernel ever sees one."""
        if isinstance(value, Tensor) and not all(value.shape):
            value = ops.full(value.shape, 0, value.type)
        return value if isinstance(value, Term) else Term(value, self._interpreter)

    def run(self) -> Sequence[Slot]:
        """Go as far as possible, and return the slots whose values the next instruction needs."""
        while self.pending:
            self._current = instruction = self.pending.pop()
            try:
                self._step(instruction)
            except _Stop as stop:
                self.pending.append(instruction)
                return stop.needed
            except Unsupported as error:
                error.instruction = error.instruction or instruction
                raise
            except InputError:
                raise  # from the body of a loop
            except _MALFORMED as error:
                raise InputError(self._complaint(instruction, error)) from error
        return []

    def live_terms(self, outputs: Iterable[Slot]) -> dict[Slot, Term]:
        """Those that are read after the trace has stopped, in an order that only that decides."""
        read = (slot for each in self.pending for inner in each.walk() for slot in inner.inputs)
        slots = dict.fromkeys([*self._kept, *outputs, *read])
        return {slot: self.terms[slot] for slot in slots if slot is not None and slot in self.terms}

    def wait_for(self, size: Tensor, *kept: Tensor) -> tuple[Size, list[Tensor]]:
        slots = [(self._current, n) for n in range(1 + len(kept))]
        if slots[0] not in self.terms:
            self.terms.update(zip(slots, map(self.term, (size, *kept)), strict=True))
        if (array := self.terms[slots[0]].array) is None:
            self._kept += slots
            raise _Stop(slots[:1])
        return array.item(), [self.terms[slot].tensor for slot in slots[1:]]

    def seed(self, fixed: float | None) -> Tensor:
        integers: Any = np.random.randint
        if fixed is not None:
            stream = np.random.default_rng(np.float64(fixed).view(np.uint64))
            integers = self._context.generators.setdefault(self._current, stream).integers
        seed = ops.placeholder(ir.i64, ())
        self.seeds[seed] = functools.partial(integers, 1 << 62, size=1, dtype=np.int64)
        return seed

    def _step(self, instruction: Instruction) -> None:
        operands = [None if slot is None else self.terms[slot] for slot in instruction.inputs]
        if instruction.op == "Constant":
            self._define(instruction, [self._context.constant(instruction)])
        elif instruction.op == "If":
            self._branch(instruction, self.terms[instruction.inputs[0]])
        elif instruction.op in instructions.LOOPS:
            self._loop(instruction, operands)
        else:
            try:
                self._apply(instruction, operands)
            except Unsupported:
                if not instructions.is_defined_by_function(instruction):
                    raise
                self._expand(instruction, operands)

    def _expand(self, instruction: Instruction, operands: Sequence[Term | None]) -> None:
        """Go on with the function that ONNX defines an operator by."""
        if instruction not in self._context.definitions:
            types = [(x.dtype, len(x.shape)) if x else None for x in operands]
            body = instructions.definition(self._context.index, instruction, types)
            self._context.definitions[instruction] = body
        self.pending += reversed(self._context.definitions[instruction])

    def _branch(self, instruction: Instruction, condition: Term) -> None:
        if condition.array is None:
            raise _Stop(instruction.inputs[:1])
        name = "then_branch" if condition.array.item() else "else_branch"
        self.pending += reversed(instruction.branches[name])

    def _loop(self, loop: Instruction, operands: Sequence[Term | None]) -> None:
        def trace_body(parameters: Sequence[Value]) -> list[Term] | None:
            inner = Tracer(self._context, reversed(loop.branches["body"]))
            inner.terms = {slot: self.terms[slot] for slot in loop.captures()}
            inner.terms.update(zip(loop.parameters, map(inner.term, parameters), strict=True))
            inner.run()
            if inner.pending or inner.seeds:  # each iteration must draw seeds of its own
                return None
            return [inner.terms[slot] for slot in loop.results]

        if reason := refusal(loop):
            raise Unsupported(reason)
        instructions.require_well_formed(loop)
        if needed := loops.needs(loop, operands):
            raise _Stop([loop.inputs[position] for position in needed])
        if (results := loops.counted(loop, operands, trace_body)) is None:
            raise _Stop([])
        list(claim(Origin(loop.op, loop.path), results))
        self._define(loop, results)

    def _apply(self, instruction: Instruction, operands: Sequence[Term | None]) -> None:
        if reason := _rule_refusal(instruction):
            raise Unsupported(reason)
        if instruction.schema:
            instructions.require_well_formed(instruction)
        attributes = {
            attribute_name(name): instructions.attribute_value(x)
            for name, x in instruction.attributes.items()
        }
        named = [slot is not None for slot in instruction.outputs]
        call = Call(instruction.op, operands, attributes, instruction.opset, named)
        if not instruction.schema:
            RULES[call.op].require_fitting(call)
        if needed := RULES[call.op].needs(call):
            raise _Stop([instruction.inputs[position] for position in needed])
        results = RULES[call.op](call, self, has_fallback=self._context.has_fallback)
        made = [x for x in results if isinstance(x, Tensor)]
        fresh = list(claim(Origin(call.op.rpartition(".")[2], instruction.path), made))
        if fresh and not call.op.startswith("Cast"):
            ops.allow_excess_precision(made[0])  # as in ONNX Runtime, only a Cast must round
        self._define(instruction, results)

    def _define(self, instruction: Instruction, values: Sequence[Term | Value]) -> None:
        if any(instruction.outputs[len(values) :]):
            raise ShapeError(f"it has at most {len(values)} results")
        self.terms.update(zip(instruction.outputs, map(self.term, values), strict=False))

    def _complaint(self, instruction: Instruction, error: Exception) -> str:
        terms = (self.terms[slot] for slot in instruction.inputs if slot in self.terms)
        shapes = [list(map(sizes.hint, term.shape)) for term in terms]
        place = self._context.index.main.place(instruction.source)
        listed = ", ".join(map(str, shapes))
        return f"{place}: {instruction.op} cannot take the shapes {listed}: {error}"
