"""What an expression can stand for while a function is being translated.

It is a number (see `ufuncs`), a tuple, a `Composite`, or any Python object as a constant. Where
paths meet, values of one kind merge into one, and the others stay apart in a `Choice` until they
are used. So a variable that is never used again can cause no error, and a constant is converted
once, to the type that it ends as.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from gpu_vectorize._ir import Value
from gpu_vectorize._python.control.common_kinds import CommonKind, common_kind, must_fit
from gpu_vectorize._python.control.context import Context, Flag
from gpu_vectorize._python.ufuncs import (
    Kind,
    Numeric,
    Scalar,
    Unsupported,
    convert,
    describe,
    fits,
    is_numeric,
    kind_of,
    overflow_message,
    storage,
    truth,
)


@dataclass(frozen=True, eq=False)
class Composite:
    """An object whose fields may hold run-time values."""

    noun = "this"
    is_list = False

    def elements(self, context: Context) -> Any:
        """The array that NumPy would take this for, or None."""

    def as_number(self, context: Context) -> Any:
        """The number in an array with no axes. Any other object gives itself."""
        return self

    @classmethod
    def one_of(cls, context: Context, options: list[tuple[Flag, Any]]) -> Any:
        """A single value that stands for whichever of several objects of this class is meant."""
        raise Unsupported(f"{cls.noun} cannot be chosen at run time", "Use it inside each branch.")


@dataclass(frozen=True, eq=False)
class Choice(Composite):
    """One of several values that do not merge. Exactly one of the flags is true."""

    options: tuple[tuple[Flag, Any], ...]


@dataclass(frozen=True)
class Missing:
    """In place of a value: reading the variable raises this at run time."""

    exception: type[Exception]
    message: str

    @classmethod
    def unbound(cls, name: str) -> Missing:
        return cls(UnboundLocalError, f"the local variable {name!r} is read before it is assigned")


class ListDisplay(tuple[Any, ...]):
    """A list that nothing has changed so far. `sites` are those that may have made it."""

    sites: frozenset[Hashable]

    def __new__(cls, items: Iterable[Any], sites: frozenset[Hashable] = frozenset()) -> Self:
        display = super().__new__(cls, items)
        display.sites = sites
        return display


class Token(str):
    """Stands for an object in a loop's state; see `carried`."""


def keep_in_memory(context: Context, values: Sequence[Any], *, if_mixed: bool = False) -> None:
    """Have the next attempt put the lists among these in memory, perhaps only if one is already."""
    if not if_mixed or any(isinstance(x, Composite) and x.is_list for x in values):
        for display in (x for x in values if isinstance(x, ListDisplay)):
            kind = CommonKind().admitting(context.rules, filter(is_numeric, display))
            for site in display.sites:
                context.facts.lists.setdefault(site, kind)


def options_of(x: Any) -> list[tuple[Flag, Any]]:
    return list(x.options) if isinstance(x, Choice) else [(True, x)]


def choice(options: Iterable[tuple[Flag, Any]]) -> Any:
    """The value that is one of these."""
    possible = tuple(option for option in options if option[0] is not False)
    return possible[0][1] if len(possible) == 1 else Choice(possible)


def merge_key(x: Any) -> Hashable:
    """Two values merge into one if their keys are equal."""
    if is_numeric(x):
        kind = kind_of(x)
        return kind if fits(x, storage(kind)) is True else ("large", x)
    if isinstance(x, tuple):
        return tuple_class(x), len(x)
    return x if isinstance(x, Missing | str) else ("object", id(x))


def tuple_class(x: tuple[Any, ...]) -> Any:
    """The class of a named tuple or a list, and `tuple` for any other."""
    return type(x) if hasattr(x, "_fields") or isinstance(x, ListDisplay) else tuple


