"""Building tensor programs. As in the kernel IR, types never promote."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from gpu_vectorize._ir import (
    Builder,
    Combiner,
    Declared,
    Kernel,
    Number,
    PointerType,
    Type,
    Value,
    f32,
    i64,
)
from gpu_vectorize._passes.simplify import simplify
from gpu_vectorize._tensor.ir.nodes import (
    Address,
    Concat,
    Constant,
    Input,
    Iota,
    Map,
    Reduce,
    Scalar,
    Scan,
)
from gpu_vectorize._tensor.ir.sizes import Ints, Shape, Size, Symbolic, is_static, same, typical
from gpu_vectorize._tensor.ir.strides import (
    ShapeError,
    broadcast_shapes,
    dense_strides,
    extent,
    memory_order,
    row_major,
)
from gpu_vectorize._tensor.ir.tensor import Tensor, replaced

_MOST_KERNELS = 8192
_KERNELS: dict[tuple[Any, ...], Kernel] = {}


class Literal(NamedTuple):
    """An operand of `map` that becomes a constant of this type in the kernel."""

    number: Number
    type: Type


def placeholder(
    type_: Type, shape: Shape, strides: Shape | None = None, *, is_frozen: bool = False
) -> Tensor:
    return Input(
        type_, shape, row_major(shape) if strides is None else strides, (), is_frozen
    ).whole


def constant(array: NDArray[Any], type_: Type, *, is_frozen: bool = False) -> Tensor:
    """An input with these elements. It shares their memory where a kernel can read that."""
    if not array.flags.aligned or min(array.strides, default=0) < 0:
        array = array.copy()
    strides = tuple([stride // array.itemsize for stride in array.strides])
    memory = as_strided(
        array, (extent(array.shape, strides) * bool(array.size),), (array.itemsize,)
    )
    node = Constant(type_, memory.shape, (1,), (), is_frozen, memory)
    return Tensor(node, array.shape, strides)


def scalar(number: Number, type_: Type) -> Tensor:
    """A number that kernels take as data, such as a size. A new one needs no new code."""
    if isinstance(number, Symbolic):
        return cast(Scalar(i64, (), (), (), number).whole, type_)
    return Scalar(type_, (), (), (), type_.dtype.type(number)).whole


def iota(size: Size, type_: Type = i64) -> Tensor:
    return Iota(type_, (size,), (1,), ()).whole


def index_along(axis: int, shape: Shape, type_: Type = i64) -> Tensor:
    """Each element's own index along an axis."""
    strides = tuple(int(each == axis) for each in range(len(shape)))
    return Tensor(iota(shape[axis], type_).node, shape, strides)


def map(
    emit: Callable[..., Value], *operands: Any, strides: Shape | None = None, stored: Ints = ()
) -> Tensor:
    """Apply a function of kernel values, under broadcasting.

    Each `Tensor` and `Literal` reaches `emit` as a value, and any other operand as it is. `emit`
    is traced once for each set of types and other operands, so it must depend on nothing else.
    The result is laid out as its operands are, unless it is given `strides`. `stored` is as for
    `Map`, and counts only the tensors.
    """
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    fixed = [int(x) if isinstance(x, Symbolic) else x for x in operands]
    return apply(_traced(emit, fixed), tensors, strides, stored)


def apply(
    kernel: Kernel, tensors: Sequence[Tensor], strides: Shape | None = None, stored: Ints = ()
) -> Tensor:
    """`map`, for a kernel of one result."""
    shape = broadcast_shapes(*dict.fromkeys(x.shape for x in tensors))
    tensors = [x.expand(shape) for x in tensors]
    if strides is None:
        strides = strides_like(shape, tensors)
    return Map(kernel.results[0].type, shape, strides, tuple(tensors), kernel, stored).whole


def strides_like(shape: Shape, tensors: Sequence[Tensor]) -> Shape:
    """Dense strides for `shape`, in the memory order of tensors with as many axes."""
    return dense_strides(shape, memory_order(shape, *(x.strides for x in tensors)))


def declared(x: Tensor) -> Declared:
    """The kind of parameter by which a map's kernel takes a tensor."""
    return PointerType(x.type) if isinstance(x.node, Address) else x.type


def _traced(emit: Callable[..., Value], operands: Sequence[Any]) -> Kernel:
    # Each evaluation of a `lambda` makes a new function. As text, 0.0 and -0.0 differ.
    is_plain = isinstance(emit, FunctionType) and not (emit.__closure__ or emit.__defaults__)
    kinds = (declared(x) if isinstance(x, Tensor) else repr(x) for x in operands)
    key = (emit.__code__ if is_plain else emit, *kinds)
    if (kernel := _KERNELS.get(key)) is None:
        builder = Builder(getattr(emit, "__name__", repr(emit)).strip("_<>"))

        def value(x: Any) -> Any:
            if isinstance(x, Tensor):
                return builder.parameter(declared(x))
            return builder.const(*x) if isinstance(x, Literal) else x

        if len(_KERNELS) >= _MOST_KERNELS:
            _KERNELS.clear()
        kernel = _KERNELS[key] = simplify(builder.finish([emit(*[value(x) for x in operands])]))
    return kernel


def _identity(x: Value) -> Value:
    return x


