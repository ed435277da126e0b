"""Splitting a loop's interior from its edges.

Clamps, wrap-arounds, tests for an edge and index checks all compare linear functions of the
counter. Each comparison is guessed to go its typical way, and a copy of the body is made in which
it is that constant. Before the loop, the guesses are solved for the range where all of them hold:

    for i in range(n):                       low, high = 1, n
        out[i] = a[max(i - 1, 0)]            while i < n:
                                                 if low <= i < high:
                                                     for i in range(i, high): out[i] = a[i - 1]
                                                 else: the body as it was, once

A wrong guess only makes that range small. The interior of an innermost loop runs in strips, between
which the target looks for Ctrl-C, unless the loop is known to be short.

A loop around others is split only for comparisons that mix its counter with theirs, as those of a
convolution do. Such a comparison must hold at both ends of each inner loop.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpu_vectorize._ir import Block, Kernel, Op, Value, boolean, f64, i64, u64
from gpu_vectorize._ir.opcodes import BRIEF, MATMUL, PARALLEL, STRIP
from gpu_vectorize._ir.rewrite import Copier, copy_whole
from gpu_vectorize._passes.extents import counted
from gpu_vectorize._passes.loops.hoisting import is_index_arithmetic
from gpu_vectorize._passes.loops.notes import Notes
from gpu_vectorize._passes.loops.typical import SHORT, Lengths, Typical, shapes_of
from gpu_vectorize._passes.ranges import Ranges
from gpu_vectorize._passes.simplify import FoldingBuilder, simplify

STRIP_TRIPS = 1 << 14
# No term of a linear function may be larger, so that sums of them cannot wrap.
_LARGE = 1 << 56
_MOST_TERMS = 8
_MOST_WINDOW_AXES = 2
_RANGE_ROUNDS = 2
# A longer body is not worth a second copy, nor likely to be vectorized.
_MOST_OPS = 3000
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def split_interiors(kernel: Kernel, lengths: Lengths, notes: Notes) -> Kernel:
    """Its invariant arithmetic must have been hoisted."""
    for _ in range(_MOST_WINDOW_AXES):
        splitter = _Splitter(kernel, lengths, notes, is_innermost=False)
        split = splitter.kernel(kernel)
        if not splitter.has_split:
            break
        kernel = simplify(split)
    return _Splitter(kernel, lengths, notes, is_innermost=True).kernel(kernel)


def _short_loops(kernel: Kernel, lengths: Lengths) -> set[Op]:
    """The counted loops that never have more than `SHORT` iterations."""
    shapes, dims = shapes_of(kernel, lengths), (op for op in kernel.walk() if op.opcode == "dim")
    limits = {op: SHORT for op in dims if shapes[op.operands[0]][op.attribute] <= SHORT}
    ranges, short = Ranges(kernel, limits=limits), set()
    for _ in range(_RANGE_ROUNDS):
        ranges.narrow()
    for op in kernel.walk():
        form = counted(op) if op.opcode == "while" else None
        if form and ranges[form.bound].high - ranges[op.operands[form.slot]].low <= SHORT:
            short.add(op)
    return short


class _Splitter(Copier):
    """Splits the innermost loops, or else the outermost that have a mixed comparison."""

    def __init__(
        self, kernel: Kernel, lengths: Lengths, notes: Notes, *, is_innermost: bool
    ) -> None:
        super().__init__(FoldingBuilder(kernel.name))
        self._typical, self._is_innermost = Typical(kernel, lengths), is_innermost
        self._short = _short_loops(kernel, lengths) if is_innermost else set()
        self._demands = dict(_demands(kernel))
        self._notes, self.has_split = notes, False

    def op(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        if op.attribute == MATMUL:
            return copy_whole(self, op, operands)
        form = counted(op) if op.opcode == "while" and op.attribute != PARALLEL else None
        inner = [*op.blocks[1].walk()] if form else []
        has_loops = any(x.opcode == "while" for x in inner)
        if not form or has_loops == self._is_innermost or len(inner) > _MOST_OPS:
            return super().op(op, operands)

        b, body, slot = self.builder, op.blocks[1], form.slot
        stop = (
            self.copies[form.bound]
            if form.bound.constant is None
            else b.const(form.bound.constant, i64)
        )
        interior = _Interior(self, self._typical, self._demands, body, slot, operands[slot], stop)
        if has_loops and not interior.has_mixed_comparison:
            return super().op(op, operands)
        self.has_split = True
        if interior.has_guesses:
            self._notes.add(op, "a loop's interior is split from its edges")
        if not has_loops and any(x.opcode == "check" for x in interior.body.walk()):
            self._notes.add(
                op, "a loop keeps checks that depend on its data, and is not vectorized"
            )
        for each in interior.preheader.ops:
            b.append(each)
        low, high = interior.low, interior.high

        def run_interior(*state: Value) -> Sequence[Value]:
            end, attribute = high, None if has_loops else BRIEF
            if not (has_loops or op in self._short):
                attribute = STRIP
                end = state[slot] + b.op(
                    "minimum", (high - state[slot]).cast(u64), STRIP_TRIPS
                ).cast(i64)
            test = b.new_block(x.type for x in state)
            with b.inside(test):
                test.results = (test.arguments[slot] < end,)
            return b.emit("while", state, [x.type for x in state], attribute, [test, interior.body])

        def step(*state: Value) -> Sequence[Value]:
            if not interior.has_guesses:
                return run_interior(*state)
            is_inside = (low <= state[slot]) & (state[slot] < high)
            return b.if_(is_inside, lambda: run_interior(*state), lambda: self.block(body, state))

        if op in self._short and not interior.has_guesses:
            return run_interior(*operands)
        return b.while_(operands, lambda *state: state[slot] < stop, step)


def _demands(kernel: Kernel) -> Iterator[tuple[Value, bool]]:
    """The conditions that checks need, each with the truth that they need of it."""
    definitions = kernel.definitions()
    pending = [(op.operands[0], True) for op in kernel.walk() if op.opcode == "check"]
    while pending:
        value, truth = pending.pop()
        yield value, truth
        op = definitions.get(value)
        if op and op.opcode == "not":
            pending.append((op.operands[0], not truth))
        elif op and op.opcode == ("and" if truth else "or"):
            pending += ((x, truth) for x in op.operands)


class _Linear(NamedTuple):
    """`base`, plus a multiple of each counter. All of these are computed before the loop."""

    base: Value
    steps: Mapping[Value, Value]


class _Interior(Copier):
    """The copy of a loop's body in which the guesses hold, as they do from `low` up to `high`.

    `preheader` computes those two, and all that does not change in the loop.
    """

    def __init__(
        self,
        outer: Copier,
        typical: Typical,
        demands: Mapping[Value, bool],
        body: Block,
        slot: int,
        start: Value,
        stop: Value,
    ) -> None:
        super().__init__(outer.builder)
        self.copies = dict(outer.copies)
        self._typical, self._demands = typical, demands
        self.preheader, self.low, self.high = Block(), start, stop
        self.has_guesses = self.has_mixed_comparison = False
        self.body = self.builder.new_block(x.type for x in body.arguments)
        self._counter = self.body.arguments[slot]
        self._moving: set[Value] = set()  # the new values that the loop computes
        self._linear: dict[Value, _Linear] = {}
        self._ranges: dict[Value, tuple[Value, Value]] = {}  # each counter's first and last value
        self._small: set[Value] = set()
        self._add_counter(self._counter, start, stop)
        with self.builder.inside(self.body):
            self.body.results = tuple(self.block(body, self.body.arguments))

    def block(self, block: Block, arguments: Sequence[Value]) -> list[Value]:
        self._moving.update(arguments)
        return super().block(block, arguments)

    def op(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        b, is_invariant = self.builder, self._moving.isdisjoint(operands)
        if op.opcode in ("if", "select") and operands[0].constant is not None:
            side = 0 if operands[0].constant else 1
            return self.block(op.blocks[side], []) if op.blocks else [operands[1 + side]]
        if is_invariant and op.opcode == "check":
            with b.inside(self.preheader):
                self._require(operands[0])
            return []
        if is_index_arithmetic(op):
            with b.inside(self.preheader):
                found = super().op(op, operands)[0] if is_invariant else self._guess(op, operands)
            if isinstance(found, _Linear):
                return [self._compute(found)]
            if found is not None:
                return [found]
        if op.attribute in (MATMUL, PARALLEL):
            results = copy_whole(self, op, operands)
        else:
            results = self._loop(op, operands) if op.opcode == "while" else super().op(op, operands)
        self._moving.update(results)
        return results

    def _loop(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        """An inner loop's counter can be reasoned about if its range is always the same."""
        b, form, (test, body) = self.builder, counted(op), op.blocks
        new_test, new_body = self.nested(test), b.new_block(x.type for x in operands)
        if form and self._moving.isdisjoint(ends := (operands[form.slot], self.copies[form.bound])):
            self._add_counter(new_body.arguments[form.slot], *ends)
        with b.inside(new_body):
            new_body.results = tuple(self.block(body, new_body.arguments))
        return b.emit(
            "while", operands, [x.type for x in operands], op.attribute, [new_test, new_body]
        )

    def _add_counter(self, counter: Value, start: Value, stop: Value) -> None:
        with self.builder.inside(self.preheader):
            zero, one = self.builder.const(0, i64), self.builder.const(1, i64)
            self._linear[counter] = _Linear(zero, {counter: one})
            self._ranges[counter] = start, stop - 1

    def _compute(self, linear: _Linear) -> Value:
        if not linear.steps:
            return linear.base
        terms = [x if step.constant == 1 else x * step for x, step in linear.steps.items()]
        value = sum(terms[1:], terms[0]) + linear.base
        self._moving.add(value)
        self._linear[value] = linear
        return value

    def _guess(self, op: Op, operands: Sequence[Value]) -> Value | _Linear | None:
        """What replaces an op whose operands change in the loop, if anything does."""
        if op.opcode in ("and", "or") and op.result.type == boolean:
            return _short_circuit(op.opcode, *operands)
        if op.opcode == "select":
            return self._guess_choice(op, *operands)
        forms = [self._form(x) for x in operands]
        if None in forms or op.result.has_core:
            return None
        a, b = forms[0], forms[-1]
        assert a and b
        if op.opcode in ("add", "sub"):
            return _combined(op.opcode, a, b)
        if op.opcode == "mul" and not (a.steps and b.steps):
            return _scaled(a, b.base) if a.steps else _scaled(b, a.base)
        if op.opcode in _COMPARISONS:
            return self._compare(op, op.opcode, a, b)
        if op.opcode in ("minimum", "maximum"):
            is_first = self._compare(op, "le" if op.opcode == "minimum" else "ge", a, b)
            if is_first is not None and is_first.constant is not None:
                return operands[0 if is_first.constant else 1]
        if op.opcode == "rem" and not b.steps:
            return self._guess_remainder(op, a, b)
        return None

    def _form(self, value: Value) -> _Linear | None:
        if value in self._moving or value.declared != i64:
            return self._linear.get(value)
        return _Linear(value, {})

    def _guess_choice(self, op: Op, condition: Value, *sides: Value) -> Value | None:
        """An index that depends on whether its array is broadcast, or on a divisor's sign."""
        if condition in self._moving or not all(map(self._form, sides)):
            return None
        is_first = self._typical[op.operands[0]]
        self._require(condition if is_first else ~condition)
        return sides[0 if is_first else 1]

    def _guess_remainder(self, op: Op, dividend: _Linear, divisor: _Linear) -> _Linear | None:
        """`(i + 1) % n` is mostly `i + 1`, and `(i - 1 + n) % n` is `i - 1`."""
        x, n = (self._typical[each] for each in op.operands)
        if not (0 <= x < 2 * n and self._counter in dividend.steps):
            return None
        self._require_small(dividend)
        self._require_small(divisor)
        rest = dividend if x < n else _combined("sub", dividend, divisor)
        self._require_at_least(rest, 0)
        self._require_at_least(_combined("sub", divisor, rest), 1)
        return rest

    def _compare(self, op: Op, opcode: str, a: _Linear, b: _Linear) -> Value | None:
        gap = _combined("sub", a, b)
        if len(a.steps) + len(b.steps) > _MOST_TERMS or (
            gap.steps and self._counter not in gap.steps
        ):
            # An inner loop decides for itself what does not involve this one's counter.
            return None
        # What does not move may be as large as it likes, and compares alike once it is clamped.
        a, b = (x if x.steps else _Linear(_clamped(x.base), {}) for x in (a, b))
        for side in (a, b):
            if side.steps:
                self._require_small(side)
        gap = _combined("sub", a, b)
        if not gap.steps:
            return self.builder.op(opcode, gap.base, 0)

        usual = self._typical[op.operands[0]] - self._typical[op.operands[1]]
        if opcode in ("eq", "ne"):
            truth, is_above, margin = opcode == "ne", usual >= 0, 1
        else:
            truth = {"lt": usual < 0, "le": usual <= 0, "gt": usual > 0, "ge": usual >= 0}[opcode]
            truth = self._demands.get(op.result, truth)
            is_above, margin = (opcode in ("gt", "ge")) == truth, (opcode in ("lt", "gt")) == truth
        self._require_at_least(gap if is_above else _combined("sub", b, a), int(margin))
        return self.builder.const(truth, boolean)

    def _require(self, condition: Value) -> None:
        """The interior is empty unless this holds."""
        if condition.constant is not True:
            self.has_guesses = True
            self.high = condition.select(self.high, self._ranges[self._counter][0])

    def _require_small(self, linear: _Linear) -> None:
        """Make sure that arithmetic on a linear function does not wrap."""
        for counter, step in linear.steps.items():
            for end in self._ranges[counter]:
                if step.constant not in (1, -1):
                    self._require(abs(step.cast(f64) * end.cast(f64)) < _LARGE)
                self._require_small_value(end)
        self._require_small_value(linear.base)

    def _require_small_value(self, value: Value) -> None:
        if value not in self._small and not (
            value.constant is not None and abs(value.constant) < _LARGE
        ):
            self._small.add(value)
            self._require((value + _LARGE).cast(u64) < 2 * _LARGE)

    def _require_at_least(self, linear: _Linear, least: int) -> None:
        """Narrow the interior to where this holds, in every iteration of the inner loops."""
        b, slack = self.builder, linear.base - least
        self.has_guesses = True
        self.has_mixed_comparison |= len(linear.steps) > 1
        for counter, step in linear.steps.items():
            if counter is not self._counter:
                slack += b.op("minimum", *(end * step for end in self._ranges[counter]))
        step, (first, last) = linear.steps[self._counter], self._ranges[self._counter]
        if not step.constant:
            self._require(slack + b.op("minimum", first * step, last * step) >= 0)
            return
        slack, stride = slack + first * step, abs(step.constant)
        if step.constant > 0:
            skipped = b.op("quot", b.op("maximum", -slack, 0) + (stride - 1), stride)
            self.low = b.op("maximum", self.low, first + skipped)
        else:
            kept = b.op("quot", b.op("maximum", slack + stride, 0), stride)
            self.high = b.op("minimum", self.high, first + kept)


def _short_circuit(opcode: str, a: Value, b: Value) -> Value | None:
    for known, other in (a, b), (b, a):
        if known.constant is not None:
            return other if known.constant == (opcode == "and") else known
    return None


def _clamped(value: Value) -> Value:
    """Beyond any sum of small terms."""
    limit = 2 * _MOST_TERMS * _LARGE
    return value.builder.op("minimum", value.builder.op("maximum", value, -limit), limit)


def _combined(opcode: str, a: _Linear, b: _Linear) -> _Linear:
    """A sum or a difference."""
    builder, steps = a.base.builder, dict(a.steps)
    for counter, step in b.steps.items():
        old = steps.pop(counter, None)
        if not (opcode == "sub" and old is step):
            total = builder.op(opcode, 0 if old is None else old, step)
            if total.constant != 0:
                steps[counter] = total
    return _Linear(builder.op(opcode, a.base, b.base), steps)


def _scaled(linear: _Linear, factor: Value) -> _Linear:
    return _Linear(linear.base * factor, {x: step * factor for x, step in linear.steps.items()})
