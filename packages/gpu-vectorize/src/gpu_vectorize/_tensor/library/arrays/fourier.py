"""Discrete Fourier transforms along one axis, by Stockham's self-sorting FFT.

The axis is moved to the front, so the SIMD lanes hold different signals, and a stage is a few maps.
A stage of radix `r` takes (r, m, done), does a butterfly along the first axis, multiplies by the
twiddle factors, and stores (m, r, done). A length with a large prime factor goes through
Bluestein's convolution, and a real signal through a complex one of half its length.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_vectorize._ir import Type, Value, f32
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.strides import ShapeError, row_major
from gpu_vectorize._tensor.ir.tensor import Tensor
from gpu_vectorize._tensor.library.arrays.matmul import matmul

_RADICES = 4, 2, 3, 5, 7
_LONGEST_DIRECT = 64


class Complex(NamedTuple):
    """Two tensors of one shape, in float32 or float64."""

    real: Tensor
    imag: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def swapped(self) -> Complex:
        return Complex(self.imag, self.real)

    def conjugate(self) -> Complex:
        return Complex(self.real, ops.map(Value.__neg__, self.imag))


def fft(x: Complex, axis: int, *, inverse: bool = False) -> Complex:
    """Neither direction is scaled. The inverse is the same transform with the parts swapped."""
    columns = x.map(lambda part: _as_columns(part, axis))
    result = _transform(columns.swapped()).swapped() if inverse else _transform(columns)
    return result.map(lambda part: _from_columns(part, x.real, axis))


def rfft(x: Tensor, axis: int, window: Tensor | None = None) -> Complex:
    """The first half of a real signal's spectrum, and one more bin. A `window` weights it."""
    if x.type == f32 and 0 < x.shape[axis] <= _LONGEST_DIRECT:
        return _by_matmul(x.move_axis(axis, -1), window).map(lambda part: part.move_axis(-1, axis))
    if window:
        x = ops.multiply(x.move_axis(axis, -1), window).move_axis(-1, axis)
    columns = _as_columns(x, axis)
    length = columns.shape[0]
    if length % 2:
        whole = _transform(Complex(columns, ops.full(columns.shape, 0, x.type)))
        result = whole.map(lambda part: part.slice(0, 0, length // 2 + 1))
    else:
        result = _unpacked(_transform(Complex(*(columns.slice(0, n, None, 2) for n in (0, 1)))))
    return result.map(lambda part: _from_columns(part, x, axis))


def whole_spectrum(half: Complex, axis: int, length: int) -> Complex:
    """All `length` bins of a real signal's spectrum, from those that `rfft` gives."""
    mirrored = half.map(lambda part: part.slice(axis, 1, (length + 1) // 2).flip(axis))
    return _joined([half, mirrored.conjugate()], axis)


def _by_matmul(x: Tensor, window: Tensor | None) -> Complex:
    """A short transform along the last axis, by its definition.

    Exported vocoders take a bin's phase as `atan(imag / real)`, plus or minus pi by the sign of
    `imag`, and so rely on rounding errors. These sums leave some where butterflies would cancel to
    0 / 0. The first bin is rotated a little, so that a negative one has NumPy's phase of +pi.
    """
    length = int(x.shape[-1])
    bins = length // 2 + 1
    roots = _roots(np.outer(np.arange(length), np.arange(bins)), length)
    table = np.concatenate([roots.real, roots.imag], 1).round(12).astype(np.float32)
    table[:, bins] = -(2.0**-40)
    basis = ops.constant(table, f32, is_frozen=True)
    basis = ops.multiply(basis, window.unsqueeze(1)) if window else basis
    both = matmul(x.unsqueeze(0), basis).squeeze(0)
    return Complex(both.slice(x.ndim - 1, 0, bins), both.slice(x.ndim - 1, bins, None))


def _as_columns(x: Tensor, axis: int) -> Tensor:
    if not (length := int(x.shape[axis])):
        raise ShapeError("a signal has no samples")
    front = x.move_axis(axis, 0)
    front = Tensor(front.node, (length, *front.shape[1:]), front.strides, front.offset)
    return ops.reshape(
        ops.copy(front, row_major(front.shape)), (length, math.prod(front.shape[1:]))
    )


def _from_columns(columns: Tensor, like: Tensor, axis: int) -> Tensor:
    others = like.move_axis(axis, 0).shape[1:]
    return ops.reshape(columns, (columns.shape[0], *others)).move_axis(0, axis)


def _joined(parts: Sequence[Complex], axis: int) -> Complex:
    return Complex(*(ops.concat(each, axis) for each in zip(*parts, strict=True)))


def _column(numbers: NDArray[Any], type_: Type) -> Complex:
    parts = (np.array(x[:, None], type_.dtype) for x in (numbers.real, numbers.imag))
    return Complex(*(ops.constant(x, type_) for x in parts))


def _roots(powers: NDArray[Any], order: int) -> NDArray[Any]:
    roots: NDArray[Any] = np.exp(-2j * np.pi * (powers % order) / order)
    return roots


def _product(part: int, a: Value, b: Value, c: Value, d: Value) -> Value:
    """The real or the imaginary part of `(a + bi)(c + di)`."""
    return a * d + b * c if part else a * c - b * d


def _times(x: Complex, factors: NDArray[Any]) -> Complex:
    column = _column(factors, x.real.type)
    return Complex(*(ops.map(_product, part, *x, *column) for part in (0, 1)))


def _transform(x: Complex) -> Complex:
    shape, radices = x.real.shape, []
    rest = shape[0]
    for radix in _RADICES:
        while rest % radix == 0:
            radices.append(radix)
            rest //= radix
    if rest > 1:
        return _by_convolution(x)
    for radix in radices:
        x = _stage(x, radix)
    return x.map(lambda part: ops.reshape(part, shape))


def _stage(x: Complex, radix: int) -> Complex:
    length, done = x.real.shape
    count = length // radix
    operands = [part.slice(0, n * count, (n + 1) * count) for n in range(radix) for part in x]
    results = []
    for k in range(radix):
        twiddles = _column(_roots(k * np.arange(count), length), x.real.type)
        given = (*operands, *twiddles) if k and count > 1 else operands
        parts = (ops.map(_butterfly, radix, k, n, *given, stored=(0, 1)) for n in (0, 1))
        results.append([part.unsqueeze(1) for part in parts])
    strides = row_major((count, radix, done))
    joined = Complex(*(ops.concat(each, 1, strides) for each in zip(*results, strict=True)))
    return joined.map(lambda part: ops.reshape(part, (count, radix * done)))


def _butterfly(radix: int, k: int, part: int, *values: Value) -> Value:
    """One part of output `k`. The inputs' parts alternate, and any twiddle factor follows them.

    Inputs `j` and `radix - j` meet conjugate roots, so their sum and difference are taken first.
    The outputs share those, once they are in one kernel.
    """
    real, imag, twiddle = values[0 : 2 * radix : 2], values[1 : 2 * radix : 2], values[2 * radix :]
    sums = []
    for own, other, sign in (real, imag, 1), (imag, real, -1):
        total = own[0] if radix % 2 else _plus(own[0], own[radix // 2], (-1) ** k)
        for j in range(1, (radix + 1) // 2):
            total = _plus(total, own[j] + own[radix - j], math.cos(math.tau * j * k / radix))
        for j in range(1, (radix + 1) // 2):
            sine = math.sin(math.tau * j * k / radix)
            total = _plus(total, other[j] - other[radix - j], sign * sine)
        sums.append(total)
    return _product(part, *sums, *twiddle) if twiddle else sums[part]


def _plus(total: Value, term: Value, factor: float) -> Value:
    if math.isclose(factor, round(factor), abs_tol=1e-9):
        return {-1: total - term, 0: total, 1: total + term}[round(factor)]
    return total + term * factor


def _by_convolution(x: Complex) -> Complex:
    """As `jk = (j^2 + k^2 - (k - j)^2) / 2`, the transform is a convolution with a chirp."""
    length = x.real.shape[0]
    padded = 1 << (2 * length - 2).bit_length()
    chirp = _roots(np.arange(length, dtype=np.int64) ** 2, 2 * length)
    taps = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    spectrum = _transform(_times(x, chirp).map(lambda part: ops.pad(part, 0, 0, padded - length)))
    convolved = _transform(_times(spectrum, np.fft.fft(taps) / padded).swapped()).swapped()
    return _times(convolved.map(lambda part: part.slice(0, 0, length)), chirp)


def _unpacked(z: Complex) -> Complex:
    """A real signal's spectrum, from that of its even samples plus `i` times its odd ones."""
    half, type_ = z.real.shape[0], z.real.type
    first = z.map(lambda part: part.slice(0, 0, 1))
    zeros = ops.full(first.real.shape, 0, type_)
    ends = [Complex(ops.map(f, *first), zeros) for f in (Value.__add__, Value.__sub__)]
    if half == 1:
        return _joined(ends, 0)
    inner = z.map(lambda part: part.slice(0, 1, None))
    twiddles = _column(_roots(np.arange(1, half), 2 * half), type_)
    given = *inner, *inner.map(lambda part: part.flip(0)), *twiddles
    bins = Complex(*(ops.map(_unpacked_bin, part, *given, stored=(0, 1)) for part in (0, 1)))
    return _joined([ends[0], bins, ends[1]], 0)


def _unpacked_bin(part: int, a: Value, b: Value, c: Value, d: Value, *twiddle: Value) -> Value:
    """From bin `k`, which is `a + bi`, and bin `half - k`."""
    even = b - d if part else a + c
    return (even + _product(part, b + d, c - a, *twiddle)) * 0.5
