"""A matmul that a kernel asks for as it runs, in float32 or float64; see `codegen.products`.

Nothing can be packed ahead. So each chunk takes a block of the result, and goes along K in short
runs. It packs one panel of the right operand at a time, and multiplies a few rows by that with a
microkernel of `gemm`. A single row has no use for a panel, and reads the matrix where it lies.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir as ll

from gpu_vectorize._ir import Type, f32, f64
from gpu_vectorize._targets.cpu.codegen.products import Product
from gpu_vectorize._targets.cpu.gemm.formats import FLOAT32
from gpu_vectorize._targets.cpu.gemm.microkernels.floats import write_floats
from gpu_vectorize._targets.cpu.gemm.microkernels.microkernel import Microkernel, Operands, Shape
from gpu_vectorize._targets.cpu.native.chunks import RUN_CHUNKS, run_chunks_address
from gpu_vectorize._targets.cpu.native.interrupts import Countdown
from gpu_vectorize._targets.cpu.native.jit import Recipe, runtime_code, want_loop_passes
from gpu_vectorize._targets.cpu.native.records import encode, view
from gpu_vectorize._targets.cpu.native.words import Int, NativeFunction, Variable, Word
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.cpu.tiling.staging import MatrixView, emit_transpose
from gpu_vectorize._targets.llvm import values

_RUN = 256  # along K. Sums that start again so often are as accurate as BLAS's.
_ROWS, _COLUMNS = 120, 256  # of a block
_TILE_VECTORS = 2  # across a panel
# For a single row: a run, the columns of a block, and how many are taken at once if they are dense.
_ROW_RUN, _ROW_COLUMNS, _DOTS = 4096, 512, 4
_ANY_ORDER = ("reassoc", "contract")
_SHARED_TERMS = 1 << 17  # from which a matmul is worth the threads


@functools.cache
def matmul_address(type_: Type, processor: Processor) -> int:
    recipe = Recipe(f"matmul {type_}", functools.partial(_write_matmul, type_, processor))
    imports = {RUN_CHUNKS: run_chunks_address()}
    return runtime_code(recipe, processor, imports=imports)["matmul"]


def _write_matmul(type_: Type, processor: Processor) -> ll.Module:
    want_loop_passes(module := ll.Module())
    f = NativeFunction(module, "matmul", 4)
    pool, threads, scratch, address = f.arguments
    product, when = view(Product, address), f.builder.if_then
    product.scratch = scratch
    with when(f.least(product.rows, product.columns) < 1):
        f.give()
    down, across = _grid(f, product)
    functions = (
        _Block(module, type_, processor).write(_Block.single_row, _ROW_RUN),
        _Block(module, type_, processor).write(_Block.panels, _RUN),
    )
    function = f.choose(product.rows.eq(1), *map(f.address, functions))
    terms = f.least(product.rows * product.columns, _SHARED_TERMS) * product.depth
    with when(f.builder.and_(terms >= _SHARED_TERMS, threads > 1)):
        f.give(f.extern(RUN_CHUNKS)(pool, threads, scratch, function, address, down * across))
    with f.for_(0, down * across) as chunk, when(function(address, chunk).ne(0)):
        f.give(1)
    f.give()
    return module


def _write_microkernel(module: ll.Module, type_: Type, processor: Processor) -> tuple[Any, int]:
    """The microkernel, and the rows that it takes."""
    words = _TILE_VECTORS * processor.float_lanes
    shape = Shape(FLOAT32.register_tiles(processor)[words], _TILE_VECTORS, words)
    kernel = Microkernel(module, FLOAT32, shape, processor)
    (write_floats if type_ == f32 else _write_doubles)(kernel)
    return kernel.finish(), shape.rows


def _write_doubles(k: Microkernel) -> None:
    """A float64 is two words of a panel's line, which no format of `gemm` has."""
    b, lanes = k.b, k.lanes // 2
    doubles = values.register_type(f64, lanes)
    zero = values.constant(doubles, 0)
    sums = [[Variable(k.f, zero) for _ in range(k.vectors)] for _ in range(k.rows)]
    with k.runs() as run, k.f.for_(0, k.operands.run_bytes, f64.itemsize) as at:
        line = k.line([x + at * (k.line_bytes // f64.itemsize) for x in run.panels], 0)
        for start, row in zip(run.rows, sums, strict=True):
            element = values.splat(b, values.load(b, (start + at).pointer, f64), lanes)
            for words, total in zip(line, row, strict=True):
                weights = b.bitcast(words, doubles)
                total.set(values.intrinsic(b, "fmuladd", element, weights, total.get()))
    k.store(sums, f64)


def _grid(f: NativeFunction, product: Any) -> tuple[Word, Word]:
    """How many blocks lie down the result, and across it."""
    for_row = f.choose(product.right_down < product.right_across, 16 * _DOTS, _ROW_COLUMNS)
    width = f.choose(product.rows.eq(1), for_row, _COLUMNS)
    return (product.rows + _ROWS - 1) // _ROWS, (product.columns + width - 1) // width


class _Block:
    """The function for one chunk. Its views start at the block's corner."""

    def __init__(self, module: ll.Module, type_: Type, processor: Processor) -> None:
        self._f = f = NativeFunction(module, module.get_unique_name("block"), 2)
        f.function.linkage = "internal"
        width = _TILE_VECTORS * processor.vector_bits // type_.bits
        self._type, self._size, self._width = type_, type_.itemsize, width
        self._processor = processor
        address, chunk = f.arguments
        p = view(Product, address)
        down, across = _grid(f, p)
        top, bottom = (p.rows * (chunk // across + n) // down for n in (0, 1))
        panels = (p.columns + (width - 1)) // width
        first, end = (panels * (chunk % across + n) // across * width for n in (0, 1))
        self._rows, self._columns, self._depth = (
            bottom - top,
            f.least(end, p.columns) - first,
            p.depth,
        )
        self._left = MatrixView(p.left, p.left_down, p.left_across).moved(top, 0)
        self._right = MatrixView(p.right, p.right_down, p.right_across).moved(0, first)
        self._out = MatrixView(p.out, p.out_down, p.out_across).moved(top, first)
        self._countdown = Countdown(f, p.scratch)

    def write(self, add_run: Callable[[_Block, Word, Word], None], run: int) -> ll.Function:
        f = self._f
        self._each(self._rows, self._columns, [self._out], self._clear)
        with f.for_(0, self._depth, run) as start:
            add_run(self, start, f.least(self._depth - start, run))
            self._countdown.spend(self._rows * self._columns * run)
        f.give()
        return f.function

    def single_row(self, start: Word, length: Word) -> None:
        b, size = self._f.builder, self._size
        is_dense = b.and_(self._left.column_stride.eq(size), self._right.row_stride.eq(size))
        with b.if_else(is_dense) as (by_columns, by_rows):
            with by_columns:
                self._dot_columns(start, length)
            with by_rows:
                self._add_rows(start, length)

    def _dot_columns(self, start: Word, length: Word) -> None:
        f, b, type_ = self._f, self._f.builder, self._type
        with f.for_(0, self._columns, _DOTS) as column:
            columns = (f.least(column + n, self._columns - 1) for n in range(_DOTS))
            firsts = [self._left.at(0, start), *(self._right.at(start, x) for x in columns)]
            sums = [Variable(f, values.register_type(type_)(0)) for _ in range(_DOTS)]
            with f.for_(0, length) as k:
                places = (values.offset(b, x.pointer, (k * self._size).value) for x in firsts)
                factor, *terms = (values.load(b, place, type_) for place in places)
                for total, term in zip(sums, terms, strict=True):
                    total.set(
                        b.fadd(
                            total.get(), b.fmul(factor, term, flags=_ANY_ORDER), flags=_ANY_ORDER
                        )
                    )
            for n, total in enumerate(sums):
                with b.if_then(column + n < self._columns):
                    out = self._out.at(0, column + n)
                    values.store(b, b.fadd(self._load(out), total.get()), out.pointer, type_)

    def _add_rows(self, start: Word, length: Word) -> None:
        sums = self._buffer(1, _ROW_COLUMNS + self._width)
        self._each(1, self._columns, [sums], self._clear)
        with self._f.for_(start, start + length) as k:
            factor = self._load(self._left.at(0, k))

            def add_term(total: ll.Value, source: ll.Value) -> None:
                b = self._f.builder
                terms = (
                    factor,
                    values.load(b, source, self._type),
                    values.load(b, total, self._type),
                )
                values.store(b, values.intrinsic(b, "fmuladd", *terms), total, self._type)

            self._each(1, self._columns, [sums, self._right.moved(k, 0)], add_term)
        self._each(1, self._columns, [self._out, sums], self._add)

    def panels(self, start: Word, length: Word) -> None:
        f, b, width = self._f, self._f.builder, self._width
        microkernel, tile_rows = _write_microkernel(b.module, self._type, self._processor)
        panel, tile = self._buffer(_RUN, width), self._buffer(_ROWS + tile_rows, width)
        operands, pointers = self._operands(length), self._row_pointers(start, length, tile_rows)
        with f.for_(0, self._columns, width) as column:
            count, right = f.least(self._columns - column, width), self._right.moved(start, column)
            with b.if_else(count.eq(width)) as (whole, partial):
                with whole:
                    self._pack(panel, right, length, f.word(width))
                with partial:
                    self._each(length, width, [panel], self._clear)
                    self._each(length, count, [panel, right], self._copy)
            with f.for_(0, self._rows, tile_rows) as row:
                sums, line = (tile.at(row, 0), tile.row_stride), panel.at(0, 0)
                f.address(microkernel)(*sums, pointers.at(row), line, 0, 0, operands, line, 0)
            self._each(self._rows, count, [self._out.moved(0, column), tile], self._add)

    def _operands(self, length: Word) -> Word:
        """The address of the microkernel's `Operands`, for one run of one panel."""
        words = encode(Operands(0, 1, [0], 0, 0, 0, 0, [], 0))
        address = self._words(len(words))
        for position, word in enumerate(words):
            address[position] = word
        view(Operands, address).run_bytes = length * self._size
        return address

    def _row_pointers(self, start: Word, length: Word, spare: int) -> Word:
        """To the run in each row, which is copied if it has gaps. Spare rows repeat the last."""
        f, left, copy = self._f, self._left.moved(0, start), self._buffer(_ROWS, _RUN)
        is_dense, pointers = left.column_stride.eq(self._size), self._words(_ROWS + spare)
        with f.builder.if_then(f.builder.not_(is_dense)):
            self._pack(copy, left, self._rows, length)
        with f.for_(0, self._rows + spare) as n:
            row = f.least(n, self._rows - 1)
            pointers[n] = f.choose(is_dense, left.at(row, 0), copy.at(row, 0))
        return pointers

    def _pack(self, target: MatrixView, source: MatrixView, rows: Word, columns: Word) -> None:
        f, lanes = self._f, self._width // _TILE_VECTORS
        with f.builder.if_else(source.row_stride.eq(self._size)) as (transposing, otherwise):
            with transposing:
                by_column = source._replace(row_stride=f.word(self._size))
                emit_transpose(f, self._size, target, by_column, rows, columns, lanes)
            with otherwise:
                self._each(rows, columns, [target, source], self._copy)

    def _words(self, count: int) -> Word:
        return self._f.address(self._f.slot(ll.ArrayType(values.I64, count)))

    def _buffer(self, rows: int, columns: int) -> MatrixView:
        f = self._f
        memory = f.slot(ll.ArrayType(values.register_type(self._type), rows * columns))
        memory.align = 64
        return MatrixView(f.address(memory), f.word(columns * self._size), f.word(self._size))

    def _each(
        self, rows: Int, columns: Int, views: list[MatrixView], act: Callable[..., None]
    ) -> None:
        """Emit `act` on the addresses of each element. Contiguous rows get a loop of their own."""
        f, b = self._f, self._f.builder
        is_dense = functools.reduce(b.and_, (x.column_stride.eq(self._size) for x in views))
        with b.if_else(is_dense) as sides:
            for side in sides:
                with side, f.for_(0, rows) as row, f.for_(0, columns) as column:
                    steps = (
                        f.word(self._size) if side is sides[0] else x.column_stride for x in views
                    )
                    pairs = zip(views, steps, strict=True)
                    act(
                        *(
                            values.offset(b, x.at(row, 0).pointer, (column * step).value)
                            for x, step in pairs
                        )
                    )

    def _load(self, address: Word) -> ll.Value:
        return values.load(self._f.builder, address.pointer, self._type)

    def _clear(self, target: ll.Value) -> None:
        values.store(self._f.builder, values.register_type(self._type)(0), target, self._type)

    def _copy(self, target: ll.Value, source: ll.Value) -> None:
        b = self._f.builder
        values.store(b, values.load(b, source, self._type), target, self._type)

    def _add(self, target: ll.Value, source: ll.Value) -> None:
        b = self._f.builder
        total = b.fadd(*(values.load(b, x, self._type) for x in (target, source)))
        values.store(b, total, target, self._type)
