"""Iterating: arrays, lists, tuples, ranges, and what is zipped from them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpu_vectorize._ir import Value, i64, u64
from gpu_vectorize._python.arrays.array import INT, Array, Indices, checked, derived, pick, view
from gpu_vectorize._python.arrays.carried import loop
from gpu_vectorize._python.arrays.strides import Layout, strides_of, times
from gpu_vectorize._python.control.branches import (
    RESULT,
    Exit,
    ExitKind,
    Flow,
    Variables,
    choose,
    leave,
    redirect,
    resume,
    variables_after,
)
from gpu_vectorize._python.control.context import Context, Flag
from gpu_vectorize._python.control.guards import same
from gpu_vectorize._python.control.values import (
    Composite,
    constant_flag,
    definite,
    flag_of,
    leaves,
    noun,
)
from gpu_vectorize._python.ufuncs import (
    Numeric,
    Scalar,
    Unsupported,
    apply,
    bounds_of,
    construct,
    convert,
    is_numeric,
    kind_of,
    operate,
    storage,
)

# A loop over a tuple of up to this many items is unrolled, so that they stay constants.
MAX_UNROLLED = 64
_LARGEST = 2**63 - 1


@dataclass(frozen=True, eq=False)
class Items(Composite):
    """A sequence whose item at an index in range is `at(context, held, index)`."""

    noun = "an iterator"

    length: Numeric
    held: Any
    at: Callable[[Context, Any, Numeric], Any]
    unrolled: bool = False

    def get(self, context: Context, index: Numeric) -> Any:
        return self.at(context, self.held, index)

    def elements(self, context: Context) -> Array | None:
        def read(context: Context, items: Items, at: Indices) -> Any:
            return definite(context, items.get(context, at[0]))

        with context.probe():
            sample = read(context, self, [Scalar(INT, (context.const(0, i64),))])
        if not is_numeric(sample):
            return None
        parts = [part for part in leaves(self.held) if isinstance(part, Array)]
        return derived(parts, storage(kind_of(sample)), [self.length], self, read)


@dataclass(frozen=True, eq=False)
class Slice(Composite):
    noun = "a slice"

    start: Any
    stop: Any
    step: Any


@dataclass(frozen=True, eq=False)
class Generator(Composite):
    """A generator expression. `visit(item, variables, use)` hands what it yields to `use`."""

    noun = "a generator"

    items: Items
    visit: Callable[[Any, Variables, Callable[[Any, Variables], Flow]], Flow]
    is_filtered: bool  # whether it may yield more or less than once for each item


class UnknownLength(Unsupported):
    """A comprehension's filter leaves a number of items that only the run decides."""


def integer(context: Context, x: Any, what: str) -> Numeric:
    """`operator.index(x)`: a Python int."""
    if context.rules.truncates_indices and is_numeric(x) and storage(kind_of(x)).kind == "float":
        x = construct(context, i64, x)
    if not is_numeric(x) or storage(kind_of(x)).kind in ("float", "complex"):
        remedy = "Use `int(x)`, or `//` to divide." if is_numeric(x) else None
        raise Unsupported(f"{what} must be an integer, not {noun(x)}", remedy)
    if not isinstance(x, Scalar):
        return max(min(int(x), _LARGEST), -_LARGEST - 1)
    if x.type == u64:  # no sequence is longer than this, and no loop lasts longer
        x = replace(apply(context, "minimum", x, _LARGEST), bounds=(0, _LARGEST))
    return convert(context, x, INT)


def less(context: Context, a: Numeric, b: Numeric) -> Flag:
    (least, greatest), (lowest, highest) = bounds_of(a), bounds_of(b)
    if greatest < lowest or least >= highest:
        return greatest < lowest
    return flag_of(context, operate(context, "less", a, b))


def add(context: Context, a: Numeric, b: Numeric) -> Numeric:
    return a if same(b, 0) else b if same(a, 0) else operate(context, "add", a, b)


def extreme(context: Context, function: Callable[..., int], a: Numeric, b: Numeric) -> Numeric:
    """`min` or `max` of two Python ints."""
    ends = tuple(map(function, bounds_of(a), bounds_of(b)))
    if ends[0] == ends[1]:
        return ends[0]
    value = apply(context, "minimum" if function is min else "maximum", a, b).value
    return Scalar(INT, (value,), (ends[0], ends[1]))


def progress(context: Context, start: Numeric, step: Numeric, index: Numeric) -> Numeric:
    return add(
        context, start, index if same(step, 1) else operate(context, "multiply", index, step)
    )