def rebuilt(x: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple like `x` with these items. It is `x` itself if they are its own."""
    items = tuple(items)
    is_same = all(new is old for new, old in zip(items, x, strict=True))
    if isinstance(x, ListDisplay) and not is_same:
        return ListDisplay(items, x.sites)
    return x if is_same else tuple.__new__(tuple_class(x), items)


def map_values(x: Any, change: Callable[[Value], Value]) -> Any:
    """`x` with each IR value in it changed. It is `x` itself if none of them changes."""
    if isinstance(x, Value):
        return change(x)
    if isinstance(x, tuple):
        return rebuilt(x, [map_values(item, change) for item in x])
    if isinstance(x, Scalar | Composite):
        names = ["parts"] if isinstance(x, Scalar) else [each.name for each in fields(x)]
        old = tuple(getattr(x, name) for name in names)
        new = map_values(old, change)
        return x if new is old else replace(x, **dict(zip(names, new, strict=True)))
    return x


def leaves(x: Any) -> Iterator[Any]:
    """A value, and all that is in its tuples and fields."""
    yield x
    for part in vars(x).values() if isinstance(x, Composite) else x if isinstance(x, tuple) else ():
        yield from leaves(part)


def weigh(context: Context, x: Any) -> None:
    """Count the parts of a value as work, since `x = x, x` doubles them at almost no cost."""
    pending = [x]
    while pending:
        part = pending.pop()
        if isinstance(part, Composite):
            pending += vars(part).values()
        elif isinstance(part, tuple):
            context.spend(1)
            pending += part


def noun(x: Any) -> str:
    """What to call a value in a message."""
    if is_numeric(x):
        return f"a number ({describe(kind_of(x))})"
    if isinstance(x, Composite):
        return x.noun
    if isinstance(x, tuple):
        return f"a {'list' if isinstance(x, ListDisplay) else 'tuple'} of {len(x)}"
    return "None" if x is None else f"a `{type(x).__name__}` object"


def present(context: Context, x: Any) -> Any:
    """The value of a variable that is being read. The call raises if it has none."""
    if not isinstance(x, Choice | Missing):
        return x
    for flag, option in options_of(x):
        if isinstance(option, Missing):
            context.require(context.negate(flag), option.exception, option.message)
    return choice(option for option in options_of(x) if not isinstance(option[1], Missing))


def unboxed(context: Context, x: Any) -> Any:
    """A value that is being read. An array with no axes is then its number."""
    if isinstance(x, Choice):
        options = [(flag, unboxed(context, option)) for flag, option in x.options]
        is_same = all(new is old for (_, new), (_, old) in zip(options, x.options, strict=True))
        return x if is_same else choice(options)
    return x.as_number(context) if isinstance(x, Composite) else x


def definite(context: Context, x: Any, *, by_reference: bool = False) -> Any:
    """A value with no `Choice` in it. Numbers of several kinds take their common kind.

    An array with no axes becomes its number, unless it is wanted `by_reference`.
    """
    if isinstance(x, tuple):
        return rebuilt(x, [definite(context, item) for item in x])
    if not by_reference or any(is_numeric(option) for _, option in options_of(x)):
        x = unboxed(context, x)
    if not isinstance(x, Choice):
        return x
    options = options_of(without_none(context, present(context, x), "a value is None"))
    if len(options) == 1:
        return definite(context, options[0][1], by_reference=by_reference)
    first = options[0][1]
    if all(is_numeric(option) for _, option in options):
        return converted(context, options, common_kind(context.rules, (y for _, y in options)))
    if isinstance(first, Composite) and all(type(option) is type(first) for _, option in options):
        return first.one_of(context, options)
    keep_in_memory(context, [option for _, option in options])
    nouns = " or ".join(dict.fromkeys(noun(option) for _, option in options))
    remedy = "Give it the same form on every path, or use it inside each branch."
    raise Unsupported(f"only the run decides what this is: {nouns}", remedy)


def without_none(context: Context, x: Any, message: str) -> Any:
    """A value that must not be None. The call raises if it is."""
    context.require(context.negate(is_none(context, x)), TypeError, message)
    return choice(option for option in options_of(x) if option[1] is not None)


def is_none(context: Context, x: Any) -> Flag:
    return context.either(*(flag for flag, option in options_of(x) if option is None))


def unify(
    context: Context, options: list[tuple[Flag, Numeric]], kind: Kind
) -> tuple[Scalar, list[tuple[Flag, Missing]]]:
    """Whichever number is flagged, as this kind, and the cases in which it does not fit."""
    result: Scalar | None = None
    overflows: list[tuple[Flag, Missing]] = []
    for flag, number in reversed(options):
        overflow = context.both(flag, context.negate(fits(number, kind)))
        if overflow is not False:
            missing = Missing(OverflowError, overflow_message(number, storage(kind)))
            overflows.append((overflow, missing))
            context.narrowings += isinstance(number, Scalar)
        this = convert(context, number, kind, checked=False)
        result = combine(this, result, context.value(flag).select) if result else this
    assert result is not None
    return result, overflows


def converted(context: Context, options: list[tuple[Flag, Numeric]], kind: Kind) -> Scalar:
    """Whichever number is flagged, as this kind. The call raises if that one does not fit."""
    number, overflows = unify(context, options, kind)
    for flag, missing in overflows:
        context.require(context.negate(flag), missing.exception, missing.message)
    return number


def combine(a: Scalar, b: Scalar, pick: Callable[[Value, Value], Value]) -> Scalar:
    """One of two numbers of the same kind."""
    bounds = a.bounds and b.bounds and (min(a.bounds + b.bounds), max(a.bounds + b.bounds))
    ends = must_fit(a) + must_fit(b)
    parts = tuple(map(pick, a.parts, b.parts))
    return Scalar(a.kind, parts, bounds, (min(ends), max(ends)), a.array_sites | b.array_sites)


def flag_of(context: Context, x: Any) -> Flag:
    """The truth of a value, as `if` sees it."""
    x = unboxed(context, x)
    if isinstance(x, Scalar):
        value = truth(x)
        return value if value.constant is None else bool(value.constant)
    if isinstance(x, Choice):
        return context.either(*(context.both(f, flag_of(context, y)) for f, y in x.options))
    if isinstance(x, Composite) and x.is_list:
        return flag_of(context, x.elements(context).shape[0])
    if isinstance(x, Composite):
        remedy = "Test its `len`, or use `np.any` or `np.all`."
        raise Unsupported(f"{x.noun} is neither true nor false", remedy)
    fixed = x is None or is_numeric(x) or isinstance(x, tuple | str)
    return bool(x) if fixed else context.guards.truth(x)


def constant_flag(x: Any, what: str) -> bool:
    """The truth of an option such as `keepdims`, which must be known before the run."""
    if isinstance(x, Scalar | Composite):
        raise Unsupported(f"`{what}` must be a constant", "Use an `if`, with a call on each side.")
    return bool(x)


def python_bool(flag: Flag) -> Numeric:
    return Scalar.of(flag, weak=True) if isinstance(flag, Value) else flag
