"""Removing work that changes no result: repeated ops, decided branches and unused values."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from itertools import compress
from typing import Any

from gpu_vectorize._ir import boolean
from gpu_vectorize._ir.builder import Builder
from gpu_vectorize._ir.evaluation import EVALUATORS, evaluate_integers
from gpu_vectorize._ir.nodes import Block, Kernel, Op
from gpu_vectorize._ir.opcodes import BITS
from gpu_vectorize._ir.printer import format_attribute
from gpu_vectorize._ir.rewrite import Copier
from gpu_vectorize._ir.types import Declared
from gpu_vectorize._ir.values import Value
from gpu_vectorize._ir.verifier import verify
from gpu_vectorize._passes.dataflow import needed
from gpu_vectorize._passes.overflow import has_exact_ops, lower_exact_ops
from gpu_vectorize._passes.ranges import MAX_LENGTH

_FOLDED = {*EVALUATORS, "cast"}
_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "quot": 1}


def simplify(kernel: Kernel, *, keep_slopes: bool = False, longest: int = MAX_LENGTH) -> Kernel:
    """An equal kernel with the same parameters, in which nothing is computed twice or in vain.

    With `keep_slopes`, it also has the same derivatives. Its `exact` ops are lowered, for arrays
    that have no axis longer than `longest`.
    """
    kernel = _merge_and_prune(kernel, keep_slopes)
    if has_exact_ops(kernel):
        kernel = _merge_and_prune(lower_exact_ops(kernel, longest), keep_slopes)
    verify(kernel)
    return kernel


def _merge_and_prune(kernel: Kernel, keep_slopes: bool) -> Kernel:
    merged = _Merger(FoldingBuilder(kernel.name), keep_slopes).kernel(kernel)
    pruned = Kernel(merged.arguments, merged.results, kernel.name)
    _keep_ops(merged, pruned, needed(merged))
    return pruned


class FoldingBuilder(Builder):
    """Emits no op of integers or bools whose result is a constant or one of its operands."""

    def emit(
        self,
        opcode: str,
        operands: Iterable[Value],
        types: Iterable[Declared],
        attribute: Any = None,
        blocks: Iterable[Block] = (),
    ) -> tuple[Value, ...]:
        operands, types = tuple(operands), tuple(types)
        known = [int(x.constant) for x in operands if x.constant is not None and x.type in BITS]
        if opcode == "check" and any(known):
            return ()
        if known and len(known) == len(operands) and opcode in _FOLDED:
            op = Op(opcode, operands, (Value(self, types[0]),))
            if (number := evaluate_integers(op, known)) is not None:
                return (self.const(number, op.result.type),)
        if known and len(operands) == 2 and (same := _unchanged(opcode, *operands)) is not None:
            return (same,)
        return super().emit(opcode, operands, types, attribute, blocks)


def _unchanged(opcode: str, a: Value, b: Value) -> Value | None:
    """The operand that an op with one constant gives, if it gives one."""
    if opcode in ("add", "mul", "and", "or") and b.constant is None:
        a, b = b, a
    if a.is_position:  # which must not become a result
        return None
    if b.type == boolean and opcode in ("and", "or"):
        return a if b.constant == (opcode == "and") else b
    return a if opcode in _IDENTITIES and b.constant == _IDENTITIES[opcode] else None


class _Merger(Copier):
    """Reuses the result of an equal op that is in scope, and follows constant conditions."""

    def __init__(self, builder: Builder, keep_slopes: bool) -> None:
        super().__init__(builder)
        self._keep_slopes = keep_slopes
        self._known: dict[Hashable, Sequence[Value]] = {}
        self._unchanging: dict[Value, Value] = {}  # from a loop's state to its first value

    def nested(self, block: Block) -> Block:
        outer = len(self._known)
        copy = super().nested(block)
        while len(self._known) > outer:  # the block's own ops go out of scope
            self._known.popitem()
        return copy

    def op(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        if op.opcode in ("if", "select") and operands[0].constant is not None:
            side = 0 if operands[0].constant else 1
            return self.block(op.blocks[side], []) if op.blocks else [operands[1 + side]]
        if op.opcode == "select" and operands[1] is operands[2]:
            return [operands[1]]
        if op.opcode == "slopes" and not self._keep_slopes:
            return operands[:1]
        if op.opcode == "check":  # of which only the first can fail
            if (checked := ("check", *operands)) not in self._known:
                self._known[checked] = super().op(op, operands)
            return ()
        if op.opcode == "while":
            return self._loop(op, operands)
        if op.effect or op.blocks:
            return super().op(op, operands)
        attribute = None if op.attribute is None else format_attribute(op.attribute)
        key = (op.opcode, attribute, op.results[0].type, *operands)
        if (results := self._known.get(key)) is None:
            results = super().op(op, operands)
            if op.operands and (number := results[0].constant) is not None:  # it was folded
                same = ("const", format_attribute(number), results[0].type)
                results = self._known.setdefault(same, results)
            self._known[key] = results
        return results

    def block(self, block: Block, arguments: Sequence[Value]) -> list[Value]:
        return super().block(block, list(map(self._unchanging.get, block.arguments, arguments)))

    def _loop(self, op: Op, firsts: Sequence[Value]) -> Sequence[Value]:
        """A slot that each iteration passes on as it is stands for its first value."""
        test, body = op.blocks
        slots = [n for n, state in enumerate(body.arguments) if body.results[n] is state]
        for n in slots:
            self._unchanging[test.arguments[n]] = self._unchanging[body.arguments[n]] = firsts[n]
        results = super().op(op, firsts)
        return [firsts[n] if n in slots else result for n, result in enumerate(results)]


def _keep_ops(source: Block, target: Block, keep: set[Op | Value]) -> Block:
    """Append the needed ops of one block to another."""
    for op in source.ops:
        if op in keep:
            target.append(_pruned(op, keep) if op.blocks else op)
    return target


def _pruned(op: Op, keep: set[Op | Value]) -> Op:
    """An `if` or a `while` with only the ops and slots that are needed."""
    first, second = op.blocks
    slots = [value in keep for value in (op.results if op.opcode == "if" else first.arguments)]

    def kept(values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(compress(values, slots))

    def block(old: Block, results: tuple[Value, ...]) -> Block:
        return _keep_ops(old, Block(list(kept(old.arguments)), results), keep)

    if op.opcode == "if":
        operands, head = op.operands, block(first, kept(first.results))
    else:
        operands, head = kept(op.operands), block(first, first.results)
    blocks = head, block(second, kept(second.results))
    return Op(op.opcode, operands, kept(op.results), op.attribute, blocks)
