"""The machine code of a kernel: a function that runs it over a tile of rows and columns.

    tile(addresses, row_strides, rows, columns, cores, scratch) -> the failure's number, or 0

Along a row, each operand either *moves* by one element or stays where it is. The launcher copies
any other into a buffer first, so one function serves every layout with the same moving operands.
`cores` holds the shape and then the strides of each array parameter.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir as ll

from gpu_vectorize._cpu.processor import Processor
from gpu_vectorize._cpu.simd import SimdEmitter
from gpu_vectorize._cpu.words import Routine, Variable, Word
from gpu_vectorize._ir import ArrayType, Kernel, Op, Value, boolean, f32
from gpu_vectorize._llvm import values
from gpu_vectorize._llvm.emitter import ArrayRef
from gpu_vectorize._llvm.reductions import fold, identity
from gpu_vectorize._llvm.values import I32, I64
from gpu_vectorize._schedule import Schedule, Sweep, schedule

MOST_LANES = 64
# A value that costs more than this is kept for a later sweep rather than computed again.
_KEEP_ABOVE = 5
# A float32 sum moves to a float64 total after this many additions per lane.
_ADDITIONS_PER_LANE = 64


class Tile(NamedTuple):
    """A module with the function `tile`, and the scratch bytes that it needs per column."""

    module: ll.Module
    scratch_per_column: int


def build_tile(kernel: Kernel, moving: Sequence[bool], processor: Processor) -> Tile:
    """Generate the tile function, given for each operand whether it moves along the row."""
    return _TileWriter(kernel, moving, processor).write()


def _vector_shape(kernel: Kernel, plan: Schedule, processor: Processor) -> tuple[int, int]:
    """The number of lanes, and the bits in a lane of the type that does most of the work.

    A vector is several registers wide, so that their chains of dependent instructions overlap.
    """
    work = Counter(value.type.part.bits for value in kernel.operands)
    pending = [op for sweep in plan.sweeps for op in sweep.ops]
    while pending:
        op = pending.pop()
        pending += (inner for block in op.usual_blocks for inner in block.ops)
        if not op.blocks and op in plan.varying:
            typed = [v for v in (*op.operands, *op.results) if v.type != boolean]
            work.update(value.type.part.bits for value in typed[-1:])
    bits = max(work, key=lambda bits: (work[bits] * bits, bits), default=32)
    has_loop = any(op.opcode == "while" and op in plan.varying for op in kernel.walk())
    registers = 4 if work.total() <= 40 and not has_loop else 2
    return min(MOST_LANES, registers * processor.vector_bits // bits), bits


class _Stream(NamedTuple):
    """A value that a sweep reads or writes, and its address in the first column."""

    value: Value
    start: Word


class _TileWriter:
    def __init__(self, kernel: Kernel, moving: Sequence[bool], processor: Processor) -> None:
        self.kernel, self.moving, self.processor = kernel, moving, processor
        moving_parameters = [p for p, moves in zip(kernel.arguments, moving, strict=False) if moves]
        self.plan = schedule(kernel, moving_parameters, keep_above=_KEEP_ABOVE)
        self.lanes, lane_bits = _vector_shape(kernel, self.plan, processor)
        self.f = Routine(ll.Module(), "tile", 6)
        self.b = self.f.builder
        self.emitter = SimdEmitter(
            self.b, kernel, processor, self.plan.varying, self.lanes, lane_bits
        )
        self.columns = self.f.arguments[3]

    def write(self) -> Tile:
        f, kernel = self.f, self.kernel
        addresses, row_strides, rows, _, cores, scratch = f.arguments
        firsts = [(addresses[i], row_strides[i]) for i in range(len(kernel.operands))]
        starts: dict[Value, Word] = {}
        used = 0
        for value in (value for sweep in self.plan.sweeps for value in sweep.kept):
            starts[value] = scratch + (self.columns + (MOST_LANES - 1) & -MOST_LANES) * used
            used += value.type.itemsize

        with f.for_(0, rows) as row:
            here = [first + row * stride for first, stride in firsts]
            starts.update(zip(kernel.arguments, here, strict=False))
            self._bind_parameters(starts, cores)
            *reducing, last = self.plan.sweeps
            for sweep in reducing:
                self.emitter.ops(sweep.before)
                self._sweep(sweep, starts, [_Stream(value, starts[value]) for value in sweep.kept])
            self._last_sweep(last, starts, here[len(kernel.arguments) :])
        f.give()
        return Tile(f.function.module, used)

    def _bind_parameters(self, starts: dict[Value, Word], cores: Word) -> None:
        bound = self.emitter.bound
        for parameter in self.kernel.arguments:
            address = starts[parameter].pointer
            if isinstance(parameter.declared, ArrayType):
                ndim = parameter.declared.ndim
                words = [cores[i].value for i in range(2 * ndim)]
                bound[parameter] = ArrayRef(address, words[:ndim], words[ndim:])
                cores = cores.at(2 * ndim)
            elif parameter not in self.plan.varying:
                bound[parameter] = values.load(self.b, address, parameter.type)
        sizes = (op.result for op in self.kernel.ops if op.opcode == "row_size")
        bound.update(dict.fromkeys(sizes, self.columns.value))

    def _last_sweep(self, sweep: Sweep, starts: dict[Value, Word], outputs: list[Word]) -> None:
        self.emitter.ops(sweep.before)
        moving = self.moving[len(self.kernel.arguments) :]
        streams, once = [], []
        for result, start, moves in zip(self.kernel.results, outputs, moving, strict=True):
            if not moves and result in self.plan.varying:
                raise ValueError("a result that varies along the row cannot be stored once per row")
            (streams if moves else once).append(_Stream(result, start))
        if streams or sweep.ops:
            self._sweep(sweep, starts, streams, once)
        else:
            self._store_once(once)

    def _store_once(self, streams: Sequence[_Stream]) -> None:
        for value, start in streams:
            values.store(self.b, self.emitter.bound[value], start.pointer, value.type)

    def _sweep(
        self,
        sweep: Sweep,
        starts: dict[Value, Word],
        writes: Sequence[_Stream],
        once: Sequence[_Stream] = (),
    ) -> None:
        """Go along the row in spans of whole vectors.

        The last few columns are a span of their own, copied to and from one padded vector on the
        stack. So the kernel's code stands once, and its loop has no test for the edge.
        """
        f, lanes = self.f, self.lanes
        reads = [_Stream(value, starts[value]) for value in sweep.inputs]
        totals = [_Total(f, reduction, lanes) for reduction in sweep.reductions]
        done = f.variable(0)
        with f.while_(lambda: done.now < self.columns):
            left = self.columns - done.now
            is_edge = left < lanes
            whole = left & -lanes
            if totals:
                whole = f.least(whole, lanes * _ADDITIONS_PER_LANE)
            span = f.choose(is_edge, left, whole)

            streams = [*reads, *writes]
            real = [start + done.now * value.type.itemsize for value, start in streams]
            pads = [f.address(f.slot(self._raw_vector(value))) for value, _ in streams]
            places = [f.choose(is_edge, *pair) for pair in zip(pads, real, strict=True)]
            with self.b.if_then(is_edge, likely=False):
                for (value, _), source, pad in zip(reads, real, pads, strict=False):
                    self._fill_pad(value, pad, source, left)

            for total in totals:
                total.begin_span()
            counted = self.emitter.held(self._first_lanes(f.least(left, lanes)))
            with f.for_(0, span, lanes) as column:
                at = [
                    p + column * s.value.type.itemsize for p, s in zip(places, streams, strict=True)
                ]
                for (value, _), address in zip(reads, at, strict=False):
                    self.emitter.bind_vector(
                        value, values.load(self.b, address.pointer, value.type, lanes)
                    )
                self.emitter.ops(sweep.ops)
                for (value, _), address in zip(writes, at[len(reads) :], strict=True):
                    values.store(self.b, self.emitter.vector(value), address.pointer, value.type)
                self._store_once(once)
                for total in totals:
                    total.add(self.emitter, counted)
            for total in totals:
                total.end_span()

            with self.b.if_then(is_edge, likely=False):
                for index, (value, _) in enumerate(writes, len(reads)):
                    self._drain_pad(value, pads[index], real[index], left)
            done.now += span
        self.emitter.bound.update((total.reduction.result, total.result()) for total in totals)

    def _raw_vector(self, value: Value) -> ll.VectorType:
        return ll.VectorType(ll.IntType(value.type.bits), self.lanes)

    def _first_lanes(self, count: Word) -> ll.Value:
        numbers = ll.Constant(ll.VectorType(I32, self.lanes), list(range(self.lanes)))
        limit = values.splat(self.b, self.b.trunc(count.value, I32), self.lanes)
        return self.b.icmp_signed("<", numbers, limit)

    def _fill_pad(self, value: Value, pad: Word, source: Word, count: Word) -> None:
        """Spare lanes repeat the first, so they can fail or loop only where a real element does."""
        b, raw = self.b, self._raw_vector(value)
        vector = values.splat(b, b.load(source.pointer, typ=raw.element, align=1), self.lanes)
        if self.processor.has_masked_moves(value.type.itemsize):
            name = f"llvm.masked.load.{values.suffix(raw)}.p0"
            vector = values.call(
                b, name, raw, source.pointer, I32(1), self._first_lanes(count), vector
            )
            b.store(vector, pad.pointer)
        else:
            b.store(vector, pad.pointer)
            self._copy(pad, source, count * value.type.itemsize)

    def _drain_pad(self, value: Value, pad: Word, target: Word, count: Word) -> None:
        self._copy(target, pad, count * value.type.itemsize)

    def _copy(self, target: Word, source: Word, nbytes: Word) -> None:
        values.call(self.b, "memcpy", I64, target.value, source.value, nbytes.value)


class _Total:
    """A reduction under way: a vector of partial results for the span, and a scalar for the row."""

    def __init__(self, routine: Routine, reduction: Op, lanes: int) -> None:
        self.reduction = reduction
        self._b = routine.builder
        self._type = values.register_type(reduction.result.type)
        self._empty = values.constant(ll.VectorType(self._type, lanes), identity(reduction))
        self._span = Variable(routine, self._empty)
        self._widened = reduction.attribute == "add" and reduction.result.type == f32
        row_type = ll.DoubleType() if self._widened else self._type
        self._row = Variable(routine, values.constant(row_type, identity(reduction)))

    def begin_span(self) -> None:
        self._span.set(self._empty)

    def add(self, emitter: SimdEmitter, counted: ll.Value) -> None:
        vector = emitter.vector(self.reduction.operands[0])
        if self.reduction.attribute == "add":  # a repeated lane cannot change an extreme
            vector = self._b.select(emitter.flags(counted), vector, self._empty)
        self._span.set(fold(self._b, self.reduction, self._span.get(), vector))

    def end_span(self) -> None:
        b, vector = self._b, self._span.get()
        while values.lanes_of(vector) > 1:
            vector = fold(b, self.reduction, *values.halves(b, vector))
        scalar = b.extract_element(vector, I32(0))
        if self._widened:
            scalar = b.fpext(scalar, ll.DoubleType())
        self._row.set(fold(b, self.reduction, self._row.get(), scalar))

    def result(self) -> ll.Value:
        return self._b.fptrunc(self._row.get(), self._type)
