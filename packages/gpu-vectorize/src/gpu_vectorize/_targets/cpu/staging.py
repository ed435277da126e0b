"""Copying a tile of a strided operand to or from a buffer whose rows are contiguous.

copy(target, row_stride, column_stride, source, row_stride, column_stride, rows, columns)
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir as ll

from gpu_vectorize._targets.cpu.jit import Code, Recipe, runtime_code
from gpu_vectorize._targets.cpu.words import Int, NativeFunction, Word
from gpu_vectorize._targets.llvm.values import interleave

_REGISTER_BYTES = 16  # the widest vector that every processor interleaves in one instruction


class MatrixView(NamedTuple):
    start: Word
    row_stride: Word
    column_stride: Word

    def at(self, row: Int, column: Int) -> Word:
        return self.start + self.row_stride * row + self.column_stride * column

    def moved(self, row: Int, column: Int) -> MatrixView:
        return self._replace(start=self.at(row, column))


_Writer = Callable[[NativeFunction, int, MatrixView, MatrixView, Word, Word], None]


def copier(
    itemsize: int, row_stride: int, column_stride: int, columns: int, *, reads: bool
) -> Code:
    """The best `copy` for an operand with these strides, which the kernel reads or else writes."""
    if column_stride == itemsize and columns * itemsize >= 32:
        return _compiled(_copy_rows, itemsize)
    if reads and row_stride == itemsize < _REGISTER_BYTES and column_stride != 0:
        return _compiled(emit_transpose, itemsize)
    return _compiled(_copy_columns if columns < 8 else emit_copy, itemsize)


@functools.cache
def _compiled(write: _Writer, itemsize: int) -> Code:
    key = f"{write.__name__} {itemsize}"
    return runtime_code(Recipe(key, functools.partial(_write_copy, write, itemsize)))


def _write_copy(write: _Writer, itemsize: int) -> ll.Module:
    f = NativeFunction(ll.Module(), "copy", 8)
    write(
        f, itemsize, MatrixView(*f.arguments[:3]), MatrixView(*f.arguments[3:6]), *f.arguments[6:]
    )
    f.give()
    return f.function.module


def _copy_rows(
    f: NativeFunction,
    itemsize: int,
    target: MatrixView,
    source: MatrixView,
    rows: Word,
    columns: Word,
) -> None:
    with f.for_(0, rows) as row:
        f.extern("memcpy")(target.at(row, 0), source.at(row, 0), columns * itemsize)


def emit_copy(
    f: NativeFunction,
    itemsize: int,
    target: MatrixView,
    source: MatrixView,
    rows: Word,
    columns: Word,
) -> None:
    def move(row: Word, column: Word) -> None:
        element = f.builder.load(
            source.at(row, column).pointer, typ=ll.IntType(8 * itemsize), align=1
        )
        f.builder.store(element, target.at(row, column).pointer, align=1)

    with f.for_(0, rows) as row:
        with f.for_(0, columns & -4, 4) as column:
            for ahead in range(4):
                move(row, column + ahead)
        with f.for_(columns & -4, columns) as column:
            move(row, column)


def _copy_columns(
    f: NativeFunction,
    itemsize: int,
    target: MatrixView,
    source: MatrixView,
    rows: Word,
    columns: Word,
) -> None:
    """For very short rows: the inner loop goes down a column."""
    target, source = (MatrixView(start, across, down) for start, down, across in (target, source))
    emit_copy(f, itemsize, target, source, columns, rows)


def emit_transpose(
    f: NativeFunction,
    itemsize: int,
    target: MatrixView,
    source: MatrixView,
    rows: Word,
    columns: Word,
) -> None:
    """For a source whose columns are contiguous: turn square blocks over in registers."""
    b, side = f.builder, _REGISTER_BYTES // itemsize
    vector = ll.VectorType(ll.IntType(8 * itemsize), side)
    halves = range(side // 2), range(side // 2, side)
    whole_rows, whole_columns = rows & -side, columns & -side
    with f.for_(0, whole_columns, side) as column, f.for_(0, whole_rows, side) as row:
        lines = [
            b.load(source.at(row, column + i).pointer, typ=vector, align=1) for i in range(side)
        ]
        # Each perfect shuffle rotates the bits of an element's (line, lane) index by one place.
        for _ in range(side.bit_length() - 1):
            pairs = zip(lines, lines[side // 2 :], strict=False)
            lines = [interleave(b, x, y, half) for x, y in pairs for half in halves]
        for i, line in enumerate(lines):
            b.store(line, target.at(row + i, column).pointer, align=1)
    below, beside = (whole_rows, 0), (0, whole_columns)
    emit_copy(f, itemsize, target.moved(*below), source.moved(*below), rows - whole_rows, columns)
    _copy_columns(
        f,
        itemsize,
        target.moved(*beside),
        source.moved(*beside),
        whole_rows,
        columns - whole_columns,
    )
