"""The matmuls of a backward pass, whose operands both change in each call.

    a weight's gradient    out[m, n] = sum(left[k, m] * right[k, n] for k in range(K))
    an input's gradient    out[m, n] = sum(left[m, k] * right[k, n] for k in range(K))

K counts tokens, pixels or a vocabulary, so it may be far too long for a panel to stay in the cache.
A tile takes it in blocks. It copies each block of both operands into its scratch memory, where
nothing needs to be transposed, and adds their product to its sums.

The gradient of a padding token is all zeros, and skipping it changes no bit. In the first form it
is a line `k`, which adds nothing unless the other operand's line is not finite. In the second it is
a row `m`, and all such rows have one result.
"""

from __future__ import annotations

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple

from llvmlite import ir as ll

from gpu_vectorize._ir import f32
from gpu_vectorize._targets.cpu.gemm.formats import FLOAT32, WORD_BYTES
from gpu_vectorize._targets.cpu.gemm.microkernels.microkernel import InMemory
from gpu_vectorize._targets.cpu.gemm.operations import BlockedLaunch
from gpu_vectorize._targets.cpu.native.jit import Recipe, runtime_code
from gpu_vectorize._targets.cpu.native.records import view
from gpu_vectorize._targets.cpu.native.words import (
    CACHE_LINE,
    NativeFunction,
    Variable,
    Word,
    prefetch,
)
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._tensor.ir.sizes import Size, ceildiv

_BLOCK = 128  # lines. It decides how sums round, so it is the same for all tiles
_GROUP = 8  # the floats in a line of a panel of `left`, of which a microkernel may use fewer
_UNROLLED = 4
_FRACTION = 256  # the pace of fetching counts so many parts of a piece


class _DepthAxis(NamedTuple):
    size: Size
    left_stride: Size
    right_stride: Size


class Depth(NamedTuple):
    """K, of which each part of the launch takes `share` lines."""

    size: Size
    share: Size
    axis_count: int
    axes: Sequence[_DepthAxis]  # from the innermost
    row_stride: Size  # of `left`, in the second form


def register_tile(processor: Processor) -> tuple[int, int]:
    """The rows and the columns of the largest microkernel."""
    width, rows = max(FLOAT32.register_tiles(processor).items())
    return rows, width


def prepare(
    launch: BlockedLaunch, height: Size, width: Size, processor: Processor
) -> tuple[int, Depth, Size]:
    """The function, its record and its scratch bytes, for tiles of this size."""
    (rows, columns), size = register_tile(processor), math.prod(launch.left.shape)
    axes = [_DepthAxis(*x) for x in zip(*launch.left, launch.right.strides, strict=True)][::-1]
    scratch = ceildiv(height, rows) * _panel_bytes(_GROUP)
    scratch += ceildiv(width, columns) * _panel_bytes(columns)
    by_rows = launch.row_stride is not None
    stride = 0 if launch.row_stride is None else launch.row_stride
    depth = Depth(size, ceildiv(size, launch.parts), len(axes), axes, stride)
    return _compiled(_ByRows if by_rows else _ByLines, processor), depth, scratch


def _panel_bytes(width: int) -> int:
    """With one more cache line, so that panels do not compete for one set of the cache."""
    return _BLOCK * width * WORD_BYTES + CACHE_LINE


@functools.cache
def _compiled(writer: type[_Writer], processor: Processor) -> int:
    recipe = Recipe(f"blocked {writer.__name__}", lambda: writer(processor).module())
    return runtime_code(recipe, processor)["multiply"]


class _Line(NamedTuple):
    """Some neighbouring elements of an operand."""

    start: Word
    length: Word


