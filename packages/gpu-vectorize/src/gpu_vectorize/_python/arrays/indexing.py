"""Subscripts, to read and to assign: NumPy's basic and advanced indexing, and Python's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpu_vectorize._ir import boolean, i64
from gpu_vectorize._python.arrays.array import (
    INT,
    Array,
    Indices,
    allocate,
    as_array,
    as_assigned,
    assign,
    checked,
    element_at,
    elementwise,
    index_values,
    lazy_copy,
    size_of,
    stored_copy,
    sweep,
    view,
)
from gpu_vectorize._python.arrays.lists import List, is_list, new_list
from gpu_vectorize._python.arrays.sequences import (
    Items,
    Slice,
    add,
    count_of,
    extreme,
    in_range,
    integer,
    items_of,
    less,
    progress,
    select,
)
from gpu_vectorize._python.arrays.strides import Layout, equal
from gpu_vectorize._python.arrays.zero_dimensional import as_vector, require_memory, sites_of
from gpu_vectorize._python.control.branches import choose
from gpu_vectorize._python.control.context import Context
from gpu_vectorize._python.control.values import ListDisplay, flag_of, keep_in_memory, noun
from gpu_vectorize._python.ufuncs import (
    Numeric,
    Scalar,
    Unsupported,
    convert,
    is_numeric,
    kind_of,
    storage,
)

WHOLE = Slice(None, None, None)


def checked_index(context: Context, index: Any, length: Numeric) -> Numeric:
    """An index from the start. The call raises unless it is in range."""
    given = integer(context, index, "an index")
    index = choose(
        context, less(context, given, 0), lambda: add(context, given, length), lambda: given
    )
    valid = context.both(context.negate(less(context, index, 0)), less(context, index, length))
    context.require(valid, IndexError, "index out of range")
    return in_range(index, length)


def _slice_range(
    context: Context, part: Slice, length: Numeric
) -> tuple[Numeric, Numeric, Numeric]:
    """The start, the step and the count of `slice.indices`."""
    step = 1 if part.step is None else integer(context, part.step, "the step of a slice")
    context.require(flag_of(context, step), ValueError, "slice step cannot be zero")
    is_forward = less(context, 0, step)
    first, last = choose(
        context, is_forward, lambda: (0, length), lambda: (-1, add(context, length, -1))
    )

    def clamped(end: Any, default: Numeric) -> Numeric:
        if end is None:
            return default
        at = integer(context, end, "the end of a slice")
        at = choose(context, less(context, at, 0), lambda: add(context, at, length), lambda: at)
        return extreme(context, min, extreme(context, max, at, first), last)

    ends = choose(context, is_forward, lambda: (first, last), lambda: (last, first))
    start, stop = clamped(part.start, ends[0]), clamped(part.stop, ends[1])
    whole = part.start is None and part.stop is None and step in (1, -1)
    count = length if whole else count_of(context, start, stop, step)
    if isinstance(count, Scalar) and not whole:
        context.ceilings[count.value] = index_values(context, [length])
    return start, step, count


def _keys(context: Context, key: Any) -> list[Any]:
    """The parts of a subscript, with arrays for the sequences among them."""
    keys = list(key) if isinstance(key, tuple) and not is_list(key) else [key]
    if any(is_numeric(each) and storage(kind_of(each)) == boolean for each in keys):
        raise Unsupported("to NumPy, a boolean index is a mask", "Use `int(flag)`.")
    # An empty list is an array of floats, except as an index.
    return [
        as_array(context, each, i64 if each == () else None)
        if isinstance(each, tuple | List)
        else each
        for each in keys
    ]


def _expanded(array: Array, keys: list[Any]) -> list[Any]:
    """The keys, with whole slices for the ellipsis or at the end."""
    if sum(each is ... for each in keys) > 1:
        raise Unsupported("an index can have only one ellipsis")
    spare = array.ndim - sum(map(_axes_taken, keys))
    if spare < 0:
        raise Unsupported(f"too many indices for an array of {array.ndim} dimensions")
    at = next((n for n, each in enumerate(keys) if each is ...), len(keys))
    return [*keys[:at], *[WHOLE] * spare, *keys[at + 1 :]]


def _axes_taken(key: Any) -> int:
    if isinstance(key, Array) and key.type == boolean:
        return key.ndim
    return key is not None and key is not ...


def _locate(context: Context, array: Array, keys: list[Any]) -> list[Any]:
    """The parts of a basic subscript, checked against an array's shape."""
    sizes = iter(array.shape)
    parts: list[Any] = []
    for key in _expanded(array, keys):
        if key is None:
            parts.append(None)
        elif isinstance(key, Slice):
            parts.append(_slice_range(context, key, next(sizes)))
        elif context.rules.trusts_indices:
            parts.append(in_range(integer(context, key, "an index"), next(sizes)))
        else:
            parts.append(checked_index(context, key, next(sizes)))
    return parts


