"""Arrays inside a kernel: parameters, constant tables, new arrays, and expressions of them.

An expression such as `a * b` is not stored. It is a rule for computing any one of its elements,
which runs inside the loop of whatever consumes it. `hazards` finds the exceptions.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from gpu_vectorize._ir import ArrayType, Type, Value, boolean, f32, f64, i64, type_named, u8
from gpu_vectorize._passes.ranges import MAX_LENGTH
from gpu_vectorize._python.arrays.strides import (
    Layout,
    common_order,
    dense_layout,
    equal,
    strides_of,
)
from gpu_vectorize._python.control.branches import choose
from gpu_vectorize._python.control.buffers import Buffer, make_room, output_buffer, scratch_buffer
from gpu_vectorize._python.control.context import Context, Flag, Unreachable
from gpu_vectorize._python.control.guards import same
from gpu_vectorize._python.control.hazards import Temporary
from gpu_vectorize._python.control.values import Composite, definite, flag_of, noun, unboxed, unify
from gpu_vectorize._python.kinds import Strided
from gpu_vectorize._python.ufuncs import (
    Numeric,
    Scalar,
    Unsupported,
    Weak,
    apply,
    convert,
    is_numeric,
    kind_of,
    operate,
    promote,
    storage,
)

Indices: TypeAlias = Sequence[Numeric]

INT = Weak(int)
MAX_TABLE = 1 << 16
_NO_BROADCAST = "could not broadcast an array into another"


@dataclass(frozen=True, eq=False)
class Array(Composite):
    """`read(context, held, indices)` gives an element, and `write` takes its new value too.

    Whatever run-time values they need are in `held`. Indices are Python ints in range. Reading an
    element takes `weight` operations on the buffers in `sources`. An expression, or a view of one,
    `is_new` until the program gets hold of it, and from then on belongs to a `temporary`.
    """

    noun = "an array"

    type: Type
    shape: tuple[Numeric, ...]
    held: Any
    read: Callable[[Context, Any, Indices], Numeric]
    write: Callable[[Context, Any, Indices, Numeric], None] | None = None
    sources: frozenset[Buffer] = frozenset()
    buffer: Buffer | None = None  # set if this is the whole of one
    weight: int = 0
    can_fail: bool = False  # whether computing an element can make the call raise
    known_layout: Layout | None = None  # NumPy's, if that is not simply row-major
    can_change: bool = False  # whether the kernel made it, so that a view differs from a copy
    is_flat: bool = False  # whether this is `flat`, whose slices are copies
    is_new: bool = False
    temporary: Temporary | None = None
    unrounded: Array | None = None  # this expression before it is converted to `type`

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def layout(self) -> Layout:
        return self.known_layout or Layout.row_major(self.ndim)

    def as_number(self, context: Context) -> Any:
        return self if self.ndim else self.get(context, [])

    def get(self, context: Context, indices: Indices) -> Numeric:
        return self.read(context, self.held, indices)

    def set(self, context: Context, indices: Indices, x: Numeric) -> None:
        if self.write is None:
            raise Unsupported("this array cannot be assigned into", "Make a `.copy()` first.")
        self.write(context, self.held, indices, x)

    @classmethod
    def one_of(cls, context: Context, options: list[tuple[Flag, Any]]) -> Array:
        flags, arrays = zip(*options, strict=True)
        if len({array.ndim for array in arrays}) > 1:
            raise Unsupported("these arrays have different numbers of dimensions")
        type_ = storage(promote(array.type for array in arrays))

        def chosen(rows: Iterable[Sequence[Numeric]]) -> tuple[Numeric, ...]:
            return tuple(
                column[0]
                if all(same(x, column[0]) for x in column)
                else unify(context, list(zip(flags, column, strict=True)), INT)[0]
                for column in zip(*rows, strict=True)
            )

        layout = arrays[0].layout
        if not all(array.layout.strides is None and same(array.layout, layout) for array in arrays):
            strides = chosen(strides_of(context, array.shape, array.layout) for array in arrays)
            layout = layout._replace(strides=strides)
            context.has_chosen_order |= any(x.layout.order != layout.order for x in arrays)

        def on_chosen(context: Context, held: Any, act: Callable[[Array], Any]) -> Any:
            (flag, array), *rest = held
            return choose(
                context,
                flag if rest else True,
                lambda: act(array),
                lambda: on_chosen(context, rest, act),
            )

        array = derived(
            arrays,
            type_,
            chosen(array.shape for array in arrays),
            tuple(options),
            lambda c, held, at: on_chosen(c, held, lambda a: convert(c, a.get(c, at), type_)),
            lambda c, held, at, x: on_chosen(c, held, lambda a: a.set(c, at, x)),
        )
        return replace(array, known_layout=layout)


def derived(
    operands: Sequence[Array],
    type_: Type,
    shape: Sequence[Numeric],
    held: Any,
    read: Any,
    write: Any = None,
) -> Array:
    """An expression of some arrays, or with `write` a view of them."""
    return Array(
        type_,
        tuple(shape),
        held,
        read,
        write,
        frozenset().union(*(array.sources for array in operands)),
        weight=sum(array.weight for array in operands) + (write is None),
        can_fail=any(array.can_fail for array in operands),
        can_change=write is None or any(array.can_change for array in operands),
        is_new=write is None,
    )


def lazy_copy(array: Array) -> Array:
    """A new array with these elements. It gets memory only if it turns out to need some."""
    copy = derived([array], array.type, array.shape, array, lambda c, held, at: held.get(c, at))
    return replace(copy, known_layout=Layout(array.layout.order))


def index_values(context: Context, indices: Indices) -> list[Value]:
    return [convert(context, index, i64).value for index in indices]


def as_operand(context: Context, x: Any) -> Any:
    """A number or an array as the user's code hands it to a cast, a function or an array."""
    return context.rules.operand(context, x) if is_numeric(x) else as_array(context, x)


