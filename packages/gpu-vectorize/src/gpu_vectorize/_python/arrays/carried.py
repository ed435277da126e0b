"""Arrays and lists that pass from one iteration of a loop to the next.

A loop carries only numbers and flags. So each such variable is encoded at the end of an iteration,
and decoded at the start of the next:

    old, new = new, old    An array from outside the loop becomes a token. Only flags change.
    y = y * 2              One that an iteration made is copied to the variable's own buffer, and
                           becomes its shape.

This is done only for a variable that is read with a value from an earlier iteration, which is a
fact.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gpu_vectorize._ir import Value
from gpu_vectorize._python.arrays.array import Array, assign, growing_like, resized, stored_copy
from gpu_vectorize._python.arrays.strides import Layout
from gpu_vectorize._python.control.branches import (
    Exit,
    ExitKind,
    Flow,
    Variables,
    choose,
    leave,
    resume,
)
from gpu_vectorize._python.control.context import Context, Flag
from gpu_vectorize._python.control.guards import same
from gpu_vectorize._python.control.loops import Uncarried, loop_of_numbers
from gpu_vectorize._python.control.values import (
    Composite,
    Token,
    choice,
    keep_in_memory,
    options_of,
)
from gpu_vectorize._python.ufuncs import Unsupported, promote, storage


def loop(
    context: Context,
    key: Hashable,
    variables: Variables,
    assigned: Sequence[str],
    test: Callable[[Variables, Value], Flag],
    body: Callable[[Variables, Value], Flow],
    *,
    iterations: tuple[int, float] = (0, math.inf),
) -> Flow:
    """As `loop_of_numbers`, but the variables may hold arrays and lists too."""
    site = context.site, key
    carrier = _Carrier(context, site, variables, assigned)

    def encoded_body(known: Variables, iterations: Value) -> Flow:
        flow = body(carrier.decode(known), iterations)
        for kind in [kind for kind in flow if kind is not ExitKind.RETURN and carrier.names]:
            flow = resume(context, flow, kind, functools.partial(encoded, kind))
        return flow

    def encoded(kind: ExitKind, known: Variables) -> Flow:
        return leave(kind, carrier.encode(known))

    def decoded_test(known: Variables, iterations: Value) -> Flag:
        return test(carrier.decode(known), iterations)

    first = carrier.enter(variables)
    flow = loop_of_numbers(context, site, first, assigned, decoded_test, encoded_body, iterations)
    return {kind: Exit(flag, carrier.decode(known)) for kind, (flag, known) in flow.items()}


class _Copied(NamedTuple):
    """An array that is in its variable's own buffer."""

    shape: tuple[Any, ...]


