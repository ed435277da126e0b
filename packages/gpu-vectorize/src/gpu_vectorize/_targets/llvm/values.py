"""How kernel values look in LLVM, as scalars and as vectors of `lanes` elements.

A 16-bit float is held as its bits. A bool is an i1 in a register and a byte in memory. A complex
scalar is a struct of its parts, and a complex vector has them interleaved, as in memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from llvmlite import ir as ll

from gpu_vectorize._ir import Number, Type

I1, I8, I32, I64 = (ll.IntType(bits) for bits in (1, 8, 32, 64))
POINTER = ll.PointerType()
_FLOATS = {32: ll.FloatType(), 64: ll.DoubleType()}


def register_type(type_: Type, lanes: int = 1) -> ll.Type:
    if type_.kind == "complex":
        part = register_type(type_.part)
        return ll.VectorType(part, 2 * lanes) if lanes > 1 else ll.LiteralStructType([part, part])
    if type_.kind == "float" and not type_.is_narrow_float:
        return vector_of(_FLOATS[type_.bits], lanes)
    return vector_of(I1 if type_.kind == "bool" else ll.IntType(type_.bits), lanes)


def memory_type(type_: Type, lanes: int = 1) -> ll.Type:
    return vector_of(I8, lanes) if type_.kind == "bool" else register_type(type_, lanes)


def vector_of(element: ll.Type, lanes: int) -> ll.Type:
    return ll.VectorType(element, lanes) if lanes > 1 else element


def lanes_of(value: ll.Value) -> int:
    return value.type.count if isinstance(value.type, ll.VectorType) else 1


def from_memory(builder: ll.IRBuilder, raw: ll.Value, type_: Type) -> ll.Value:
    return builder.icmp_unsigned("!=", raw, like(raw, 0)) if type_.kind == "bool" else raw


def to_memory(builder: ll.IRBuilder, value: ll.Value, type_: Type) -> ll.Value:
    is_bool = type_.kind == "bool"
    return builder.zext(value, memory_type(type_, lanes_of(value))) if is_bool else value


def load(builder: ll.IRBuilder, address: ll.Value, type_: Type, lanes: int = 1) -> ll.Value:
    """Read consecutive elements from an address that is aligned for one."""
    raw = builder.load(address, typ=memory_type(type_, lanes), align=type_.part.itemsize)
    return from_memory(builder, raw, type_)


def masked_load(
    builder: ll.IRBuilder, address: ll.Value, kind: ll.Type, mask: ll.Value
) -> ll.Value:
    """Read only the lanes in `mask`. The others are zero."""
    name = f"llvm.masked.load.{suffix(kind)}.p0"
    return call(builder, name, kind, address, I32(1), mask, constant(kind, 0))


def resize(builder: ll.IRBuilder, x: ll.Value, kind: ll.Type) -> ll.Value:
    """A vector of unsigned integers in another width."""
    return (builder.zext if x.type.element.width < kind.element.width else builder.trunc)(x, kind)


def store(builder: ll.IRBuilder, value: ll.Value, address: ll.Value, type_: Type) -> None:
    builder.store(to_memory(builder, value, type_), address, align=type_.part.itemsize)


def offset(builder: ll.IRBuilder, address: ll.Value, nbytes: ll.Value) -> ll.Value:
    return builder.gep(address, [nbytes], source_etype=I8)


class _Vector(ll.Value):  # type: ignore[misc]
    """A constant vector, as text. llvmlite's own has an object for each element, which is slow."""

    def __init__(self, element: ll.Type, lanes: int, text: str) -> None:
        self.type, self._text = ll.VectorType(element, lanes), text

    def get_reference(self) -> str:
        return self._text


def _splat(scalar: ll.Constant, lanes: int) -> ll.Value:
    return _Vector(scalar.type, lanes, f"splat ({scalar.type} {scalar.get_reference()})")


def integers(element: ll.Type, numbers: Iterable[int]) -> ll.Value:
    """A constant vector."""
    prefix = f"{element} "
    texts = [f"{prefix}{number}" for number in numbers]
    return _Vector(element, len(texts), f"<{', '.join(texts)}>")


