"""Copying a tile of a strided operand to or from a buffer whose rows are contiguous.

copy(target, row_stride, column_stride, source, row_stride, column_stride, rows, columns)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir as ll

from gpu_vectorize._targets.cpu.native.jit import Code, Recipe, runtime_code
from gpu_vectorize._targets.cpu.native.words import Int, NativeFunction, Word, prefetch
from gpu_vectorize._targets.cpu.processor import host
from gpu_vectorize._targets.llvm.values import lanes_of, shuffle
from gpu_vectorize._tensor.ir.sizes import Size, is_static, same, same_sizes, typical

_MOST_CHANNELS, _LONGEST_STEP = 8, 4
_CHEAP_SHUFFLE_BYTES = 16
# Of the blocks that are transposed. Twice as many registers are needed.
_SMALL_SIDE, _LARGEST_SIDE = 4, 16


class MatrixView(NamedTuple):
    start: Word
    row_stride: Word
    column_stride: Word

    def at(self, row: Int, column: Int) -> Word:
        return self.start + self.row_stride * row + self.column_stride * column

    def moved(self, row: Int, column: Int) -> MatrixView:
        return self._replace(start=self.at(row, column))

    @property
    def flipped(self) -> MatrixView:
        return MatrixView(self.start, self.column_stride, self.row_stride)


_Writer = Callable[..., None]
Strides = tuple[Size, Size]  # in bytes, between rows and between columns


def copier(itemsize: int, target: Strides, source: Strides, rows: Size, columns: Size) -> Code:
    """The best `copy` for these strides, and for tiles that mostly have this shape."""
    write, *options = _choose(itemsize, target, source, rows, columns)
    return _compiled(write, itemsize, *options)


def _choose(
    size: int, target: Strides, source: Strides, rows: Size, columns: Size
) -> tuple[Any, ...]:
    """A writer, and its options."""
    lanes = host().vector_bits // 8 // size
    height, width = abs(typical(rows)), abs(typical(columns))
    writes_rows, reads_rows = same(target[1], size), same(source[1], size)
    if writes_rows and reads_rows and width * size >= 32:
        return (_copy_rows,)
    if same(source[0], 0) and same_sizes(target, (columns * size, size)):
        return (_repeat_row,)
    views = (target, source, rows, width), (target[::-1], source[::-1], columns, height)
    for flipped, (to, of, count, length) in enumerate(views):
        if is_static(count) and 2 <= count <= _MOST_CHANNELS and 2 <= lanes <= length:
            if same_sizes(of, (size, count * size)) and same(to[1], size):
                return _shuffle_channels, count, True, flipped
            if same_sizes(to, (size, count * size)) and same(of[1], size):
                return _shuffle_channels, count, False, flipped
    step, rest = divmod(source[1], size) if is_static(source[1]) else (0, 0)
    if writes_rows and 2 <= step <= _LONGEST_STEP and not rest and 2 <= lanes < width:
        return _pick_channel, step
    side = min(lanes, _LARGEST_SIDE, 1 << min(height, width).bit_length() - 1)
    if side >= 2 and writes_rows and same(source[0], size) and not same(source[1], 0):
        return emit_transpose, side, True
    if side >= 2 and reads_rows and same(target[0], size):
        return emit_transpose, side, False
    return (_copy_columns if width < 8 else emit_copy,)


@functools.cache
def _compiled(write: _Writer, itemsize: int, *options: int) -> Code:
    def module() -> ll.Module:
        f = NativeFunction(ll.Module(), "copy", 8)
        target, source = MatrixView(*f.arguments[:3]), MatrixView(*f.arguments[3:6])
        write(f, itemsize, target, source, *f.arguments[6:], *options)
        f.give()
        return f.function.module

    return runtime_code(Recipe(f"{write.__name__} {itemsize} {options}", module))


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
    emit_copy(f, itemsize, target.flipped, source.flipped, columns, rows)


def _repeat_row(
    f: NativeFunction,
    itemsize: int,
    target: MatrixView,
    source: MatrixView,
    rows: Word,
    columns: Word,
) -> None:
    """For one short row that is broadcast, as a number for each colour is: double what is there."""
    emit_copy(f, itemsize, target, source, f.word(1), columns)
    done = f.variable(1)
    with f.while_(lambda: done.now < rows):
        count = f.least(done.now, rows - done.now)
        f.extern("memcpy")(target.at(done.now, 0), target.start, count * target.row_stride)
        done.now += count


def _vector(itemsize: int, lanes: int) -> ll.Type:
    return ll.VectorType(ll.IntType(8 * itemsize), lanes)


def _shuffle_channels(
    f: NativeFunction,
    itemsize: int,
    target: MatrixView,
    source: MatrixView,
    rows: Word,
    columns: Word,
    count: int,
    reads: bool,
    flipped: bool,
) -> None:
    """Between `count` interleaved channels, as RGBRGB..., and a row for each, in registers."""
    if flipped:
        target, source, rows, columns = target.flipped, source.flipped, columns, rows
    b, lanes = f.builder, host().vector_bits // 8 // itemsize
    whole = f.choose(rows.eq(count), columns & -lanes, 0)
    with f.for_(0, whole, lanes) as column:
        if reads:
            mixed = b.load(
                source.at(0, column).pointer, typ=_vector(itemsize, lanes * count), align=1
            )
            for row in range(count):
                plane = shuffle(b, mixed, mixed, range(row, lanes * count, count))
                b.store(plane, target.at(row, column).pointer, align=1)
        else:
            places = (source.at(row, column).pointer for row in range(count))
            planes = [b.load(place, typ=_vector(itemsize, lanes), align=1) for place in places]
            while len(planes) > 2:
                pairs = zip(planes[::2], [*planes[1::2], planes[-1]], strict=False)
                planes = [shuffle(b, x, y, range(2 * lanes_of(x))) for x, y in pairs]
            picks = (row * lanes + lane for lane in range(lanes) for row in range(count))
            b.store(shuffle(b, planes[0], planes[1], picks), target.at(0, column).pointer, align=1)
    emit_copy(f, itemsize, target.moved(0, whole), source.moved(0, whole), rows, columns - whole)


def _pick_channel(
    f: NativeFunction,
    itemsize: int,
    target: MatrixView,
    source: MatrixView,
    rows: Word,
    columns: Word,
    step: int,
) -> None:
    """For a source such as `image[..., 0]`. What follows its last element is never read."""
    b, lanes = f.builder, host().vector_bits // 8 // itemsize
    whole = columns - 1 & -lanes
    with f.for_(0, rows) as row, f.for_(0, whole, lanes) as column:
        mixed = b.load(source.at(row, column).pointer, typ=_vector(itemsize, lanes * step), align=1)
        plane = shuffle(b, mixed, mixed, range(0, lanes * step, step))
        b.store(plane, target.at(row, column).pointer, align=1)
    emit_copy(f, itemsize, target.moved(0, whole), source.moved(0, whole), rows, columns - whole)


def emit_transpose(
    f: NativeFunction,
    itemsize: int,
    target: MatrixView,
    source: MatrixView,
    rows: Word,
    columns: Word,
    side: int,
    reads: bool = True,
) -> None:
    """For a source, or else a target, whose columns are contiguous. The last blocks overlap."""
    with f.builder.if_else(f.least(rows, columns) < side) as (small, large):
        with small:
            if side > _SMALL_SIDE:
                emit_transpose(f, itemsize, target, source, rows, columns, _SMALL_SIDE, reads)
            else:
                _copy_columns(f, itemsize, target, source, rows, columns)
        with large, f.for_(0, columns, side) as column, f.for_(0, rows, side) as row:
            corner = f.least(row, rows - side), f.least(column, columns - side)
            ends = target.moved(*corner), source.moved(*corner)
            for line in range(0 if reads else side):  # stores to so many lines at once would wait
                prefetch(ends[0].at(0, side + line))
            _transpose_block(f, itemsize, side, *(end if reads else end.flipped for end in ends))


def _transpose_block(
    f: NativeFunction, itemsize: int, side: int, target: MatrixView, source: MatrixView
) -> None:
    """Copy a square from a source with contiguous columns to a target with contiguous rows."""
    b, vector = f.builder, _vector(itemsize, side)
    lines = [b.load(source.at(0, i).pointer, typ=vector, align=1) for i in range(side)]
    # Shuffles within 16 bytes are the cheapest. So small squares are transposed where they lie,
    # and then change places.
    small = min(side, max(_CHEAP_SHUFFLE_BYTES // itemsize, 1))
    groups = [_transposed(b, lines[i : i + small], 1) for i in range(0, side, small)]
    for first, alike in enumerate(zip(*groups, strict=True)):
        for number, line in enumerate(_transposed(b, alike, small)):
            b.store(line, target.at(first + number * small, 0).pointer, align=1)


def _transposed(b: ll.IRBuilder, lines: Sequence[ll.Value], unit: int) -> Sequence[ll.Value]:
    """Transpose each square that the lines hold side by side. Its items are `unit` lanes wide.

    Each perfect shuffle rotates the bits of an item's (line, place) index by one position.
    """
    lanes, span = lanes_of(lines[0]), len(lines) * unit

    def interleaved(x: ll.Value, y: ll.Value, start: int) -> ll.Value:
        items = (at for at in range(0, lanes, unit) if start <= at % span < start + span // 2)
        return shuffle(
            b, x, y, (at + of + n for at in items for of in (0, lanes) for n in range(unit))
        )

    for _ in range(len(lines).bit_length() - 1):
        pairs = zip(lines, lines[len(lines) // 2 :], strict=False)
        lines = [interleaved(x, y, start) for x, y in pairs for start in (0, span // 2)]
    return lines