def count_of(context: Context, start: Numeric, stop: Numeric, step: Numeric) -> Numeric:
    """The length of a range."""
    if not any(isinstance(x, Scalar) for x in (start, stop, step)):
        return min(max(-((start - stop) // step), 0), _LARGEST)
    low, high, stride = choose(
        context,
        less(context, 0, step),
        lambda: (start, stop, step),
        lambda: (stop, start, operate(context, "negative", step)),
    )
    span = high if same(low, 0) else operate(context, "subtract", high, low)
    if same(stride, 1) and (same(low, 0) or span.bounds):
        return extreme(context, max, span, 0)
    if isinstance(stride, int) and max(bounds_of(span)) + stride < _LARGEST:
        rounded_up = add(context, extreme(context, max, span, 0), stride - 1)
        return operate(context, "floor_divide", rounded_up, stride)
    # As unsigned numbers, the span and the stride cannot overflow.
    gap, each = (
        convert(context, x, u64, checked=False).value
        if isinstance(x, Scalar)
        else context.const(x, u64)
        for x in (span, stride)
    )
    count = gap if same(stride, 1) else context.op("quot", gap - 1, each) + 1
    length = Scalar(INT, (context.op("minimum", count, _LARGEST).cast(i64),), (0, _LARGEST))
    return choose(context, less(context, low, high), lambda: length, lambda: 0)


def range_items(context: Context, *arguments: Any) -> Items:
    if not 1 <= len(arguments) <= 3:
        raise Unsupported("`range` takes one to three arguments")
    given = [integer(context, x, "an argument of `range`") for x in arguments]
    start, stop, step = (0, *given, 1) if len(given) == 1 else (*given, 1)[:3]
    context.require(flag_of(context, step), ValueError, "range() arg 3 must not be zero")
    (least, greatest), (lowest, highest) = bounds_of(start), bounds_of(stop)
    bounds = (
        least if bounds_of(step)[0] > 0 else min(least, lowest + 1),
        greatest if bounds_of(step)[1] < 0 else max(greatest, highest - 1),
    )

    def at(context: Context, held: Any, index: Numeric) -> Numeric:
        item = progress(context, held[0], held[1], index)
        return replace(item, bounds=bounds) if isinstance(item, Scalar) else item

    return Items(count_of(context, start, stop, step), (start, step), at)


def items_of(context: Context, x: Any) -> Items:
    if isinstance(x, Items):
        return x
    if isinstance(x, Composite) and x.is_list:
        x = x.elements(context)
    if isinstance(x, Array):
        return Items(x.shape[0], checked(context, x), lambda c, array, i: select(c, array, [i]))
    if isinstance(x, tuple):
        unrolled = len(x) <= MAX_UNROLLED or not all(map(is_numeric, x))
        return Items(len(x), x, pick, unrolled)
    if isinstance(x, range):
        return range_items(context, x.start, x.stop, x.step)
    remedy = "To pass a whole array, name it in `excluded` or give a `signature`."
    raise Unsupported(f"{noun(x)} is not a sequence", remedy if is_numeric(x) else None)


def zipped(context: Context, *sequences: Any, strict: bool = False) -> Items:
    sources = tuple(items_of(context, x) for x in sequences)
    lengths = [source.length for source in sources] or [0]
    for other in lengths[1:] if constant_flag(strict, "strict") else ():
        alike = flag_of(context, operate(context, "equal", lengths[0], other))
        context.require(alike, ValueError, "zip() arguments differ in length")
    length = functools.reduce(functools.partial(extreme, context, min), lengths)
    unrolled = not isinstance(length, Scalar) and any(source.unrolled for source in sources)
    return Items(length, sources, lambda c, held, i: tuple(x.get(c, i) for x in held), unrolled)


def enumerated(context: Context, iterable: Any, start: Any = 0) -> Items:
    source, first = items_of(context, iterable), integer(context, start, "`start`")
    operator = context.rules.operator

    def at(context: Context, held: Any, index: Numeric) -> tuple[Numeric, Any]:
        count = index if same(first, 0) else operator(context, "add", held[1], index)
        return count, held[0].get(context, index)

    return replace(source, held=(source, first), at=at)


def backwards(context: Context, sequence: Any, /) -> Items:
    def at(context: Context, source: Items, index: Numeric) -> Any:
        mirrored = operate(context, "subtract", add(context, source.length, -1), index)
        return source.get(context, in_range(mirrored, source.length))

    source = items_of(context, sequence)
    return replace(source, held=source, at=at)


def unpacked(context: Context, x: Any, count: int | None = None) -> tuple[Any, ...]:
    """All the items of a sequence. Its length must be known, or else be `count`."""
    if isinstance(x, tuple):
        return x
    if isinstance(x, Generator):
        return _listed(context, x)
    items = items_of(context, x)
    if isinstance(items.length, Scalar):
        if count is None:
            remedy = "Use a `for` loop, or pass a generator to `sum`, `min`, `max`, `any` or `all`."
            raise Unsupported("the length of this is known only at run time", remedy)
        fitting = items.length.value.eq(count)
        context.require(fitting, ValueError, f"expected {count} values to unpack")
    length: Any = count if isinstance(items.length, Scalar) else items.length
    context.spend(length)
    return tuple(items.get(context, index) for index in range(length))


def _listed(context: Context, generator: Generator) -> tuple[Any, ...]:
    if isinstance(generator.items.length, Scalar):
        unpacked(context, generator.items)  # this explains the problem
    context.spend(generator.items.length**2 // 1000)  # the tuple is copied as it grows
    unrolled = replace(generator, items=replace(generator.items, unrolled=True))
    result = reduce_items(context, unrolled, (), lambda so_far, x: (*_decided(so_far), x))
    return _decided(result)


def _decided(x: Any) -> tuple[Any, ...]:
    if not isinstance(x, tuple):
        raise UnknownLength("the length of this is known only at run time", "Use a list.")
    return x


def iterate(
    context: Context,
    key: Hashable,
    items: Items,
    variables: Variables,
    assigned: Sequence[str],
    body: Callable[[Any, Variables], Flow],
) -> Flow:
    """A `for` loop, without its `else`."""
    if items.unrolled or same(items.length, 0):
        flow = leave(ExitKind.NEXT, variables)
        for index in range(items.length):
            context.spend(1)
            with context.within((key, index)):
                iteration = functools.partial(
                    lambda i, known: body(items.get(context, i), known), index
                )
                flow = redirect(
                    context,
                    resume(context, flow, ExitKind.NEXT, iteration),
                    ExitKind.CONTINUE,
                    ExitKind.NEXT,
                )
        return redirect(context, flow, ExitKind.BREAK, ExitKind.BROKEN)

    def run(known: Variables, iterations: Value) -> Flow:
        return body(items.get(context, in_range(Scalar(INT, (iterations,)), items.length)), known)

    length = convert(context, items.length, i64).value
    iterations = bounds_of(items.length)
    return loop(
        context, key, variables, assigned, lambda _, n: n < length, run, iterations=iterations
    )


def reduce_items(
    context: Context,
    sequence: Any,
    start: Any,
    step: Callable[[Any, Any], Any],
    until: Callable[[Any], Flag] = lambda _: False,
) -> Any:
    """`functools.reduce`, which stops early once `until` holds for the result."""

    def use(item: Any, variables: Variables) -> Flow:
        after = variables | {RESULT: step(variables[RESULT], item)}
        done = until(after[RESULT])
        flow = {ExitKind.BREAK: (done, after), ExitKind.NEXT: (context.negate(done), after)}
        return {kind: Exit(*exit_) for kind, exit_ in flow.items() if exit_[0] is not False}

    if isinstance(sequence, Generator):
        items, body = sequence.items, lambda item, known: sequence.visit(item, known, use)
    else:
        items, body = items_of(context, sequence), use
    flow = iterate(context, "reduce", items, {RESULT: start}, [RESULT], body)
    return variables_after(redirect(context, flow, ExitKind.BROKEN, ExitKind.NEXT))[RESULT]


def in_range(index: Numeric, length: Numeric) -> Numeric:
    """An index that is known to be in range, with bounds that say so."""
    if not isinstance(index, Scalar):
        return index
    return replace(index, bounds=(0, max(bounds_of(length)[1] - 1, 0)))


def select(context: Context, array: Array, parts: Sequence[Any]) -> Any:
    """Index by None for a new axis, an index in range, or a start, a step and a count."""
    count = sum(part is not None for part in parts)
    parts = (*parts, *((0, 1, size) for size in array.shape[count:]))
    shape = [1 if part is None else part[2] for part in parts if not is_numeric(part)]
    if not shape:
        return array.get(context, parts)

    def locate(context: Context, parts: Any, indices: Indices) -> Indices:
        remaining = iter(indices)
        pairs = [(part, None if is_numeric(part) else next(remaining)) for part in parts]
        return [
            part if index is None else progress(context, part[0], part[1], index)
            for part, index in pairs
            if part is not None
        ]

    return view(array, shape, parts, locate, _selected_layout(context, array, parts))


def _selected_layout(context: Context, array: Array, parts: Sequence[Any]) -> Layout | None:
    cuts = [part for part in parts if part is not None]
    # For no gaps, only the outermost axis that remains may be cut, and none strided or reversed.
    nested = ((cuts[axis], array.shape[axis]) for axis in array.layout.order)
    inner = itertools.dropwhile(lambda cut: is_numeric(cut[0]), nested)
    is_dense = array.layout.strides is None and all(
        isinstance(part, tuple) and same(part[1], 1) and (n == 0 or same(part[2], size))
        for n, (part, size) in enumerate(inner)
    )
    if is_dense and array.layout.is_row_major(array.shape):
        return None
    old_axes = iter(enumerate(strides_of(context, array.shape, array.layout)))
    depths: list[int] = []
    strides: list[Numeric] = []
    for part in parts:
        axis, stride = (None, 0) if part is None else next(old_axes)
        if not is_numeric(part):
            depths.append(-1 if axis is None else array.layout.order.index(axis))
            strides.append(0 if part is None else times(context, stride, part[1]))
    known = [-abs(stride) for stride in strides if isinstance(stride, int) and stride]
    if len(known) == len(strides) and not is_dense:  # a step may reorder axes that overlap
        depths = known
    order = tuple(sorted(range(len(depths)), key=depths.__getitem__))
    return Layout(order, None if is_dense else tuple(strides))
