"""Loops as `while` ops.

A variable that a loop assigns has one *form* in every iteration: the kind of number that it can be,
the forms of its items if it can be a tuple, and whether it can be None or unassigned. The body is
translated again until no form widens. Forms are remembered by site, so an inner loop is right the
first time when an outer one is translated again, and nesting costs no exponential time.

    total = 0               first attempt: a Python int, but the iteration ends with a float32
    for x in row:           second attempt: a float32 before and after, so the form holds
        total += x
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from gpu_vectorize._ir import BRIEF, Block, Op, Type, Value, i64
from gpu_vectorize._python.control.branches import (
    Exit,
    ExitKind,
    Flow,
    Variables,
    attempt,
    choose,
    redirect,
)
from gpu_vectorize._python.control.common_kinds import CommonKind
from gpu_vectorize._python.control.context import Context, Flag, Unreachable
from gpu_vectorize._python.control.values import (
    Missing,
    Token,
    choice,
    flag_of,
    keep_in_memory,
    map_values,
    merge_key,
    options_of,
    python_bool,
    rebuilt,
    unify,
)
from gpu_vectorize._python.ufuncs import Kind, Unsupported, is_numeric, storage

Form: TypeAlias = dict[Hashable, Any]

_NUMBER = "number"
_MAX_TUPLE_DEPTH = 8
_BRIEF_ITERATIONS = 1024


@dataclass(frozen=True)
class Uncarried:
    """In place of a value that changes between iterations, but is not made of numbers."""

    site: Hashable

    def refuse(self, context: Context, name: str) -> Unsupported:
        """The error for reading it. The next attempt will try to carry it."""
        context.facts.carried.setdefault((self.site, name), None)
        reason = f"`{name}` changes in a loop, and is not a number, an array or a tuple of them"
        return Unsupported(reason, "Make it once, before the loop, and update it in place.")


def loop_of_numbers(
    context: Context,
    site: Hashable,
    variables: Variables,
    assigned: Sequence[str],
    test: Callable[[Variables, Value], Flag],
    body: Callable[[Variables, Value], Flow],
    iterations: tuple[int, float],
) -> Flow:
    """Run `body` while `test` holds. Each gets the variables and the number of iterations so far.

    `iterations` are the least and most times that the test holds. The flow ends by `NEXT` if it
    fails.
    """
    forms = context.loop_forms.setdefault(site, {})
    entry = {name: variables.get(name, Missing.unbound(name)) for name in assigned}
    buffers, counter_name = len(context.buffers), context.counter_name
    with context.hazards.loop():
        while True:
            candidate = _Loop(context, variables, entry, forms, Uncarried(site), counter_name)
            narrowings = context.narrowings
            if candidate.translate(body) and not (
                context.narrowings > narrowings and _settle_python_ints(forms)
            ):
                return candidate.close(
                    test, entered=iterations[0] > 0, brief=iterations[1] <= _BRIEF_ITERATIONS
                )
            del context.buffers[buffers:]


def _settle_python_ints(forms: dict[str, Any]) -> bool:
    """Keep each variable that has stayed a Python int from taking a narrow type that it meets.

    Until the forms hold, one may yet prove to be a NumPy integer. Says whether any has changed.
    """
    before = {name: form[_NUMBER] for name, form in forms.items() if form and _NUMBER in form}
    after = {name: number.settled() for name, number in before.items()}
    for name, number in after.items():
        forms[name] = forms[name] | {_NUMBER: number}
    return any(after[name].must_fit != before[name].must_fit for name in before)


@dataclass
class _Slot:
    """A value of the loop's state: at the start, before and after an iteration, and at the end."""

    first: Value
    now: Value
    next: Value
    last: Value