def nonzero(context: Context, a: Any) -> tuple[Array, ...]:
    """For each axis, the indices of the elements that are true."""
    if is_numeric(array := as_array(context, a)):
        raise Unsupported("`nonzero` needs an array with an axis", "Use `np.atleast_1d`.")
    columns = [allocate(context, i64, [size_of(context, array)]) for _ in array.shape]

    def step(at: Indices, count: Scalar) -> list[Numeric]:
        for column, index in zip(columns, at, strict=True):
            column.set(context, [count], index)  # the next overwrites it, unless this one is true
        found = context.value(flag_of(context, array.get(context, at)))
        return [Scalar(INT, (count.value + found.cast(i64),))]

    (count,) = sweep(context, array.shape, [convert(context, 0, INT)], step)
    return tuple(subscript(context, column, Slice(None, count, None)) for column in columns)


def _advanced(context: Context, array: Array, keys: list[Any]) -> Array:
    """The elements that a subscript with index arrays or masks reaches, as a view.

    The index arrays are broadcast together. Their axes stand where the arrays stood if those are
    neighbours, and otherwise come first: for `i` and `j` of length 5, `a[:, i, j]` has the shape
    (n, 5), and `a[i, :, j]` has (5, m).
    """
    is_index = [n for n, each in enumerate(keys) if isinstance(each, Array) or is_numeric(each)]
    are_neighbours = is_index[-1] - is_index[0] == len(is_index) - 1
    basic: list[Any] = []
    picks: dict[int, Any] = {}  # the indices for some axes of the view that `basic` selects
    sizes = iter(array.shape)
    for key in _expanded(array, keys):
        own = [next(sizes) for _ in range(_axes_taken(key))]
        if isinstance(key, Array) and key.type == boolean:
            for size, wanted in zip(key.shape, own, strict=True):
                context.require(
                    equal(context, size, wanted), IndexError, "a mask has the wrong shape"
                )
            indices = nonzero(context, key)
        elif isinstance(key, Array) or is_numeric(key):
            indices = (_checked_indices(context, key, own[0], array),)
        else:
            basic.append(key)
            continue
        picks |= dict(enumerate(indices, len(basic)))
        basic += [WHOLE] * len(indices)
    base: Array = select(context, array, _locate(context, array, basic))
    arrays = [each for each in picks.values() if isinstance(each, Array)]
    broadcast = elementwise(context, lambda c, *_: 0, *arrays)
    shared = broadcast.shape
    others = [size for axis, size in enumerate(base.shape) if axis not in picks]
    start = min(picks) if are_neighbours else 0

    def locate(context: Context, held: Any, at: Indices) -> Indices:
        shared, picked = held
        inner, rest = at[start : start + len(shared)], [*at[:start], *at[start + len(shared) :]]
        chosen = {
            n: element_at(context, x, shared, inner) for n, x in zip(picks, picked, strict=True)
        }
        return [
            convert(context, chosen[axis], INT) if axis in chosen else rest.pop(0)
            for axis in range(base.ndim)
        ]

    shape = [*others[:start], *shared, *others[start:]]
    # NumPy gathers with the index arrays' axes outermost, and the others in their old order.
    places = [*range(start), *range(start + len(shared), len(shape))]
    kept = [axis for axis in range(base.ndim) if axis not in picks]
    inner = [places[kept.index(axis)] for axis in base.layout.order if axis in kept]
    outer = broadcast.layout.order if not kept else range(len(shared))
    layout = Layout((*(start + axis for axis in outer), *inner))
    reached: Array = view(base, shape, (shared, tuple(picks.values())), locate, layout)
    return replace(reached, sources=reached.sources.union(*(each.sources for each in arrays)))


