"""Seeing through a matmul's operand, to the narrower numbers that it was made from."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple

from gpu_vectorize._ir import Type, Value, bf16, f16, i8, i32, u8
from gpu_vectorize._targets.cpu.lowering.sources import Source, source_of
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.interpreter import Interpreter
from gpu_vectorize._tensor.ir.launches import Misspeculation
from gpu_vectorize._tensor.ir.nodes import Dequantize, Input, Node
from gpu_vectorize._tensor.ir.sizes import Shape, Size, is_static, same
from gpu_vectorize._tensor.ir.tensor import Tensor, replaced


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
    source = source_of(x)
    view, narrow = source.view, [bf16, i8, u8, *([f16] if processor.has_f16_casts else [])]
    if isinstance(view.node, Dequantize):
        return _dequantized(source, x.shape, depth % x.ndim, view.node.bits)
    return Factor(source.joined(x.shape), view.type.bits) if view.type in narrow else None


def _dequantized(source: Source, shape: Shape, depth: int, bits: int) -> Factor | None:
    if bits > 8 or not (operands := source.operands()):
        return None
    values, *others = operands

    def is_constant(axis: int) -> bool:
        return all(same(each.view.strides[axis], 0) for each in others)

    in_block = list(takewhile(is_constant, reversed(values.parts_of(depth))))
    blocks = math.prod(values.view.shape[n] for n in values.parts_of(depth) if n not in in_block)
    if not (in_block and is_static(blocks)):
        return None
    firsts = (Source(ops.distinct(view, in_block), origins) for view, origins in others)
    zero, *scale = (each.joined(replaced(shape, depth, blocks)) for each in firsts)
    number, bits = only_integer(zero), 4 if bits <= 4 else 8
    return Factor(values.joined(shape), bits, zero if number is None else number, *scale)


def only_integer(x: Tensor) -> int | None:
    """The value of all the elements, if they are known to have one."""
    array = Interpreter().evaluate(ops.distinct(x)) if x.type.is_integer else None
    return None if array is None or array.min() != array.max() else int(array.min())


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


def padded_blocks(x: Tensor, axis: int, blocks: Size, multiple: int) -> Tensor:
    """With zeros at the end of each block along an axis."""
    block = x.shape[axis] // blocks
    if not (extra := -block % multiple):
        return x
    parts = ops.pad(x.split_axis(axis, blocks, block), axis + 1, 0, extra)
    return ops.reshape(parts, replaced(x.shape, axis, blocks * (block + extra)))


def speculated(x: Tensor) -> Tensor:
    """The result of a shortcut that is right where it is finite. Otherwise the launch fails."""
    return ops.map(_finite, x)


def _finite(x: Value) -> Value:
    x.builder.check(abs(x) < math.inf, Misspeculation, "a convolution is not finite")
    return x