def as_assigned(context: Context, x: Any, type_: Type) -> Any:
    """A number, an array or a sequence as it is assigned into an array of this type."""
    if is_numeric(x):
        return context.rules.element(context, type_, as_operand(context, x))
    return as_array(context, x, type_)


def _read_only(*_: Any) -> None:
    reason = "a kernel cannot change an argument or a global array"
    raise Unsupported(reason, "Fill a new array instead, such as `out = x.copy()`.")


def _in_memory(parameter: Value, shape: Sequence[Numeric], buffer: Buffer | None) -> Array:
    def read(context: Context, _: Any, indices: Indices) -> Numeric:
        return Scalar.of(context.load(parameter, index_values(context, indices)))

    def write(context: Context, _: Any, indices: Indices, x: Numeric) -> None:
        value = convert(context, x, parameter.type).value
        context.store(parameter, index_values(context, indices), value)
        context.hazards.write(buffer)

    sources = frozenset([buffer] if buffer else [])
    array = Array(parameter.type, tuple(shape), (), read, write if buffer else _read_only, sources)
    return replace(array, buffer=buffer, can_change=bool(buffer))


def from_parameter(context: Context, parameter: Value, declared: ArrayType) -> Any:
    dims = (context.dim(parameter, axis) for axis in range(declared.ndim))
    array = _in_memory(parameter, [Scalar(INT, (dim,), (0, MAX_LENGTH)) for dim in dims], None)
    return array if array.ndim else array.get(context, [])


def allocate(context: Context, type_: Type, shape: Sequence[Numeric]) -> Array:
    sizes = index_values(context, shape)
    buffer = scratch_buffer(context, type_, sizes)
    make_room(context, buffer, sizes)
    array = _in_memory(buffer.parameter, shape, buffer)
    return array if buffer.sizes == tuple([size] for size in sizes) else replace(array, buffer=None)


def growing_like(context: Context, type_: Type, ndim: int) -> Array:
    """An empty array, which `resized` can give any shape."""
    buffer = scratch_buffer(context, type_, [None] * ndim)
    return replace(_in_memory(buffer.parameter, [0] * ndim, buffer), buffer=None)


def resized(context: Context, array: Array, shape: Sequence[Numeric]) -> Array:
    (buffer,) = array.sources
    make_room(context, buffer, index_values(context, shape))
    return replace(array, shape=tuple(shape))


