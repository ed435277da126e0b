"""Running instructions on terms, for one set of input shapes.

What the shapes decide is folded, and the rest becomes tensor IR. A trace stops at an instruction
that needs a value which only a run can give, such as a Reshape to a computed shape or an If on the
data. It is resumed for each such value.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from gpu_vectorize._internal import Origin, ShapeError, Tensor, claim, fold, ir, ops
from graph_protocol import InputError
from onnx_analysis._program import ModelIndex
from onnx_analysis.runtime._import import instructions, patterns, weights
from onnx_analysis.runtime._import.binding import BoundPlan, Resources
from onnx_analysis.runtime._import.instructions import Body, Instruction, Slot
from onnx_analysis.runtime._import.ops import RULES
from onnx_analysis.runtime._import.ops.table import NEWEST_OPSET
from onnx_analysis.runtime._import.values import DTYPES, Array, Call, Term, Unsupported

# What a rule raises for operands or attributes of the wrong size or value. Their number and their
# types are checked against the schema first, so any other error is a fault of the rule's.
_MALFORMED = (ValueError, LookupError, ArithmeticError, ir.VerificationError)


def refusal(instruction: Instruction) -> str | None:
    """Why an instruction cannot be compiled, whatever its operands are."""
    if instruction.op in ("Constant", "If") or instructions.is_defined_by_function(instruction):
        return None
    return _rule_refusal(instruction)


def _rule_refusal(instruction: Instruction) -> str | None:
    rule, schema = RULES.get(instruction.op), instruction.schema
    if rule is None or schema is None:
        return "there is no kernel for it"
    if instruction.opset < rule.since or schema.since_version > NEWEST_OPSET:
        return f"there is no kernel for it in opset {instruction.opset}"
    unknown = instruction.attributes.keys() - rule.attributes
    return f"there is no kernel for its attribute {min(unknown)!r}" if unknown else None


@dataclass
class Context:
    """What all the traces of a model share. `invariants` are the values that no input affects."""

    program: ModelIndex
    weights: weights.Weights
    resources: Resources
    has_fallback: bool
    invariants: dict[Instruction, list[Array | None]] = field(default_factory=dict)
    definitions: dict[Instruction, Body] = field(default_factory=dict)


class Tracer:
    """`pending` holds the instructions that are still to run, with the next one last."""

    def __init__(
        self, context: Context, terms: Mapping[Slot, Term], pending: Iterable[Instruction]
    ) -> None:
        self._context = context
        self.terms, self.pending = dict(terms), list(pending)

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
        if instruction.op == "Constant" and instruction not in self._context.invariants:
            self._context.invariants[instruction] = [
                self._context.weights.constant(*instruction.attributes.values())
            ]
        if arrays := self._context.invariants.get(instruction):
            self._define(instruction, [Term(array, is_invariant=True) for array in arrays])
            return []
        operands = [None if slot is None else self.terms[slot] for slot in instruction.inputs]
        if instruction.is_join and (term := operands[0]) and term.is_invariant:
            self._define(instruction, [Term(term.array)])  # another call may take the other branch
            return []
        if instruction.op == "If":
            return self._branch(instruction, self.terms[instruction.inputs[0]])
        try:
            return self._apply(instruction, operands)
        except Unsupported:
            if not instructions.is_defined_by_function(instruction):
                raise
        if instruction not in self._context.definitions:
            types = [(DTYPES[x.tensor.type], len(x.shape)) if x else None for x in operands]
            body = instructions.definition(self._context.program, instruction, types)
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
        instructions.require_well_formed(instruction)
        attributes = {
            name: self._context.weights.plain(x) for name, x in instruction.attributes.items()
        }
        named = [slot is not None for slot in instruction.outputs]
        call = Call(instruction.op, operands, attributes, instruction.opset, named)
        if needed := RULES[call.op].needs(call):
            return [instruction.inputs[position] for position in needed]
        given = [term for term in operands if term]
        if all(term.array is not None for term in given):
            results = self._folded(call, all(term.is_invariant for term in given))
            if all(term.is_invariant for term in results):
                self._context.invariants[instruction] = [term.array for term in results]
        else:
            results = self._lowered(call, instruction)
        self._define(instruction, results)
        return []

    def _lowered(self, call: Call, instruction: Instruction) -> list[Term]:
        call = patterns.rewritten(call)
        results: Sequence[Term | Tensor | Array]
        if fused := patterns.fused_attention(call):
            call, results = Call("Attention", ()), [fused]
        else:
            results = RULES[call.op](call, has_fallback=self._context.has_fallback)
        made = [x for x in results if isinstance(x, Tensor)]
        fresh = list(claim(Origin(call.op, instruction.path), made))
        if fresh and not call.op.startswith("Cast"):
            ops.allow_excess_precision(made[0])  # as in ONNX Runtime, only a Cast must round
        terms = [_term(x) for x in results]
        if terms[0] is not results[0]:
            terms[0].call = call
        return terms

    def _folded(self, call: Call, is_invariant: bool) -> list[Term]:
        terms = list(map(_term, RULES[call.op](call, has_fallback=False)[: len(call.outputs)]))
        arrays = [fold(x.tensor) if x.array is None else x.array for x in terms]
        wanted = [x.tensor if y is None else y for x, y in zip(terms, arrays, strict=True)]
        if any(array is None for array in arrays):
            # Their weights are used this once, so the panels are not kept.
            arrays = [*BoundPlan([], wanted, Resources())([])]
        return [Term(array, is_invariant=is_invariant) for array in arrays]

    def _define(self, instruction: Instruction, terms: Sequence[Term]) -> None:
        if any(instruction.outputs[len(terms) :]):
            raise ShapeError(f"it has at most {len(terms)} results")
        self.terms.update(zip(instruction.outputs, terms, strict=False))

    def _complaint(self, instruction: Instruction, error: Exception) -> str:
        shapes = [list(self.terms[slot].shape) for slot in instruction.inputs if slot in self.terms]
        place = self._context.program.main.path(instruction.source)
        listed = ", ".join(map(str, shapes))
        return f"{place}: {instruction.op} cannot take the shapes {listed}: {error}"


def _term(result: Term | Tensor | Array) -> Term:
    """A tensor without elements is known, so no kernel ever sees one."""
    if isinstance(result, Tensor):
        return (
            Term(symbolic=result)
            if result.size
            else Term(np.empty(result.shape, DTYPES[result.type]))
        )
    return result if isinstance(result, Term) else Term(result)
