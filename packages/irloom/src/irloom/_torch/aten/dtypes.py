"""torch's dtypes as kernel types, and its rules of promotion."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch

from gpu_vectorize._internal import Symbolic, Tensor, ir, ops

TYPES: dict[torch.dtype, ir.Type] = {
    torch.bool: ir.boolean, torch.uint8: ir.u8, torch.int8: ir.i8, torch.int16: ir.i16,
    torch.int32: ir.i32, torch.int64: ir.i64, torch.float16: ir.f16, torch.bfloat16: ir.bf16,
    torch.float32: ir.f32, torch.float64: ir.f64,
}  # fmt: skip
DTYPES = {type_: dtype for dtype, type_ in TYPES.items()}


class Unsupported(Exception):
    """Kernels cannot stand in for an op on these arguments. The message is the reason."""


class DynamicFloat(float):
    """A float that varies between calls. Kernels take it as data, as they do a symbolic size."""


def is_dynamic(number: Any) -> bool:
    return isinstance(number, Symbolic | DynamicFloat)


def type_of(dtype: torch.dtype) -> ir.Type:
    if dtype not in TYPES:
        raise Unsupported(f"kernels have no {dtype}")
    return TYPES[dtype]


def default_float() -> ir.Type:
    return type_of(torch.get_default_dtype())


def as_float(type_: ir.Type) -> ir.Type:
    return type_ if type_.kind == "float" else default_float()


def opmath(type_: ir.Type) -> ir.Type:
    """The type that arithmetic on `type_` is done in."""
    return ir.f32 if type_.is_narrow_float else ir.u8 if type_ == ir.boolean else type_


def widened(x: Tensor) -> Tensor:
    return ops.cast(x, opmath(x.type))


@functools.cache
def promote(first: ir.Type, second: ir.Type) -> ir.Type:
    return TYPES[torch.promote_types(DTYPES[first], DTYPES[second])]


def result_type(operands: Iterable[Any]) -> ir.Type:
    """`torch.result_type`. Tensors with axes rank above 0-d ones, and those above numbers.

    A lower rank counts only if it is of a higher category: bool, then integer, then float.
    """
    ranks: dict[int, ir.Type] = {}
    for x in operands:
        if isinstance(x, Tensor):
            rank, type_ = int(not x.shape), x.type
        else:
            rank, type_ = 2, default_float() if isinstance(x, float) else number_type(x)
        ranks[rank] = promote(ranks.get(rank, type_), type_)
    *higher, result = (ranks[rank] for rank in sorted(ranks))
    for type_ in reversed(higher):
        result = promote(type_, result) if _category(result) > _category(type_) else type_
    return result


def _category(type_: ir.Type) -> int:
    return {"bool": 0, "float": 2}.get(type_.kind, 1)


def number_type(number: Any) -> ir.Type:
    """The type that holds a Python number exactly."""
    if isinstance(number, complex):
        raise Unsupported("kernels take no complex numbers")
    is_integer = isinstance(number, int | Symbolic)
    if is_integer and not -(2**63) <= number < 2**63:
        raise Unsupported("it takes an integer beyond int64")
    return ir.boolean if isinstance(number, bool) else ir.i64 if is_integer else ir.f64


def number(value: Any, type_: ir.Type) -> Tensor:
    """A number as a 0-d tensor of this type. torch refuses one that overflows it."""
    require_fit(value, type_)
    if is_dynamic(value):
        return ops.cast(ops.scalar(value, number_type(value)), type_)
    return ops.full((), value, type_)


def require_room(value: Tensor, type_: ir.Type) -> None:
    """torch refuses a 0-d tensor whose value overflows `type_`, which a cast would not notice."""
    if type_ != ir.boolean and promote(value.type, type_) != type_:
        raise Unsupported(f"its value may overflow {DTYPES[type_]}")


def require_fit(value: Any, type_: ir.Type) -> None:
    number_type(value)
    if type_.kind == "float":
        is_finite = isinstance(value, Symbolic) or math.isfinite(value)
        fits = not is_finite or abs(value) <= torch.finfo(DTYPES[type_]).max
    elif type_.is_integer:
        limits = torch.iinfo(DTYPES[type_])
        wraps = type_.kind == "uint" and not isinstance(value, float)
        fits = (-limits.max if wraps else limits.min) <= value <= limits.max
    else:
        fits = True
    if not fits:
        raise Unsupported(f"{value} overflows {DTYPES[type_]}")
