"""Lists. One that never changes is a tuple, and any other is a vector in memory.

Which it is shows only when the program assigns into it, and the kind of its items only when the
last of them is stored. So these are `Facts`, and translation starts again when it learns one:

    w = [0] * 3      first a `ListDisplay`, then a `List` of Python ints
    w[i] = x         finally a `List` of the type of `x`
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpu_vectorize._ir import Type, i64
from gpu_vectorize._passes.ranges import MAX_LENGTH
from gpu_vectorize._python.arrays.array import Array, Indices, allocate, growing_like, resized
from gpu_vectorize._python.arrays.sequences import (
    Generator,
    Items,
    UnknownLength,
    add,
    extreme,
    integer,
    items_of,
    less,
    reduce_items,
    unpacked,
)
from gpu_vectorize._python.control.common_kinds import CommonKind
from gpu_vectorize._python.control.context import Context, Flag
from gpu_vectorize._python.control.values import (
    Composite,
    ListDisplay,
    definite,
    keep_in_memory,
    noun,
)
from gpu_vectorize._python.ufuncs import (
    Numeric,
    Scalar,
    Unsupported,
    Weak,
    convert,
    is_numeric,
    operate,
    storage,
)

# A longer list of one repeated number is kept in memory, where filling it takes a loop.
_LONGEST_DISPLAY = 1024


@dataclass(frozen=True, eq=False)
class List(Composite):
    """A list in memory. If its length can change, `length` is a vector that holds it."""

    noun = "a list"
    is_list = True

    sites: frozenset[Hashable]
    common: CommonKind
    cells: Array
    length: Numeric | Array

    def elements(self, context: Context) -> Array:
        length = self.length
        if isinstance(length, Array):
            length = Scalar(Weak(int), length.get(context, [0]).parts, (0, MAX_LENGTH))

        def read(context: Context, whole: List, at: Indices) -> Numeric:
            return whole.common.number(whole.cells.get(context, at).parts)

        def write(context: Context, whole: List, at: Indices, x: Numeric) -> None:
            _admit(context, whole.sites, [whole.common.admitting(context.rules, [x])])
            whole.cells.set(context, at, convert(context, x, whole.common.kind))

        return Array(self.cells.type, (length,), self, read, write, self.cells.sources)

    @classmethod
    def one_of(cls, context: Context, options: list[tuple[Flag, Any]]) -> List:
        lists = [each for _, each in options]
        sites = frozenset().union(*(each.sites for each in lists))
        kind = _admit(context, sites, [each.common for each in lists])
        if any(each.common != kind for each in lists):
            raise Unsupported("these lists hold different types")  # not so in the next attempt
        cells = Array.one_of(context, [(flag, each.cells) for flag, each in options])
        if not any(isinstance(each.length, Array) for each in lists):
            return List(sites, kind, cells, cells.shape[0])
        for each in lists:
            _resizable(context, replace(each, sites=sites))
        return List(sites, kind, cells, Array.one_of(context, [(f, x.length) for f, x in options]))


def is_list(x: Any) -> bool:
    return isinstance(x, List | ListDisplay)


def _admit(context: Context, sites: frozenset[Hashable], kinds: Sequence[CommonKind]) -> CommonKind:
    """Widen the kind of the lists that these sites make."""
    known = context.facts.lists
    kind = CommonKind()
    for other in (*kinds, *(known[site] for site in sites if site in known)):
        kind = kind.joined(context.rules, other)
    known.update(dict.fromkeys(sites, kind))
    return kind


def new_list(context: Context, *parts: Any, copies: Any = 1) -> List | ListDisplay:
    """The list that the current site makes: the items of some sequences, a number of times."""
    site, facts = context.site, context.facts
    copies = extreme(context, max, integer(context, copies, "a list's factor"), 0)
    sources = [x if isinstance(x, Generator) else items_of(context, x) for x in parts]
    sequences = [x.items if isinstance(x, Generator) else x for x in sources]
    lengths = [each.length for each in sequences]
    once = functools.reduce(functools.partial(add, context), lengths, 0)
    length = once if copies == 1 else operate(context, "multiply", once, copies)
    is_long = isinstance(length, Scalar) or (copies != 1 and length > _LONGEST_DISPLAY)
    if not (is_long or site in facts.lists):
        try:
            items = [item for x in parts for item in unpacked(context, x)]
        except UnknownLength:
            facts.lists[site] = CommonKind()
            raise
        context.spend(length)
        return ListDisplay(items * copies, frozenset([site]))

    sites = frozenset([site])
    kind = _admit(context, sites, [])
    type_ = storage(kind.kind)
    is_filtered = any(isinstance(x, Generator) and x.is_filtered for x in sources)
    if is_filtered or site in facts.resized:
        made = List(sites, kind, _growing(context, type_), allocate(context, i64, [1]))
        _set_length(context, made, 0)
    else:
        made = List(sites, kind, allocate(context, type_, [length]), length)

    def put(position: Any, item: Any) -> Any:
        if isinstance(made.length, Array):
            append(context, made, item)
        else:
            made.elements(context).set(context, [position], _number(context, item))
        return add(context, position, 1)

    def fill(position: Any, _: Any = None) -> Any:
        for index, source in enumerate(sources):
            with context.within(index):
                position = reduce_items(context, source, position, put)
        return position

    with context.within("copies"):
        reduce_items(context, Items(copies, (), lambda *_: None, unrolled=copies == 1), 0, fill)
    return made


def _growing(context: Context, type_: Type) -> Array:
    """A vector that grows to hold whichever element is written."""
    empty = growing_like(context, type_, 1)

    def write(context: Context, _: Any, at: Indices, x: Numeric) -> None:
        resized(context, empty, [operate(context, "add", at[0], 1)]).set(context, at, x)

    return replace(empty, write=write)


def _number(context: Context, x: Any) -> Numeric:
    if not is_numeric(x := definite(context, x)):
        reason = f"a list that changes, or whose length varies, holds numbers and not {noun(x)}"
        raise Unsupported(reason, "Fill an array from `np.empty` instead.")
    return x


def _resizable(context: Context, x: Any) -> List:
    """A list whose length is about to change."""
    keep_in_memory(context, [x])
    context.facts.resized |= x.sites
    if not (isinstance(x, List) and isinstance(x.length, Array)):
        raise Unsupported("this list cannot change", "Change a copy, made by `list(items)`.")
    return x


def _set_length(context: Context, x: List, length: Numeric) -> None:
    assert isinstance(x.length, Array)
    x.length.set(context, [0], length)


def append(context: Context, x: Any, item: Any, /) -> None:
    elements = _resizable(context, x).elements(context)
    elements.set(context, elements.shape, _number(context, item))
    _set_length(context, x, add(context, elements.shape[0], 1))


def drop_last(context: Context, x: Any, /) -> None:
    (length,) = _resizable(context, x).elements(context).shape
    context.require(less(context, 0, length), IndexError, "pop from empty list")
    _set_length(context, x, add(context, length, -1))


def repeat_in_place(context: Context, x: Any, copies: Any) -> None:
    """`x *= copies`."""
    repeated = new_list(context, x, copies=copies)
    _set_length(context, _resizable(context, x), 0)
    with context.within("refill"):
        reduce_items(context, repeated, None, lambda _, item: append(context, x, item))
