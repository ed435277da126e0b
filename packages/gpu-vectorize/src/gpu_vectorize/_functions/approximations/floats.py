"""The tools that every function is built from: polynomials, exact arithmetic and bit fields."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np

from gpu_vectorize._ir import (
    Builder,
    Kernel,
    Operand,
    Subroutine,
    Type,
    Value,
    f32,
    f64,
    scalar_type,
)

_Result = TypeVar("_Result")

# Up to this many terms, a polynomial is one chain of multiply-adds.
_LONGEST_CHAIN = 6


class Floats:
    """Emits arithmetic on one float type into one block, with or without a fused multiply-add.

    `has_calls` says whether the target has the `call` op.
    """

    def __init__(
        self, builder: Builder, type_: Type, has_fma: bool, has_calls: bool = False
    ) -> None:
        self.builder, self.type, self.has_fma, self.has_calls = builder, type_, has_fma, has_calls
        self.op = builder.op
        self.emitted: dict[tuple[object, Value], Any] = {}
        self.bits = type_.bits
        self.unsigned = scalar_type("uint", self.bits)
        self.signed = scalar_type("int", self.bits)
        limits = np.finfo(type_.dtype)
        self.fraction_bits: int = limits.nmant
        self.bias: int = limits.maxexp - 1
        self.epsilon = float(limits.eps)
        self.smallest_normal = float(limits.smallest_normal)
        self.largest = float(limits.max)

    def widened(self) -> Floats:
        """The same tools for float64."""
        return Floats(self.builder, f64, self.has_fma, self.has_calls)

    # Constants

    def const(self, number: float) -> Value:
        return self.builder.const(number, self.type)

    def encoding(self, number: float) -> int:
        """The bits of a number, once it is rounded to the type."""
        return int(np.array(number, self.type.dtype).view(self.unsigned.dtype))

    def split(self, number: Fraction, count: int = 2, *, spare_bits: int = 0) -> list[float]:
        """Floats that add up to `number`, the largest first.

        The first ends in `spare_bits` zeros, so its product with an integer that short is exact.
        """
        parts: list[float] = []
        for precision in [self.fraction_bits + 1 - spare_bits] + [self.fraction_bits + 1] * count:
            unit = Fraction(2) ** (math.frexp(number)[1] - precision)
            parts.append(float(round(number / unit) * unit))
            number -= Fraction(parts[-1])
        return parts[:count]

    # Arithmetic

    def mad(self, a: Operand, b: Operand, c: Operand) -> Value:
        """`a * b + c` as fast as the target can. The product may be rounded."""
        return self.op("fma", a, b, c) if self.has_fma else self.op("mul", a, b) + c

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        """`a * b + c` with an exact product, for finite operands. It is slow to emulate."""
        if self.has_fma:
            return self.op("fma", a, b, c)
        a, b, c = self.builder.alike(a, b, c)
        if self.type == f32:
            return (a.cast(f64) * b.cast(f64) + c.cast(f64)).cast(f32)
        product, product_error = self.two_product(a, b)
        total, total_error = two_sum(product, c)
        return total + (total_error + product_error)

    def two_product(self, a: Value, b: Value) -> tuple[Value, Value]:
        """The rounded product, and what the rounding lost."""
        product = a * b
        if self.has_fma or self.type == f32:
            return product, self.fma(a, b, -product)
        # Dekker's product: halves multiply exactly.
        (a1, a2), (b1, b2) = self.halves(a), self.halves(b)
        return product, a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2

    def halves(self, x: Value) -> tuple[Value, Value]:
        """Two floats of half the precision that add up to `x`."""
        unit = 1 << self.fraction_bits // 2 + 1
        high = self.from_bits((self.to_bits(x) + unit // 2) & -unit)
        return high, x - high

    def polynomial(self, x: Value, table: Mapping[int, Sequence[float]], *, head: int = 2) -> Value:
        """Evaluate this width's entry in a table of polynomials.

        Horner's rule rounds least, but is one long chain of waiting. So a long polynomial uses it
        only for the first `head` terms, and takes the rest in pairs, as a polynomial in `x^2`.
        """
        terms: list[Operand] = list(table[self.bits])
        if len(terms) > _LONGEST_CHAIN:
            tail = terms[head:]
            pairs = [self.horner(x, tail[i : i + 2]) for i in range(0, len(tail), 2)]
            terms[head:] = [self.horner(x * x, pairs)]
        return self.horner(x, terms)

    def horner(self, x: Value, terms: Sequence[Operand]) -> Value:
        """`terms[0] + x * (terms[1] + x * ...)`."""
        total = self.builder.alike(x, terms[-1])[1]
        for term in reversed(terms[:-1]):
            total = self.mad(total, x, term)
        return total

    def clamp(self, x: Value, low: float, high: float) -> Value:
        """Limit `x` to a range. NaN stays NaN."""
        return self.op("minimum", self.op("maximum", x, low), high)

    # Bit fields

    def to_bits(self, x: Value) -> Value:
        return x.bitcast(self.unsigned)

    def from_bits(self, bits: Value) -> Value:
        return bits.bitcast(self.type)

    def sign(self, x: Value) -> Value:
        """The sign bit of `x`, in its place."""
        return self.to_bits(x) & 1 << self.bits - 1

    def flip(self, x: Value, sign: Value) -> Value:
        """Negate `x` if the sign bit `sign` is set."""
        return self.from_bits(self.to_bits(x) ^ sign)

    def is_negative(self, x: Value) -> Value:
        """Whether the sign bit is set, as it is for -0."""
        return x.bitcast(self.signed) < 0

    def nearest(self, x: Value, factor: float = 1, *, offset: int = 0) -> tuple[Value, Value]:
        """The integer `n` nearest to a smallish `x * factor`, and bits that end in `n + offset`."""
        # The last place of a float this large is the units.
        shifter = 1.5 * 2**self.fraction_bits + offset
        shifted = x + shifter if factor == 1 else self.mad(x, factor, shifter)
        return shifted - shifter, self.to_bits(shifted)

    def power_of_two(self, biased: Value) -> Value:
        """`2^n` in the normal range, from bits that end in `n + bias`."""
        return self.from_bits(biased << self.fraction_bits)

    def scale(self, x: Value, twice_biased: Value) -> Value:
        """`x * 2^n` from bits that end in `n + 2 * bias`. Two steps reach 0 and infinity."""
        half = twice_biased >> 1
        return x * self.power_of_two(half) * self.power_of_two(twice_biased - half)

    def unless(
        self, condition: Value, usual: Sequence[Value], rare: Callable[[], Sequence[Value]]
    ) -> tuple[Value, ...]:
        """`usual`, unless a condition that is seldom true calls for what `rare` emits."""
        return self.builder.if_(condition, rare, lambda: usual, rare=True)

    def unless_call(
        self,
        condition: Value,
        usual: Sequence[Value],
        rare: Callable[..., Sequence[Value]],
        *operands: Value,
    ) -> tuple[Value, ...]:
        """As `unless`, for a long `rare(f, *operands)` that all kernels share as a subroutine."""
        if not self.has_calls:
            return self.unless(condition, usual, lambda: rare(self, *operands))
        type_, has_fma, takes = self.type, self.has_fma, [x.type for x in operands]

        def build() -> Kernel:
            f = Floats(Builder(rare.__name__), type_, has_fma)
            return f.builder.finish(rare(f, *map(f.builder.parameter, takes)))

        called = Subroutine(f"{rare.__module__.rpartition('.')[2]}.{rare.__name__}.{type_}", build)
        gives = [x.type for x in usual]
        return self.unless(condition, usual, lambda: self.builder.call(called, operands, gives))


def shared(step: Callable[[Floats, Value], _Result]) -> Callable[[Floats, Value], _Result]:
    """Emit a step once per block and operand. `simplify` would not merge its rare branch."""

    def emit_once(f: Floats, x: Value) -> _Result:
        if (step, x) not in f.emitted:
            f.emitted[step, x] = step(f, x)
        result: _Result = f.emitted[step, x]
        return result

    return emit_once


def fast_two_sum(large: Operand, small: Value) -> tuple[Value, Value]:
    """The rounded sum and what rounding lost, if `large` is 0 or has the coarser last place."""
    total = large + small
    return total, (large - total) + small


def two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded sum of any two floats, and what the rounding lost."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)
