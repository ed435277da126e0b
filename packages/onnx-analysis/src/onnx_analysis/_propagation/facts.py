"""What is known about a value without running the model."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from onnx_analysis._files.tensors import packed_bytes, read_small
from onnx_analysis._sizes import Dim as Dim
from onnx_analysis._sizes import Size, dim

Array: TypeAlias = "np.ndarray[Any, Any]"
Shape: TypeAlias = tuple[Dim, ...]

# The most elements of a tensor or sequence whose contents are followed.
SMALL = 1024
# Floats in another file are weights, unless they are as few as the scales of a Resize.
_SMALL_EXTERNAL_FLOATS = 8

UNDEFINED = ir.DataType.UNDEFINED
_WRAPPERS = {"sequence": ir.SequenceType, "optional": ir.OptionalType}


class Origin(NamedTuple):
    """Where a fact comes from, in words for the report.

    `causes` are the input values and dimensions that the contents follow from, and `inputs` the
    model inputs that the value derives from in any way. `reason_unknown` is the first cause of a
    gap in the shape, or in contents that were computed from a shape.
    """

    causes: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    reason_unknown: str | None = None


_NOWHERE = Origin()


@dataclass(frozen=True, eq=False, slots=True)
class Fact:
    """A value's type, shape and contents, as far as they are known.

    `wrappers` are the sequence and optional types around the tensor, outermost first; `dtype` and
    `shape` then hold for every element, and `items` are the elements if their number is known.
    `data` is a tensor's whole contents. `partial` has them, flat, if some are names or not known.
    """

    dtype: ir.DataType = UNDEFINED
    shape: Shape | None = None
    data: Array | None = None
    partial: Shape | None = None
    wrappers: tuple[str, ...] = ()
    items: tuple[Fact, ...] | None = None
    origin: Origin = _NOWHERE

    @property
    def sizes(self) -> tuple[int, ...] | None:
        """The shape, if every dimension is a number."""
        if self.shape is None or not {int}.issuperset(map(type, self.shape)):
            return None
        return self.shape  # type: ignore[return-value]

    @property
    def is_static(self) -> bool:
        """Whether the number of elements is known."""
        if self.items is not None:
            return all(item.is_static for item in self.items)
        return self.sizes is not None and "sequence" not in self.wrappers

    @property
    def nbytes(self) -> int | None:
        if self.items is not None:
            return total(item.nbytes for item in self.items)
        if (sizes := self.sizes) is None or "sequence" in self.wrappers:
            return None
        return packed_bytes(self.dtype, math.prod(sizes))

    @property
    def scalar(self) -> Any:
        """The only element as a Python number, or None."""
        return self.data.item() if self.data is not None and self.data.size == 1 else None

    @property
    def type_name(self) -> str | None:
        """Such as `float32` or `sequence(int64)`."""
        if self.dtype == UNDEFINED:
            return None
        name = "string" if self.dtype == ir.DataType.STRING else self.dtype.numpy().name
        return "".join(f"{wrapper}(" for wrapper in self.wrappers) + name + ")" * len(self.wrappers)

    def key(self) -> Hashable:
        """Equal for facts that say the same, whatever their origin."""
        data = None if self.data is None else self.data.tobytes()
        items = None if self.items is None else tuple(item.key() for item in self.items)
        return self.dtype, self.shape, data, self.partial, self.wrappers, items

    def with_origin(self, origin: Origin) -> Fact:
        return Fact(
            self.dtype, self.shape, self.data, self.partial, self.wrappers, self.items, origin
        )

    def type_only(self) -> Fact:
        return Fact(self.dtype, wrappers=self.wrappers, origin=self.origin)

    def unknown_because(self, reason: str) -> Fact:
        """This fact, with a reason for any gap in its shape that has none yet."""
        if self.is_static or self.origin.reason_unknown:
            return self
        return self.with_origin(self.origin._replace(reason_unknown=reason))

    def ir_type(self) -> ir.TypeProtocol | None:
        if self.dtype == UNDEFINED:
            return None
        result: ir.TypeProtocol = ir.TensorType(self.dtype)
        for wrapper in reversed(self.wrappers):
            result = _WRAPPERS[wrapper](result)
        return result

    def type_proto(self) -> onnx.TypeProto:
        proto = onnx.helper.make_tensor_type_proto(self.dtype, self.shape)
        for wrapper in reversed(self.wrappers):
            proto = getattr(onnx.helper, f"make_{wrapper}_type_proto")(proto)
        return proto


def of_array(array: Array, dtype: ir.DataType | None = None) -> Fact:
    dtype = ir.DataType.from_numpy(array.dtype) if dtype is None else dtype
    return Fact(dtype, array.shape, None if dtype == ir.DataType.STRING else array)


def shaped(sizes: Iterable[Size], dtype: ir.DataType = UNDEFINED) -> Fact:
    """A tensor of these sizes, of which None is one that is not known."""
    shape = tuple(map(dim, sizes))
    return Fact(dtype, tuple(None if type(n) is int and not 0 <= n < 2**63 else n for n in shape))


def of_elements(
    elements: Sequence[Dim], shape: Shape, dtype: ir.DataType = ir.DataType.INT64
) -> Fact:
    """A tensor of integers or truth values, some of whose elements may be symbols or unknown."""
    if all(type(element) is int for element in elements):
        return of_array(np.array(elements, dtype.numpy()).reshape(shape))
    is_blank = all(element is None for element in elements)
    return Fact(dtype, shape, partial=None if is_blank else tuple(elements))


def of_tensor(tensor: ir.TensorProtocol) -> Fact:
    """A stored tensor, which is read only if it is small."""
    dtype, shape = tensor.dtype, tuple(tensor.shape.numpy())
    is_weight = isinstance(tensor, ir.ExternalTensor) and dtype.is_floating_point()
    if math.prod(shape) > (_SMALL_EXTERNAL_FLOATS if is_weight else SMALL):
        return Fact(dtype, shape)
    data = read_small(tensor)
    return Fact(dtype, shape) if data is None else of_array(data, dtype)


def of_type(type_: ir.TypeProtocol | None, shape: ir.Shape | None) -> Fact:
    """A declared type. Exporters also write an unknown size as -1, `?` or an empty name."""
    wrappers = []
    while isinstance(type_, ir.SequenceType | ir.OptionalType):
        wrappers.append("sequence" if isinstance(type_, ir.SequenceType) else "optional")
        type_ = type_.elem_type
    dtype = type_.dtype if isinstance(type_, ir.TensorType | ir.SparseTensorType) else UNDEFINED
    dims = None if shape is None else tuple(map(_dim, shape))
    return Fact(dtype, dims, wrappers=tuple(wrappers))


def declared(value: ir.Value) -> Fact:
    return of_type(value.type, value.shape)


def _dim(dim: int | ir.SymbolicDim) -> Dim:
    if isinstance(dim, int):
        return dim if dim >= 0 else None
    return dim.value if isinstance(dim.value, str) and dim.value not in ("", "?") else None


def substitute(fact: Fact, symbols: Mapping[str, Dim]) -> Fact:
    """`fact` with each symbol replaced by its entry, and unknown if it has none."""
    if fact.shape is None:
        return fact
    dims = (symbols.get(each) if isinstance(each, str) else each for each in fact.shape)
    return replace(fact, shape=tuple(dims))


def fill(fact: Fact, other: Fact) -> Fact:
    """`fact`, with the gaps in its type and shape filled from `other`."""
    if fact.dtype == UNDEFINED:
        fact = replace(fact, dtype=other.dtype, wrappers=other.wrappers)
    if fact.shape is None:
        return replace(fact, shape=other.shape)
    if other.shape is None or len(other.shape) != len(fact.shape):
        return fact
    pairs = zip(fact.shape, other.shape, strict=True)
    return replace(fact, shape=tuple(theirs if ours is None else ours for ours, theirs in pairs))


def join(first: Fact, second: Fact) -> Fact:
    """What holds for a value that may be either."""
    origin = merge_origins([first.origin, second.origin])
    if first.key() == second.key():
        return first.with_origin(origin)
    typed = max(first, second, key=lambda fact: (fact.dtype != UNDEFINED, len(fact.wrappers)))
    # An empty sequence says nothing against the shape of the other's elements.
    shapes = [fact.shape for fact in (first, second) if fact.items != ()]
    items = None
    if first.items and second.items and first.wrappers == second.wrappers:
        same_length = len(first.items) == len(second.items)
        items = tuple(map(join, first.items, second.items)) if same_length else None
    return Fact(typed.dtype, common_shape(shapes), None, None, typed.wrappers, items, origin)


def common_shape(shapes: Sequence[Shape | None]) -> Shape | None:
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes) or len(set(map(len, known))) != 1:
        return None
    return tuple(dims[0] if len(set(dims)) == 1 else None for dims in zip(*known, strict=True))


# Enough names for a note. Keeping all of them would be quadratic in a model with many inputs.
MOST_NAMES = 5


def merge_origins(origins: Iterable[Origin]) -> Origin:
    merged = _NOWHERE
    for origin in origins:
        if not any(merged):
            merged = origin
        elif any(origin) and origin != merged:
            merged = Origin(
                tuple(dict.fromkeys(merged.causes + origin.causes))[:MOST_NAMES],
                tuple(dict.fromkeys(merged.inputs + origin.inputs))[:MOST_NAMES],
                merged.reason_unknown or origin.reason_unknown,
            )
    return merged


def total(amounts: Iterable[int | None]) -> int | None:
    """The sum, or None if any term is."""
    result = 0
    for amount in amounts:
        if amount is None:
            return None
        result += amount
    return result


def show_shape(shape: Shape | None) -> str:
    if shape is None:
        return "of unknown rank"
    return f"[{', '.join('?' if dim is None else str(dim) for dim in shape)}]"
