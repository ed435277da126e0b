"""Reductions that take more than one op to write. All keep the axes that they reduce."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection

from gpu_vectorize._functions import op
from gpu_vectorize._functions.primitives import exp, log, log1p
from gpu_vectorize._ir import (
    FAST,
    Combiner,
    Type,
    Value,
    combiner,
    extreme_of,
    f64,
    i32,
    i64,
    scalar_type,
    u32,
    u64,
)
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.nodes import MaskedRows, Softmax
from gpu_vectorize._tensor.ir.sizes import Size
from gpu_vectorize._tensor.ir.strides import row_major
from gpu_vectorize._tensor.ir.tensor import Tensor

Axes = Collection[int]


def reduce(opcode: str, x: Tensor, axes: Axes) -> Tensor:
    """Reduce with `add`, `mul`, `minimum` or `maximum`."""
    return ops.reduce(combiner(opcode, x.type), [x], axes)[0]


def count(x: Tensor, axes: Axes) -> Size:
    return math.prod(x.shape[axis] for axis in axes)


def mean(x: Tensor, axes: Axes) -> Tensor:
    return ops.map(lambda a, n: a / n, reduce("add", x, axes), ops.scalar(count(x, axes), x.type))


def two_pass_moments(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    """The mean and the variance, in the type of `x`.

    The second pass also sums what the rounding of the first mean left over, and corrects for it.
    So the mean of a constant row is exactly that constant.
    """
    rough = mean(x, axes)
    deviation = ops.map(lambda a, m: a - m, x, rough)
    excess, square = mean(deviation, axes), mean(ops.map(square_term, deviation), axes)
    return ops.map(_corrected_mean, rough, excess), ops.map(_variance, square, excess)


def moments(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    """The mean and the variance, as float64.

    Narrower floats take one pass, over their distances from the first element. float64 has the
    bits to spare for what then cancels, and the range for any square.
    """
    if x.type == f64:
        return two_pass_moments(x, axes)
    first = x
    for axis in axes:
        first = first.slice(axis, 0, 1)
    shift = ops.map(lambda a: (abs(a.cast(f64)) < math.inf).select(a.cast(f64), 0), first)
    deviation = ops.map(lambda a, s: a.cast(f64) - s, x, shift)
    excess, square = mean(deviation, axes), mean(ops.map(square_term, deviation), axes)
    return ops.map(lambda s, e: s + e, shift, excess), ops.map(_variance, square, excess)


def corrected(variance: Tensor, count: Size, lost: float) -> Tensor:
    """The variance of `count` elements, of which so many degrees of freedom are lost."""
    numbers = (ops.scalar(n, variance.type) for n in (count, lost))
    return ops.map(lambda v, n, lost: v * (n / op("maximum", n - lost, 0)), variance, *numbers)


def square_term(x: Value) -> Value:
    """A square that the sum which takes it need not round."""
    return x.builder.emit("mul", [x, x], [x.type], FAST)[0]


def _corrected_mean(rough: Value, excess: Value) -> Value:
    return (abs(rough) < math.inf).select(rough + excess, rough)


def _variance(mean_square: Value, mean: Value) -> Value:
    return op("maximum", mean_square - mean * mean, 0)


def softmax(x: Tensor, axes: Axes, masked_rows: MaskedRows = "none") -> Tensor:
    if not x.size:
        return x
    strides = ops.strides_like(x.shape, [x])
    return Softmax(x.type, x.shape, strides, (x,), tuple(sorted(axes)), masked_rows).whole


def log_softmax(x: Tensor, axes: Axes) -> Tensor:
    """The peak's own weight of 1 stays out of the sum, so a probability near 1 keeps its digits."""
    shifted = ops.map(lambda a, peak: a - peak, x, reduce("maximum", x, axes))
    rest = reduce("add", ops.map(lambda a: a.eq(0).select(0, exp(a)), shifted), axes)
    peaks = reduce("add", ops.map(lambda a: a.eq(0).cast(a.type), shifted), axes)
    return ops.map(
        lambda a, s: a - s, shifted, ops.map(lambda r, n: log1p(r + (n - 1)), rest, peaks)
    )


def logsumexp(x: Tensor, axes: Axes) -> Tensor:
    peak = reduce("maximum", x, axes)
    shift = ops.map(lambda p: abs(p).eq(math.inf).select(0, p), peak)
    total = reduce("add", ops.map(lambda a, s: exp(a - s), x, shift), axes)
    return ops.map(lambda t, s: log(t) + s, total, shift)


def arg_extreme(x: Tensor, axes: Axes, *, greatest: bool) -> Tensor:
    """The row-major index along `axes` of the first extreme element. A NaN beats any number."""
    reduced = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
    size = math.prod(reduced)
    keys = ops.map(ordering_key, x, greatest)
    numbers = ops.iota(size, i32 if size < 1 << 31 else i64)
    index = Tensor(numbers.node, reduced, row_major(reduced))
    return ops.cast(ops.reduce(_first_greatest(keys.type, index.type), [keys, index], axes)[1], i64)


def ordering_key(x: Value, ascending: bool) -> Value:
    """A signed integer that sorts as `x` does, or in reverse. A NaN gives the greatest."""
    if x.type.kind != "float":
        key = x.cast(i64 if x.type.bits == 64 or x.type == u32 else i32)
        key = key ^ extreme_of(i64, greatest=False) if x.type == u64 else key
        return key if ascending else ~key
    signed = scalar_type("int", x.type.bits)
    size = abs(x).bitcast(signed)
    key = ((x < 0) if ascending else (x > 0)).select(-size, size)
    return x.ne(x).select(extreme_of(signed, greatest=True), key)


@functools.cache
def _first_greatest(key: Type, index: Type) -> Combiner:
    def combine(a: Value, i: Value, b: Value, j: Value) -> list[Value]:
        return [op("maximum", a, b), (a > b).select(i, (a < b).select(j, op("minimum", i, j)))]

    identity = {
        "key": (key, extreme_of(key, greatest=False)),
        "index": (index, extreme_of(index, greatest=True)),
    }
    return Combiner.of("first_greatest", identity, combine)
