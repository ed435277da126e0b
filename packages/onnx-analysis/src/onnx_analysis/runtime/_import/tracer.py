"""Running instructions on terms, for one class of input shapes.

Every operator becomes tensor IR, shape arithmetic too. Where a rule needs the elements of an
operand, as a Reshape does, they are evaluated, and may be symbolic sizes. A trace stops at an
instruction that needs a value which only a run can give, such as an If on the data.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gpu_vectorize._internal import (
    Compiler,
    Interpreter,
    Origin,
    ShapeError,
    Tensor,
    Weights,
    claim,
    ir,
    ops,
    sizes,
)
from graph_protocol import InputError
from onnx_analysis.runtime._import import instructions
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

    def declared_shape(self, name: str) -> Shape | None:
        """Some exporters name every size that they do not know `?`."""
        shape = shape_of(self.types.get(name))
        return shape and tuple(None if size == "?" else size for size in shape)

    def constant(self, instruction: Instruction) -> Array | SubByte:
        """The same array for every trace, since what is prepared from a weight is found by it."""
        if instruction not in self.constants:
            self.constants[instruction] = instructions.constant_value(instruction)
        return self.constants[instruction]


class Tracer:
    """`pending` holds the instructions that are still to run, with the next one last."""

    def __init__(self, context: Context, pending: Iterable[Instruction]) -> None:
        self._context, self._interpreter = context, Interpreter()
        self.terms: dict[Slot, Term] = {}
        self.pending = list(pending)

    def term(self, value: Term | Value) -> Term:
        """A tensor without elements depends on nothing, so no kernel ever sees one."""
        if isinstance(value, Tensor) and not all(value.shape):
            value = ops.full(value.shape, 0, value.type)
        return value if isinstance(value, Term) else Term(value, self._interpreter)

    def run(self) -> list[Slot]:
        """Go as far as possible, and return the slots whose values the next instruction needs."""
        while self.pending:
            instruction = self.pending.pop()
            try:
                if needed := self._step(instruction):
                    self.pending.append(instruction)
                    return needed
            except Unsupported as error:
                error.instruction = instruction
                raise
            except _MALFORMED as error:
                raise InputError(self._complaint(instruction, error)) from error
        return []

    def _step(self, instruction: Instruction) -> list[Slot]:
        if instruction.op == "Constant":
            self._define(instruction, [self._context.constant(instruction)])
            return []
        operands = [None if slot is None else self.terms[slot] for slot in instruction.inputs]
        if instruction.op == "If":
            return self._branch(instruction, self.terms[instruction.inputs[0]])
        try:
            return self._apply(instruction, operands)
        except Unsupported:
            if not instructions.is_defined_by_function(instruction):
                raise
        if instruction not in self._context.definitions:
            types = [(x.dtype, len(x.shape)) if x else None for x in operands]
            body = instructions.definition(self._context.index, instruction, types)
            self._context.definitions[instruction] = body
        self.pending += reversed(self._context.definitions[instruction])
        return []

    def _branch(self, instruction: Instruction, condition: Term) -> list[Slot]:
        if condition.array is None:
            return [instruction.inputs[0]]
        name = "then_branch" if condition.array.item() else "else_branch"
        self.pending += reversed(instruction.branches[name])
        return []

    def _apply(self, instruction: Instruction, operands: Sequence[Term | None]) -> list[Slot]:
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
            return [instruction.inputs[position] for position in needed]
        results = RULES[call.op](call, has_fallback=self._context.has_fallback)
        made = [x for x in results if isinstance(x, Tensor)]
        fresh = list(claim(Origin(call.op.rpartition(".")[2], instruction.path), made))
        if fresh and not call.op.startswith("Cast"):
            ops.allow_excess_precision(made[0])  # as in ONNX Runtime, only a Cast must round
        self._define(instruction, results)
        return []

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
