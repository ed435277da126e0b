"""Multiplying 8-bit integers. A vector has 32-bit lanes, and each lane a *quad* of four bytes.

| processor        | four products into a lane       | operands             |
|------------------|---------------------------------|----------------------|
| x86 with VNNI    | `vpdpbusd`                      | unsigned and signed  |
| any other x86    | two `pmaddwd`, on widened bytes | unsigned and signed  |
| Arm with DotProd | `sdot`                          | both signed          |
| any other Arm    | two `mul` and two `sadalp`      | both signed          |

Those are exact. x86 also has `pmaddubsw`, which gives the sums of pairs in 16 bits at twice the
rate of `pmaddwd`, but saturates. It is only for weights that are known to be small enough.
"""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir as ll

from gpu_vectorize._ir import Type, i8, u8
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._targets.llvm.values import I8, I32

I16 = ll.IntType(16)
_X86_FAMILIES = {128: ("sse2", "ssse3", ".128"), 256: ("avx2", "avx2", "")}
_X86_FAMILIES[512] = "avx512", "avx512", ".512"


def first_operand_type(processor: Processor) -> Type:
    """The second is always int8."""
    return i8 if processor.is_arm else u8


def has_saturating_pairs(processor: Processor) -> bool:
    """Whether `pmaddubsw` is the fastest way that a processor has."""
    return not (processor.is_arm or processor.has_dot_products)


class Dots:
    """Emits them. The first operand of each has the `first_operand_type`."""

    def __init__(self, builder: ll.IRBuilder, processor: Processor) -> None:
        self._b, self._processor = builder, processor
        self._bits = 512 if processor.has("avx512bw") else 256 if processor.has("avx2") else 128
        # Without one instruction for a quad, its even bytes are multiplied and then its odd ones.
        self.parts = range(1 if processor.has_dot_products else 2)

    def part(self, quads: ll.Value, number: int, *, is_first: bool) -> ll.Value:
        """One of the `parts` of an operand, as `add_products` takes it."""
        if self._processor.has_dot_products:
            return quads
        b, pairs = self._b, self._as(quads, I16)
        if is_first and not self._processor.is_arm:
            low, eight = values.like(pairs, 255), values.like(pairs, 8)
            return b.lshr(pairs, eight) if number else b.and_(pairs, low)
        eight = values.like(pairs, 8)
        return b.ashr(pairs if number else b.shl(pairs, eight), eight)

    def add_products(self, total: ll.Value, first: ll.Value, second: ll.Value) -> ll.Value:
        b, processor = self._b, self._processor
        if processor.has_dot_products:
            return self.add_quads(total, first, second)
        if processor.is_arm:
            name = "llvm.aarch64.neon.saddlp.v4i32.v8i16"
            return self.add(total, values.call(b, name, total.type, b.mul(first, second)))
        return self.add(total, self._pmaddwd(first, second))

    def add_quads(self, total: ll.Value, first: ll.Value, second: ll.Value) -> ll.Value:
        if self._processor.is_arm:
            name, operands = "llvm.aarch64.neon.sdot.v4i32.v16i8", (first, second)
            return values.call(
                self._b, name, total.type, total, *(self._as(x, I8) for x in operands)
            )
        # LLVM 22 wants bytes, and upgrades this older form.
        return self._x86(f"llvm.x86.avx512.vpdpbusd.{self._bits}", I32, total, first, second)

    def pairs(self, first: ll.Value, second: ll.Value) -> ll.Value:
        """The saturating sums of two products each, in 16 bits."""
        _, family, suffix = _X86_FAMILIES[self._bits]
        name = "pmaddubs.w" if self._bits == 512 else "pmadd.ub.sw"
        operands = self._as(first, I8), self._as(second, I8)
        return self._x86(f"llvm.x86.{family}.{name}{suffix}", I16, *operands)

    def widened(self, pairs: ll.Value) -> ll.Value:
        """From sums of pairs to sums of quads."""
        return self._pmaddwd(pairs, values.like(pairs, 1))

    def add(self, total: ll.Value, terms: ll.Value) -> ll.Value:
        """LLVM would regroup a chain of integer sums, and run out of registers. This hides each."""

        def hidden(x: ll.Value) -> ll.Value:
            constraint = "=w,0" if self._processor.is_arm else "=v,0"
            return self._b.asm(ll.FunctionType(x.type, [x.type]), "", constraint, [x], True)

        return self._by_register(hidden, self._b.add(total, terms))

    def _pmaddwd(self, first: ll.Value, second: ll.Value) -> ll.Value:
        family = _X86_FAMILIES[self._bits][0]
        name = "pmaddw.d.512" if self._bits == 512 else "pmadd.wd"
        return self._x86(f"llvm.x86.{family}.{name}", I32, first, second)

    def _x86(self, name: str, element: ll.IntType, *operands: ll.Value) -> ll.Value:
        result = ll.VectorType(element, self._bits // element.width)
        return self._by_register(lambda *x: values.call(self._b, name, result, *x), *operands)

    def _by_register(self, emit: Callable[..., ll.Value], *operands: ll.Value) -> ll.Value:
        """With AVX but not AVX2, integer registers are half as wide as a vector."""
        if _bits_of(operands[0]) <= self._bits:
            return emit(*operands)
        halves = zip(*(values.halves(self._b, x) for x in operands), strict=True)
        low, high = (self._by_register(emit, *each) for each in halves)
        return values.shuffle(self._b, low, high, range(2 * values.lanes_of(low)))

    def _as(self, x: ll.Value, element: ll.IntType) -> ll.Value:
        return self._b.bitcast(x, ll.VectorType(element, _bits_of(x) // element.width))


def _bits_of(x: ll.Value) -> int:
    return int(x.type.count * x.type.element.width)
