"""The microkernel of a mixture's experts. It has the signature of `multiply`.

An expert often has only a row or two, which would not repay packing its weights. So both operands
are read where they lie: the lanes run along K, and are added up at the end. The weights of an
expert without rows are never touched.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir as ll

from gpu_vectorize._ir import Type, f32
from gpu_vectorize._targets.cpu.gemm.formats import WORD_BYTES
from gpu_vectorize._targets.cpu.gemm.microkernels.microkernel import as_float
from gpu_vectorize._targets.cpu.gemm.operations import GroupedLaunch
from gpu_vectorize._targets.cpu.native.jit import Recipe, runtime_code
from gpu_vectorize._targets.cpu.native.records import view
from gpu_vectorize._targets.cpu.native.words import NativeFunction, Variable, Word, prefetch
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._tensor.ir.sizes import Size

ROWS, COLUMNS = 4, 3  # of sums. It may write up to the next multiple of the columns


class Groups(NamedTuple):
    groups: Size
    depth: Size
    row_stride: Size
    group_stride: Size
    column_stride: Size


def prepare(launch: GroupedLaunch, processor: Processor) -> tuple[int, Groups]:
    """The function and its record."""
    return _compiled(launch.type, processor), Groups(*launch[2:])


@functools.cache
def _compiled(type_: Type, processor: Processor) -> int:
    recipe = Recipe(f"grouped {type_}", functools.partial(_write_multiply, type_, processor))
    return runtime_code(recipe, processor)["multiply"]


def _write_multiply(type_: Type, processor: Processor) -> ll.Module:
    module = ll.Module()
    kernels = {n: _microkernel(module, n, type_, processor) for n in range(1, ROWS + 1)}
    f = NativeFunction(module, "multiply", 9)
    out, out_stride, factors, address, first_row, rows, first_column, columns, _ = f.arguments
    shape, start, weights = view(Groups, address), f.variable(0), f.array(COLUMNS)
    with f.for_(0, shape.groups) as group:
        # Whatever the ends are, each row of the tile is taken at most once.
        stop = f.greatest(f.least(factors[2][group] - first_row, rows), start.now)
        matrix = factors[1] + group * shape.group_stride + first_column * shape.column_stride
        with f.builder.if_then(start.now < stop), f.for_(0, columns, COLUMNS) as column:
            for n in range(COLUMNS):
                weights[n] = matrix + f.least(column + n, columns - 1) * shape.column_stride
            with f.for_(start.now, stop, ROWS) as row:
                corner = out + row * out_stride + column * WORD_BYTES
                source = factors[0] + (first_row + row) * shape.row_stride
                for count, kernel in kernels.items():
                    with f.builder.if_then(f.least(stop - row, ROWS).eq(count)):
                        f.address(kernel)(corner, out_stride, source, weights, address)
        start.now = stop
    with f.for_(start.now, rows) as row, f.for_(0, columns) as column:
        place = out + row * out_stride + column * WORD_BYTES
        values.store(f.builder, ll.FloatType()(0), place.pointer, f32)
    f.give()
    return module


def _microkernel(module: ll.Module, rows: int, type_: Type, processor: Processor) -> ll.Function:
    f, lanes = NativeFunction(module, f"microkernel{rows}", 5), processor.float_lanes
    (out, out_stride, source, weights, address), b = f.arguments, f.builder
    shape, zero = view(Groups, address), values.constant(values.register_type(f32, lanes), 0)
    sums = [[Variable(f, zero) for _ in range(COLUMNS)] for _ in range(rows)]
    starts = [source + shape.row_stride * row for row in range(rows)]
    columns, ahead = [weights[n] for n in range(COLUMNS)], shape.column_stride * COLUMNS

    def step(at: Word, load: Callable[[Word, Type], ll.Value]) -> None:
        places = [column + at * type_.itemsize for column in columns]
        vectors = [as_float(b, load(place, type_), type_, processor) for place in places]
        if rows < ROWS:  # then the weights come from memory
            for place in places:
                prefetch(place + ahead, level=2)
        for start, totals in zip(starts, sums, strict=True):
            x = load(start + at * WORD_BYTES, f32)
            for weight, total in zip(vectors, totals, strict=True):
                total.set(values.intrinsic(b, "fmuladd", x, weight, total.get()))

    whole = shape.depth & -lanes
    with f.for_(0, whole, lanes) as at:
        step(at, lambda place, kind: values.load(b, place.pointer, kind, lanes))
    with b.if_then(whole < shape.depth):
        mask = values.first_lanes(b, (shape.depth - whole).value, lanes)
        step(
            whole,
            lambda x, kind: values.masked_load(b, x.pointer, values.memory_type(kind, lanes), mask),
        )
    for row, totals in enumerate(sums):
        for column, total in enumerate(totals):
            value = total.get()
            while values.lanes_of(value) > 2:
                value = b.fadd(*values.halves(b, value))
            value = b.fadd(*(b.extract_element(value, values.I32(n)) for n in range(2)))
            values.store(b, value, (out + out_stride * row + column * WORD_BYTES).pointer, f32)
    f.give()
    return f.function
