"""The schedule of a kernel with reductions or scans."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, groupby
from typing import NamedTuple

from llvmlite import ir as ll

from gpu_vectorize._ir import ROW_OPS, Kernel, Op
from gpu_vectorize._passes.sweeps import Sweep
from gpu_vectorize._targets.cuda import memory, threads
from gpu_vectorize._targets.cuda.emitter import DeviceEmitter, Pack
from gpu_vectorize._targets.cuda.groups import Group, Parts, State, select
from gpu_vectorize._targets.cuda.plan import GridPlan
from gpu_vectorize._targets.llvm.reductions import identity
from gpu_vectorize._targets.llvm.values import I32


class _Span(NamedTuple):
    """Part of a row, taken in packs of `lanes`. In no row is it longer than `longest`."""

    start: ll.Value
    stop: ll.Value
    longest: ll.Value
    lanes: int


class RowEmitter(DeviceEmitter):
    """Each group of threads takes a row at a time, and sweeps along it once per level."""

    def __init__(self, kernel: Kernel, plan: GridPlan, asserts: bool) -> None:
        super().__init__(kernel, plan, asserts)
        b = self.builder
        self._group = Group(*(b.trunc(self._given[x], I32) for x in ("spacing_bits", "group_bits")))
        self._member = b.zext(self._group.member(b), self._index)
        self._members = b.zext(self._group.size(b), self._index)
        self._states: dict[Op, State] = {}

    def loops(self) -> None:
        b = self.builder
        first, groups = self._group.place_in_grid(b, self._index)
        with threads.loop(b, first, self._given["count"], groups) as row:
            self._enter(row, self._coordinates(row, self._variant.axes - 1))
            spans = self._spans()
            for sweep in self._sweeps:
                self._sweep(sweep, spans)
            with b.if_then(b.icmp_unsigned("==", self._member, self._index(0))):
                for position, result in self._results:
                    if not self._moves(position):
                        self.write(self.bound[result], self._starts[position], result.type)

    def _spans(self) -> list[_Span]:
        """The whole row, or its head, its aligned packs and its tail."""
        b, index, lanes = self.builder, self._index, self._variant.lanes
        length, anchor = self._given["length"], self._variant.peeled_by
        if anchor is None:
            return [_Span(index(0), length, length, lanes)]
        itemsize, odd = index(self._kernel.operands[anchor].type.itemsize), index(lanes - 1)
        start = b.and_(b.neg(b.udiv(b.ptrtoint(self._starts[anchor], index), itemsize)), odd)
        stop = b.sub(length, b.and_(b.sub(length, start), odd))
        return [
            _Span(index(0), start, odd, 1),
            _Span(start, stop, length, lanes),
            _Span(stop, length, odd, 1),
        ]

    def _sweep(self, sweep: Sweep, spans: Sequence[_Span]) -> None:
        b = self.builder
        self.ops(sweep.before)
        folds = [op for op in (*sweep.ops, *sweep.reductions) if op.opcode in ROW_OPS]
        self._states = {op: State(b, op.attribute) for op in folds}
        has_scans = len(folds) > len(sweep.reductions)
        for span in spans:
            first = b.add(span.start, b.mul(self._member, self._index(span.lanes)))
            step = b.mul(self._members, self._index(span.lanes))
            if has_scans:  # whose shuffles need all of a warp to take the same number of steps
                with threads.loop(b, self._index(0), span.longest, step) as offset:
                    self._scan_step(sweep, span, b.add(first, offset))
            else:
                with threads.loop(b, first, span.stop, step) as index:
                    pack = self._new_pack(span.lanes)
                    self._load(pack, sweep, index)
                    self._compute(pack, sweep.ops)
                    self._consume(pack, sweep, index)
        for op in sweep.reductions:
            _, total = self._group.fold(b, op.attribute, self._states[op].get())
            self.bound.update(zip(op.results, total, strict=True))

    def _scan_step(self, sweep: Sweep, span: _Span, index: ll.Value) -> None:
        """A thread past the end of the span does nothing but take part in the scans."""
        pack, is_inside = (
            self._new_pack(span.lanes),
            self.builder.icmp_unsigned("<", index, span.stop),
        )
        with self._only_if(is_inside, pack):
            self._load(pack, sweep, index)
        for is_scan, ops in groupby(sweep.ops, lambda op: op.opcode == "scan"):
            if is_scan:
                for op in ops:
                    self._scan(op, pack, is_inside)
            else:
                with self._only_if(is_inside, pack):
                    self._compute(pack, list(ops))
        with self.builder.if_then(is_inside):
            self._consume(pack, sweep, index)

    def _scan(self, op: Op, pack: Pack, is_inside: ll.Value) -> None:
        """Scan the pack, and start it from the earlier steps and the earlier members' packs."""
        b, carry = self.builder, self._states[op]
        running = list(accumulate(_operands(op, pack), carry.combine))
        own = select(b, is_inside, running[-1], identity(op.attribute))
        earlier, total = self._group.fold(b, op.attribute, own)
        start = carry.combine(carry.get(), earlier)
        carry.fold(total)
        for lane, parts in zip(pack, running, strict=True):
            lane.update(zip(op.results, carry.combine(start, parts), strict=True))

    def _consume(self, pack: Pack, sweep: Sweep, index: ll.Value) -> None:
        if not sweep.reductions:
            self._store(pack, index)
        for op in sweep.reductions:
            state, states = self._states[op], _operands(op, pack)
            while len(states) > 1:  # pairwise, which rounds less than one after another
                states = list(map(state.combine, states[::2], states[1::2]))
            state.fold(states[0])

    @contextmanager
    def _only_if(self, condition: ll.Value, pack: Pack) -> Iterator[None]:
        """Emit code that may be skipped. What it binds is then zero."""
        b, known, skipped = self.builder, set(pack[0]), self.builder.block
        with b.if_then(condition):
            yield
            taken = b.block
        top_level = [*self._kernel.arguments, *(x for op in self._kernel.ops for x in op.results)]
        for lane in pack:
            for value in (x for x in top_level if x in lane and x not in known):
                new: ll.Value = lane[value]
                lane[value] = memory.phi(b, (new, taken), (new.type(None), skipped))


def _operands(op: Op, pack: Pack) -> list[Parts]:
    return [[lane[value] for value in op.operands] for lane in pack]
