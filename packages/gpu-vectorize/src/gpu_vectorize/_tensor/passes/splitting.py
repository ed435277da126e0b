"""Giving each reduction and scan one axis, and cutting long ones into chunks for the threads.

A launch reduces whole rows, each on one thread of a CPU or at most one block of a GPU. So
`x.sum()` over a million elements becomes

    partials = x.reshape(64, 16384).sum(1)    # one launch, with a row for any thread
    total = partials.sum()                    # another, which also does what follows

The chunks depend on the shape and the kind of processor alone, and so does the result.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from itertools import pairwise

from gpu_vectorize._ir import Combiner, Value, combiner, f32, f64, inline
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.graph import TensorGraph, Translate, rewrite, translated
from gpu_vectorize._tensor.ir.nodes import Map, Node, Reduction, Scan
from gpu_vectorize._tensor.ir.sizes import Ints, Size, is_broad, is_static, judged, same
from gpu_vectorize._tensor.ir.strides import memory_order
from gpu_vectorize._tensor.ir.tensor import Tensor, replaced

_ROW_CHUNK = 1 << 14
_ENOUGH_ROWS = 32
# Down a column, the elements are added one after another, so a chunk also bounds the rounding.
_COLUMN_CHUNK = 64
_ENOUGH_COLUMNS = 256
_LONG_RUN, _FEWEST_LANES = 32, 8
_ENOUGH_BLOCKS = 512  # for a large GPU
_GPU_ROW_CHUNK = 1 << 12  # what a block of threads loads at once
_CHUNKS_PER_BLOCK = 8  # fewer are not worth more launches, or the loss of fusion
_GPU_COLUMN_CHUNKS = 4  # on a GPU several threads share a column, so its chunks can be longer


def split_reductions(graph: TensorGraph, *, on_gpu: bool) -> TensorGraph:
    return rewrite(graph, _Splitter(on_gpu).rule)


class _Splitter:
    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        # The strides of a map at which a loop over it must be split, as for a broadcast operand.
        self._split_points: dict[Node, set[Size]] = {}
        self._split = functools.cache(self._split_once)  # the parts of one state share their work

    def rule(self, node: Node, translate: Translate) -> Tensor | None:
        if isinstance(node, Reduction):
            operands = tuple(map(translate, node.operands))
            return self._split(isinstance(node, Scan), node.combiner, operands, node.axes)[
                node.part
            ]
        if not isinstance(node, Map):
            return None
        new = translated(node, translate)
        axes = [a for a in memory_order(new.shape, new.strides) if new.shape[a] > 1]
        self._split_points[new] = {
            new.strides[outer]
            for outer, inner in pairwise(axes)
            if not self._merge(new.operands, outer, inner)
        }
        return new.whole

    def _merge(self, operands: Sequence[Tensor], outer: int, inner: int) -> bool:
        """Whether one loop can walk two axes, here and in the maps that compute the operands."""
        return all(
            same(x.strides[outer], x.strides[inner] * x.shape[inner])
            and x.strides[outer] not in self._split_points.get(x.node, ())
            for x in operands
        )

    def _split_once(
        self, is_scan: bool, combine: Combiner, parts: Sequence[Tensor], axes: Ints
    ) -> list[Tensor]:
        if is_scan:
            return _scan(combine, parts, axes[0], self._on_gpu)
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(parts[0].shape))
        return [ops.reshape(x, kept) for x in self._reduce(combine, parts, axes)]

    def _reduce(self, combine: Combiner, parts: Sequence[Tensor], axes: Ints) -> list[Tensor]:
        """Reduce the best run of axes, and then what that leaves."""
        shape = parts[0].shape
        order = memory_order(shape, *(x.strides for x in parts))
        runs: list[list[int]] = []
        for axis in (a for a in order if a in axes and shape[a] > 1):
            # A broad size is never cut into chunks, so the axes that it leaves are the chunks.
            is_apart = not runs or is_broad(shape[axis]) or is_broad(shape[runs[-1][-1]])
            if not is_apart and self._merge(parts, runs[-1][-1], axis):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        if not runs:
            return list(parts)

        def length(run: list[int]) -> Size:
            return math.prod(shape[axis] for axis in run)

        has_lanes = len(runs) == 1 or judged(_columns(parts, runs[-1][-1])) >= _FEWEST_LANES
        is_long = has_lanes or judged(length(runs[-1])) >= _LONG_RUN
        run = runs[-1] if is_long else max(reversed(runs), key=lambda x: judged(length(x)))
        merged = tuple(
            length(run) if axis == run[-1] else 1 if axis in run else size
            for axis, size in enumerate(shape)
        )
        parts = [dataclasses.replace(x, shape=merged) for x in parts]
        axis, is_last = run[-1], len(runs) == 1
        if is_broad(merged[axis]) and combine is combiner("add", f32) and _columns(parts, axis) > 1:
            (total,) = self._reduce(combiner("add", f64), [ops.cast(parts[0], f64)], axes)
            return [ops.cast(total, f32)]  # since no chunk bounds the rounding
        chunks = _chunks(parts, axis, self._on_gpu)
        states = (
            _partials(combine, parts, axis, *chunks)
            if chunks
            else ops.reduce(combine, parts, [axis])
        )
        if is_last and not chunks:
            return states
        if combine is combiner("add", f32):  # few are left, so more precision costs nothing
            combine, states = combiner("add", f64), [ops.cast(states[0], f64)]
        if is_last:
            states = ops.reduce(combine, states, [axis])
        else:
            states = self._reduce(combine, states, axes)
        return [ops.cast(x, part.type) for x, part in zip(states, parts, strict=True)]


def _columns(parts: Sequence[Tensor], axis: int) -> Size:
    """How many elements lie in memory between two neighbours along an axis."""
    shape = parts[0].shape
    order = memory_order(shape, *(x.strides for x in parts))
    return math.prod(shape[inner] for inner in order[order.index(axis) + 1 :])


def _chunks(parts: Sequence[Tensor], axis: int, on_gpu: bool) -> tuple[int, int] | None:
    """The length of a chunk and how many are interleaved, or None to reduce the axis at once.

    Interleaving turns a few columns into enough to fill the vectors.
    """
    length, columns = parts[0].shape[axis], judged(_columns(parts, axis))
    if is_broad(length):
        return None
    rows = judged(parts[0].size // length)
    if columns > 1:
        chunk = _COLUMN_CHUNK * (_GPU_COLUMN_CHUNKS if on_gpu else 1)
        is_long = length > 2 * chunk + 1
        if is_long and 4 * columns <= _ENOUGH_COLUMNS:
            ways = _ENOUGH_COLUMNS // columns
            if length >= 4 * chunk * ways:
                return chunk, int(ways)
    elif on_gpu:
        chunk = _ROW_CHUNK if parts[0].size >= _ENOUGH_BLOCKS * _ROW_CHUNK else _GPU_ROW_CHUNK
        is_long = length > _CHUNKS_PER_BLOCK * _GPU_ROW_CHUNK and rows < _ENOUGH_BLOCKS // 2
    else:
        chunk, is_long = _ROW_CHUNK, length > 2 * _ROW_CHUNK + 1 and rows < _ENOUGH_ROWS
    if not is_long:
        return None
    return _even_chunk(length, chunk) if on_gpu and is_static(length) else chunk, 1


def _even_chunk(length: int, longest: int) -> int:
    """A chunk that leaves no rest, which would cost more launches, if one is nearly as long.

    After a chunk of a multiple of 8 elements, the next is aligned for wide accesses too.
    """
    divisors = (n for n in range(longest // 2 + 1, longest + 1) if length % n == 0)
    return max(divisors, key=lambda n: (n % 8 == 0, n), default=longest)


def _cut(
    parts: Sequence[Tensor], axis: int, step: int, least: int
) -> tuple[list[Tensor], list[Tensor]]:
    """A whole number of steps along an axis, and a rest of at least `least` elements.

    A symbolic length always leaves a rest, or each remainder would be a class of its own. A static
    one leaves none where that rest would be just one more step.
    """
    length = parts[0].shape[axis]
    is_even = least < step and is_static(length) and length % step == 0
    end = length if is_even else (length - least) // step * step
    return [x.slice(axis, 0, end) for x in parts], [x.slice(axis, end, None) for x in parts]


def _partials(
    combine: Combiner, parts: Sequence[Tensor], axis: int, chunk: int, ways: int
) -> list[Tensor]:
    """The state of each chunk, in the place of the axis."""
    main, rest = _cut(parts, axis, chunk * ways, chunk * ways if ways > 1 else 2)
    count = main[0].shape[axis] // (chunk * ways)
    states = ops.reduce(combine, [x.split_axis(axis, count, chunk, ways) for x in main], [axis + 1])
    states = [ops.reshape(x, replaced(parts[0].shape, axis, count * ways)) for x in states]
    if not rest[0].size:
        return states
    last = (
        _partials(combine, rest, axis, chunk, 1) if ways > 1 else ops.reduce(combine, rest, [axis])
    )
    return [ops.concat(pair, axis) for pair in zip(states, last, strict=True)]


def _scan(combine: Combiner, parts: Sequence[Tensor], axis: int, on_gpu: bool) -> list[Tensor]:
    """Scan each chunk, starting from the total of the chunks before it."""
    length, columns = parts[0].shape[axis], _columns(parts, axis)
    if not is_static(columns) and length < _CHUNKS_PER_BLOCK * _COLUMN_CHUNK:
        return ops.scan(combine, parts, axis)
    chunk = max(_ROW_CHUNK // columns, _COLUMN_CHUNK)
    if length < _CHUNKS_PER_BLOCK * chunk:
        return ops.scan(combine, parts, axis)
    rows = parts[0].size // length // min(columns, _ENOUGH_COLUMNS)
    if rows >= (_ENOUGH_BLOCKS if on_gpu else 2):
        return ops.scan(combine, parts, axis)
    main, rest = _cut(parts, axis, chunk := int(chunk), 2)
    count = main[0].shape[axis] // chunk
    main = [x.split_axis(axis, count, chunk) for x in main]
    totals = ops.scan(combine, ops.reduce(combine, main, [axis + 1]), axis)
    starts = [ops.pad(x, axis, 1, 0, n) for x, n in zip(totals, combine.identity, strict=True)]

    def resumed(start: list[Tensor], piece: list[Tensor], along: int) -> list[Tensor]:
        running = ops.scan(combine, piece, along)
        return [ops.map(_combined, combine, n, *start, *running) for n in range(len(piece))]

    first = resumed([x.slice(axis, 0, count) for x in starts], main, axis + 1)
    first = [ops.reshape(x, replaced(parts[0].shape, axis, count * chunk)) for x in first]
    if not rest[0].size:
        return first
    last = resumed([x.select(axis, count) for x in starts], rest, axis)
    return [ops.concat(pair, axis) for pair in zip(first, last, strict=True)]


def _combined(combine: Combiner, part: int, *states: Value) -> Value:
    return inline(states[0].builder, combine.kernel, states)[part]
