"""Casts to and from float16 and bfloat16, as integer and float32 ops."""

from __future__ import annotations

from collections.abc import Sequence

from gpu_vectorize._ir.builder import Builder
from gpu_vectorize._ir.nodes import Kernel, Op
from gpu_vectorize._ir.rewrite import rewrite
from gpu_vectorize._ir.types import Type, bf16, f16, f32, f64, i32, u16, u32
from gpu_vectorize._ir.values import Value

_REBIAS = (127 - 15) << 23  # float32's exponent bias less float16's, in place


def expand_narrow_casts(kernel: Kernel, *, native_f16: bool) -> Kernel:
    """Leave no cast of a 16-bit float, except between float16 and float32 if that is native."""

    def is_narrow_cast(op: Op) -> bool:
        values = (*op.operands, *op.results)
        return op.opcode == "cast" and any(value.type.is_narrow_float for value in values)

    # A chain of bfloat16 ops rounds at each step, but need not pack the halves and unpack them.
    widened: dict[Value, Value] = {}

    def widen(x: Value) -> Value:
        if x.type == bf16:
            return widened[x] if x in widened else (x.bitcast(u16).cast(u32) << 16).bitcast(f32)
        if x.type == f16:
            return x.cast(f32) if native_f16 else _from_f16(x)
        return x

    def narrow(x: Value, to: Type) -> Value:
        if to == bf16:
            rounded = _round_to_bf16(x.cast(f32))  # torch too rounds a float64 twice
            packed = (rounded.bitcast(u32) >> 16).cast(u16).bitcast(bf16)
            widened[packed] = rounded
            return packed
        if to == f16:
            x = _round_to_odd(x) if x.type == f64 else x.cast(f32)
            return x.cast(f16) if native_f16 else _to_f16(x)
        return x.cast(to)

    def rule(builder: Builder, op: Op, operands: Sequence[Value]) -> list[Value] | None:
        return [narrow(widen(operands[0]), op.result.type)] if is_narrow_cast(op) else None

    return rewrite(kernel, rule) if any(map(is_narrow_cast, kernel.walk())) else kernel


def _nudged(bits: Value, count: int) -> Value:
    """Bits that round to the nearest, and on a tie to even, once the last `count` are cut off."""
    return bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)


def _round_to_bf16(x: Value) -> Value:
    return (x.ne(x).select(0x7FC0_0000, _nudged(x.bitcast(u32), 16)) & 0xFFFF_0000).bitcast(f32)


def _round_to_odd(x: Value) -> Value:
    """Truncate to float32 and set the last bit if inexact, so that a second rounding is right."""
    nearest = x.cast(f32)
    back = nearest.cast(f64)
    truncated = nearest.bitcast(u32) - (abs(back) > abs(x)).cast(u32)
    return (truncated | back.ne(x).cast(u32)).bitcast(f32)


def _to_f16(x: Value) -> Value:
    size = abs(x)
    normal = _nudged(size.bitcast(u32) - _REBIAS, 13) >> 13
    # The floats from 0.5 up are 2**-24 apart, as float16's subnormals are, so the sum rounds.
    subnormal = (size + 0.5).bitcast(u32) & 0x7FF
    bits = (size < 2.0**-14).select(subnormal, normal)
    bits = x.ne(x).select(0x7E00, (size >= 2.0**16).select(0x7C00, bits))
    return (bits | (x.bitcast(u32) >> 16) & 0x8000).cast(u16).bitcast(f16)


def _from_f16(x: Value) -> Value:
    bits = x.bitcast(u16).cast(i32)
    size = bits & 0x7FFF
    normal = (size << 13) + _REBIAS
    subnormal = (size.cast(f32) * 2.0**-24).bitcast(i32)
    wide = (size < 0x400).select(subnormal, (size >= 0x7C00).select(normal + _REBIAS, normal))
    return (wide | (bits & 0x8000) << 16).bitcast(f32)
