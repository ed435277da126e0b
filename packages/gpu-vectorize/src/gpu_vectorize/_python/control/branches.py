"""Branches, and the jumps that leave them, as structured `if` ops.

Translating some code gives a `Flow`: each way in which the code can end, with a flag and the
variables as they are then. What follows a possible jump runs under that flag, beside and not
inside what came before, so a long run of early returns stays flat.

    if x < 0: return 0      RETURN: flag `x < 0`, result 0.   NEXT: flag `not x < 0`
    y = sqrt(x)             runs in an `if` on NEXT's flag
    return y                the two RETURN exits join, and the result is 0 or y
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

from gpu_vectorize._ir import Block, Op, Value, boolean
from gpu_vectorize._python.control.context import Context, Flag, Unreachable
from gpu_vectorize._python.control.guards import same
from gpu_vectorize._python.control.values import (
    ListDisplay,
    Missing,
    choice,
    combine,
    map_values,
    merge_key,
    options_of,
    rebuilt,
)
from gpu_vectorize._python.ufuncs import convert, is_numeric, kind_of

Variables: TypeAlias = dict[str, Any]

# The variable that holds what an expression or a function gives.
RESULT = "<result>"


class ExitKind(Enum):
    NEXT = auto()
    BREAK = auto()
    CONTINUE = auto()
    RETURN = auto()
    UNMATCHED = auto()  # no test has held so far in a long chain, or a loop's test has failed
    BROKEN = auto()  # a loop has ended by `break`, and so skips its `else`


class Exit(NamedTuple):
    flag: Flag
    variables: Variables


# Exactly one flag is true. Code that always raises has no exits.
Flow: TypeAlias = dict[ExitKind, Exit]


def leave(kind: ExitKind, variables: Variables) -> Flow:
    return {kind: Exit(True, variables)}


def attempt(run: Callable[..., Flow], *arguments: Any) -> Flow:
    try:
        return run(*arguments)
    except Unreachable:
        return {}


def branch(
    context: Context, condition: Flag, then: Callable[[], Flow], otherwise: Callable[[], Flow]
) -> Flow:
    """Run one of two pieces of code. One that a known condition rules out is not translated."""
    if not isinstance(condition, Value):
        return attempt(then if condition else otherwise)
    blocks, flows = (Block(), Block()), []
    for block, run in zip(blocks, (then, otherwise), strict=True):
        with context.inside(block):
            flows.append(attempt(run))
    return _Join(context, condition, blocks).close(*flows)


def resume(context: Context, flow: Flow, kind: ExitKind, run: Callable[[Variables], Flow]) -> Flow:
    """Go on from one of the exits of a flow."""
    if kind not in flow:
        return flow
    flag, variables = flow[kind]
    others = _normal({other: exit_ for other, exit_ in flow.items() if other is not kind})
    return branch(context, flag, lambda: run(dict(variables)), lambda: others)


def redirect(context: Context, flow: Flow, kind: ExitKind, to: ExitKind) -> Flow:
    if kind in flow and to not in flow:
        return {to if other is kind else other: exit_ for other, exit_ in flow.items()}
    return resume(context, flow, kind, lambda variables: leave(to, variables))


def choose(
    context: Context, condition: Flag, then: Callable[[], Any], otherwise: Callable[[], Any]
) -> Any:
    """Compute one of two values."""
    sides = (lambda run=run: leave(ExitKind.NEXT, {RESULT: run()}) for run in (then, otherwise))
    return variables_after(branch(context, condition, *sides))[RESULT]


def variables_after(flow: Flow) -> Variables:
    """The variables after code that has no jumps."""
    if not flow:
        raise Unreachable
    return flow[ExitKind.NEXT].variables


def _normal(flow: Flow) -> Flow:
    possible = {kind: exit_ for kind, exit_ in flow.items() if exit_.flag is not False}
    if len(possible) == 1:
        return {kind: Exit(True, exit_.variables) for kind, exit_ in possible.items()}
    return possible


class _Join:
    """Where the two sides of a branch meet. It makes the `if` op, with the results it needs."""

    def __init__(self, context: Context, condition: Value, blocks: tuple[Block, Block]) -> None:
        self._context, self._condition, self._blocks = context, condition, blocks
        self._results: dict[tuple[Value | None, Value | None], Value] = {}
        for block in blocks:
            if block.is_trivial:
                for op in block.ops:
                    context.append(op)
                block.ops = []
        self._local = {value for block in blocks for op in block.ops for value in op.results}

    def close(self, then: Flow, otherwise: Flow) -> Flow:
        flow: Flow = {}
        kinds = then | otherwise
        for kind in kinds:
            a, b = then.get(kind), otherwise.get(kind)
            flag = len(kinds) == 1 or self._flag(a.flag if a else False, b.flag if b else False)
            if a and b:
                variables = self._variables(a.variables, b.variables)
            else:
                only = kinds[kind].variables
                variables = {name: self._export(x, bool(a)) for name, x in only.items()}
            flow[kind] = Exit(flag, variables)
        self._emit()
        return _normal(flow)

    def _emit(self) -> None:
        context = self._context
        for side, block in enumerate(self._blocks):
            block.results = tuple(
                context.const(0, result.type) if (value := pair[side]) is None else value
                for pair, result in self._results.items()
            )
        if any(block.ops for block in self._blocks):
            results = tuple(self._results.values())
            context.append(Op("if", (self._condition,), results, None, self._blocks))

    def _variables(self, a: Variables, b: Variables) -> Variables:
        def get(variables: Variables, name: str) -> Any:
            return variables[name] if name in variables else Missing.unbound(name)

        return {name: self._merge(get(a, name), get(b, name)) for name in a | b}

    def _merge(self, a: Any, b: Any) -> Any:
        if same(a, b):
            return a
        left, right = ({merge_key(y): (flag, y) for flag, y in options_of(x)} for x in (a, b))
        options = []
        for key in (keys := left | right):
            (p, x), (q, y) = left.get(key, (False, None)), right.get(key, (False, None))
            flag = len(keys) == 1 or self._flag(p, q)
            if key in left and key in right:
                options.append((flag, self._merge_alike(x, y)))
            else:
                options.append((flag, self._export(keys[key][1], key in left)))
        return choice(options)

    def _merge_alike(self, a: Any, b: Any) -> Any:
        if isinstance(a, ListDisplay):
            return ListDisplay(map(self._merge, a, b), a.sites | b.sites)
        if isinstance(a, tuple):
            return rebuilt(a, map(self._merge, a, b))
        if not is_numeric(a) or same(a, b):
            return a
        left, right = (convert(self._context, x, kind_of(a)) for x in (a, b))
        return combine(left, right, self._pick)

    def _export(self, x: Any, first: bool) -> Any:
        """A value that matters only if one side ran, made visible after the branch."""

        def visible(value: Value) -> Value:
            if value not in self._local:
                return value
            return self._result((value, None) if first else (None, value), value)

        return map_values(x, visible) if self._local else x

    def _flag(self, a: Flag, b: Flag) -> Flag:
        context, condition = self._context, self._condition
        if a is b:
            return a
        a, b = self._given(a, True), self._given(b, False)
        if a in self._local or b in self._local:
            return self._result((context.value(a), context.value(b)), condition)
        if not isinstance(b, Value):
            return context.either(context.negate(condition), a) if b else context.both(condition, a)
        if not isinstance(a, Value):
            return context.either(condition, b) if a else context.both(context.negate(condition), b)
        return condition.select(a, b)

    def _given(self, flag: Flag, holds: bool) -> Flag:
        """A flag on one side of the branch, where the condition and its opposite are known."""
        op = self._context.definitions.get(self._condition)
        if op and op.opcode == "not" and flag is op.operands[0]:
            return not holds
        return holds if flag is self._condition else flag

    def _pick(self, a: Value, b: Value) -> Value:
        if a is b:
            return a
        if a.type == boolean:
            flags = (x if x.constant is None else bool(x.constant) for x in (a, b))
            return self._context.value(self._flag(*flags))
        if a in self._local or b in self._local:
            return self._result((a, b), a)
        return self._condition.select(a, b)

    def _result(self, pair: tuple[Value | None, Value | None], like: Value) -> Value:
        result = self._results.setdefault(pair, Value(self._context, like.type))
        self._context.ceilings[result] = [value for value in pair if value is not None]
        return result
