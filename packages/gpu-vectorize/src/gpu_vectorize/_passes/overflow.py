"""Lowering `exact` arithmetic to arithmetic that wraps, with a check where one is needed.

None is needed if only the low bits of the result are used, or if ranges prove that it fits:

    h = (h * 6364136223846793005 + 1) & 0xFFFFFFFF      no check: only 32 bits are demanded
    for i in range(len(a)): count += a[i] > 0           no check: `count` is at most `len(a)`
    factorial *= k                                      a check
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpu_vectorize._ir import Builder, Copier, Kernel, Op, Value, f64, i64, u64
from gpu_vectorize._passes.ranges import Range, Ranges

# A demand for the whole integer, and not just for some number of its low bits.
_WHOLE = 65
# Each round of the analysis bounds the loops whose lengths or terms the last round has bounded.
_MOST_ROUNDS = 6
# The low bits of these ops' results depend only on the same bits of their operands.
_MODULAR = ("add", "sub", "mul", "neg", "and", "or", "xor", "not", "cast")


def has_exact_ops(kernel: Kernel) -> bool:
    return any(op.opcode in ("exact", "low_bits") for op in kernel.walk())


def lower_exact_ops(kernel: Kernel, longest: int) -> Kernel:
    """The kernel without those ops, for arrays that have no axis longer than `longest`."""
    demanded = _demanded_bits(kernel)
    checked = {op for op in kernel.walk() if op.opcode == "exact" and demanded[op.result] == _WHOLE}
    ranges, unproved = Ranges(kernel, longest, checked), checked
    for _ in range(_MOST_ROUNDS):
        if not (unproved and ranges.narrow()):
            break
        unproved = {x for x in unproved if not Range.of(x.result.type).holds(ranges.unwrapped(x))}
    return _Lowering(Builder(kernel.name), unproved).kernel(kernel)


def _demanded_bits(kernel: Kernel) -> dict[Value, int]:
    """How many of each value's low bits matter."""
    sources: dict[Value | None, list[tuple[Value, int, int]]] = defaultdict(list)
    for op in kernel.walk():
        for user, source, extra, most in _uses(op):
            sources[user].append((source, extra, most))
    demanded: dict[Value, int] = defaultdict(int)
    pending = [(value, _WHOLE) for value in (*kernel.results, *(x[0] for x in sources[None]))]
    while pending:
        value, bits = pending.pop()
        if bits > demanded[value]:
            demanded[value] = bits
            pending += ((x, min(bits + extra, most)) for x, extra, most in sources[value])
    return demanded


def _uses(op: Op) -> Iterator[tuple[Value | None, Value, int, int]]:
    """Each user and a value that it reads, of which it needs `extra` more bits, up to `most`.

    With no user, the whole value is needed.
    """
    opcode = op.arithmetic
    passed: list[tuple[Value, Value]] = []
    whole = op.operands
    if opcode == "if":
        for side in op.blocks:
            passed += zip(op.results, side.results, strict=True)
    elif opcode == "while":
        test, body = op.blocks
        whole = test.results
        for state in (test.arguments, body.arguments, op.results):
            for incoming in (op.operands, body.results):
                passed += zip(state, incoming, strict=True)
    elif opcode == "select":
        whole, passed = op.operands[:1], [(op.result, side) for side in op.operands[1:]]
    elif len(op.results) != 1 or not (op.result.type.is_integer and op.result.type.bits == 64):
        pass
    elif opcode in _MODULAR and op.operands[0].type.is_integer:
        whole, passed = (), [(op.result, operand) for operand in op.operands]
    elif opcode == "shl":
        whole, passed = op.operands[1:], [(op.result, op.operands[0])]
    elif opcode == "shr" and (count := op.operands[1].constant) is not None and count >= 0:
        whole = ()
        yield op.result, op.operands[0], int(count), _WHOLE
    elif opcode == "low_bits":
        whole = ()
        yield op.result, op.operands[0], 0, op.attribute
    yield from ((user, source, 0, _WHOLE) for user, source in passed)
    yield from ((None, source, 0, _WHOLE) for source in whole)


class _Lowering(Copier):
    def __init__(self, builder: Builder, unproved: set[Op]) -> None:
        super().__init__(builder)
        self._unproved = unproved

    def op(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        if op.opcode == "low_bits":
            return operands
        if op.opcode == "if" and op.effect and op.attribute is None:
            return self._branch(op, operands[0])
        if op.opcode != "exact":
            return super().op(op, operands)
        opcode = op.arithmetic
        result = self.builder.op(opcode, *(x.cast(op.result.type) for x in operands))
        if op not in self._unproved:
            return [result]

        def check() -> Sequence[Value]:
            fits = _fits(opcode, result, *operands)
            return self.builder.emit("check", [fits], [], op.attribute.failure)

        if opcode == "mul" and all(x.type == i64 and x.constant is None for x in operands):
            # That check is slow, and factors of 32 bits need none.
            a, b = (x + 2**31 for x in operands)
            self.builder.if_((a | b).cast(u64) >= 2**32, check, rare=True)
        else:
            check()
        return [result]

    def _branch(self, op: Op, condition: Value) -> Sequence[Value]:
        """A branch that only a check would have needed becomes a choice of its results."""
        blocks = [self.nested(block) for block in op.blocks]
        if not all(block.is_trivial for block in blocks):
            return self.builder.emit("if", [condition], [x.type for x in op.results], None, blocks)
        sides = []
        for block in blocks:
            for inner in block.ops:
                self.builder.append(inner)
            sides.append(block.results)
        return [condition.select(*pair) for pair in zip(*sides, strict=True)]


def _fits(opcode: str, result: Value, a: Value, b: Value | None = None) -> Value:
    """Whether a result that may have wrapped is the true one."""
    if b is None:  # `abs`
        return result >= 0
    if opcode == "shl":
        return (result >> b.cast(result.type)).eq(a.cast(result.type))
    if {a.type, b.type, result.type} == {i64}:
        # A result has wrapped if it lies on the wrong side of `a`.
        if opcode == "add":
            return (result < a).eq(b < 0)
        if opcode == "sub":
            return (result > a).eq(b < 0)
        for x, factor in (a, b.constant), (b, a.constant):
            if factor and factor > 0:
                low, high = Range.of(i64)
                return (x >= -(-low // factor)) & (x <= high // factor)
    # Wrapping changes a result by a multiple of 2**64, which is far more than rounding does.
    rounded = result.builder.op(opcode, a.cast(f64), b.cast(f64))
    return abs(rounded - result.cast(f64)) < 2.0**62
