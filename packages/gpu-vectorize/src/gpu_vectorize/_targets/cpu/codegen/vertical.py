"""The tile function whose reductions and scans run down the columns, one in each lane.

It reads memory in order, row after row, and keeps each column's state in a line of scratch memory.
For `x - x.mean(0)` it is:

    total[:] = 0
    for row in rows: total[:] += x[row, :]
    mean[:] = total[:] / rows
    for row in rows: out[row, :] = x[row, :] - mean[:]
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import compress

from llvmlite import ir as ll

from gpu_vectorize._ir import ROW_OPS, Kernel, Op, Value
from gpu_vectorize._passes.dataflow import varying_between_rows
from gpu_vectorize._passes.sweeps import Sweep, plan_sweeps
from gpu_vectorize._targets.cpu.codegen.sweep import Stream, emit_sweep
from gpu_vectorize._targets.cpu.codegen.tile import KEEP_ABOVE, TileModule, TileWriter, Variant
from gpu_vectorize._targets.cpu.native.words import Word
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.llvm.reductions import combine, identity
from gpu_vectorize._targets.llvm.values import freeze
from graph_protocol import flatten


def vertical_tile(kernel: Kernel, variant: Variant, processor: Processor) -> TileModule:
    """`variant.moves_along_rows` says for each operand whether it moves from row to row."""
    return _VerticalWriter(kernel, variant, processor).write()


class _VerticalWriter(TileWriter):
    def __init__(self, kernel: Kernel, variant: Variant, processor: Processor) -> None:
        stride_classes, moves_along_rows = variant.stride_classes, variant.moves_along_rows or ()
        plan = plan_sweeps(
            kernel, compress(kernel.arguments, moves_along_rows), keep_above=KEEP_ABOVE
        )
        self._sweeps, self._graph = plan.sweeps, flatten(kernel)[kernel]
        self._kept = [value for sweep in plan.sweeps for value in sweep.kept]
        keepers = [op for op in kernel.ops if not set(self._kept).isdisjoint(op.results)]
        varying = varying_between_rows(
            kernel, [*compress(kernel.arguments, stride_classes), *keepers]
        )
        super().__init__(kernel, variant, plan, varying, processor)
        self._moves_along_rows = moves_along_rows[len(kernel.arguments) :]

        # What is the same all down a column has a line if a later loop reads it.
        row_ops = [op for op in kernel.ops if op.opcode in ROW_OPS]
        self._states = {value: self.scratch_line(value) for op in row_ops for value in op.results}
        per_column = [op for sweep in plan.sweeps for op in sweep.before if op in varying]
        read_later = {*kernel.results}
        for sweep in plan.sweeps:
            read_later.update(self._inputs(sweep.before), self._inputs(sweep.ops, sweep.reductions))
        self._lines = self._states | {
            value: self.scratch_line(value)
            for op in per_column
            for value in op.results
            if value in read_later
        }

    def write(self) -> TileModule:
        for sweep in self._sweeps:
            self._write_prologue(sweep)
            if sweep.reductions or sweep.ops or any(self._moves_along_rows):
                with self.f.for_(0, self.rows) as row:
                    self._write_row(sweep, row)
        return self.finish(sum(value.type.itemsize for value in self._kept))

    def _write_prologue(self, sweep: Sweep) -> None:
        """Compute what is the same all down a column, and reset the sweep's states."""
        parameters, results = self.enter_row(self.f.word(0))
        ops, row_ops = self._hoist(sweep.before), self._row_ops(sweep)
        writes = [self._lines[v] for op in (*ops, *row_ops) for v in op.results if v in self._lines]
        final = (
            []
            if sweep.reductions
            else list(compress(results, (not d for d in self._moves_along_rows)))
        )

        def body() -> None:
            self.emitter.ops(ops)
            for op in row_ops:
                empty = identity(op.attribute, self.emitter.lanes)
                self.emitter.bound.update(zip(op.results, empty, strict=True))

        streams = parameters | self._lines
        reads = [streams[value] for value in self._inputs(ops, results=final)]
        if ops or writes or final:
            emit_sweep(self.f, self.emitter, self.columns, reads, body, [*writes, *final])

    def _write_row(self, sweep: Sweep, row: Word) -> None:
        parameters, results = self.enter_row(row)
        ops, kept = self._hoist(sweep.ops), self._kept_in(row)
        gathers = self.streamed_gathers(ops, parameters)
        states = [self._states[value] for op in self._row_ops(sweep) for value in op.results]
        final = [] if sweep.reductions else list(compress(results, self._moves_along_rows))
        self.emitter.scans = {op: partial(self._combine, op) for op in ops if op.opcode == "scan"}

        def body() -> None:
            self.emitter.ops(op for op in ops if op not in gathers)
            for op in sweep.reductions:
                combined = self._combine(op, list(map(self.emitter.vector, op.operands)))
                self.emitter.bound.update(zip(op.results, combined, strict=True))

        streams = parameters | self._lines | kept
        reads = [streams[value] for value in self._inputs(ops, sweep.reductions, results=final)]
        writes = [*states, *(kept[value] for value in sweep.kept), *final]
        reads += (*gathers.values(), *states)
        emit_sweep(self.f, self.emitter, self.columns, reads, body, writes)

    def _combine(self, op: Op, parts: Sequence[ll.Value]) -> list[ll.Value]:
        # Frozen, or LLVM makes a select between this and the stored state a slow masked store.
        so_far = [freeze(self.f.builder, self.emitter.bound[value]) for value in op.results]
        return combine(self.f.builder, op.attribute, so_far, parts)

    def _hoist(self, ops: Sequence[Op]) -> list[Op]:
        """Emit the ops that are the same in every lane, and return the others."""
        others: list[Op] = []
        for op in ops:
            if op in self._varying or not self._varying.isdisjoint(self._graph.reads(op)):
                others.append(op)
            else:
                self.emitter.ops([op])
        return others

    def _inputs(self, *groups: Iterable[Op], results: Iterable[Stream] = ()) -> list[Value]:
        """The vectors that these ops and results take from elsewhere."""
        ops = [op for group in groups for op in group]
        own = {value for op in ops for value in op.results}
        wanted = [*(v for op in ops for v in self._graph.reads(op)), *(x.value for x in results)]
        return [v for v in dict.fromkeys(wanted) if v in self._varying and v not in own]

    def _kept_in(self, row: Word) -> dict[Value, Stream]:
        """Each kept value has a block of scratch memory, after the lines."""
        streams, block = {}, self.scratch_end()
        for value in self._kept:
            line = self.padded_columns * value.type.itemsize
            streams[value] = Stream(value, block + row * line, is_padded=True)
            block += self.rows * line
        return streams

    @staticmethod
    def _row_ops(sweep: Sweep) -> list[Op]:
        return [op for op in (*sweep.ops, *sweep.reductions) if op.opcode in ROW_OPS]
