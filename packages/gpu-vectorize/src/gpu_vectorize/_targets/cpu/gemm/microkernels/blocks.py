"""Microkernels for operands that are both quantised in blocks along K.

A block of a row is `a * s`, and the same of a column is `(w - z) * t`. The products of `a` and `w`
are summed as integers, and the rest is done once for the block, in float32:

    sum((a * s) * (w - z) * t) = (sum(a * w) * s + z * offset) * t,  with offset = -s * sum(a)

A row's header has each block's `s`, and then each block's `offset`. If all columns have one `z`,
the offsets include it. 32 products of 4 bits by 8 cannot saturate two 16-bit sums.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from llvmlite import ir as ll

from gpu_vectorize._ir import f32, i32
from gpu_vectorize._targets.cpu.gemm.formats import WORD_BYTES
from gpu_vectorize._targets.cpu.gemm.microkernels.dots import I16, Dots, has_saturating_pairs
from gpu_vectorize._targets.cpu.gemm.microkernels.microkernel import InMemory, Microkernel, Run
from gpu_vectorize._targets.cpu.native.words import Variable, Word
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._targets.llvm.values import I32

LONGEST_BLOCK = 32
_SPARE_REGISTERS = 10


def write_blocks(k: Microkernel) -> None:
    b, form, dots = k.b, k.format, Dots(k.b, k.processor)
    sums, floats = k.zeros(ll.FloatType()), values.register_type(f32, k.lanes)
    is_in_memory = 2 * k.rows * k.vectors + _SPARE_REGISTERS > k.processor.registers
    if is_in_memory:
        k.store(sums, f32)
    places: Sequence[Sequence[InMemory | Variable]] = k.results(f32) if is_in_memory else sums
    stride = k.operands.row_header_bytes
    with k.runs() as run, k.f.for_(0, k.operands.run_bytes, form.block) as at:
        k.prefetch(form.block // form.per_word)
        products = _block_products(k, dots, run, at)
        scales = k.header_line(run, 0)
        zeros = k.header_line(run, 1) if form.zero is None else None
        header = k.row_header + (run.offset + at) // form.block * WORD_BYTES
        for row, totals in enumerate(places):
            scale, offset = (k.broadcast(header + stride * row, x, f32) for x in (0, stride // 2))
            for n, total in enumerate(totals):
                shift = b.fmul(offset, zeros[n]) if zeros else offset
                product = b.sitofp(next(products), floats)
                term = values.intrinsic(b, "fmuladd", product, scale, shift)
                total.set(values.intrinsic(b, "fmuladd", term, scales[n], total.get()))
    if not is_in_memory:
        k.store(sums, f32)


def _block_products(k: Microkernel, dots: Dots, run: Run, at: Word) -> Iterator[ll.Value]:
    """`sum(a * w)` for each row and vector."""
    if k.format.bits == 4 and has_saturating_pairs(k.processor):
        return map(dots.widened, _in_16_bits(k, dots, run, at))
    sums, panels = k.zeros(I32), [k.f.variable(x + k.in_panel(at)) for x in run.panels]
    with k.f.for_(at, at + k.format.block, k.bytes_per_line) as first:
        for step, words in enumerate(_quads(k, [x.now for x in panels], 0)):
            place = first + step * WORD_BYTES
            for part in dots.parts:
                weights = [dots.part(x, part, is_first=True) for x in words]
                for start, row in zip(run.rows, sums, strict=True):
                    quad = dots.part(k.broadcast(start, place, i32), part, is_first=False)
                    for weight, total in zip(weights, row, strict=True):
                        total.set(dots.add_products(total.get(), weight, quad))
        for each in panels:
            each.now += k.line_bytes
    return (total.get() for row in sums for total in row)


def _in_16_bits(k: Microkernel, dots: Dots, run: Run, at: Word) -> Iterator[ll.Value]:
    sums, panels = k.zeros(I16, 2), [x + k.in_panel(at) for x in run.panels]
    lines = range(k.format.block // k.format.per_word)
    for step, weights in enumerate(x for line in lines for x in _quads(k, panels, line)):
        for start, row in zip(run.rows, sums, strict=True):
            quad = k.broadcast(start, at + step * WORD_BYTES, i32)
            for weight, total in zip(weights, row, strict=True):
                pairs = dots.pairs(weight, quad)
                total.set(dots.add(total.get(), pairs) if step else pairs)
    return (total.get() for row in sums for total in row)


def _quads(k: Microkernel, panels: Sequence[Word], line: int) -> Iterator[Sequence[ll.Value]]:
    """The weights of a line, four to a lane."""
    if k.format.bits == 8:
        yield k.line(panels, line)
        return
    for shift in 0, 4:
        words = (k.b.lshr(x, values.like(x, shift)) for x in k.line(panels, line))
        yield [k.b.and_(x, values.like(x, 0x0F0F0F0F)) for x in words]