class _Carrier:
    """The encoding for one loop. `variables` are those before it."""

    def __init__(
        self, context: Context, site: Hashable, variables: Variables, assigned: Sequence[str]
    ) -> None:
        self._context, self._site = context, site
        self.names = [name for name in assigned if (site, name) in context.facts.carried]
        self._outer: dict[Token, Composite] = {}
        self._older = set(context.buffers)
        self._own: dict[str, Array] = {}
        self._decoded: dict[int, tuple[str, Array]] = {}
        for name, x in variables.items() if self.names else ():
            for n, (_, option) in enumerate(options_of(x)):
                if isinstance(option, Composite) and not self._token(option):
                    self._outer[Token(f"{name} {n}")] = option
        for name in self.names:
            if form := context.facts.carried[site, name]:
                type_, order = form
                empty = growing_like(context, type_, len(order))
                self._own[name] = replace(empty, known_layout=Layout(order))

    def _token(self, x: Any) -> Token | None:
        return next((token for token, outer in self._outer.items() if outer is x), None)

    def decode(self, variables: Variables) -> Variables:
        def decoded(name: str, x: Any) -> Any:
            if not isinstance(x, _Copied):
                return self._outer[x] if isinstance(x, Token) else x
            array = replace(self._own[name], shape=x.shape)
            if (self._site, name) in self._context.facts.shared:
                array = replace(array, write=functools.partial(_refuse_write, name))
            self._decoded[id(array)] = name, array
            return array

        def possible(x: Any) -> Iterator[tuple[Flag, Any]]:
            """The options, less the tokens of arrays that this attempt has not made.

            Forms are remembered when an outer loop is translated again, and so are their tokens.
            The flag of such a stale one is never true at run time.
            """
            return (y for y in options_of(x) if not isinstance(y[1], Token) or y[1] in self._outer)

        return variables | {
            name: choice((flag, decoded(name, x)) for flag, x in possible(variables[name]))
            for name in self.names
            if name in variables
        }

    def enter(self, variables: Variables) -> Variables:
        """Encode the first values. An expression starts in its variable's buffer, with no token."""
        moved = {}
        for name, own in self._own.items():
            x = variables.get(name)
            if not (isinstance(x, Array) and x.temporary):
                continue
            if x.type == own.type and same(x.layout, own.layout):
                self._copy(name, x)
                self._context.hazards.move(x.temporary)
                moved[name] = _Copied(x.shape)
        return self.encode(variables) | moved

    def encode(self, variables: Variables) -> Variables:
        context = self._context
        options = {name: options_of(variables[name]) for name in self.names if name in variables}
        for name, each in options.items():
            for outer in (x for _, x in each if isinstance(x, Uncarried)):
                raise outer.refuse(context, name)  # another loop must carry it too
        keep_in_memory(context, [x for each in options.values() for _, x in each], if_mixed=True)
        made = {
            name: [(flag, x) for flag, x in each if isinstance(x, Array) and not self._token(x)]
            for name, each in options.items()
        }
        self._note_sharing(made)
        # All are read before any is written, since one may lie in the buffer of another.
        copies = [*self._copies(made)]
        for name, flag, array in copies:
            choose(context, flag, functools.partial(self._copy, name, array), lambda: None)
        return variables | {name: self._encoded(each, made[name]) for name, each in options.items()}

    def _encoded(self, options: list[tuple[Flag, Any]], made: list[tuple[Flag, Array]]) -> Any:
        """Whichever of the arrays was `made` is now in the one buffer, so they are one option."""
        context = self._context
        encoded = [(flag, self._token(x) or x) for flag, x in options]
        encoded = [(flag, x) for flag, x in encoded if not isinstance(x, Array)]
        if made:
            is_made = context.either(*(flag for flag, _ in made))
            encoded.append((is_made, _Copied(Array.one_of(context, made).shape)))
        return choice(encoded)

    def _note_sharing(self, made: dict[str, list[tuple[Flag, Array]]]) -> None:
        """A copy is as good as the original only while nothing writes to one of the two."""
        arrays = [(name, array) for name, each in made.items() for _, array in each]
        for name, array in arrays:
            if array.sources & self._older and not array.temporary:
                reason = (
                    f"`{name}` passes a view of a changeable array to the next iteration of a loop"
                )
                raise Unsupported(reason, "Keep its index instead, or take a `.copy()`.")
            if not (array.sources or array.temporary):  # it is part of an argument
                self._context.facts.shared.add((self._site, name))
        for (name, a), (other, b) in itertools.permutations(arrays, 2):
            is_alias = (a.temporary is b.temporary) if a.temporary else a.sources & b.sources
            was_shared = (self._site, other) in self._context.facts.shared and (
                other in self._own and a.sources & self._own[other].sources
            )
            if (name != other and is_alias) or was_shared:
                self._context.facts.shared.add((self._site, name))

    def _copies(
        self, made: dict[str, list[tuple[Flag, Array]]]
    ) -> Iterator[tuple[str, Flag, Array]]:
        context = self._context
        owned = frozenset().union(*(array.sources for array in self._own.values()))
        for name, each in made.items():
            for flag, array in each:
                self._widen(name, array)
                if self._decoded.get(id(array), ("",))[0] == name:
                    continue
                if array.sources & owned:
                    staged = functools.partial(stored_copy, context, array)
                    array = options_of(choose(context, flag, staged, lambda: None))[0][1]
                yield name, flag, array

    def _widen(self, name: str, array: Array) -> None:
        known = self._context.facts.carried
        type_, order = known[self._site, name] or (array.type, array.layout.order)
        if len(order) != array.ndim:
            raise Unsupported(f"`{name}` has a different number of dimensions on each iteration")
        form = storage(promote([type_, array.type])), order
        if form != known[self._site, name]:
            known[self._site, name] = form
            raise Unsupported(f"`{name}` needs a buffer of its own")  # the next attempt has one

    def _copy(self, name: str, array: Array) -> None:
        assign(self._context, resized(self._context, self._own[name], array.shape), array)


def _refuse_write(name: str, *_: Any) -> None:
    reason = f"`{name}` may share memory with another array, from an earlier iteration of the loop"
    raise Unsupported(reason, f"Give it a `.copy()` where the loop assigns `{name}`.")
