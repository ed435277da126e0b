"""The microkernel of Winograd's transforms: `L @ patch @ L.T`, for a small constant matrix `L`.

Its lanes are channels, and it has the signature of `multiply`. A tile is one line of patches. The
parts of a patch that lie outside the source are read as zeros, and those outside the result are
dropped, so nothing is padded or cropped in memory.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from llvmlite import ir as ll

from gpu_vectorize._ir import f32
from gpu_vectorize._targets.cpu.gemm.formats import WORD_BYTES
from gpu_vectorize._targets.cpu.gemm.microkernels.microkernel import InMemory
from gpu_vectorize._targets.cpu.gemm.operations import Matrix, Patches
from gpu_vectorize._targets.cpu.native.jit import Recipe, runtime_code
from gpu_vectorize._targets.cpu.native.records import view
from gpu_vectorize._targets.cpu.native.words import NativeFunction, Word
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.llvm import values

MOST_COLUMNS = 256  # of a tile
# A line of zeros for what lies outside the source, and a line to write what is dropped.
SCRATCH_BYTES = 2 * MOST_COLUMNS * WORD_BYTES


@functools.cache
def multiplier(matrix: Matrix, processor: Processor) -> int:
    recipe = Recipe(f"transform {matrix}", functools.partial(_write, matrix, processor.float_lanes))
    return runtime_code(recipe, processor)["multiply"]


def _write(matrix: Matrix, lanes: int) -> ll.Module:
    f, inputs, outputs = NativeFunction(ll.Module(), "multiply", 9), len(matrix[0]), len(matrix)
    out, out_stride, factors, address, first_row, rows, first_column, columns, zeros = f.arguments
    patches, dropped, b = view(Patches, address), zeros + SCRATCH_BYTES // 2, f.builder
    sources, targets = f.array(inputs * inputs), f.array(outputs * outputs)
    down, across, line = patches.down, patches.across, first_row // patches.down.result_step
    with f.for_(0, columns, lanes) as column:
        zero = values.constant(values.register_type(f32, lanes), 0)
        InMemory(zeros + column * WORD_BYTES, f32, lanes).set(zero)

    with f.for_(0, across.patches) as patch:
        corner = factors[0] + first_column * WORD_BYTES
        corner += line * down.patch_stride + patch * across.patch_stride
        with f.for_(0, inputs) as i, f.for_(0, inputs) as j:
            y, x = line * down.step + i - down.before, patch * across.step + j - across.before
            is_inside = b.and_(b.and_(y >= 0, y < down.length), b.and_(x >= 0, x < across.length))
            source = corner + (i - down.before) * down.stride + (j - across.before) * across.stride
            sources[i * inputs + j] = f.choose(is_inside, source, zeros)
        with f.for_(0, outputs) as i, f.for_(0, outputs) as j:
            start = patch * across.result_step + j
            row = i * patches.result_width + start
            is_inside = b.and_(row < rows, start < patches.result_end)
            targets[i * outputs + j] = f.choose(is_inside, out + row * out_stride, dropped)
        whole = columns & -lanes
        with f.for_(0, whole, lanes) as column:
            _transform(f, matrix, sources, targets, column, lanes, None)
        with b.if_then(whole < columns):
            mask = values.first_lanes(b, (columns - whole).value, lanes)
            _transform(f, matrix, sources, targets, whole, lanes, mask)
    f.give()
    return f.function.module


def _transform(
    f: NativeFunction,
    matrix: Matrix,
    sources: Word,
    targets: Word,
    column: Word,
    lanes: int,
    mask: ll.Value | None,
) -> None:
    """One vector of channels of one patch. The two tables have an address for each pixel."""
    b, size, offset = f.builder, len(matrix[0]), column * WORD_BYTES

    def load(number: int) -> ll.Value:
        place = sources[number] + offset
        if mask is None:
            return InMemory(place, f32, lanes).get()
        return values.masked_load(b, place.pointer, values.register_type(f32, lanes), mask)

    lines = [_times(b, matrix, [load(i * size + j) for j in range(size)]) for i in range(size)]
    for j, halfway in enumerate(zip(*lines, strict=True)):
        for i, result in enumerate(_times(b, matrix, halfway)):
            InMemory(targets[i * len(matrix) + j] + offset, f32, lanes).set(result)


def _times(b: ll.IRBuilder, matrix: Matrix, vector: Sequence[ll.Value]) -> list[ll.Value]:
    results = []
    for row in matrix:
        # A factor of 1 comes first, where it needs no instruction.
        terms = [(factor, x) for factor, x in zip(row, vector, strict=True) if factor]
        (factor, x), *others = sorted(terms, key=lambda term: term[0] != 1)
        total = x if factor == 1 else b.fmul(values.like(x, factor), x)
        for factor, x in others:
            total = values.intrinsic(b, "fmuladd", values.like(x, factor), x, total)
        results.append(total)
    return results