def as_output(context: Context, array: Array, declared: Sequence[Numeric | None]) -> Array:
    """A copy that is the whole of a buffer. `declared` has the sizes that the signature knows."""
    named = [None if size is None else convert(context, size, i64).value for size in declared]
    buffer = output_buffer(context, array.type, index_values(context, array.shape), named)
    output = _in_memory(buffer.parameter, array.shape, buffer)
    assign(context, output, array)
    return output


def size_of(context: Context, a: Any) -> Numeric:
    a = as_array(context, a)
    return product(context, a.shape if isinstance(a, Array) else ())


def product(context: Context, sizes: Sequence[Numeric]) -> Numeric:
    return functools.reduce(functools.partial(operate, context, "multiply"), sizes or [1])


def from_table(table: np.ndarray[Any, Any]) -> Array:
    """A NumPy array that is compiled into the kernel."""
    type_ = type_named(table.dtype.name)
    if type_ is None:
        raise Unsupported(f"kernels have no arrays of {table.dtype}")
    if table.size > MAX_TABLE:
        reason = f"a global array may have {MAX_TABLE:,} elements, and this has {table.size:,}"
        raise Unsupported(reason, "Pass it as an argument, and name that in `excluded`.")
    kind = Strided.of(ArrayType(type_, table.ndim, shared=True), table.shape, table.strides)
    strides = tuple(stride // table.itemsize for stride in table.strides)
    is_dense = set(kind.factors) == {1} and not kind.overlap
    layout, table = Layout(kind.order, None if is_dense else strides), table.copy()
    stored = u8 if type_ == boolean else f32 if type_.is_narrow_float else type_.part
    parts = [table.real, table.imag] if type_.kind == "complex" else [table]
    columns = [part.ravel().tolist() or [0] for part in parts]

    def read(context: Context, _: Any, indices: Indices) -> Numeric:
        position: Numeric = indices[0]
        for size, index in zip(table.shape[1:], indices[1:], strict=True):
            position = operate(context, "add", operate(context, "multiply", position, size), index)
        if not isinstance(position, Scalar) and position < table.size:
            return table.flat[position]
        (at,) = index_values(context, [position])
        return Scalar(type_, tuple(context.lookup(c, at, stored).cast(type_.part) for c in columns))

    return Array(type_, table.shape, (), read, _read_only, known_layout=layout)


def view(
    array: Array,
    shape: Sequence[Numeric],
    held: Any,
    locate: Callable[..., Indices],
    layout: Layout | None = None,
) -> Array:
    """Part of an array. `locate(context, held, indices)` gives the indices in the whole."""
    return replace(
        array,
        shape=tuple(shape),
        held=(array, held),
        read=lambda c, both, at: both[0].get(c, locate(c, both[1], at)),
        write=lambda c, both, at, x: both[0].set(c, locate(c, both[1], at), x),
        buffer=None,
        known_layout=layout,
        is_flat=False,
        unrounded=None,
    )


def sweep(
    context: Context,
    shape: Sequence[Numeric],
    state: Sequence[Scalar],
    step: Callable[..., Sequence[Numeric] | None],
    outer: Indices = (),
) -> list[Scalar]:
    """Run `state = step(indices, *state)` on each index of a shape, in C order."""

    def unpack(values: Sequence[Value]) -> list[Scalar]:
        parts = iter(values)
        return [Scalar(x.kind, tuple(next(parts) for _ in x.parts)) for x in state]

    def body(counter: Value, *values: Value) -> list[Value]:
        counter.name = context.counter_name
        indices = [*outer, Scalar(INT, (counter,), (0, MAX_LENGTH))]
        if len(shape) > 1:
            after: Sequence[Numeric] = sweep(context, shape[1:], unpack(values), step, indices)
        else:
            try:
                after = step(indices, *unpack(values)) or ()
            except Unreachable:
                after = unpack(values)
        converted = (convert(context, new, old.kind) for new, old in zip(after, state, strict=True))
        return [counter + 1, *(part for x in converted for part in x.parts)]

    (length,) = index_values(context, shape[:1])
    start = [context.const(0, i64), *(part for x in state for part in x.parts)]
    return unpack(context.while_(start, lambda counter, *_: counter < length, body)[1:])


def assign(context: Context, target: Array, x: Any, *, in_step: bool = False) -> None:
    """`target[...] = x`. With `in_step`, `x` reads the target only at the index being written."""
    x = unboxed(context, x)
    while isinstance(x, Array) and x.ndim > target.ndim:  # NumPy drops leading axes of one element
        context.require(equal(context, x.shape[0], 1), ValueError, _NO_BROADCAST)
        x = unboxed(context, view(x, x.shape[1:], (), lambda c, _, at: [0, *at]))
    if isinstance(x, Array):
        require_broadcast(context, x, target.shape, _NO_BROADCAST)
        if x.sources & target.sources and not in_step:
            x = stored_copy(context, x)
    elif not is_numeric(x):
        raise Unsupported(f"an array cannot hold {noun(x)}")
    shape = target.shape
    if shape:
        sweep(
            context,
            shape,
            [],
            lambda at: target.set(context, at, element_at(context, x, shape, at)),
        )
    else:
        target.set(context, [], x)


def require_broadcast(context: Context, x: Array, shape: Sequence[Numeric], message: str) -> None:
    """Make the call raise unless an array can be broadcast to a shape."""
    if x.ndim > len(shape):
        raise Unsupported(f"an array of {x.ndim} dimensions does not fit into {len(shape)}")
    for size, wanted in zip(reversed(x.shape), reversed(shape), strict=False):
        fitting = context.either(equal(context, size, wanted), equal(context, size, 1))
        context.require(fitting, ValueError, message)


def stored_copy(context: Context, array: Array, type_: Type | None = None) -> Array:
    copy = allocate(context, type_ or array.type, array.shape)
    assign(context, copy, array)
    layout = dense_layout(context, array.shape, array.layout.order, [(array.shape, array.layout)])
    return replace(copy, known_layout=layout)


def checked(context: Context, array: Array) -> Array:
    """An array of which only a part may be read. The call raises now if any element fails."""
    if not (array.can_fail and array.ndim):
        return array

    def compute(indices: Indices) -> None:
        array.get(context, indices)

    sweep(context, array.shape, [], compute)
    return replace(array, can_fail=False)


def _broadcast_size(context: Context, a: Numeric, b: Numeric) -> Numeric:
    if same(a, b) or same(b, 1):
        return a
    if same(a, 1):
        return b
    single = equal(context, a, 1)
    fitting = context.either(equal(context, a, b), single, equal(context, b, 1))
    context.require(fitting, ValueError, "operands could not be broadcast together")
    return choose(context, single, lambda: b, lambda: a)


def _giving(x: Any) -> Callable[[], Any]:
    return lambda: x


def element_at(context: Context, x: Any, shape: Sequence[Numeric], indices: Indices) -> Any:
    """The element of `x` that these indices reach once it is broadcast to `shape`."""
    if not isinstance(x, Array):
        return x
    own = []
    for size, whole, index in zip(x.shape, shape[-x.ndim :], indices[-x.ndim :], strict=True):
        if not same(size, whole):
            index = choose(context, equal(context, size, 1), lambda: 0, _giving(index))
        own.append(index)
    return x.get(context, own)


def elementwise(context: Context, function: Callable[..., Any], *operands: Any) -> Any:
    """`function(context, *operands)`, on each element if there are arrays among the operands.

    An array inside a tuple is passed whole.
    """
    operands = tuple(unboxed(context, x) for x in operands)
    arrays = [x for x in operands if isinstance(x, Array)]
    if not arrays:
        return function(context, *operands)
    ndim = max(array.ndim for array in arrays)
    padded = ((1,) * (ndim - array.ndim) + array.shape for array in arrays)
    broadcast = functools.partial(_broadcast_size, context)
    shape = tuple(functools.reduce(broadcast, sizes) for sizes in zip(*padded, strict=True))
    layouts = [(array.shape, array.layout) for array in arrays]
    layout = dense_layout(context, shape, common_order(layouts, ndim), layouts)
    draws = context.draws
    with context.probe() as block:
        zeros = (convert(context, 0, x.type) if isinstance(x, Array) else x for x in operands)
        sample = function(context, *zeros)
    whole = [y for x in operands if isinstance(x, tuple) for y in x if isinstance(y, Array)]
    can_fail = any(op.opcode == "check" for op in block.walk())
    is_random = context.draws > draws

    def part(sample: Numeric, pick: Callable[[Any], Numeric]) -> Array:
        def read(context: Context, held: Any, indices: Indices) -> Numeric:
            elements = (element_at(context, x, held[0], indices) for x in held[1])
            return convert(context, pick(function(context, *elements)), storage(kind_of(sample)))

        made = derived(arrays + whole, storage(kind_of(sample)), shape, (shape, operands), read)
        made = replace(made, can_fail=made.can_fail or can_fail, known_layout=layout)
        return stored_copy(context, made) if is_random else made  # or each read would draw again

    if isinstance(sample, tuple):
        return tuple(part(x, operator.itemgetter(n)) for n, x in enumerate(sample))
    return part(sample, lambda made: made)


def ufunc(context: Context, name: str, *operands: Any) -> Any:
    return elementwise(context, lambda c, *numbers: apply(c, name, *numbers), *operands)


def pick(context: Context, items: Sequence[Any], index: Numeric) -> Any:
    """An item of a sequence, by an index in range."""
    if not isinstance(index, Scalar) or len(items) == 1:
        return items[0 if isinstance(index, Scalar) else index]
    if all(is_numeric(x) and not isinstance(x, Scalar) for x in items):
        kinds = set(map(kind_of, items))
        table = np.array(items)
        if len(kinds) == 1 and table.dtype == storage(kind := kinds.pop()).dtype:
            bounds = (int(table.min()), int(table.max())) if kind == INT else None
            return Scalar(kind, from_table(table).get(context, [index]).parts, bounds)
    half = len(items) // 2
    return choose(
        context,
        flag_of(context, operate(context, "less", index, half)),
        lambda: pick(context, items[:half], index),
        lambda: pick(context, items[half:], operate(context, "subtract", index, half)),
    )


def as_array(context: Context, x: Any, dtype: Type | None = None) -> Any:
    """A number or an array as it is, and a sequence as an array.

    With a `dtype`, each number in a sequence is converted as if it were assigned into one.
    """
    if isinstance(x, Array) or is_numeric(x):
        return x
    element = context.rules.element
    if isinstance(x, Composite) and (elements := x.elements(context)):
        if dtype is None:
            return elementwise(context, lambda c, item: convert(c, item, elements.type), elements)
        return replace(
            elementwise(context, lambda c, _: convert(c, 0, dtype), elements),
            held=elements,
            read=lambda c, held, at: element(c, dtype, held.get(c, at)),
            can_fail=dtype.is_integer and dtype != elements.type,
        )
    if isinstance(x, tuple) and not x:
        return from_table(np.empty(0, (dtype or f64).dtype))
    if not isinstance(x, tuple):
        raise Unsupported(f"expected a number or an array, not {noun(x)}")
    rows = [
        element(context, dtype, item)
        if dtype and is_numeric(item)
        else as_array(context, item, dtype)
        for item in x
    ]
    arrays = [row for row in rows if isinstance(row, Array)]
    if len({row.ndim if isinstance(row, Array) else 0 for row in rows}) > 1:
        raise Unsupported("the rows of an array must have the same number of dimensions")
    type_ = storage(promote(row.type if arrays else storage(kind_of(row)) for row in rows))
    inner = arrays[0].shape if arrays else ()
    for row in arrays:
        for a, b in zip(row.shape, inner, strict=True):
            context.require(equal(context, a, b), ValueError, "the rows differ in length")

    def read(context: Context, held: Any, indices: Indices) -> Numeric:
        row = definite(context, pick(context, held, indices[0]))
        return convert(context, row.get(context, indices[1:]) if arrays else row, type_)

    return derived(arrays, type_, (len(rows), *inner), tuple(rows), read)
