"""Random numbers. They have ONNX Runtime's distributions, and not its values."""

from __future__ import annotations

from gpu_vectorize._internal import (
    Ints,
    Shape,
    ShapeError,
    Tensor,
    distributions,
    ir,
    normalization,
    op,
    ops,
    statistics,
)
from onnx_analysis.runtime._import.ops.table import Run, lowers
from onnx_analysis.runtime._import.values import element_type


def _working_type(shape: Shape, type_: ir.Type) -> ir.Type:
    if type_.kind != "float" or any(size < 0 for size in shape):
        raise ShapeError(f"there are no random numbers of {type_.dtype} in the shape {shape}")
    return ir.f64 if type_ == ir.f64 else ir.f32


def _moved(x: Tensor, scale: float, shift: float, type_: ir.Type) -> Tensor:
    return ops.cast(
        normalization.affine(x, *(ops.scalar(n, x.type) for n in (scale, shift))), type_
    )


def _normal(
    shape: Shape,
    type_: ir.Type,
    run: Run,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Tensor:
    drawn = distributions.normal(run.seed(seed), shape, _working_type(shape, type_))
    return _moved(drawn, scale, mean, type_)


def _uniform(
    shape: Shape,
    type_: ir.Type,
    run: Run,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
) -> Tensor:
    drawn = distributions.uniform(run.seed(seed), shape, _working_type(shape, type_))
    return _moved(drawn, high - low, low, type_)


@lowers("RandomNormal", takes="mean scale seed")
def _random_normal(*, shape: Ints, dtype: int = 1, run: Run, **parameters: float) -> Tensor:
    return _normal(shape, element_type(dtype), run, **parameters)


@lowers("RandomNormalLike", takes="mean scale seed")
def _random_normal_like(x: Tensor, *, dtype: int = 0, run: Run, **parameters: float) -> Tensor:
    return _normal(x.shape, element_type(dtype) if dtype else x.type, run, **parameters)


@lowers("RandomUniform", takes="low high seed")
def _random_uniform(*, shape: Ints, dtype: int = 1, run: Run, **parameters: float) -> Tensor:
    return _uniform(shape, element_type(dtype), run, **parameters)


@lowers("RandomUniformLike", takes="low high seed")
def _random_uniform_like(x: Tensor, *, dtype: int = 0, run: Run, **parameters: float) -> Tensor:
    return _uniform(x.shape, element_type(dtype) if dtype else x.type, run, **parameters)


@lowers("Multinomial")
def _multinomial(
    logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None, run: Run
) -> Tensor:
    """A sample's class is the number of running totals that its draw is not under."""
    (rows, classes), wide = logits.shape, ops.cast(logits, ir.f64)
    if classes < 1 or sample_size < 1:
        raise ShapeError("it needs a class and a sample")
    weights = ops.map(
        lambda a, top: op("exp", a - top), wide, statistics.reduce("maximum", wide, [1])
    )
    (totals,) = ops.scan(ir.combiner("add", ir.f64), [weights], 1)
    draws = ops.multiply(
        _uniform((rows, sample_size), ir.f64, run, seed=seed), totals.slice(1, -1, None)
    )
    passed = ops.map(lambda d, t: (t <= d).cast(ir.i64), draws.unsqueeze(2), totals.unsqueeze(1))
    return ops.cast(statistics.reduce("add", passed, [2]).squeeze(2), element_type(dtype))