class _Writer(ABC):
    """It has the signature of `multiply`. The factors are the operands and the part's number."""

    # The elements from one row to the next, and from one line to the next, in a panel of `left`.
    left_strides: ClassVar[tuple[int, int]]

    def __init__(self, processor: Processor) -> None:
        self.lanes, (self.most_rows, self.width) = processor.float_lanes, register_tile(processor)
        module = ll.Module()
        shapes = itertools.product(
            range(1, self.most_rows + 1), range(1, self.width // self.lanes + 1)
        )
        self.kernels = {shape: self._microkernel(module, *shape) for shape in shapes}
        self.f = f = NativeFunction(module, "multiply", 9)
        self.out, self.out_stride, self.factors, address, self.first_row = f.arguments[:5]
        self.rows, self.first_column, self.columns, self.left_panels = f.arguments[5:]
        self.depth = view(Depth, address)
        groups = (self.rows + (self.most_rows - 1)) // self.most_rows
        self.right_panels = self.left_panels + groups * _panel_bytes(_GROUP)
        self.start = self.factors[2] * self.depth.share
        self.stop = f.least(self.start + self.depth.share, self.depth.size)

    @abstractmethod
    def module(self) -> ll.Module: ...

    @abstractmethod
    def _pack(self, first: Word, stop: Word) -> Word:
        """Copy a block of both operands, and count its lines."""

    @abstractmethod
    def _upcoming(self, first: Word, number: Word, is_left: ll.Value) -> None:
        """Fetch one of an operand's `_BLOCK` pieces of the block that starts at `first`."""

    def _fetch(self, line: _Line) -> None:
        with self.f.for_(line.start, line.start + line.length * WORD_BYTES, CACHE_LINE) as address:
            prefetch(address, level=2)

    def _sum_blocks(self, rows: Word) -> None:
        f, zero = self.f, values.constant(values.register_type(f32, self.lanes), 0)
        with f.for_(0, rows) as row, f.for_(0, self.columns, self.lanes) as column:
            self._result(row, column).set(zero)
        with f.for_(self.start, self.stop, _BLOCK) as first:
            lines = self._pack(first, f.least(first + _BLOCK, self.stop))
            with f.builder.if_then(lines > 0):
                self._multiply(rows, lines, first + _BLOCK)

    def _result(self, row: Word, column: Word) -> InMemory:
        return InMemory(self.out + row * self.out_stride + column * WORD_BYTES, f32, self.lanes)

    def _pack_right(self, line: _Line, number: Word) -> None:
        target = self.right_panels + number * (self.width * WORD_BYTES)
        self._copy(line, target, self.width, self.width, _panel_bytes(self.width))

    def _is_all(self, line: _Line, quality: Literal["zero", "finite"]) -> ll.Value:
        """Whether each element has a quality. It stops soon after the first that has not."""
        f, b, at, holds = self.f, self.f.builder, self.f.variable(0), self.f.variable(1)

        def test(vectors: list[ll.Value]) -> None:
            zeros = (x if quality == "zero" else b.fsub(x, x) for x in vectors)
            others = (b.fcmp_unordered("!=", x, values.like(x, 0)) for x in zeros)
            mask = b.bitcast(functools.reduce(b.or_, others), ll.IntType(self.lanes))
            holds.now = f.choose(b.icmp_unsigned("==", mask, mask.type(0)), 1, 0)
            at.now += len(vectors) * self.lanes

        step = _UNROLLED * self.lanes
        with f.while_(lambda: b.and_(line.length >= at.now + step, holds.now.ne(0))):
            places = (line.start + (at.now + n) * WORD_BYTES for n in range(0, step, self.lanes))
            test([InMemory(place, f32, self.lanes).get() for place in places])
        with f.while_(lambda: b.and_(at.now < line.length, holds.now.ne(0))):
            test([self._partial(line, at.now, self.lanes)])
        return holds.now.ne(0)

    def _partial(self, line: _Line, at: Word, lanes: int) -> ll.Value:
        """A vector from a line, with zeros past its end."""
        b, kind = self.f.builder, values.register_type(f32, lanes)
        mask = values.first_lanes(b, (line.length - at).value, lanes)
        return values.masked_load(b, (line.start + at * WORD_BYTES).pointer, kind, mask)

    def _copy(self, line: _Line, target: Word, step: int, width: int, stride: int) -> None:
        """Copy pieces of `width` elements, a `step` apart, to places `stride` bytes apart."""
        f, at, place = self.f, self.f.variable(0), self.f.variable(target)
        with f.while_(lambda: line.length >= at.now + width):
            source = line.start + at.now * WORD_BYTES
            InMemory(place.now, f32, width).set(InMemory(source, f32, width).get())
            at.now += step
            place.now += stride
        with f.for_(at.now, line.length, step) as rest:
            InMemory(place.now, f32, width).set(self._partial(line, rest, width))
            place.now += stride

    def _multiply(self, rows: Word, lines: Word, following: Word) -> None:
        """A panel of `right` stays in the first-level cache while those of `left` go by.

        Between two microkernels, a share of the `following` block is fetched.
        """
        f, b = self.f, self.f.builder
        calls = (rows + (self.most_rows - 1)) // self.most_rows
        calls *= (self.columns + (self.width - 1)) // self.width
        pieces = f.choose(following < self.stop, 2 * _BLOCK, 0)
        pace, due = pieces * _FRACTION // calls + 1, f.variable(0)
        with f.for_(0, self.columns, self.width) as column:
            right = self.right_panels + column // self.width * _panel_bytes(self.width)
            vectors = (f.least(self.columns - column, self.width) + (self.lanes - 1)) // self.lanes
            with f.for_(0, rows, self.most_rows) as row:
                left = self.left_panels + row // self.most_rows * _panel_bytes(_GROUP)
                count, corner = f.least(rows - row, self.most_rows), self._result(row, column)
                fetched, due.now = due.now // _FRACTION, due.now + pace
                with f.for_(fetched, f.least(due.now // _FRACTION, pieces)) as piece:
                    self._upcoming(following, piece // 2, (piece & 1).eq(0))
                for shape, kernel in reversed(self.kernels.items()):
                    with b.if_then(b.and_(count.eq(shape[0]), vectors.eq(shape[1]))):
                        f.address(kernel)(corner.address, self.out_stride, left, right, lines)

    def _microkernel(self, module: ll.Module, rows: int, vectors: int) -> ll.Function:
        f, lanes = NativeFunction(module, f"microkernel{rows}x{vectors}", 5), self.lanes
        (out, out_stride, left, right, lines), b = f.arguments, f.builder
        zero = values.constant(values.register_type(f32, lanes), 0)
        sums = [[Variable(f, zero) for _ in range(vectors)] for _ in range(rows)]
        panels, middle = (f.variable(left), f.variable(right)), lines & -_UNROLLED
        down, across = self.left_strides

        def load(panel: int, element: int, lanes: int) -> ll.Value:
            distance = values.I64(element * WORD_BYTES)
            return values.load(b, values.offset(b, panels[panel].now.pointer, distance), f32, lanes)

        for start, stop, count in (0, middle, _UNROLLED), (middle, lines, 1):
            with f.for_(start, stop, count):
                for line in range(count):
                    columns = [
                        load(1, line * self.width + n * lanes, lanes) for n in range(vectors)
                    ]
                    for row, totals in enumerate(sums):
                        x = values.splat(b, load(0, row * down + line * across, 1), lanes)
                        for y, total in zip(columns, totals, strict=True):
                            total.set(values.intrinsic(b, "fmuladd", x, y, total.get()))
                panels[0].now += count * across * WORD_BYTES
                panels[1].now += count * self.width * WORD_BYTES
        for row, totals in enumerate(sums):
            for number, total in enumerate(totals):
                place = InMemory(out + out_stride * row + number * lanes * WORD_BYTES, f32, lanes)
                place.set(b.fadd(place.get(), total.get()))
        f.give()
        return f.function


class _ByLines(_Writer):
    """The first form, in which K may have several axes."""

    left_strides = 1, _GROUP

    def __init__(self, processor: Processor) -> None:
        super().__init__(processor)
        self.starts = self.f.array(2 * _BLOCK)  # of both operands' lines, in the next block to pack

    def module(self) -> ll.Module:
        self._locate(self.start)
        self._sum_blocks(self.rows)
        self.f.give()
        return self.f.function.module

    def _pack(self, first: Word, stop: Word) -> Word:
        f, b, count = self.f, self.f.builder, self.f.variable(0)
        with f.for_(0, stop - first) as number:
            left, right = self._lines(number)
            matters = f.variable(1)
            for one, other in (left, right), (right, left):
                with b.if_then(self._is_all(one, "zero")), b.if_then(self._is_all(other, "finite")):
                    matters.now = 0
            with b.if_then(matters.now.ne(0)):
                target = self.left_panels + count.now * (_GROUP * WORD_BYTES)
                self._copy(left, target, self.most_rows, _GROUP, _panel_bytes(_GROUP))
                self._pack_right(right, count.now)
                count.now += 1
        self._locate(stop)
        return count.now

    def _upcoming(self, first: Word, number: Word, is_left: ll.Value) -> None:
        pairs = zip(*self._lines(number), strict=True)
        self._fetch(_Line(*(self.f.choose(is_left, left, right) for left, right in pairs)))

    def _lines(self, number: Word) -> tuple[_Line, _Line]:
        pair = self.starts.at(number * 2)
        return _Line(pair[0], self.rows), _Line(pair[1], self.columns)

    def _locate(self, first: Word) -> None:
        """Find the lines of a block. Only the first of each run along the inner axis divides."""
        f, inner, number = self.f, self.depth.axes[0], self.f.variable(0)
        count = f.least(self.stop - first, _BLOCK)
        with f.while_(lambda: number.now < count):
            k, start = first + number.now, number.now
            (left, right), run = self._addresses(k), inner.size - k % inner.size
            with f.for_(0, f.least(run, count - start)) as step:
                pair = self.starts.at((start + step) * 2)
                pair[0], pair[1] = (
                    left + step * inner.left_stride,
                    right + step * inner.right_stride,
                )
            number.now += run

    def _addresses(self, k: Word) -> tuple[Word, Word]:
        f, rest, last = self.f, self.f.variable(k), self.depth.axis_count - 1
        left = f.variable(self.factors[0] + self.first_row * WORD_BYTES)
        right = f.variable(self.factors[1] + self.first_column * WORD_BYTES)
        with f.for_(0, last) as number:
            axis = self.depth.axes[number]
            index, rest.now = rest.now % axis.size, rest.now // axis.size
            left.now += index * axis.left_stride
            right.now += index * axis.right_stride
        axis = self.depth.axes[last]
        return left.now + rest.now * axis.left_stride, right.now + rest.now * axis.right_stride


class _ByRows(_Writer):
    """The second form. Of the rows of zeros, only the first is multiplied."""

    left_strides = _BLOCK, 1

    def __init__(self, processor: Processor) -> None:
        super().__init__(processor)
        self.kept, self.count = self.f.array(self.rows), self.f.variable(0)  # their addresses

    def module(self) -> ll.Module:
        f, b, count = self.f, self.f.builder, self.count
        places, zeros = f.array(self.rows), f.variable(-1)  # among the rows that are kept
        with f.for_(0, self.rows) as row:
            start = self.factors[0] + (self.first_row + row) * self.depth.row_stride
            part = _Line(start + self.start * WORD_BYTES, self.stop - self.start)
            with b.if_then(is_zero := self._is_all(part, "zero")):
                zeros.now = f.choose(zeros.now < 0, count.now, zeros.now)
            places[row] = f.choose(is_zero, zeros.now, count.now)
            with b.if_then(places[row].eq(count.now)):
                self.kept[count.now] = start
                count.now += 1
        self._sum_blocks(count.now)
        # No row's result lies below its own place, so they move from the last to the first.
        with f.for_(1, self.rows + 1) as back:
            row = self.rows - back
            with b.if_then(places[row].ne(row)), f.for_(0, self.columns, self.lanes) as column:
                self._result(row, column).set(self._result(places[row], column).get())
        f.give()
        return f.function.module

    def _pack(self, first: Word, stop: Word) -> Word:
        f, lines = self.f, stop - first
        with f.for_(0, self.count.now) as row:
            target = self.left_panels + row // self.most_rows * _panel_bytes(_GROUP)
            target += row % self.most_rows * (_BLOCK * WORD_BYTES)
            line = _Line(self.kept[row] + first * WORD_BYTES, lines)
            self._copy(line, target, self.width, self.width, self.width * WORD_BYTES)
        with f.for_(0, lines) as k:
            self._pack_right(self._right_line(first + k), k)
        return lines

    def _upcoming(self, first: Word, number: Word, is_left: ll.Value) -> None:
        with self.f.builder.if_else(is_left) as (left, right):
            with left, self.f.for_(number, self.count.now, _BLOCK) as row:
                self._fetch(_Line(self.kept[row] + first * WORD_BYTES, self.f.word(_BLOCK)))
            with right:
                self._fetch(self._right_line(first + number))

    def _right_line(self, k: Word) -> _Line:
        start = self.factors[1] + k * self.depth.axes[0].right_stride
        return _Line(start + self.first_column * WORD_BYTES, self.columns)
