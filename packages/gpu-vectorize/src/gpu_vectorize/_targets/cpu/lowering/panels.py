"""Putting a matmul's second operand into panels. For frozen weights, all of this is hoisted."""

from __future__ import annotations

import functools
import operator

from gpu_vectorize._ir import Type, Value, f32, i32, scalar_type, u32
from gpu_vectorize._targets.cpu.gemm.formats import FLOAT32, Format
from gpu_vectorize._targets.cpu.gemm.microkernels.integers import BOUNDS, SCHEDULE_PREFIX
from gpu_vectorize._targets.cpu.lowering.nodes import Pack, Schedule
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.nodes import Input
from gpu_vectorize._tensor.ir.sizes import Size, ceildiv, is_static, same
from gpu_vectorize._tensor.ir.strides import row_major
from gpu_vectorize._tensor.ir.tensor import Tensor


def unbroadcast(x: Tensor) -> Tensor:
    """With one matrix along each axis on which they are all the same."""
    return ops.distinct(x, range(x.ndim - 2))


def packed(x: Tensor, processor: Processor, form: Format = FLOAT32) -> Tensor:
    """A matrix of (K, N) as (panels, lines, width). K must be whole words."""
    whole, columns = x.shape[:-2], x.shape[-1]
    x, widths = _words(ops.in_memory(unbroadcast(x)), form), form.register_tiles(processor)
    width = max(widths)
    if is_static(columns):
        # A narrow panel has less padding, but loads more for each multiplication.
        width = min(widths, key=lambda width: ceildiv(columns, width) * (width + min(widths) / 3))
    shape = (*x.shape[:-2], ceildiv(columns, width), x.shape[-2], width)
    pack = Pack(f32 if form == FLOAT32 else u32, shape, row_major(shape), (x,))
    return pack.whole.expand((*whole, *shape[-3:]))


def _words(x: Tensor, form: Format) -> Tensor:
    """A matrix at each of whose elements a word starts."""
    count, depth = form.per_word, x.ndim - 2
    by_word = x.split_axis(depth, x.shape[depth] // count, count)
    weights = [by_word.select(depth + 1, n) for n in range(count)]
    is_adjacent = same(x.strides[depth], 1) and isinstance(x.node, Input)
    if count == 1 or (is_adjacent and form.bits == x.type.bits):
        return weights[0]
    return ops.map(_word, form, *weights)


def _word(form: Format, *weights: Value) -> Value:
    unsigned = (x.bitcast(scalar_type("uint", x.type.bits)).cast(u32) for x in weights)
    return functools.reduce(operator.or_, (x << form.shift(n) for n, x in enumerate(unsigned)))


def schedules(panels: Tensor, lines: Size) -> Tensor:
    """Those of exact integers, for runs of so many lines."""
    node = panels.node
    shape = (*node.shape[:-2], node.shape[-2] // lines, len(BOUNDS) * (SCHEDULE_PREFIX + lines))
    schedule = Schedule(i32, shape, row_major(shape), (node.whole,)).whole
    return schedule.expand((*panels.shape[:-2], *shape[-2:]))


def headers(lines: list[Tensor], runs: Size, width: int, type_: Type) -> Tensor:
    """From some matrices of (blocks, N) to (panels, runs, lines, width). A block has whole runs."""
    parts = []
    for x in lines:
        *batch, blocks, columns = x.shape
        x = ops.pad(ops.cast(x, type_), x.ndim - 1, 0, -columns % width).unsqueeze(-2)
        x = x.expand((*batch, blocks, runs // blocks, x.shape[-1]))
        x = ops.reshape(x, (*batch, runs, x.shape[-1] // width, width))
        parts.append(x.transpose(-2, -3).unsqueeze(-2))
    shape = (*parts[0].shape[:-2], len(parts), width)
    return ops.concat(parts, len(shape) - 2, row_major(shape))