class _Loop:
    """One attempt at a loop. `forms` has None for a variable that cannot be carried."""

    def __init__(
        self,
        context: Context,
        outer: Variables,
        entry: Variables,
        forms: dict[str, Form | None],
        uncarried: Uncarried,
        counter_name: str,
    ) -> None:
        self._context, self._outer, self._forms = context, outer, forms
        self._slots: list[_Slot] = []
        self._body = Block()
        self._iterations = self._slot(context.const(0, i64))
        self._iterations.now.name = counter_name
        self._header: Variables = {}
        self._carried: dict[str, list[_Slot]] = {}
        self._ends: Variables = {}
        self._stops: dict[ExitKind, _Slot] = {}
        self._returned: Variables = {}
        for name, x in entry.items():
            if not _is_plain(x) and name not in forms:
                self._header[name] = x  # an array that is updated in place stays the same array
            elif (conformed := self._conform(name, x)) is Uncarried:
                self._header[name] = uncarried
            else:
                self._carried[name] = [*map(self._slot, self._flatten(conformed, forms[name]))]
                nows = (slot.now for slot in self._carried[name])
                self._header[name] = _assemble(forms[name], nows)

    def translate(self, body: Callable[[Variables, Value], Flow]) -> bool:
        """Fill the body, and say whether the forms that it assumed have held."""
        context, before = self._context, dict(self._forms)
        with context.inside(self._body):
            self._iterations.next = self._iterations.now + 1
            flow = attempt(body, self._outer | self._header, self._iterations.now)
            stops = {
                kind: context.value(flow[kind].flag)
                for kind in (ExitKind.BREAK, ExitKind.UNMATCHED, ExitKind.RETURN)
                if kind in flow
            }
            for kind in (ExitKind.CONTINUE, ExitKind.BREAK, ExitKind.UNMATCHED):
                flow = redirect(context, flow, kind, ExitKind.NEXT)
            for name, header in self._header.items():
                end = (
                    flow[ExitKind.NEXT].variables.get(name, Missing.unbound(name))
                    if ExitKind.NEXT in flow
                    else header
                )
                if name in self._carried:
                    self._ends[name] = self._conform(name, end)
                elif end is not header:
                    self._forms[name] = None
            if self._forms != before:
                return False
            for name, slots in self._carried.items():
                values = self._flatten(self._ends[name], self._forms[name])
                for slot, value in zip(slots, values, strict=True):
                    slot.next = value
        self._stops = {kind: self._output(flag) for kind, flag in stops.items()}
        if ExitKind.RETURN in flow:
            local = {value for op in self._body.ops for value in op.results}
            local.update(slot.now for slot in self._slots)
            self._returned = {
                name: map_values(
                    x, lambda value: self._output(value).last if value in local else value
                )
                for name, x in flow[ExitKind.RETURN].variables.items()
            }
        return True

    def close(
        self, test: Callable[[Variables, Value], Flag], *, entered: bool, brief: bool
    ) -> Flow:
        """Emit the loop."""
        context, slots = self._context, self._slots
        self._body.arguments = [slot.now for slot in slots]
        self._body.results = tuple(slot.next for slot in slots)
        block = context.new_block(slot.now.type for slot in slots)
        tested = dict(zip(self._body.arguments, block.arguments, strict=True))
        holds: list[Flag] = []

        def run_test() -> Any:
            holds.append(test(self._variables(tested), tested[self._iterations.now]))
            return python_bool(holds[0])

        with context.inside(block):
            stopped = context.either(*(tested[slot.now] for slot in self._stops.values()))
            try:
                going = flag_of(context, choose(context, stopped, lambda: False, run_test))
            except Unreachable:
                going = False
            block.results = (context.value(going),)
        firsts, lasts = tuple(s.first for s in slots), tuple(s.last for s in slots)
        context.append(Op("while", firsts, lasts, BRIEF if brief else None, (block, self._body)))
        endless = bool(holds) and holds[0] is True
        return self._exits(endless, entered or endless)

    def _exits(self, endless: bool, entered: bool) -> Flow:
        context = self._context
        after = self._outer | self._header
        for name, slots in self._carried.items():
            lasts = (slot.last for slot in slots)
            after[name] = _assemble(self._forms[name], lasts, is_final=True)
        for name, end in self._ends.items() if entered else ():
            if not any(isinstance(x, Missing) for _, x in options_of(end)):
                options = options_of(after[name])
                after[name] = choice(each for each in options if not isinstance(each[1], Missing))
        flags: dict[ExitKind, Flag] = {kind: slot.last for kind, slot in self._stops.items()}
        exhausted = False if endless else context.negate(context.either(*flags.values()))
        flow = {
            ExitKind.NEXT: Exit(
                context.either(exhausted, flags.get(ExitKind.UNMATCHED, False)), after
            ),
            ExitKind.BROKEN: Exit(flags.get(ExitKind.BREAK, False), after),
            ExitKind.RETURN: Exit(flags.get(ExitKind.RETURN, False), self._returned),
        }
        flow = {kind: exit_ for kind, exit_ in flow.items() if exit_.flag is not False}
        return {kind: Exit(len(flow) == 1 or flag, known) for kind, (flag, known) in flow.items()}

    def _variables(self, stand_ins: dict[Value, Value]) -> Variables:
        carried = {
            name: map_values(self._header[name], stand_ins.__getitem__) for name in self._carried
        }
        return self._outer | self._header | carried

    def _slot(self, first: Value) -> _Slot:
        now, last = Value(self._context, first.type), Value(self._context, first.type)
        self._slots.append(_Slot(first, now, now, last))
        return self._slots[-1]

    def _output(self, value: Value) -> _Slot:
        """A slot that only carries a value of the last iteration out of the loop."""
        slot = self._slot(self._context.const(0, value.type))
        slot.next = value
        return slot

    def _conform(self, name: str, x: Any) -> Any:
        """Widen a variable's form to admit `x`, and convert the numbers in `x` to it."""
        form = self._forms.get(name, {})
        keep_in_memory(self._context, [y for _, y in options_of(x)], if_mixed=True)
        if form is None or not _is_plain(x):
            self._forms[name] = None
            return Uncarried
        form = _widen(self._context, form, x)
        x = self._convert(x, form)
        # A number that may not fit adds a `Missing`.
        self._forms[name] = _widen(self._context, form, x, with_numbers=False)
        return x

    def _convert(self, x: Any, form: Form) -> Any:
        context = self._context
        numbers = [(flag, y) for flag, y in options_of(x) if is_numeric(y)]
        options = [
            (flag, rebuilt(y, map(self._convert, y, form[merge_key(y)])))
            if isinstance(y, tuple)
            else (flag, y)
            for flag, y in options_of(x)
            if not is_numeric(y)
        ]
        if numbers:
            number, overflows = unify(context, numbers, form[_NUMBER].kind)
            options += overflows
            options.append((context.negate(context.either(*(f for f, _ in options))), number))
        return choice(options)

    def _flatten(self, x: Any, form: Any) -> list[Value]:
        """The values of a converted `x`, in the order that `_assemble` takes them."""
        context = self._context
        values = []
        for key, detail in form.items():
            found = [(flag, y) for flag, y in options_of(x) if _form_key(y) == key]
            if len(form) > 1:
                values.append(context.value(context.either(*(flag for flag, _ in found))))
            if key == _NUMBER:
                zeros = (context.const(0, part) for part in _part_types(detail.kind))
                values += found[0][1].parts if found else zeros
            elif isinstance(detail, tuple):
                items = found[0][1] if found else [Uncarried] * len(detail)
                values += [
                    v for pair in zip(items, detail, strict=True) for v in self._flatten(*pair)
                ]
        return values


