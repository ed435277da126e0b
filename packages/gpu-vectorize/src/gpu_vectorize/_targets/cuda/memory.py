"""Moving a pack of neighbouring elements between memory and registers in one access."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir as ll

from gpu_vectorize._ir import Type
from gpu_vectorize._targets.llvm import values


def load_pack(b: ll.IRBuilder, address: ll.Value, type_: Type, lanes: int) -> list[ll.Value]:
    """Read `lanes` elements from an address that is aligned for all of them together."""
    count = lanes * type_.bits // type_.part.bits
    raw = b.load(address, typ=values.memory_type(type_.part, count), align=lanes * type_.itemsize)
    parts = [b.extract_element(raw, values.I32(n)) for n in range(count)] if count > 1 else [raw]
    if type_.kind == "complex":
        return [pair(b, *parts[n : n + 2]) for n in range(0, count, 2)]
    return [values.from_memory(b, part, type_) for part in parts]


def gather_pack(
    b: ll.IRBuilder, addresses: Sequence[ll.Value], step: ll.Value, type_: Type
) -> list[ll.Value]:
    """Read from addresses that are `step` bytes apart: at once, if they turn out to be a pack."""
    extra = b.and_(
        b.ptrtoint(addresses[0], step.type), step.type(len(addresses) * type_.itemsize - 1)
    )
    is_aligned = b.icmp_unsigned("==", extra, step.type(0))
    is_pack = b.and_(is_aligned, b.icmp_unsigned("==", step, step.type(type_.itemsize)))
    with b.if_else(is_pack) as (then, otherwise):
        with then:
            wide, wide_end = load_pack(b, addresses[0], type_, len(addresses)), b.block
        with otherwise:
            single, single_end = [values.load(b, each, type_) for each in addresses], b.block
    return [phi(b, (x, wide_end), (y, single_end)) for x, y in zip(wide, single, strict=True)]


def store_pack(b: ll.IRBuilder, pack: Sequence[ll.Value], address: ll.Value, type_: Type) -> None:
    """Write elements to an address that is aligned for all of them together."""
    if type_.kind == "complex":
        parts = [b.extract_value(element, n) for element in pack for n in (0, 1)]
    else:
        parts = [values.to_memory(b, element, type_) for element in pack]
    raw = values.gathered(b, parts) if len(parts) > 1 else parts[0]
    b.store(raw, address, align=len(pack) * type_.itemsize)


def pair(b: ll.IRBuilder, real: ll.Value, imag: ll.Value) -> ll.Value:
    """A complex number."""
    empty = ll.LiteralStructType([real.type, imag.type])(None)
    return b.insert_value(b.insert_value(empty, real, 0), imag, 1)


def phi(b: ll.IRBuilder, *arrivals: tuple[ll.Value, ll.Block]) -> ll.Value:
    joined = b.phi(arrivals[0][0].type)
    for arrival in arrivals:
        joined.add_incoming(*arrival)
    return joined
