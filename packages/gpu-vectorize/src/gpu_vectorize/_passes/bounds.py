"""Deciding the comparisons of integers that a kernel's own loops, branches and checks settle.

Each int64 that cannot wrap is a linear form over *atoms*, such as counters and lengths. Each
condition that is known to hold is a *fact*: a form that is not negative. To prove another form so,
its atoms are replaced by their bounds, from the newest, until their ranges alone suffice.

    for i in range(1, n - 1):       facts: i - 1 >= 0 and n - 2 - i >= 0
        a[i + 1]                    n - 1 - (i + 1) >= n - 1 - (n - 2 + 1) = 0, so no check
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpu_vectorize._ir import Block, Builder, Kernel, Op, Value, boolean, i64
from gpu_vectorize._ir.rewrite import Copier
from gpu_vectorize._passes.extents import counted
from gpu_vectorize._passes.ranges import Range, Ranges
from gpu_vectorize._passes.simplify import simplify

_MOST_STEPS = 48  # of one proof
_MOST_FACTS = 4  # that are tried for one atom
_ROUNDS = 3  # of the range analysis

# For `a op b`: whether it says that `a` is the greater, and by how much at least.
_ORDERS = {"lt": (False, 1), "le": (False, 0), "gt": (True, 1), "ge": (True, 0)}


def remove_proven_checks(kernel: Kernel) -> Kernel:
    """An equal kernel, less the index checks, wrap-arounds and clamps that can never act."""
    return prove_comparisons(kernel) if any(x.has_core for x in kernel.arguments) else kernel


def prove_comparisons(kernel: Kernel) -> Kernel:
    """The same, even without arrays. Then it mostly finds that `//` and `%` need no correction."""
    kernel = simplify(kernel)
    return simplify(_Prover(kernel).kernel(kernel))


class _Form(NamedTuple):
    constant: int
    terms: Mapping[Value, int]

    def plus(self, other: _Form, factor: int = 1) -> _Form:
        terms = dict(self.terms)
        for atom, count in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor * count
        return _Form(self.constant + factor * other.constant, {x: n for x, n in terms.items() if n})

    def replacing(self, atom: Value, other: _Form) -> _Form:
        return self.plus(_Form(0, {atom: 1}), -self.terms[atom]).plus(other, self.terms[atom])


def _number(n: int) -> _Form:
    return _Form(n, {})


class _Prover(Copier):
    """Forms and facts are about the old kernel's values."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(Builder(kernel.name))
        self._ranges, self._definitions = Ranges(kernel), kernel.definitions()
        for _ in range(_ROUNDS):
            self._ranges.narrow()
        self._forms: dict[Value, _Form] = {}
        self._ages: dict[Value, int] = {}
        self._facts: list[tuple[Value, _Form]] = []  # each under an atom that it bounds
        self._steps = 0

    def op(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        if op.blocks:
            types = [result.type for result in op.results]
            return self.builder.emit(op.opcode, operands, types, op.attribute, self._blocks(op))
        if op.opcode == "check":
            self._assume(op.operands[0], True)
        elif op.opcode == "select" and operands[0].constant is not None:
            return [self._choose(op, 1 if operands[0].constant else 2)]
        elif {x.declared for x in op.operands} == {i64} and (found := self._decide(op)) is not None:
            return [found]
        return super().op(op, operands)

    def _blocks(self, op: Op) -> list[Block]:
        first, second = op.blocks
        if op.opcode == "if":
            return [self._under(block, op.operands[0], block is first) for block in op.blocks]
        states = [self._form(x) for x in first.arguments]
        self._forms.update(zip(second.arguments, states, strict=True))
        for slot, state in enumerate(states):
            # A state that only rises or only falls is bounded by its start, in and after the loop.
            if op.operands[slot].constant is None and (direction := self._direction(second, slot)):
                for now in state, self._form(op.results[slot]):
                    gained = now.plus(self._form(op.operands[slot]), -1)
                    (atom,) = now.terms
                    self._facts.append((atom, _number(0).plus(gained, direction)))
        if form := counted(op):
            for slot in range(len(states)):
                self._note_position(op, slot, form.slot)
        return [self._under(first, None, True), self._under(second, first.results[0], True)]

    def _note_position(self, loop: Op, slot: int, counter: int) -> None:
        """A state that only ever takes the loop's index, as in a search, never gets ahead of it."""
        body = loop.blocks[1]
        state, count = body.arguments[slot], body.arguments[counter]
        choice = self._definitions.get(body.results[slot])
        if state.type != i64 or not choice or choice.opcode != "select":
            return
        others = [x for x in choice.operands[1:] if x is not state]
        if len(others) != 1:
            return
        offset, step = _number(0), self._definitions.get(others[0])
        if others[0] is not count:
            if not (step and step.opcode == "add" and count in step.operands):
                return
            start = step.operands[step.operands[0] is count]
            if start is count or start in body.definitions() or start in body.arguments:
                return
            if not self._cannot_wrap(step):
                return
            offset = self._form(start)
        first = offset.plus(self._form(loop.operands[counter]))
        if self._proves(first.plus(self._form(loop.operands[slot]), -1)):
            self._add_fact(offset.plus(self._form(count)).plus(self._form(state), -1))

    def _direction(self, body: Block, slot: int) -> int:
        """The sign of the constant that each iteration adds to an int64 of the state, or else 0."""
        step = self._definitions.get(body.results[slot])
        if not step or step.opcode not in ("add", "sub") or step.result.type != i64:
            return 0
        now, amount = step.operands
        if now is not body.arguments[slot] or not amount.constant or not self._cannot_wrap(step):
            return 0
        return 1 if (amount.constant > 0) == (step.opcode == "add") else -1

    def _cannot_wrap(self, op: Op) -> bool:
        return Range.of(i64).holds(self._ranges.unwrapped(op))

    def _under(self, block: Block, condition: Value | None, truth: bool) -> Block:
        known = len(self._facts)
        if condition is not None:
            self._assume(condition, truth)
        copy = self.nested(block)
        del self._facts[known:]
        return copy

    def _choose(self, op: Op, position: int) -> Value:
        self._forms[op.result] = self._form(op.operands[position])
        return self.copies[op.operands[position]]

    def _decide(self, op: Op) -> Value | None:
        """Note the form of an op on int64s, and give what replaces it, if anything does."""
        a, b = self._form(op.operands[0]), self._form(op.operands[-1])
        if op.opcode in ("add", "sub", "mul") and self._cannot_wrap(op):
            if op.opcode != "mul":
                self._forms[op.result] = a.plus(b, 1 if op.opcode == "add" else -1)
            elif not (a.terms and b.terms):
                moving, fixed = (a, b) if a.terms else (b, a)
                self._forms[op.result] = _number(0).plus(moving, fixed.constant)
        elif op.opcode in ("quot", "rem") and self._proves(a):
            if op.opcode == "rem" or self._proves(b):
                self._add_fact(self._form(op.result))
        elif op.opcode in _ORDERS:
            for truth in (True, False):
                if self._proves(self._slack(op, truth)):
                    return self.builder.const(truth, boolean)
        elif op.opcode in ("minimum", "maximum"):
            for position, (low, high) in enumerate([(a, b), (b, a)]):
                if self._proves(high.plus(low, -1)):
                    return self._choose(op, position if op.opcode == "minimum" else 1 - position)
        return None

    def _form(self, value: Value) -> _Form:
        if value.constant is not None and value.type == i64:
            return _number(int(value.constant))
        if value not in self._forms:
            self._forms[value], self._ages[value] = _Form(0, {value: 1}), len(self._ages)
        return self._forms[value]

    def _slack(self, comparison: Op, truth: bool) -> _Form:
        """What is not negative just if a comparison has this truth."""
        is_first_greater, margin = _ORDERS[comparison.opcode]
        a, b = map(self._form, comparison.operands)
        gap = a.plus(b, -1) if is_first_greater == truth else b.plus(a, -1)
        return gap.plus(_number(margin if truth else 1 - margin), -1)

    def _assume(self, condition: Value, truth: bool) -> None:
        pending = [(condition, truth)]
        for value, holds in pending:
            op = self._definitions.get(value)
            if op is None or len(pending) > _MOST_STEPS:
                continue
            if op.opcode == "not":
                pending.append((op.operands[0], not holds))
            elif op.opcode == ("and" if holds else "or"):
                pending += ((x, holds) for x in op.operands)
            elif op.opcode == "if":
                # As for `a and b`: if one side gives the other truth, the other side has run.
                sides = [block.results[op.results.index(value)] for block in op.blocks]
                for n, side in enumerate(sides):
                    if side.constant is (not holds):
                        pending += [(op.operands[0], n == 1), (sides[1 - n], holds)]
            elif op.opcode in _ORDERS and op.operands[0].declared == i64:
                self._add_fact(self._slack(op, holds))

    def _add_fact(self, fact: _Form) -> None:
        for atom, count in [*fact.terms.items()]:
            # From `i < max(n, 0)` follows `i < n`, if `i` is never negative.
            op = self._definitions.get(atom)
            if op and op.opcode == "maximum" and count > 0 and atom in fact.terms:
                first, second = (fact.replacing(atom, self._form(x)) for x in op.operands)
                if self._least(_number(0).plus(second, -1)) > 0:
                    fact = first
        for atom, count in fact.terms.items():
            if abs(count) == 1:
                self._facts.append((atom, fact))

    def _least(self, form: _Form) -> int:
        return form.constant + sum(
            min(count * end for end in self._ranges[atom]) for atom, count in form.terms.items()
        )

    def _proves(self, form: _Form) -> bool:
        self._steps = _MOST_STEPS
        return self._is_nonnegative(form, frozenset())

    def _is_nonnegative(self, form: _Form, replaced: frozenset[Value]) -> bool:
        if self._least(form) >= 0:
            return True
        for atom in sorted(form.terms.keys() - replaced, key=self._ages.__getitem__, reverse=True):
            for bounds in self._bounds(atom, is_lower=form.terms[atom] > 0):
                self._steps -= 1
                if self._steps < 0:
                    return False
                if all(
                    self._is_nonnegative(form.replacing(atom, x), replaced | {atom}) for x in bounds
                ):
                    return True
        return False

    def _extremum(self, op: Op) -> str:
        """The opcode, but `minimum` or `maximum` for a `select` that is Python's `min` or `max`."""
        test = self._definitions.get(op.operands[0]) if op.opcode == "select" else None
        if test and test.opcode in _ORDERS and test.operands == op.operands[1:]:
            return "maximum" if _ORDERS[test.opcode][0] else "minimum"
        return op.opcode

    def _bounds(self, atom: Value, *, is_lower: bool) -> Iterator[list[_Form]]:
        """Lists of forms. The least of each list is a lower bound, or its greatest an upper one."""
        op = self._definitions.get(atom)
        if op and op.opcode in ("minimum", "maximum", "select"):
            sides = [self._form(x) for x in op.operands[-2:]]
            if self._extremum(op) == ("maximum" if is_lower else "minimum"):
                yield from ([side] for side in sides)
            else:
                yield sides
        sign = 1 if is_lower else -1
        facts = [fact for x, fact in reversed(self._facts) if x is atom and fact.terms[x] == sign]
        for fact in facts[:_MOST_FACTS]:
            yield [_Form(0, {atom: 1}).plus(fact, -sign)]