def _checked_indices(context: Context, key: Any, length: Numeric, array: Array) -> Any:
    indices = elementwise(context, checked_index, key, length)
    if not isinstance(indices, Array):
        return indices
    # Assigning through indices that lie in the array itself would change them on the way.
    return stored_copy(context, indices) if key.sources & array.sources else indices


def subscript(context: Context, x: Any, key: Any) -> Any:
    """`x[key]`."""
    if is_numeric(x) and _adds_axes_only(keys := _keys(context, key)):
        if None in keys:
            return subscript(context, as_vector(context, x), tuple(keys[keys.index(None) + 1 :]))
        return replace(x, array_sites=frozenset()) if sites_of(x) and not keys else x
    if isinstance(x, Array):
        x, keys = checked(context, x), _keys(context, key)
        if not any(isinstance(each, Array) for each in keys):
            parts = _locate(context, x, keys)
            if x.can_change and any(each is ... for each in keys) and all(map(is_numeric, parts)):
                return view(x, [], tuple(parts), lambda c, held, at: held)
            chosen = select(context, x, parts)
            is_copy = x.is_flat or any(map(sites_of, keys))
            return lazy_copy(chosen) if is_copy and isinstance(chosen, Array) else chosen
        reached = _advanced(context, x, keys)
        return replace(lazy_copy(reached), can_fail=any(_is_index_array(each) for each in keys))
    items = items_of(context, x)
    if not isinstance(key, Slice):
        return items.get(context, checked_index(context, key, items.length))
    start, step, count = _slice_range(context, key, items.length)
    if isinstance(x, tuple) and not any(isinstance(end, Scalar) for end in (start, step, count)):
        part: Any = tuple(x[start + step * n] for n in range(count))
    else:
        part = Items(count, (items, start, step), _item_of_slice)
    return new_list(context, part) if is_list(x) else part


def _adds_axes_only(keys: list[Any]) -> bool:
    return all(key is None or key is ... for key in keys)


def _is_index_array(key: Any) -> bool:
    return isinstance(key, Array) and key.type != boolean


def _item_of_slice(context: Context, held: Sequence[Any], index: Numeric) -> Any:
    items, start, step = held
    return items.get(context, in_range(progress(context, start, step, index), items.length))


def store(context: Context, x: Any, key: Any, value: Any) -> None:
    """`x[key] = value`."""
    keep_in_memory(context, [x])
    require_memory(context, x)
    if isinstance(x, List):
        _store_in_list(context, x.elements(context), key, value)
        return
    if not isinstance(x, Array):
        what = "a global list" if isinstance(x, ListDisplay) else noun(x)
        remedy = "Make a list or an array inside the function."
        raise Unsupported(f"a kernel cannot assign to an item of {what}", remedy)
    keys = _keys(context, key)
    if any(isinstance(each, Array) for each in keys):
        assign(context, _advanced(context, x, keys), as_assigned(context, value, x.type))
        return
    parts = _locate(context, x, keys)
    if not all(map(is_numeric, parts)):
        target, source = select(context, x, parts), as_assigned(context, value, x.type)
        if isinstance(value, tuple) and len(value) > 1 and source.ndim == target.ndim > 1:
            # NumPy assigns such rows one by one, so each sees the writes of those before it.
            fitting = equal(context, target.shape[0], len(value))
            context.require(fitting, ValueError, "could not broadcast an array into another")
            for index, row in enumerate(value):
                store(context, target, index, row)
        else:
            assign(context, target, source)
    elif is_numeric(value):
        x.set(context, parts, as_assigned(context, value, x.type))
    else:
        raise Unsupported(f"an element of an array cannot hold {noun(value)}")


def _store_in_list(context: Context, elements: Array, key: Any, value: Any) -> None:
    if isinstance(key, Slice):
        target, source = subscript(context, elements, key), as_array(context, value)
        if is_numeric(source):
            raise Unsupported("only a sequence can be assigned to a slice of a list")
        fitting = equal(context, target.shape[0], source.shape[0])
        context.require(fitting, ValueError, "a kernel cannot resize a list through a slice")
        assign(context, target, source)
    elif is_numeric(value):
        elements.set(context, [checked_index(context, key, elements.shape[0])], value)
    else:
        reason = f"a list that changes holds numbers, and not {noun(value)}"
        raise Unsupported(reason, "Fill an array from `np.empty` instead.")
