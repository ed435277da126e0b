"""The rules of a well-formed kernel. Checking them first keeps a fault from reaching LLVM."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from gpu_vectorize._ir.nodes import Block, Exact, Failure, Kernel, Op, Subroutine
from gpu_vectorize._ir.opcodes import NUMBERS, OPCODES, ORDERED, ROW_OPS
from gpu_vectorize._ir.printer import format_op
from gpu_vectorize._ir.types import ArrayType, Declared, IndexType, PointerType, boolean, i64, u64
from gpu_vectorize._ir.values import Value


class VerificationError(Exception):
    """A kernel is malformed. This is a fault in a front end or a pass, not in the user's code."""


def verify(kernel: Kernel) -> None:
    """Raise unless each value is defined once and before its uses, and each op is well typed."""
    _verify_block(kernel, kernel, set(), set())


def _verify_block(kernel: Kernel, block: Block, visible: set[Value], seen: set[Value]) -> None:
    def reject(op: Op, reason: str) -> VerificationError:
        return VerificationError(f"in kernel {kernel.name!r}, {reason}: {format_op(kernel, op)}")

    own = list(block.arguments)
    visible.update(own)
    seen.update(own)
    for op in block.ops:
        if not visible.issuperset(op.operands):
            raise reject(op, "an operand is not defined here")
        if not seen.isdisjoint(op.results):
            raise reject(op, "a result is defined twice")
        if op.opcode in ROW_OPS and block is not kernel:
            raise reject(op, "this op belongs at the top level")
        if not _is_well_typed(op):
            raise reject(op, f"the types {_types(op.operands)} do not fit")
        for nested in op.blocks:
            _verify_block(kernel, nested, visible, seen)
        own += op.results
        visible.update(op.results)
        seen.update(op.results)
    if not visible.issuperset(block.results) or any(v.has_core for v in block.results):
        raise VerificationError(f"in kernel {kernel.name!r}, a result is no scalar in scope")
    visible.difference_update(own)


def _is_well_typed(op: Op) -> bool:
    for operand in op.operands:
        if operand.has_core and op.opcode not in ("dim", "load", "store", "gather", "select"):
            return False
    try:
        return _RULES.get(op.opcode, _plain)(op)
    except ValueError:  # a rule unpacked the wrong number of operands, results or blocks
        return False


def _types(values: Iterable[Value]) -> list[Declared]:
    return [v.type if isinstance(v.declared, IndexType) else v.declared for v in values]


def _plain(op: Op) -> bool:
    row = OPCODES[op.opcode]
    (type_,) = {operand.type for operand in op.operands}
    fits = len(op.operands) == row.arity and type_ in row.accepts
    return fits and op.result.type == row.gives(type_)


def _const(op: Op) -> bool:
    return not op.operands and op.result.type in ORDERED


def _select(op: Op) -> bool:
    """Only the CPU's scalar code may select between arrays."""
    type_ = op.result.type
    if isinstance(array := op.result.declared, ArrayType):
        flag, *sides = _types(op.operands)
        alike = (replace(array, shared=False), array)
        return flag == boolean and len(sides) == 2 and all(side in alike for side in sides)
    return _types(op.operands) == [boolean, type_, type_] and type_.kind != "complex"


def _cast(op: Op) -> bool:
    (operand,) = op.operands
    return "complex" not in (operand.type.kind, op.result.type.kind)


def _bitcast(op: Op) -> bool:
    (operand,) = op.operands
    kinds = {operand.type.kind, op.result.type.kind}
    return operand.type.bits == op.result.type.bits and kinds <= {"int", "uint", "float"}


def _lookup(op: Op) -> bool:
    (index,) = op.operands
    return index.type.is_integer and op.result.type in NUMBERS and len(op.attribute) > 0


def _call(op: Op) -> bool:
    types = _types((*op.operands, *op.results))
    return isinstance(op.attribute, Subroutine) and NUMBERS.issuperset(types)


def _exact(op: Op) -> bool:
    fits = (
        isinstance(op.attribute, Exact) and len(op.operands) == OPCODES[op.attribute.opcode].arity
    )
    return fits and {i64, u64}.issuperset(_types((*op.operands, op.result)))


def _low_bits(op: Op) -> bool:
    return _types(op.operands) == [op.result.type] and op.attribute in range(65)


def _carries_reals(op: Op) -> bool:
    return all(result.type.kind != "complex" for result in op.results)


def _if(op: Op) -> bool:
    then, otherwise = op.blocks
    return (
        _types(op.operands) == [boolean]
        and not (then.arguments or otherwise.arguments)
        and _types(then.results) == _types(otherwise.results) == _types(op.results)
        and _carries_reals(op)
    )


def _while(op: Op) -> bool:
    test, body = op.blocks
    states = test.arguments, body.arguments, body.results, op.results
    return (
        _types(test.results) == [boolean]
        and all(_types(state) == _types(op.operands) for state in states)
        and _carries_reals(op)
    )


def _check(op: Op) -> bool:
    return _types(op.operands) == [boolean] and isinstance(op.attribute, Failure)


def _dim(op: Op) -> bool:
    (array,) = _types(op.operands)
    return isinstance(array, ArrayType) and op.attribute in range(array.ndim)


def _load(op: Op) -> bool:
    array, *indices = _types(op.operands)
    return (
        isinstance(array, ArrayType)
        and indices == [i64] * array.ndim
        and op.result.type == array.element
    )


def _store(op: Op) -> bool:
    array, *indices, value = _types(op.operands)
    return (
        isinstance(array, ArrayType)
        and not array.shared
        and indices == [i64] * array.ndim
        and value == array.element
    )


def _gather(op: Op) -> bool:
    return _types(op.operands) == [PointerType(op.result.type), i64]


def _row_op(op: Op) -> bool:
    types = op.attribute.types
    return _types(op.operands) == _types(op.results) == types and NUMBERS.issuperset(types)


_RULES: dict[str, Callable[[Op], bool]] = {
    "const": _const,
    "select": _select,
    "cast": _cast,
    "bitcast": _bitcast,
    "slopes": lambda op: set(_types(op.operands)) == {op.result.type} and callable(op.attribute),
    "exact": _exact,
    "low_bits": _low_bits,
    "random": lambda op: _types(op.operands) in ([], [i64]) and op.result.type == u64,
    "lookup": _lookup,
    "call": _call,
    "if": _if,
    "while": _while,
    "check": _check,
    "dim": _dim,
    "load": _load,
    "store": _store,
    "gather": _gather,
    **dict.fromkeys(ROW_OPS, _row_op),
}
