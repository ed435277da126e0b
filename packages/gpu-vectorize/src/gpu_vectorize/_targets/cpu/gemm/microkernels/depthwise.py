"""The microkernel of a depthwise convolution. Its lanes are channels, and there is no matmul.

It has the signature of `multiply`. Its rows are the pixels of the result, and its columns their
channels. For each vector of channels it first writes the tile's part of the image to scratch
memory, as float32 and with its padding. It then takes a few neighbouring results at a time, which
share their loads: eight results of three taps read ten inputs, and not 24.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from llvmlite import ir as ll

from gpu_vectorize._ir import Type, f32
from gpu_vectorize._targets.cpu.gemm.formats import WORD_BYTES
from gpu_vectorize._targets.cpu.gemm.microkernels.microkernel import InMemory, as_float
from gpu_vectorize._targets.cpu.gemm.operations import DepthwiseLaunch
from gpu_vectorize._targets.cpu.native.jit import Recipe, runtime_code
from gpu_vectorize._targets.cpu.native.records import view
from gpu_vectorize._targets.cpu.native.words import NativeFunction, Variable, Word
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._tensor.ir.nodes import Window
from gpu_vectorize._tensor.ir.sizes import Size, round_up

NEIGHBOURS = 8  # it may write so many rows past the last
_MOST_HELD_TAPS = 7


class _Axis(NamedTuple):
    length: Size
    stride: Size
    taps: Size
    step: Size
    dilation: int
    before: Size
    count: Size  # type: ignore[assignment]


class Image(NamedTuple):
    down: _Axis
    across: _Axis
    line_bytes: Size  # in scratch memory


class _Variant(NamedTuple):
    """`taps` across are held in registers at a time."""

    type: Type
    taps: int
    step: int
    dilation: int


def prepare(
    launch: DepthwiseLaunch, lines: Size, pixels: Size, processor: Processor
) -> tuple[int, Image, Size]:
    """The function, its record and its scratch bytes, for tiles of `lines` of `pixels` results."""
    (down, across), image = launch.windows, launch.image
    axes = (_Axis(n, step, *x) for n, step, x in zip(*image, launch.windows, strict=True))
    vector_bytes = processor.float_lanes * WORD_BYTES
    line_bytes = _reach(across, round_up(pixels, NEIGHBOURS)) * vector_bytes
    taps = max(n for n in range(1, _MOST_HELD_TAPS + 1) if across.size % n == 0)
    variant = _Variant(launch.type, taps, int(across.step), across.dilation)
    record = Image(next(axes), next(axes), line_bytes)
    return _compiled(variant, processor), record, _reach(down, lines) * line_bytes


def _reach(window: Window, count: Size) -> Size:
    return window._replace(count=count).reach


@functools.cache
def _compiled(variant: _Variant, processor: Processor) -> int:
    recipe = Recipe(f"depthwise {variant}", lambda: _Writer(variant, processor).module())
    return runtime_code(recipe, processor)["multiply"]


class _Writer:
    """The factors are the image, the filters as (vectors, taps, lanes), and the image's zero."""

    def __init__(self, variant: _Variant, processor: Processor) -> None:
        self.variant, self.processor, self.lanes = variant, processor, processor.float_lanes
        self.f = f = NativeFunction(ll.Module(), "multiply", 9)
        self.out, self.out_stride, self.factors, address, first, rows = f.arguments[:6]
        self.first_column, self.columns, self.scratch = f.arguments[6:]
        image = view(Image, address)
        self.down, self.across, self.line_bytes = image.down, image.across, image.line_bytes
        # A tile is some whole lines of the result, or a part of one.
        self.top, self.left = first // self.across.count, first % self.across.count
        self.pixels = f.least(rows, self.across.count)
        self.lines = rows // self.pixels
        self.vector_bytes = self.lanes * WORD_BYTES

    def module(self) -> ll.Module:
        f = self.f
        with f.for_(0, self.columns, self.lanes) as column:
            self._stage(self.first_column + column, self.columns - column)
            size = self.down.taps * self.across.taps * WORD_BYTES
            filters = self.factors[1] + (self.first_column + column) * size
            with f.for_(0, self.lines) as line, f.for_(0, self.pixels, NEIGHBOURS) as pixel:
                corner = line * self.down.step * self.line_bytes
                corner += pixel * (self.variant.step * self.vector_bytes)
                target = self.out + (line * self.pixels + pixel) * self.out_stride
                self._convolve(self.scratch + corner, filters, target + column * WORD_BYTES)
        f.give()
        return f.function.module

    def _span(self, axis: Any, first: Word, count: Word) -> tuple[Word, Word]:
        """Where the inputs of some results start, which may be in the padding, and their number."""
        reach = (count - 1) * axis.step + (axis.taps - 1) * axis.dilation + 1
        return first * axis.step - axis.before, reach

    def _stage(self, channel: Word, channels: Word) -> None:
        f, b, type_ = self.f, self.f.builder, self.variant.type
        top, height = self._span(self.down, self.top, self.lines)
        left, width = self._span(
            self.across, self.left, self.pixels + (NEIGHBOURS - 1) & -NEIGHBOURS
        )
        start = f.least(f.greatest(f.word(0) - left, 0), width)
        stop = f.greatest(f.least(self.across.length - left, width), start)
        zero = values.splat(b, values.load(b, self.factors[2].pointer, f32), self.lanes)
        mask, stride = values.first_lanes(b, channels.value, self.lanes), self.across.stride
        with f.for_(0, height) as line:
            is_inside = b.and_(top + line >= 0, top + line < self.down.length)
            source = self.factors[0] + (top + line) * self.down.stride + left * stride
            source, target = (
                source + channel * type_.itemsize,
                self.scratch + line * self.line_bytes,
            )
            end = f.choose(is_inside, stop, start)
            for first, last in (0, start), (end, width):
                with f.for_(first, last) as x:
                    self._vector(target + x * self.vector_bytes).set(values.like(zero, 0))
            with b.if_else(channels >= self.lanes) as branches:
                for is_whole, branch in zip((True, False), branches, strict=True):
                    with branch, f.for_(start, end) as x:
                        address, kind = (
                            (source + x * stride).pointer,
                            values.memory_type(type_, self.lanes),
                        )
                        if is_whole:
                            raw = values.load(b, address, type_, self.lanes)
                        else:
                            raw = values.masked_load(b, address, kind, mask)
                        value = as_float(b, raw, type_, self.processor)
                        value = b.fsub(value, zero) if type_.is_integer else value
                        self._vector(target + x * self.vector_bytes).set(value)

    def _convolve(self, corner: Word, filters: Word, target: Word) -> None:
        """Each sum takes its terms in the order of the taps."""
        f, (_, held, step, dilation) = self.f, self.variant
        start = values.constant(values.register_type(f32, self.lanes), -0.0)
        sums, taps = [Variable(f, start) for _ in range(NEIGHBOURS)], f.variable(filters)
        uses = sorted(
            (pixel * step + tap * dilation, pixel, tap)
            for pixel in range(NEIGHBOURS)
            for tap in range(held)
        )
        with f.for_(0, self.down.taps) as down, f.for_(0, self.across.taps, held) as across:
            first = corner + down * self.down.dilation * self.line_bytes
            first += across * (dilation * self.vector_bytes)
            weights = [self._vector(taps.now + n * self.vector_bytes).get() for n in range(held)]
            inputs: dict[int, ll.Value] = {}
            for x, pixel, tap in uses:
                if x not in inputs:
                    inputs[x] = self._vector(first + x * self.vector_bytes).get()
                terms = inputs[x], weights[tap], sums[pixel].get()
                sums[pixel].set(values.intrinsic(f.builder, "fmuladd", *terms))
            taps.now += held * self.vector_bytes
        for pixel, total in enumerate(sums):
            self._vector(target + self.out_stride * pixel).set(total.get())

    def _vector(self, address: Word) -> InMemory:
        return InMemory(address, f32, self.lanes)
