"""Giving each reduction and scan one axis, and cutting long ones into chunks for the threads.

A launch folds whole rows, each on one thread of a CPU or at most one block of a GPU. So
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
from gpu_vectorize._tensor.ir.graph import TensorGraph, claim
from gpu_vectorize._tensor.ir.layout import Ints
from gpu_vectorize._tensor.ir.nodes import Map, Node, Reduction, Scan
from gpu_vectorize._tensor.ir.strides import memory_order
from gpu_vectorize._tensor.ir.tensor import Tensor, replaced

_ROW_CHUNK = 1 << 14
_ENOUGH_ROWS = 32
# Down a column, the elements are added one after another, so a chunk also bounds the rounding.
_COLUMN_CHUNK = 64
_ENOUGH_COLUMNS = 256
_LONG_RUN = 32
_ENOUGH_BLOCKS = 512  # for a large GPU
_GPU_ROW_CHUNK = 1 << 12  # what a block of threads loads at once
_CHUNKS_PER_BLOCK = 8  # fewer are not worth more launches, or the loss of fusion
_GPU_COLUMN_CHUNKS = 4  # on a GPU several threads share a column, so its chunks can be longer


def split_reductions(outputs: Sequence[Node], *, on_gpu: bool) -> list[Node]:
    """Rewrite the graph behind `outputs` in place, and return the nodes that stand for them."""
    splitter, new = _Splitter(on_gpu), dict[Node, Node]()
    for node in TensorGraph(outputs).nodes():
        node.renumber()  # so that a replacement takes the place of its fold in program order
        if any(x.node in new for x in node.operands):
            node.operands = tuple(
                dataclasses.replace(x, node=new.get(x.node, x.node)) for x in node.operands
            )
        if isinstance(node, Map):
            splitter.note_split_points(node)
        elif isinstance(node, Reduction):
            new[node] = splitter.replacement(node)
    return [new.get(node, node) for node in outputs]


class _Splitter:
    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        # The strides of a map at which a loop over it must be split, as for a broadcast operand.
        self._split_points: dict[Node, set[int]] = {}
        self._fold = functools.cache(self._fold_once)  # the parts of one state share their stages

    def note_split_points(self, node: Map) -> None:
        axes = [a for a in memory_order(node.shape, node.strides) if node.shape[a] > 1]
        self._split_points[node] = {
            node.strides[outer]
            for outer, inner in pairwise(axes)
            if not self._merge(node.operands, outer, inner)
        }

    def _merge(self, operands: Sequence[Tensor], outer: int, inner: int) -> bool:
        """Whether one loop can walk two axes, here and in the maps that compute the operands."""
        return all(
            x.strides[outer] == x.strides[inner] * x.shape[inner]
            and x.strides[outer] not in self._split_points.get(x.node, ())
            for x in operands
        )

    def replacement(self, node: Reduction) -> Node:
        key = isinstance(node, Scan), node.combiner, node.operands, node.axes, node.may_grow
        result = ops.copy(self._fold(*key)[node.part], node.strides)
        if node.origin:
            list(claim(node.origin, [result]))
        return result.node

    def _fold_once(
        self, is_scan: bool, fold: Combiner, parts: Sequence[Tensor], axes: Ints, may_grow: bool
    ) -> list[Tensor]:
        if is_scan:
            return _scan(fold, parts, axes[0], self._on_gpu)
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(parts[0].shape))
        return [ops.reshape(x, kept) for x in self._reduce(fold, parts, axes, may_grow)]

    def _reduce(
        self, fold: Combiner, parts: Sequence[Tensor], axes: Ints, may_grow: bool
    ) -> list[Tensor]:
        """Reduce the best run of axes, and then what that leaves."""
        shape = parts[0].shape
        order = memory_order(shape, *(x.strides for x in parts))
        runs: list[list[int]] = []
        for axis in (a for a in order if a in axes and shape[a] > 1):
            if runs and self._merge(parts, runs[-1][-1], axis):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        if not runs:
            return list(parts)

        def length(run: list[int]) -> int:
            return math.prod(shape[axis] for axis in run)

        run = runs[-1] if length(runs[-1]) >= _LONG_RUN else max(reversed(runs), key=length)
        merged = tuple(
            length(run) if axis == run[-1] else 1 if axis in run else size
            for axis, size in enumerate(shape)
        )
        parts = [dataclasses.replace(x, shape=merged) for x in parts]
        axis, is_last = run[-1], len(runs) == 1
        is_total = len(axes) == len(shape)
        chunks = _chunks(parts, axis, may_grow and is_last, is_total=is_total, on_gpu=self._on_gpu)
        states = (
            _partials(fold, parts, axis, *chunks) if chunks else ops.reduce(fold, parts, [axis])
        )
        if is_last and not chunks:
            return states
        if fold is combiner("add", f32):  # few are left, so more precision costs nothing
            fold, states = combiner("add", f64), [ops.cast(states[0], f64)]
        if is_last:
            states = ops.reduce(fold, states, [axis])
        else:
            states = self._reduce(fold, states, axes, False)
        return [ops.cast(x, part.type) for x, part in zip(states, parts, strict=True)]


def _columns(parts: Sequence[Tensor], axis: int) -> int:
    """How many elements lie in memory between two neighbours along an axis."""
    shape = parts[0].shape
    order = memory_order(shape, *(x.strides for x in parts))
    return math.prod(shape[inner] for inner in order[order.index(axis) + 1 :])


def _chunks(
    parts: Sequence[Tensor], axis: int, always: bool, *, is_total: bool, on_gpu: bool
) -> tuple[int, int] | None:
    """The length of a chunk and how many are interleaved, or None to reduce the axis at once.

    Interleaving turns a few columns into enough to fill the vectors.
    """
    length, columns = parts[0].shape[axis], _columns(parts, axis)
    rows = parts[0].size // length
    if columns > 1:
        chunk = _COLUMN_CHUNK * (_GPU_COLUMN_CHUNKS if on_gpu else 1)
        is_long, ways = length > 2 * chunk, _ENOUGH_COLUMNS // columns
        if ways >= 4 and length >= 4 * chunk * ways:
            return chunk, ways
    elif on_gpu:
        chunk = _ROW_CHUNK if parts[0].size >= _ENOUGH_BLOCKS * _ROW_CHUNK else _GPU_ROW_CHUNK
        is_long = length > _CHUNKS_PER_BLOCK * _GPU_ROW_CHUNK and rows < _ENOUGH_BLOCKS // 2
    else:
        chunk, is_long = _ROW_CHUNK, length > 2 * _ROW_CHUNK and rows < _ENOUGH_ROWS
    if length < 4 or not (is_long or (always and (is_total or columns > 1))):
        return None
    chunk = min(chunk, length // 2)
    return _even_chunk(length, chunk) if on_gpu else chunk, 1


def _even_chunk(length: int, longest: int) -> int:
    """A chunk that leaves no rest, which would cost more launches, if one is nearly as long.

    After a chunk of a multiple of 8 elements, the next is aligned for wide accesses too.
    """
    divisors = (n for n in range(longest // 2 + 1, longest + 1) if length % n == 0)
    return max(divisors, key=lambda n: (n % 8 == 0, n), default=longest)


def _cut(parts: Sequence[Tensor], axis: int, step: int) -> tuple[list[Tensor], list[Tensor]]:
    """A whole number of steps along an axis, and the rest, which is empty or at least a step."""
    length = parts[0].shape[axis]
    end = length - length % step - step if length % step else length
    return [x.slice(axis, 0, end) for x in parts], [x.slice(axis, end, None) for x in parts]


def _partials(
    fold: Combiner, parts: Sequence[Tensor], axis: int, chunk: int, ways: int
) -> list[Tensor]:
    """The state of each chunk, in the place of the axis."""
    main, rest = _cut(parts, axis, chunk * ways)
    count = main[0].shape[axis] // (chunk * ways)
    states = ops.reduce(fold, [x.split_axis(axis, count, chunk, ways) for x in main], [axis + 1])
    states = [ops.reshape(x, replaced(parts[0].shape, axis, count * ways)) for x in states]
    if not rest[0].size:
        return states
    last = _partials(fold, rest, axis, chunk, 1) if ways > 1 else ops.reduce(fold, rest, [axis])
    return [ops.concat(pair, axis) for pair in zip(states, last, strict=True)]


def _scan(fold: Combiner, parts: Sequence[Tensor], axis: int, on_gpu: bool) -> list[Tensor]:
    """Scan each chunk, starting from the fold of the chunks before it."""
    length, columns = parts[0].shape[axis], _columns(parts, axis)
    chunk = max(_ROW_CHUNK // columns, _COLUMN_CHUNK)
    rows = parts[0].size // length // min(columns, _ENOUGH_COLUMNS)
    if length < _CHUNKS_PER_BLOCK * chunk or rows >= (_ENOUGH_BLOCKS if on_gpu else 2):
        return ops.scan(fold, parts, axis)
    main, rest = _cut(parts, axis, chunk)
    count = main[0].shape[axis] // chunk
    main = [x.split_axis(axis, count, chunk) for x in main]
    totals = ops.scan(fold, ops.reduce(fold, main, [axis + 1]), axis)
    starts = [ops.pad(x, axis, 1, 0, n) for x, n in zip(totals, fold.identity, strict=True)]

    def resumed(start: list[Tensor], piece: list[Tensor], along: int) -> list[Tensor]:
        running = ops.scan(fold, piece, along)
        return [ops.map(_combined, fold, n, *start, *running) for n in range(len(piece))]

    first = resumed([x.slice(axis, 0, count) for x in starts], main, axis + 1)
    first = [ops.reshape(x, replaced(parts[0].shape, axis, count * chunk)) for x in first]
    if not rest[0].size:
        return first
    last = resumed([x.select(axis, count) for x in starts], rest, axis)
    return [ops.concat(pair, axis) for pair in zip(first, last, strict=True)]


def _combined(fold: Combiner, part: int, *states: Value) -> Value:
    return inline(states[0].builder, fold.kernel, states)[part]
