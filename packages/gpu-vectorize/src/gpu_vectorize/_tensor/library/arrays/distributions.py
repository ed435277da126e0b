"""Random tensors. An element follows from an int64 `seed` and its own row-major index alone."""

from __future__ import annotations

import math

from gpu_vectorize._functions import op
from gpu_vectorize._ir import Type, Value, f32, f64, i32, i64
from gpu_vectorize._passes.random_streams import draw
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.sizes import Shape
from gpu_vectorize._tensor.ir.tensor import Tensor


def uniform(seed: Tensor, shape: Shape, type_: Type) -> Tensor:
    """From 0 up to 1, in float32 or float64."""
    return ops.map(lambda stream, t: _fraction(stream, 0, t), _streams(seed, shape), type_)


def normal(seed: Tensor, shape: Shape, type_: Type) -> Tensor:
    """The standard normal distribution, by the Box-Muller transform."""
    return ops.map(_normal, _streams(seed, shape), type_)


def _streams(seed: Tensor, shape: Shape) -> Tensor:
    return ops.map(Value.__add__, ops.reshape(ops.iota(math.prod(shape)), shape), seed)


def _fraction(stream: Value, number: int, type_: Type) -> Value:
    bits, integer = {f32: (24, i32), f64: (53, i64)}[type_]
    return (draw(stream, number) >> 64 - bits).cast(integer).cast(type_) * 2.0**-bits


def _normal(stream: Value, type_: Type) -> Value:
    radius = op("sqrt", op("log", 1 - _fraction(stream, 0, type_)) * -2)
    return radius * op("cos", _fraction(stream, 1, type_) * math.tau)