def constant(type_: ll.Type, number: Number) -> ll.Value:
    """A scalar, or a vector with `number` in every lane."""
    if isinstance(type_, ll.VectorType):
        return _splat(ll.Constant(type_.element, number), type_.count)
    return ll.Constant(type_, number)


def like(value: ll.Value, number: Number) -> ll.Value:
    return constant(value.type, number)


def splat(builder: ll.IRBuilder, scalar: ll.Value, lanes: int) -> ll.Value:
    """A vector with `scalar` in every lane."""
    if isinstance(scalar, ll.Constant):
        return _splat(scalar, lanes)
    if isinstance(scalar.type, ll.LiteralStructType):
        pair = gathered(builder, [builder.extract_value(scalar, part) for part in (0, 1)])
        return shuffle(builder, pair, pair, [0, 1] * lanes)
    single = gathered(builder, [scalar])
    return shuffle(builder, single, single, [0] * lanes)


def first_lanes(builder: ll.IRBuilder, count: ll.Value, lanes: int) -> ll.Value:
    """The mask of the first `count` lanes."""
    numbers = integers(I32, range(lanes))
    return builder.icmp_signed("<", numbers, splat(builder, builder.trunc(count, I32), lanes))


def gathered(builder: ll.IRBuilder, scalars: Sequence[ll.Value]) -> ll.Value:
    """The vector of these scalars."""
    vector = ll.Constant(ll.VectorType(scalars[0].type, len(scalars)), None)
    for lane, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar, I32(lane))
    return vector


def shuffle(builder: ll.IRBuilder, x: ll.Value, y: ll.Value, picks: Iterable[int]) -> ll.Value:
    """The chosen lanes of `x` followed by `y`."""
    mask = integers(I32, picks)
    type_ = ll.VectorType(x.type.element, lanes_of(mask))
    return _instruction(builder, type_, "shufflevector", x, y, mask)


def halves(builder: ll.IRBuilder, x: ll.Value) -> list[ll.Value]:
    half = lanes_of(x) // 2
    return [shuffle(builder, x, x, range(start, start + half)) for start in (0, half)]


def freeze(builder: ll.IRBuilder, value: ll.Value) -> ll.Value:
    return _instruction(builder, value.type, "freeze", value)


class _Instruction(ll.Instruction):  # type: ignore[misc]
    """One whose text is its name and its typed operands."""

    def descr(self, buffer: list[str]) -> None:
        operands = ", ".join(f"{x.type} {x.get_reference()}" for x in self.operands)
        buffer.append(f"{self.opname} {operands}\n")


def _instruction(builder: ll.IRBuilder, type_: ll.Type, name: str, *operands: ll.Value) -> ll.Value:
    instruction = _Instruction(builder.block, type_, name, operands)
    builder._insert(instruction)  # llvmlite has no public way to add one of ours
    return instruction


def interleave(builder: ll.IRBuilder, x: ll.Value, y: ll.Value) -> ll.Value:
    """The lanes of `x` and `y` in turn."""
    lanes = lanes_of(x)
    return shuffle(builder, x, y, (lane + side for lane in range(lanes) for side in (0, lanes)))


def call(builder: ll.IRBuilder, name: str, result: ll.Type, *arguments: ll.Value) -> ll.Value:
    """Call a function by name, declaring it on first use."""
    function = builder.module.globals.get(name)
    if function is None:
        signature = ll.FunctionType(result, [argument.type for argument in arguments])
        function = ll.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def suffix(type_: ll.Type) -> str:
    """A type as the name of an overloaded intrinsic spells it."""
    if isinstance(type_, ll.VectorType):
        return f"v{type_.count}{type_.element.intrinsic_name}"
    return str(type_.intrinsic_name)


def intrinsic(builder: ll.IRBuilder, name: str, *arguments: ll.Value) -> ll.Value:
    """Call an intrinsic whose result has the type of its first argument."""
    type_ = arguments[0].type
    return call(builder, f"llvm.{name}.{suffix(type_)}", type_, *arguments)
