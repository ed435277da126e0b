"""The schedule of a kernel with reductions or scans.

A group's members take a row's packs in turn, and each member loads a *batch* of several before it
uses any, so that their latencies overlap. For 4 members, batches of 3 and a row of 10 packs:

    pack      0 1 2 3   4 5 6 7   8 9
    member    0 1 2 3   0 1 2 3   0 1 (2 3)

Members 2 and 3 have no third pack. They read their first again and leave out its result, which
needs no branch. Where one batch covers the row, as here, the row is *resident*: what one sweep has
loaded or computed stays in registers for the next.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, groupby, product
from typing import NamedTuple

from llvmlite import ir as ll

from gpu_vectorize._ir import ROW_OPS, Kernel, Op
from gpu_vectorize._passes.sweeps import Sweep
from gpu_vectorize._targets.cuda import memory, threads
from gpu_vectorize._targets.cuda.emitter import DeviceEmitter, Pack
from gpu_vectorize._targets.cuda.groups import Group, Parts, State, select
from gpu_vectorize._targets.cuda.plan import GridPlan
from gpu_vectorize._targets.llvm.reductions import identity


class _Span(NamedTuple):
    """Part of a row, taken in batches of `packs`. In no row is it longer than `longest`."""

    start: ll.Value
    stop: ll.Value
    longest: ll.Value
    lanes: int
    packs: int


class _Step(NamedTuple):
    """One pack of a batch. Outside its span, `index` is that of the batch's first."""

    pack: Pack
    index: ll.Value
    is_inside: ll.Value


