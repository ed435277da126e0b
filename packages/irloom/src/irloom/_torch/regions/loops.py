"""One launch: a nest of loops, and what it loads, computes and stores in each step."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from irloom._torch.regions.indexing import Access, Ints, NotStrided, contiguous, extent, remap
from irloom._torch.regions.tensors import Compute, Concat, Formula, Input, Scalar, Source, View

# Computing a tensor more often than this costs more than storing it.
_MOST_REPEATS = 2


class Load(NamedTuple):
    source: Source
    access: Access


class Step(NamedTuple):
    """A formula on earlier terms, which are given by their positions."""

    formula: Formula
    operands: Ints


class Misfit(Exception):
    """A tensor cannot be computed, or not cheaply, inside these loops."""

    def __init__(self, source: Source) -> None:
        self.source = source


class NeedsRows(Exception):
    """A tensor looks along rows. With `per_row`, each step of the loops stands for a whole row."""

    def __init__(self, source: Compute, per_row: bool) -> None:
        self.source, self.per_row = source, per_row


class NeedsCut(Exception):
    """A loop passes from one part of a concatenation to the next, at step `position`."""

    def __init__(self, source: Concat, nest: Nest, loop: int, position: int) -> None:
        self.source, self.nest, self.loop, self.position = source, nest, loop, position


class _NeedsSplit(Exception):
    def __init__(self, loop: int, factor: int) -> None:
        self.loop, self.factor = loop, factor


def build_nest(
    stores: Sequence[View], loops: Ints, has_rows: bool, stored: Collection[Source]
) -> Nest:
    """Compute `stores` in `loops`, split further where need be, loading what else is `stored`.

    Each store has an element for every step, or for every row, in row-major order.
    """
    while True:
        try:
            return Nest(stores, loops, has_rows, stored)
        except _NeedsSplit as split:
            at, factor = split.loop, split.factor
            loops = (*loops[:at], loops[at] // factor, factor, *loops[at + 1 :])


class Nest:
    """The terms of a launch, in an order that computes each after its operands."""

    def __init__(
        self, stores: Sequence[View], loops: Ints, has_rows: bool, stored: Collection[Source]
    ) -> None:
        self.stores, self.loops, self.has_rows = tuple(stores), loops, has_rows
        self.terms: list[Load | Step] = []
        self._stored = stored
        self._positions: dict[Load | Step, int] = {}
        self._visited: dict[Load, int] = {}
        self._work: Counter[Source] = Counter()
        self.writes = [Load(store.source, self._place(store)) for store in stores]
        self.results = tuple(self._visit(*write) for write in self.writes)

    @property
    def loads(self) -> list[Load]:
        return [term for term in self.terms if isinstance(term, Load)]

    def _place(self, store: View) -> Access:
        steps = contiguous(self.loops)
        if math.prod(store.shape) != math.prod(self.loops):
            steps = Access(0, (*contiguous(self.loops[:-1]).strides, 0))
        offset, strides = self._remap(
            store.source, steps, store.shape, contiguous(store.shape), store.access
        )
        # A loop of one step moves nothing. With that spelt one way, equal accesses compare equal.
        return Access(offset, tuple(s * (n > 1) for n, s in zip(self.loops, strides, strict=True)))

    def _visit(self, source: Source, access: Access) -> int:
        """The position of the term for the element of `source` at `access`."""
        element = Load(source, access)
        if element not in self._visited:
            if isinstance(source, Input | Scalar):
                position = self._add(element)
            elif source in self._stored and element not in self.writes:
                if any(source is write.source for write in self.writes):
                    raise Misfit(source)  # another step of this very launch stores that element
                position = self._add(element)
            elif isinstance(source, Concat):
                position = self._visit_part(source, access)
            else:
                assert isinstance(source, Compute)
                position = self._compute(source, access)
            self._visited[element] = position
        return self._visited[element]

    def _add(self, term: Load | Step) -> int:
        if term not in self._positions:
            self._positions[term] = len(self.terms)
            self.terms.append(term)
        return self._positions[term]

    def _compute(self, source: Compute, access: Access) -> int:
        if source.operands and self._is_wasteful(source, access):
            raise Misfit(source)
        _, shape, layout = source.spec
        if source.row:
            access, shape = self._along_rows(source, access), source.operands[0].shape
            layout = contiguous(shape)
        operands = [
            self._visit(operand.source, self._remap(source, access, shape, layout, operand.access))
            for operand in source.operands
        ]
        return self._add(Step(source.formula, tuple(operands)))

    def _is_wasteful(self, source: Compute, access: Access) -> bool:
        """Whether computing here repeats enough work to be slower than loading."""
        steps = list(zip(self.loops, access.strides, strict=True))
        self._work[source] += math.prod(size for size, stride in steps if stride)
        if self._work[source] > _MOST_REPEATS * source.spec.numel:
            return True
        outer = steps[:-1] if self.has_rows else steps
        if not source.heavy or all(stride or size == 1 for size, stride in outer):
            return False
        # A target hoists what is the same all along the innermost loop.
        return bool(source.row or access.strides[self._innermost()])

    def _innermost(self) -> int:
        strides = self.writes[-1].access.strides
        if self.has_rows:
            return len(strides) - 1
        return min(range(len(strides)), key=lambda loop: strides[loop] or math.inf)

    def _along_rows(self, source: Compute, access: Access) -> Access:
        """The row-major position in the operands, which must run along a row in the last loop."""
        _, shape, layout = source.spec
        if not self.has_rows:
            moves = all(s or n == 1 for n, s in zip(self.loops, access.strides, strict=True))
            raise NeedsRows(source, per_row=source.is_reduced and moves)
        offset, (*outer, along) = self._remap(source, access, shape, layout, contiguous(shape))
        row = source.row
        if source.is_reduced:
            offset, outer, along = offset * row, [stride * row for stride in outer], along + 1
        if self.loops[-1] != row or along != 1 or any(n % row for n in (offset, *outer)):
            raise Misfit(source)
        return Access(offset, (*outer, 1))

    def _visit_part(self, source: Concat, access: Access) -> int:
        _, shape, layout = source.spec
        unit = Access(0, tuple(int(axis == source.axis) for axis in range(len(shape))))
        first, moves = self._remap(source, access, shape, layout, unit)
        end = 0
        for part in source.parts:
            start, end = end, end + part.shape[source.axis]
            if first < end:
                break
        if first + extent(self.loops, moves) > end:
            loop = moves.index(max(moves))
            position = -((first - end) // moves[loop])
            if position >= self.loops[loop] or (self.has_rows and loop == len(moves) - 1):
                raise Misfit(source)
            raise NeedsCut(source, self, loop, position)
        offset, strides = part.access
        shifted = Access(offset - start * strides[source.axis], strides)
        return self._visit(part.source, self._remap(source, access, shape, layout, shifted))

    def _remap(
        self, source: Source, access: Access, shape: Ints, old: Access, new: Access
    ) -> Access:
        try:
            return remap(access, self.loops, shape, old, new)
        except NotStrided as wrap:
            if wrap.split and not (self.has_rows and wrap.split[0] == len(self.loops) - 1):
                raise _NeedsSplit(*wrap.split) from None
            raise Misfit(source) from None
