"""The two products of attention for a few queries, on keys and values that stay where they lie.

    score(out, out_stride, queries, query_stride, rows, keys, key_stride, count)
    weigh(out, out_stride, weights, weight_stride, rows, values, value_stride, count)

Both are bound by memory. They take a short block of the cache at a time, and run every row against
it while it is in the first-level cache. `score` writes whole vectors, so `out` must be padded.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir as ll

from gpu_vectorize._ir import Type, f32
from gpu_vectorize._targets.cpu.gemm.formats import WORD_BYTES
from gpu_vectorize._targets.cpu.gemm.microkernels.microkernel import InMemory, as_float
from gpu_vectorize._targets.cpu.native.jit import Recipe, runtime_code
from gpu_vectorize._targets.cpu.native.words import (
    CACHE_LINE,
    NativeFunction,
    Variable,
    Word,
    prefetch,
)
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.llvm import values

_BLOCK_OF_VALUES, _MOST_SUMS = 16, 8
_BYTES_AHEAD = 4096


class _Product:
    """One that is being written. A key or a value has `size` elements of `type_`."""

    def __init__(self, type_: Type, size: int, processor: Processor) -> None:
        self.f = f = NativeFunction(ll.Module(), "product", 8)
        self._out, self._out_stride, self._matrix, self._stride, self._rows = f.arguments[:5]
        self.cache, self.step, self.count = f.arguments[5:]
        self.b, self.type, self.size, self._processor = f.builder, type_, size, processor
        self.lanes = processor.float_lanes
        # The first element and the length of each vector. The last may be shorter.
        self.pieces = [(n, min(self.lanes, size - n)) for n in range(0, size, self.lanes)]

    @contextmanager
    def rows(self) -> Iterator[tuple[Word, Word]]:
        """A loop, with the address of each row in `out` and in the matrix."""
        with self.f.for_(0, self._rows) as row:
            yield self._out + row * self._out_stride, self._matrix + row * self._stride

    def load(self, start: Word, piece: tuple[int, int], type_: Type) -> ll.Value:
        address = (start + piece[0] * type_.itemsize).pointer
        kind = ll.VectorType(values.register_type(type_), piece[1])
        return as_float(
            self.b, self.b.load(address, typ=kind, align=type_.itemsize), type_, self._processor
        )

    def fetch_ahead(self, start: Word, piece: tuple[int, int]) -> None:
        """Keep memory busy while the later rows find their block in the cache."""
        if (at := piece[0] * self.type.itemsize) % CACHE_LINE == 0:
            ahead = max(_BYTES_AHEAD // (self.size * self.type.itemsize), _BLOCK_OF_VALUES)
            prefetch(start + self.step * ahead + at)


def start_fetching(f: NativeFunction, cache: Word) -> None:
    """The first keys or values of a chunk, which a product would have to wait for."""
    with f.for_(0, _BYTES_AHEAD, CACHE_LINE) as at:
        prefetch(cache + at)


def _write_score(p: _Product) -> None:
    f, b, lanes = p.f, p.b, p.lanes
    with f.for_(0, p.count, lanes) as first, p.rows() as (out, query):
        sums = []
        for lane in range(lanes):
            key = p.cache + f.least(first + lane, p.count - 1) * p.step
            total = values.constant(values.register_type(f32, lanes), 0)
            for piece in p.pieces:
                p.fetch_ahead(key, piece)
                pair = p.load(query, piece, f32), p.load(key, piece, p.type)
                total = values.intrinsic(b, "fmuladd", *(_filled(b, x, lanes) for x in pair), total)
            sums.append(total)
        InMemory(out + first * WORD_BYTES, f32, lanes).set(_totals(b, sums))


def _filled(b: ll.IRBuilder, x: ll.Value, lanes: int) -> ll.Value:
    """With zeros in the lanes that it lacks."""
    if (count := values.lanes_of(x)) == lanes:
        return x
    return values.shuffle(b, x, values.like(x, 0), (min(n, count) for n in range(lanes)))


def _totals(b: ll.IRBuilder, vectors: Sequence[ll.Value]) -> ll.Value:
    """A vector whose lanes are the sums of these, of which there is one for each lane."""
    lanes = len(vectors)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [
            b.fadd(*(values.shuffle(b, x, y, range(n, 2 * lanes, 2)) for n in (0, 1)))
            for x, y in pairs
        ]
    return vectors[0]


def _write_weigh(p: _Product) -> None:
    f, b = p.f, p.b
    with p.rows() as (out, _):
        f.extern("memset")(out, 0, p.size * WORD_BYTES)
    with f.for_(0, p.count, _BLOCK_OF_VALUES) as first, p.rows() as (out, weights):
        for start in range(0, len(p.pieces), _MOST_SUMS):
            pieces = p.pieces[start : start + _MOST_SUMS]
            sums = [Variable(f, p.load(out, piece, f32)) for piece in pieces]
            with f.for_(first, f.least(first + _BLOCK_OF_VALUES, p.count)) as key:
                weight = values.load(b, (weights + key * WORD_BYTES).pointer, f32)
                value = p.cache + key * p.step
                for piece, total in zip(pieces, sums, strict=True):
                    p.fetch_ahead(value, piece)
                    terms = _spread(b, weight, piece[1]), p.load(value, piece, p.type)
                    total.set(values.intrinsic(b, "fmuladd", *terms, total.get()))
            for piece, total in zip(pieces, sums, strict=True):
                values.store(b, total.get(), (out + piece[0] * WORD_BYTES).pointer, f32)


def _spread(b: ll.IRBuilder, x: ll.Value, lanes: int) -> ll.Value:
    """A vector even of one lane."""
    return values.splat(b, x, lanes) if lanes > 1 else b.bitcast(x, ll.VectorType(x.type, 1))


@functools.cache
def _compiled(write: Callable[[_Product], None], type_: Type, size: int, cpu: Processor) -> int:
    def module() -> ll.Module:
        write(product := _Product(type_, size, cpu))
        product.f.give()
        return product.f.function.module

    return runtime_code(Recipe(f"{write.__name__} {type_} {size}", module), cpu)["product"]


score_address = functools.partial(_compiled, _write_score)
weigh_address = functools.partial(_compiled, _write_weigh)