class RowEmitter(DeviceEmitter):
    """Each group of threads takes a row at a time, and sweeps along it once per level."""

    def __init__(self, kernel: Kernel, plan: GridPlan, asserts: bool) -> None:
        super().__init__(kernel, plan, asserts)
        self._sharing = sharing = plan.variant.sharing
        self._group = Group(sharing.group, sharing.spacing, sharing.block)
        self._member = self.builder.zext(self._group.member(self.builder), self._index)
        self._states: dict[Op, State] = {}

    def loops(self) -> None:
        b = self.builder
        first, groups = self._group.place_in_grid(b, self._index)
        with threads.loop(b, first, self._given["count"], groups) as row:
            self._enter(row, self._coordinates(row, self._variant.axes - 1))
            spans = self._spans()
            is_resident = self._sharing.is_resident
            resident = [self._batch(span, self._index(0)) for span in spans if is_resident]
            for sweep in self._sweeps:
                self._sweep(sweep, resident or self._loop_over_batches(spans))
            with b.if_then(b.icmp_unsigned("==", self._member, self._index(0))):
                for position, result in self._results:
                    if not self._moves(position):
                        self.write(self.bound[result], self._starts[position], result.type)

    def _spans(self) -> list[_Span]:
        """The whole row, or its head, its aligned packs and its tail."""
        b, index, lanes = self.builder, self._index, self._variant.lanes
        length, anchor, packs = self._given["length"], self._variant.peeled_by, self._sharing.batch
        if anchor is None:
            return [_Span(index(0), length, length, lanes, packs)]
        itemsize, odd = index(self._kernel.operands[anchor].type.itemsize), index(lanes - 1)
        start = b.and_(b.neg(b.udiv(b.ptrtoint(self._starts[anchor], index), itemsize)), odd)
        stop = b.sub(length, b.and_(b.sub(length, start), odd))
        singles = -(-(lanes - 1) // self._group.size)
        return [
            _Span(index(0), start, odd, 1, singles),
            _Span(start, stop, length, lanes, packs),
            _Span(stop, length, odd, 1, singles),
        ]

    def _loop_over_batches(self, spans: Sequence[_Span]) -> Iterator[list[_Step]]:
        """Each batch is that of a loop's body. A warp stays together, as a scan's shuffles need."""
        for span in spans:
            stride = self._index(span.packs * span.lanes * self._group.size)
            with threads.loop(self.builder, self._index(0), span.longest, stride) as offset:
                yield self._batch(span, offset)

    def _batch(self, span: _Span, offset: ll.Value) -> list[_Step]:
        b, steps = self.builder, []
        first = b.add(b.add(span.start, offset), b.mul(self._member, self._index(span.lanes)))
        for number in range(span.packs):
            index = b.add(first, self._index(number * span.lanes * self._group.size))
            is_inside = b.icmp_unsigned("<", index, span.stop)
            pack: Pack = [{} for _ in range(span.lanes)]
            steps.append(_Step(pack, b.select(is_inside, index, first), is_inside))
        return steps

    def _sweep(self, sweep: Sweep, batches: Iterable[list[_Step]]) -> None:
        b = self.builder
        self.ops(sweep.before)
        row_ops = [op for op in (*sweep.ops, *sweep.reductions) if op.opcode in ROW_OPS]
        self._states = {op: State(b, op.attribute) for op in row_ops}
        for batch in batches:
            self._run(sweep, batch)
        for op in sweep.reductions:
            _, total = self._group.reduce(b, op.attribute, self._states[op].get())
            self.bound.update(zip(op.results, total, strict=True))

    def _run(self, sweep: Sweep, batch: Sequence[_Step]) -> None:
        """A member whose whole batch is outside the span only takes part in the scans."""
        for lane in (lane for step in batch for lane in step.pack):
            lane.update(self.bound)
        with self._only_if(batch):
            for step in batch:
                self._load(step.pack, sweep, step.index)
        for is_scan, (*ops,) in groupby(sweep.ops, lambda op: op.opcode == "scan"):
            if is_scan:
                for op, step in product(ops, batch):
                    self._scan(op, step)
                continue
            # What has an effect must not run twice for one pack.
            for part in [[x] for x in batch] if any(op.effect for op in ops) else [batch]:
                with self._only_if(part):
                    for step in part:
                        self._compute(step.pack, ops)
        for step in batch:
            self._consume(sweep, step)

    def _scan(self, op: Op, step: _Step) -> None:
        """Scan the pack, and start it from the earlier steps and the earlier members' packs."""
        b, carry = self.builder, self._states[op]
        running = list(accumulate(_operands(op, step.pack), carry.combine))
        own = select(b, step.is_inside, running[-1], identity(op.attribute))
        earlier, total = self._group.reduce(b, op.attribute, own)
        start = carry.combine(carry.get(), earlier)
        carry.add(total)
        for lane, parts in zip(step.pack, running, strict=True):
            lane.update(zip(op.results, carry.combine(start, parts), strict=True))

    def _consume(self, sweep: Sweep, step: _Step) -> None:
        b = self.builder
        if not sweep.reductions:
            with b.if_then(step.is_inside):
                self._store(step.pack, step.index)
        for op in sweep.reductions:
            state, states = self._states[op], _operands(op, step.pack)
            while len(states) > 1:  # pairwise, which rounds less than one after another
                states = list(map(state.combine, states[::2], states[1::2]))
            state.set(select(b, step.is_inside, state.combine(state.get(), states[0]), state.get()))

    @contextmanager
    def _only_if(self, steps: Sequence[_Step]) -> Iterator[None]:
        """Emit code that is skipped if the first step is outside. What it binds is then zero."""
        b, known, skipped = self.builder, set(steps[0].pack[0]), self.builder.block
        with b.if_then(steps[0].is_inside):
            yield
            taken = b.block
        top_level = [*self._kernel.arguments, *(x for op in self._kernel.ops for x in op.results)]
        for lane in (lane for step in steps for lane in step.pack):
            for value in (x for x in top_level if x in lane and x not in known):
                new: ll.Value = lane[value]
                lane[value] = memory.phi(b, (new, taken), (new.type(None), skipped))


def _operands(op: Op, pack: Pack) -> list[Parts]:
    return [[lane[value] for value in op.operands] for lane in pack]
