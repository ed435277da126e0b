"""Reductions and scans, over any axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from gpu_vectorize._internal import Tensor, Value, ir, op, ops, statistics
from irloom._torch.aten import dtypes
from irloom._torch.aten.arrays.views import axes_of
from irloom._torch.aten.dtypes import Unsupported, type_of, widened
from irloom._torch.aten.table import lowers

Dim: TypeAlias = int | Sequence[int] | None


def reduced_axes(x: Tensor, dim: Dim) -> list[int]:
    """The axes that `dim` names. Naming none means all."""
    return axes_of(x, dim) if dim or dim == 0 else list(range(x.ndim))


def _finished(x: Tensor, axes: Sequence[int], keepdim: bool, type_: ir.Type) -> Tensor:
    return ops.cast(x if keepdim else x.squeeze(*axes), type_)


def _reduction(
    names: str,
    compute: Callable[[Tensor, Sequence[int]], Tensor],
    default_type: Callable[[ir.Type], ir.Type] = lambda type_: type_,
) -> None:
    """Enter ops that convert to the result's type, widen, `compute`, and round back."""

    @lowers(names)
    def lower(
        x: Tensor, dim: Dim = None, keepdim: bool = False, dtype: torch.dtype | None = None
    ) -> Tensor:
        type_, axes = type_of(dtype) if dtype else default_type(x.type), reduced_axes(x, dim)
        return _finished(compute(_accumulated(x, type_), axes), axes, keepdim, type_)


def _accumulated(x: Tensor, type_: ir.Type) -> Tensor:
    x = ops.cast(x, type_)
    return ops.cast(x, ir.i64) if type_ == ir.boolean else widened(x)


def _folding(opcode: str) -> Callable[[Tensor, Sequence[int]], Tensor]:
    return lambda x, axes: statistics.reduce(opcode, x, axes)


def _summed_type(type_: ir.Type) -> ir.Type:
    return type_ if type_.kind == "float" else ir.i64


_reduction("sum sum.dim_IntList", _folding("add"), _summed_type)
_reduction("prod prod.dim_int", _folding("mul"), _summed_type)
_reduction("mean mean.dim", statistics.mean)
_reduction("amax max", _folding("maximum"))
_reduction("amin min", _folding("minimum"))
_reduction("logsumexp special_logsumexp", statistics.logsumexp, dtypes.as_float)


def _quantifier(name: str, opcode: str) -> None:
    @lowers(f"{name} {name}.dim {name}.dims")
    def lower(x: Tensor, dim: Dim = None, keepdim: bool = False) -> Tensor:
        axes = list(range(x.ndim)) if dim is None else axes_of(x, dim)
        folded = statistics.reduce(opcode, widened(ops.cast(x, ir.boolean)), axes)
        return _finished(folded, axes, keepdim, ir.u8 if x.type == ir.u8 else ir.boolean)


_quantifier("any", "maximum")
_quantifier("all", "minimum")


def _extreme(name: str, opcode: str) -> None:
    @lowers(f"arg{name}")
    def index(x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
        axes = reduced_axes(x, dim)
        found = statistics.arg_extreme(widened(x), axes, greatest=name == "max")
        return _finished(found, axes, keepdim, ir.i64)

    @lowers(f"{name}.dim")
    def value_and_index(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
        axes = axes_of(x, dim)
        value = _finished(statistics.reduce(opcode, widened(x), axes), axes, keepdim, x.type)
        return value, index(x, dim, keepdim)


_extreme("max", "maximum")
_extreme("min", "minimum")


def _spread(name: str, finish: Callable[[Value], Value]) -> None:
    @lowers(" ".join(f"{name}_mean{overload}" for overload in ("", ".dim", ".correction")))
    def with_mean(
        x: Tensor,
        dim: Dim = None,
        unbiased: bool = True,
        correction: float | None = None,
        keepdim: bool = False,
    ) -> tuple[Tensor, Tensor]:
        axes = reduced_axes(x, dim)
        mean, variance = statistics.moments(x, axes)
        lost = int(unbiased) if correction is None else correction
        spread = ops.map(finish, statistics.corrected(variance, statistics.count(x, axes), lost))
        return _finished(spread, axes, keepdim, x.type), _finished(mean, axes, keepdim, x.type)

    @lowers(f"{name} {name}.dim {name}.correction")
    def alone(
        x: Tensor,
        dim: Dim = None,
        unbiased: bool = True,
        correction: float | None = None,
        keepdim: bool = False,
    ) -> Tensor:
        return with_mean(x, dim, unbiased, correction, keepdim)[0]


_spread("var", lambda variance: variance)
_spread("std", lambda variance: op("sqrt", variance))


@lowers("linalg_vector_norm")
def _vector_norm(x: Tensor, ord: Any, dim: Dim, keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    type_, axes = type_of(dtype) if dtype else x.type, reduced_axes(x, dim)
    if type_.kind != "float":
        raise Unsupported("it is a norm of integers")
    size = ops.map(Value.__abs__, _accumulated(x, type_))
    if math.isinf(ord):
        norm = statistics.reduce("maximum" if ord > 0 else "minimum", size, axes)
    elif ord == 0:
        norm = statistics.reduce("add", ops.map(lambda a: a.ne(0).cast(a.type), size), axes)
    elif ord == 1 or statistics.count(x, axes) == 1:
        norm = statistics.reduce("add", size, axes)
    else:
        total = statistics.reduce("add", ops.map(_power, size, float(ord)), axes)
        norm = ops.map(_power, total, 1 / ord)
    return _finished(norm, axes, keepdim, type_)


def _power(x: Value, exponent: float) -> ir.Value:
    return x * x if exponent == 2 else op("sqrt", x) if exponent == 0.5 else op("pow", x, exponent)


def _cumulative(name: str, opcode: str) -> None:
    @lowers(name)
    def lower(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
        type_ = type_of(dtype) if dtype else _summed_type(x.type)
        wide = _accumulated(x, type_)
        # Each running value keeps all the rounding before it, so torch too uses float64.
        wide = ops.cast(wide, ir.f64) if type_ == ir.f32 else wide
        return ops.cast(ops.scan(ir.combiner(opcode, wide.type), [wide], x.axis(dim))[0], type_)


_cumulative("cumsum", "add")
_cumulative("cumprod", "mul")


def _running_extreme(name: str, opcode: str) -> None:
    @lowers(name)
    def lower(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """Of equal elements, and of NaNs, the last counts."""
        axis, wide = x.axis(dim), widened(x)
        (best,) = ops.scan(ir.combiner(opcode, wide.type), [wide], axis)
        numbers = ops.index_along(axis, x.shape) if x.shape else ops.full((), 0, ir.i64)
        places = ops.map(lambda a, b, at: (a.eq(b) | a.ne(a)).select(at, 0), wide, best, numbers)
        return ops.cast(best, x.type), ops.scan(ir.combiner("maximum", ir.i64), [places], axis)[0]


_running_extreme("cummax", "maximum")
_running_extreme("cummin", "minimum")


@lowers("_cdist_forward")
def _cdist(x1: Tensor, x2: Tensor, p: float) -> Tensor:
    differences = ops.map(lambda a, b: a - b, x1.unsqueeze(-2), x2.unsqueeze(-3))
    return _vector_norm(differences, p, -1, False, None)