def full(shape: Shape, number: Number, type_: Type) -> Tensor:
    value = map(_identity, Literal(number, type_)) if is_static(number) else scalar(number, type_)  # type: ignore[arg-type]
    return value.expand(shape)


def cast(x: Tensor, type_: Type) -> Tensor:
    if isinstance(x.node, Map) and x.node.unrounded and type_ == f32:
        return Tensor(x.node.operands[0].node, x.shape, x.strides, x.offset)
    return x if x.type == type_ else map(Value.cast, x, type_)


def allow_excess_precision(x: Tensor) -> None:
    """If `x` is a float32 rounded to a narrow float, let a cast back give the float32 itself.

    This is part of making `x`, which no graph may hold yet.
    """
    node = x.node
    if isinstance(node, Map) and node.type.is_narrow_float and len(node.operands) == 1:
        (wide,) = node.operands
        is_cast = [op.opcode for op in node.kernel.ops] == ["cast"] and wide.type == f32
        if is_cast and wide.is_whole and Tensor(wide.node, node.shape, node.strides).is_whole:
            node.unrounded = True


def widened(x: Tensor) -> Tensor:
    """In a type that kernels compute in: float32 for the narrow floats."""
    return cast(x, f32) if x.type.is_narrow_float else x


def multiply(a: Tensor, b: Tensor) -> Tensor:
    return map(lambda a, b: a * b, a, b)


def copy(x: Tensor, strides: Shape | None = None) -> Tensor:
    """The same elements as a node of their own."""
    return map(_identity, x, strides=strides)


def distinct(x: Tensor, axes: Iterable[int] | None = None) -> Tensor:
    """With one element along each of these axes, or of all, along which `x` is broadcast."""
    for axis in range(x.ndim) if axes is None else axes:
        x = x.slice(axis, 0, 1) if same(x.strides[axis], 0) else x
    return x


def reshape(x: Tensor, shape: Shape) -> Tensor:
    """The elements in row-major order, in another shape."""
    result = x.view(shape) or copy(x, row_major(x.shape)).view(shape)
    assert result is not None
    return result


def concat(parts: Sequence[Tensor], axis: int, strides: Shape | None = None) -> Tensor:
    first = parts[0]
    if any(
        (x.type, replaced(x.shape, axis)) != (first.type, replaced(first.shape, axis))
        for x in parts
    ):
        raise ShapeError(f"the shapes {[x.shape for x in parts]} do not join along axis {axis}")
    parts = [x for x in parts if x.shape[axis]] or [first]
    if len(parts) == 1 and strides is None:
        return parts[0]
    shape = replaced(first.shape, axis, sum(x.shape[axis] for x in parts))
    if strides is None:
        strides = strides_like(shape, sorted(parts, key=lambda x: -typical(x.size)))
    return Concat(first.type, shape, strides, tuple(parts), axis).whole


def pad(x: Tensor, axis: int, before: Size, after: Size, filler: Number | Tensor = 0) -> Tensor:
    """Lengthen an axis at both ends. A negative width cuts it."""
    if before < 0 or after < 0:
        x = x.slice(axis, max(-before, 0), max(x.shape[axis] + min(after, 0), 0))
    if before <= 0 and after <= 0:
        return x
    value = filler if isinstance(filler, Tensor) else full((), filler, x.type)
    first, last = (value.expand(replaced(x.shape, axis, max(n, 0))) for n in (before, after))
    return concat([first, x, last], axis)


def reduce(combiner: Combiner, parts: Sequence[Tensor], axes: Collection[int]) -> list[Tensor]:
    """Reduce the parts of a state along `axes`, which keep a size of 1."""
    shape = broadcast_shapes(*(x.shape for x in parts))
    parts, axes = [x.expand(shape) for x in parts], tuple(sorted(axes))
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    if not math.prod(shape):
        return [full(kept, *pair) for pair in zip(combiner.identity, combiner.types, strict=True)]
    if all(shape[axis] == 1 for axis in axes):
        return parts
    strides = dense_strides(kept, memory_order(shape, *(x.strides for x in parts)))
    make = functools.partial(Reduce, shape=kept, strides=strides, operands=tuple(parts))
    return [make(x.type, combiner=combiner, axes=axes, part=n).whole for n, x in enumerate(parts)]


def scan(combiner: Combiner, parts: Sequence[Tensor], axis: int) -> list[Tensor]:
    """The running states along an axis."""
    shape = broadcast_shapes(*(x.shape for x in parts))
    parts = [x.expand(shape) for x in parts]
    if not shape or shape[axis] == 1:
        return parts
    strides = strides_like(shape, parts)
    return [
        Scan(x.type, shape, strides, tuple(parts), combiner, (axis,), n).whole
        for n, x in enumerate(parts)
    ]


def in_memory(x: Tensor) -> Tensor:
    """The same elements, as a view of a node that can be stored."""
    return copy(x) if isinstance(x.node, Iota | Scalar) else x


def along_last_axis(x: Tensor) -> Tensor:
    """The same elements in memory, with the last axis contiguous."""
    x = in_memory(x)
    return x if x.strides[-1] == 1 or x.shape[-1] == 1 else copy(x, row_major(x.shape))