def _is_plain(x: Any, depth: int = 0) -> bool:
    return depth < _MAX_TUPLE_DEPTH and all(
        all(_is_plain(item, depth + 1) for item in y)
        if isinstance(y, tuple)
        else y is None or is_numeric(y) or isinstance(y, Missing | Token)
        for _, y in options_of(x)
    )


def _form_key(x: Any) -> Hashable:
    return _NUMBER if is_numeric(x) else merge_key(x)


def _widen(context: Context, form: Form, x: Any, *, with_numbers: bool = True) -> Form:
    wider = dict(form)
    options = [y for _, y in options_of(x)]
    if numbers := [y for y in options if with_numbers and is_numeric(y)]:
        wider[_NUMBER] = form.get(_NUMBER, CommonKind()).admitting(context.rules, numbers)
    for y in options:
        if isinstance(y, tuple):
            items = zip(form.get(merge_key(y), [{}] * len(y)), y, strict=True)
            wider[merge_key(y)] = rebuilt(
                y, [_widen(context, *pair, with_numbers=with_numbers) for pair in items]
            )
        elif not is_numeric(y):
            wider[merge_key(y)] = y
    return wider


def _part_types(kind: Kind) -> list[Type]:
    type_ = storage(kind)
    return [type_.part] * (2 if type_.kind == "complex" else 1)


def _assemble(form: Any, values: Iterator[Value], *, is_final: bool = False) -> Any:
    """A variable from its slots. After the loop, a Python int no longer takes a type it meets."""
    options: list[tuple[Flag, Any]] = []
    for key, detail in form.items():
        flag = next(values) if len(form) > 1 else True
        if key == _NUMBER:
            detail = detail.number(tuple(next(values) for _ in _part_types(detail.kind)))
            detail = replace(detail, must_fit=None) if is_final else detail
        elif isinstance(detail, tuple):
            detail = rebuilt(
                detail, [_assemble(item, values, is_final=is_final) for item in detail]
            )
        options.append((flag, detail))
    return choice(options)
