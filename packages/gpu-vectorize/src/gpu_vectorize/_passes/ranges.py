"""The range of each integer in a kernel, by interval analysis.

A loop's state starts with the whole range of its type, and each round over the kernel narrows it.
What bounds an accumulator is its *drift*, which is how far one iteration can move it:

    total = 0                    `i` drifts by 1 and stays below `n`, so the loop has `n` iterations
    for i in range(n):
        total += int(bytes[i])   `total` drifts by 0 to 255, so it stays within 0 to 255 n

A counter that some iterations reset, as to the length of a run, drifts from those values too.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Container, Iterator, Mapping
from typing import NamedTuple

from gpu_vectorize._ir import Block, Kernel, Op, Type, Value, boolean, extreme_of

# No array is longer, and no op runs more often: at one a nanosecond, that would take years.
MAX_LENGTH = 1 << 56


class Range(NamedTuple):
    """The least and the greatest value."""

    low: int
    high: int

    @classmethod
    def of(cls, type_: Type) -> Range:
        if type_ == boolean:
            return cls(0, 1)
        return cls(int(extreme_of(type_, greatest=False)), int(extreme_of(type_, greatest=True)))

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    def holds(self, other: Range) -> bool:
        return self.low <= other.low and other.high <= self.high

    def hull(self, other: Range) -> Range:
        return Range(min(self.low, other.low), max(self.high, other.high))

    def clipped(self, limits: Range) -> Range:
        return Range(*(min(max(end, limits.low), limits.high) for end in self))


def _at_corners(function: Callable[..., int]) -> Callable[..., Range]:
    def rule(*operands: Range) -> Range:
        corners = [function(*corner) for corner in itertools.product(*operands)]
        return Range(min(corners), max(corners))

    return rule


def _and(a: Range, b: Range) -> Range:
    masks = [x.high for x in (a, b) if x.low >= 0]
    return Range(0, min(masks)) if masks else _or(a, b)


def _or(a: Range, b: Range) -> Range:
    bits = max((~end if end < 0 else end).bit_length() for end in (*a, *b))
    return Range(0 if min(a.low, b.low) >= 0 else -(1 << bits), (1 << bits) - 1)


def _shift_count(count: int) -> int:
    """Any count from 65 on is as good as another."""
    return min(max(count, 0), 65)


def _quotient(a: Range, b: Range) -> Range:
    if min(a.low, b.low) < 0:
        return Range(-a.magnitude, a.magnitude)
    return Range(0, a.high // max(b.low, 1))


# The range of each op's result as if integers did not wrap. A shift's count is not negative.
RANGE_RULES: dict[str, Callable[..., Range]] = {
    **{name: _at_corners(getattr(operator, name)) for name in ("add", "sub", "mul", "neg")},
    "minimum": _at_corners(min),
    "maximum": _at_corners(max),
    "abs": lambda x: Range(0, x.magnitude),
    "not": _at_corners(operator.invert),
    "and": _and,
    **dict.fromkeys(("or", "xor"), _or),
    "shl": _at_corners(lambda x, count: x << _shift_count(count)),
    "shr": _at_corners(lambda x, count: x >> _shift_count(count)),
    "quot": _quotient,
    "rem": lambda a, b: Range(0 if a.low >= 0 else -b.magnitude, b.magnitude),
    **dict.fromkeys(("cast", "low_bits"), lambda x: x),
    **dict.fromkeys(("clz", "popcount"), lambda x: Range(0, 64)),
}


class _Drift(NamedTuple):
    """How far a value is from a loop's state. `steps` sums the sizes of its distinct additions.

    On paths where it does not build on that state, it is within `resets`.
    """

    offset: Range
    steps: int = 0
    resets: Range | None = None

    def plus(self, other: _Drift) -> _Drift:
        """This drift, and then the other."""
        add = RANGE_RULES["add"]
        resets = _hull(self.resets and add(self.resets, other.offset), other.resets)
        return _Drift(add(self.offset, other.offset), self.steps + other.steps, resets)

    def hull(self, other: _Drift) -> _Drift:
        offset, steps = self.offset.hull(other.offset), max(self.steps, other.steps)
        return _Drift(offset, steps, _hull(self.resets, other.resets))

    def or_reset(self, to: Range) -> _Drift:
        return self._replace(resets=_hull(self.resets, to))

    def repeated(self, trips: int) -> _Drift:
        """After any number of iterations, up to `trips`."""
        farthest = self.steps * MAX_LENGTH
        offset = RANGE_RULES["mul"](self.offset, Range(0, trips))
        offset = offset.clipped(Range(-farthest, farthest))
        return _Drift(offset, self.steps, self.resets and RANGE_RULES["add"](self.resets, offset))


def _hull(a: Range | None, b: Range | None) -> Range | None:
    return a.hull(b) if a and b else a or b


class Ranges:
    """No axis of an array is over `longest`. The `exact` ops in `checked` never wrap.

    `limits` has lesser bounds for the results of some `dim` ops.
    """

    def __init__(
        self,
        kernel: Kernel,
        longest: int = MAX_LENGTH,
        checked: Container[Op] = (),
        limits: Mapping[Op, int] = {},
    ) -> None:
        self._limits = limits
        self._kernel, self._longest, self._checked = kernel, longest, checked
        self._definitions = kernel.definitions()
        self._ranges: dict[Value, Range] = {}
        self._drifts: dict[Value, dict[Value, _Drift]] = {}  # from each state that it builds on

    def __getitem__(self, value: Value) -> Range:
        return self._ranges.get(value) or Range.of(value.type)

    def narrow(self) -> bool:
        """Make one round over the kernel, and say whether a range has changed."""
        before = dict(self._ranges)
        self._visit(self._kernel)
        return self._ranges != before

    def unwrapped(self, op: Op) -> Range:
        """The range of an arithmetic op's result, as if it did not wrap."""
        return RANGE_RULES[op.arithmetic](*(self[operand] for operand in op.operands))

    def _visit(self, block: Block) -> None:
        for op in block.ops:
            if op.opcode == "while":
                self._loop(op)
            elif op.opcode == "if":
                for side in op.blocks:
                    self._visit(side)
                for result, *sides in zip(op.results, *(x.results for x in op.blocks), strict=True):
                    self._join(result, *sides)
            elif op.opcode == "select":
                self._join(op.result, *op.operands[1:])
            elif len(op.results) == 1 and op.result.type.is_integer:
                self._ranges[op.result] = self._range_of(op)
                if op.arithmetic in ("add", "sub"):
                    self._note_drifts(op)

    def _range_of(self, op: Op) -> Range:
        limits = Range.of(op.result.type)
        if op.opcode == "const":
            return Range(op.attribute, op.attribute)
        if op.opcode == "lookup":
            return Range(min(op.attribute), max(op.attribute))
        if op.opcode == "dim":
            return Range(0, self._limits.get(op, self._longest))
        if op.arithmetic not in RANGE_RULES or op.operands[0].type.kind == "float":
            return limits
        found = self.unwrapped(op)
        if op in self._checked:
            return found.clipped(limits)
        if op.arithmetic in ("shl", "shr") and self[op.operands[1]].low < 0:
            found = found.hull(Range(-1, 0))
        return found if limits.holds(found) else limits

    def _note_drifts(self, op: Op) -> None:
        a, b = op.operands
        if op.arithmetic == "add":
            terms = [(b, self[a]), (a, self[b])]
        else:
            terms = [(a, RANGE_RULES["neg"](self[b]))]
        self._drifts[op.result] = {
            state: drift.plus(_Drift(term, term.magnitude))
            for base, term in terms
            for state, drift in self._drifts.get(base, {}).items()
        }

    def _join(self, result: Value, a: Value, b: Value) -> None:
        if result.type.is_integer:
            self._ranges[result] = self[a].hull(self[b])
            left, right = self._drifts.get(a, {}), self._drifts.get(b, {})
            self._drifts[result] = {
                **{x: drift.or_reset(self[b]) for x, drift in left.items()},
                **{x: drift.or_reset(self[a]) for x, drift in right.items()},
                **{x: left[x].hull(right[x]) for x in left if x in right},
            }

    def _loop(self, op: Op) -> None:
        """A slot's result has the range of its state at any test."""
        test, body = op.blocks
        slots = [n for n, result in enumerate(op.results) if result.type.is_integer]
        self._ranges.update((test.arguments[n], self[op.results[n]]) for n in slots)
        self._visit(test)
        ceilings = dict(self._ceilings(test.results[0]))
        for n in slots:
            state, (low, high) = body.arguments[n], self[op.results[n]]
            high = min(high, ceilings.get(test.arguments[n], high))
            self._ranges[state] = Range(min(low, high), high)
            self._drifts[state] = {state: _Drift(Range(0, 0))}
        self._visit(body)

        drifts = {n: self._drifts.get(body.results[n], {}).get(body.arguments[n]) for n in slots}
        trips = MAX_LENGTH
        for n, drift in drifts.items():
            last = self[body.arguments[n]].high
            rises = drift and drift.offset.low > 0 and not drift.resets
            if drift and rises and self._fits(op, n, last + drift.offset.high):
                trips = min(trips, max(last - self[op.operands[n]].low + 1, 0))
        for n, drift in drifts.items():
            first, result = op.operands[n], op.results[n]
            found = self[first].hull(self[body.results[n]])
            if drift:
                travel, starts = drift.repeated(trips), self._drifts.get(first, {})
                self._drifts[result] = {x: start.plus(travel) for x, start in starts.items()}
                reached = RANGE_RULES["add"](self[first], travel.offset)
                reached = reached.hull(travel.resets or reached)
                if self._fits(op, n, *reached):
                    found = found.clipped(reached)
            self._ranges[result] = found

    def _fits(self, loop: Op, slot: int, *numbers: int) -> bool:
        return Range.of(loop.results[slot].type).holds(Range(min(numbers), max(numbers)))

    def _ceilings(self, condition: Value) -> Iterator[tuple[Value, int]]:
        """Some integers, each with the greatest that it can be where the condition holds."""
        pending = [condition]
        while pending:
            op = self._definitions.get(pending.pop())
            if op and op.opcode == "and":
                pending += op.operands
            elif op and op.opcode in ("lt", "le") and op.operands[0].type.is_integer:
                yield op.operands[0], self[op.operands[1]].high - (op.opcode == "lt")
