"""Seeing through a matmul's operand, to the narrower numbers that it was made from."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gpu_vectorize._ir import Type, Value, bf16, f16, f32, i8, i32, u8
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.accesses import Split, operand_views
from gpu_vectorize._tensor.ir.interpreter import Interpreter
from gpu_vectorize._tensor.ir.launches import Misspeculation
from gpu_vectorize._tensor.ir.nodes import Dequantize, Input, Map, Node
from gpu_vectorize._tensor.ir.sizes import Size, is_static, same
from gpu_vectorize._tensor.ir.tensor import Tensor, replaced
from gpu_vectorize._tensor.library.quantization import dequantize


class Context(NamedTuple):
    processor: Processor
    is_frozen: Callable[[Node], bool]
    speculate: bool


class Factor(NamedTuple):
    """An operand as `(values - zero) * scale`. The values have `bits`.

    `zero` and `scale` have the axes of the values, but along K only an element for each block.
    """

    values: Tensor
    bits: int
    zero: Tensor | int = 0
    scale: Tensor | None = None

    def map(self, view: Callable[[Tensor], Tensor]) -> Factor:
        values, zero, scale = (
            view(x) if isinstance(x, Tensor) else x for x in (self.values, self.zero, self.scale)
        )
        return Factor(values, self.bits, zero, scale)  # type: ignore[arg-type]

    def blocks(self, axis: int) -> Size:
        """How many there are along this axis."""
        parts = (x for x in (self.zero, self.scale) if isinstance(x, Tensor))
        return next((x.shape[axis] for x in parts), 1)

    def in_type(self, type_: Type) -> Factor:
        """The same numbers as uint8 or as int8, by way of another zero point."""
        if self.values.type == type_:
            return self
        shift, zero = 128 if type_ == u8 else -128, self.zero
        zero = ops.map(_shifted, zero, shift) if isinstance(zero, Tensor) else zero + shift
        return self._replace(values=ops.map(_flipped, self.values, type_), zero=zero)

    def zero_in(self, type_: Type) -> Tensor:
        zero = self.zero
        return ops.cast(zero, type_) if isinstance(zero, Tensor) else ops.scalar(zero, type_)


def _shifted(zero: Value, shift: int) -> Value:
    return (zero.cast(i32) if zero.type.is_integer else zero) + shift


def _flipped(x: Value, type_: Type) -> Value:
    return (x.bitcast(u8) ^ 128).bitcast(type_)


def as_factor(x: Tensor, depth: int, processor: Processor) -> Factor | None:
    """`depth` is the axis of K. Blocks may lie only along that."""
    if isinstance(x.node, Dequantize):
        return _dequantized(x, depth % x.ndim, x.node.bits)
    narrow = [bf16, i8, u8, *([f16] if processor.has_f16_casts else [])]
    while isinstance(x.node, Map) and _is_exact_cast(x.node):
        if not isinstance(views := operand_views(x), list):
            break
        (x,) = views
    return Factor(x, x.type.bits) if x.type in narrow else None


def _is_exact_cast(node: Map) -> bool:
    opcodes, sources = [op.opcode for op in node.kernel.ops], [x.type for x in node.operands]
    if opcodes != ["cast"] or len(sources) != 1 or node.type.kind != "float":
        return False
    return sources[0].bits < node.type.bits and not node.kernel.arguments[0].is_position


def _dequantized(x: Tensor, depth: int, bits: int) -> Factor | None:
    views, blocks = operand_views(x), 1
    if isinstance(views, Split) and views.loop == depth:
        blocks = x.shape[depth] // views.factor
        views = operand_views(x.split_axis(depth, blocks, views.factor))
    elif isinstance(views, list):
        views = [each.unsqueeze(depth) for each in views]
    if bits > 8 or not isinstance(views, list) or not is_static(blocks):
        return None
    values, *others = views
    if not all(same(each.strides[depth + 1], 0) for each in others):
        return None
    zero, *scale = (each.select(depth + 1, 0) for each in others)
    values = ops.reshape(values, x.shape)
    number = _only_integer(zero)
    return Factor(values, 4 if bits <= 4 else 8, zero if number is None else number, *scale)


def _only_integer(x: Tensor) -> int | None:
    """The value of all the elements, if they are known to have one."""
    array = Interpreter().evaluate(ops.distinct(x)) if x.type.is_integer else None
    return None if array is None or array.min() != array.max() else int(array.min())


def regularized(left: Tensor, right: Tensor, context: Context) -> tuple[Tensor, Tensor] | None:
    """Operands with the same product, if `right` is a quantised weight that is no `Factor`."""
    node = right.node
    if not (isinstance(node, Dequantize) and node.type == f32 and context.is_frozen(node)):
        return None
    if node.bits > 8 or as_factor(right, -2, context.processor):
        return None
    views = operand_views(right)
    if isinstance(views, list):
        return _with_scales_moved(left, views, node.bits)
    return _in_whole_blocks(left, right, context.processor)


def _with_scales_moved(
    left: Tensor, views: list[Tensor], bits: int
) -> tuple[Tensor, Tensor] | None:
    """A scale for each step along K multiplies `left`. bfloat16 holds any difference of bytes."""
    q, zero, scale = views
    if not (same(scale.strides[-1], 0) and zero.type.is_integer):
        return None
    scales = ops.cast(ops.distinct(scale).transpose(-1, -2), f32)
    if (number := _only_integer(zero)) is None:
        weights = ops.cast(ops.map(_centred, q, zero, i8 if bits < 8 else bf16), f32)
    else:
        weights = dequantize(q, ops.scalar(number, zero.type), ops.scalar(1, f32), bits)
    return ops.multiply(left, scales), weights


def _centred(q: Value, zero: Value, type_: Type) -> Value:
    return (q.cast(f32) - zero.cast(f32)).cast(type_)


def _in_whole_blocks(
    left: Tensor, right: Tensor, processor: Processor
) -> tuple[Tensor, Tensor] | None:
    """The rest of a partial last block is there in the node, and is multiplied by zeros."""
    axes = zip(right.node.shape, right.node.strides, strict=True)
    block = next((n for n, stride in axes if n != 1 and same(stride, right.strides[-2])), 1)
    extra = -right.shape[-2] % block
    whole = replace(right, shape=replaced(right.shape, right.ndim - 2, right.shape[-2] + extra))
    if not (extra and as_factor(whole, -2, processor)):
        return None
    return ops.pad(left, left.ndim - 1, 0, extra), whole


def is_weight(factor: Factor, context: Context) -> bool:
    """Whether it is worth keeping narrow. An activation is quicker to widen than to pack."""
    node = factor.values.node
    return context.is_frozen(node) or (isinstance(node, Input) and is_static(*node.shape))


def lengthened(factor: Factor, axis: int, multiple: int) -> Factor:
    """With zeros at the end of an axis that is one block."""
    values = factor.values
    if not (extra := -values.shape[axis] % multiple):
        return factor
    filler = factor.zero_in(values.type).expand(replaced(values.shape, axis, 1))
    return factor._replace(values=ops.pad(values, axis, 0, extra, filler))


def speculated(x: Tensor) -> Tensor:
    """The result of a shortcut that is right where it is finite. Otherwise the launch fails."""
    return ops.map(_finite, x)


def _finite(x: Value) -> Value:
    x.builder.check(abs(x) < math.inf, Misspeculation, "a convolution is not finite")
    return x
