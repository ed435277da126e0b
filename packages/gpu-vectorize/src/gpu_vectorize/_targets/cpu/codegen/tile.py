"""The machine code of a kernel: a function that runs it over a tile of rows and columns.

    tile(addresses, strides, rows, columns, cores, scratch) -> the failure's number, or 0

The lanes of a vector are neighbouring columns. From column to column, each operand in memory either
moves by one element or stays where it is. The launcher copies any other into a buffer first, so one
function serves every layout with the same stride classes. `strides` has each operand's stride
between rows, and then each one's between columns. `cores` has each array's shape and strides.

This file has what `horizontal` and `vertical` share. They differ in the way that reductions run.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from llvmlite import ir as ll

from gpu_vectorize._ir import OPCODES, ArrayType, IndexType, Kernel, Op, PointerType, Value, boolean
from gpu_vectorize._passes.narrow_checks import widened_indices
from gpu_vectorize._passes.sweeps import SweepPlan
from gpu_vectorize._targets.cpu.codegen.array_access import ArrayAccess, ArrayEmitter
from gpu_vectorize._targets.cpu.codegen.sweep import Stream
from gpu_vectorize._targets.cpu.codegen.tables import IndexRange, hold
from gpu_vectorize._targets.cpu.native.interrupts import Countdown
from gpu_vectorize._targets.cpu.native.words import NativeFunction, Word
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._targets.llvm.emitter import ArrayRef
from gpu_vectorize._tensor.ir.sizes import Ints

MOST_LANES = 64
# A value that costs more than this is kept for a later sweep rather than computed again.
KEEP_ABOVE = 5
# From this cost on, overlapping several registers is not worth the compile time.
_LONG_KERNEL = 2000
_STEPS_AHEAD = 8  # how far to prefetch down an array


class StrideClass(IntEnum):
    """How an operand goes from one column to the next."""

    FIXED = 0
    CONTIGUOUS = 1
    STRIDED = 2  # only a position, since it cannot be copied into a buffer
    BUFFERED = 3  # an array for each column, side by side in a buffer with room for whole vectors
    PRIVATE = 4  # scratch arrays for one vector's lanes, which each vector uses in turn


class Scalar(NamedTuple):
    """What the optimized scalar code of one row assumes.

    `lengths` are as `optimize_loops` takes them. A stride is in bytes, or None if it may vary.
    """

    lengths: tuple[Ints, ...]
    strides: tuple[tuple[int | None, ...], ...]
    is_alone: bool


class Variant(NamedTuple):
    """All that a tile function depends on. A vertical one has `moves_along_rows`.

    A narrow one's vectors are one register wide. Each array and pointer has an index range.
    """

    stride_classes: tuple[StrideClass, ...]
    moves_along_rows: tuple[bool, ...] | None = None
    is_narrow: bool = False
    index_ranges: tuple[IndexRange, ...] = ()
    scalar: Scalar | None = None


class TileModule(NamedTuple):
    """A module with the function `tile`, and the bytes of scratch memory that it needs."""

    module: ll.Module
    scratch_per_column: int
    scratch_per_element: int
    lanes: int


class TileWriter:
    """A tile function being written. `varying` holds what differs between lanes."""

    def __init__(
        self,
        kernel: Kernel,
        variant: Variant,
        plan: SweepPlan,
        varying: set[Op | Value],
        processor: Processor,
    ) -> None:
        self.f = f = NativeFunction(ll.Module(), "tile", 6)
        addresses, strides, self.rows, self.columns, self._cores, self._scratch = f.arguments
        shape = _vector_shape(kernel, plan, varying, processor, 1 if variant.is_narrow else 4)
        stride_classes = variant.stride_classes
        self.emitter = ArrayEmitter(
            f, kernel, processor, varying, *shape, Countdown(f, self._scratch)
        )
        self.scratch_per_column = 0
        self.padded_columns = self.columns + (MOST_LANES - 1) & -MOST_LANES
        self._kernel, self._varying = kernel, varying
        self._stride_classes = dict(zip(kernel.arguments, stride_classes, strict=False))
        self._firsts = [(addresses[i], strides[i]) for i in range(len(stride_classes))]
        self.row_strides = {p: x[1] for p, x in zip(kernel.arguments, self._firsts, strict=False)}
        indexed = (parameter for parameter in kernel.arguments if parameter.has_core)
        self._index_ranges = dict(zip(indexed, variant.index_ranges, strict=False))
        self._steps = {
            parameter: strides[len(stride_classes) + i]
            for i, parameter in enumerate(kernel.arguments)
            if parameter.is_position
        }

    def finish(self, scratch_per_element: int = 0) -> TileModule:
        self.f.give()
        sizes = self.scratch_per_column, scratch_per_element, self.emitter.lanes
        return TileModule(self.f.function.module, *sizes)

    def scratch_line(self, value: Value) -> Stream:
        """Reserve scratch memory for a value in every column."""
        start = self.scratch_end()
        self.scratch_per_column += value.type.itemsize
        return Stream(value, start, is_padded=True)

    def scratch_end(self) -> Word:
        return self._scratch + self.padded_columns * self.scratch_per_column

    def enter_row(self, row: Word) -> tuple[dict[Value, Stream], list[Stream]]:
        """Bind the fixed parameters, and return the streams of all parameters and all results."""
        kernel, cores = self._kernel, self._cores
        streams = [
            Stream(value, first + row * stride)
            for value, (first, stride) in zip(kernel.operands, self._firsts, strict=True)
        ]
        count = len(kernel.arguments)
        for parameter, start, *_ in streams[:count]:
            if isinstance(parameter.declared, ArrayType):
                ndim = parameter.declared.ndim
                words = [cores[i].value for i in range(2 * ndim)]
                self._bind_array(parameter, ArrayRef(start.pointer, words[:ndim], words[ndim:]))
                cores = cores.at(2 * ndim)
            elif parameter not in self._varying:
                self.emitter.bound[parameter] = self._fixed_value(parameter, start)
        parameters = {x.value: x._replace(step=self._steps.get(x.value)) for x in streams[:count]}
        return parameters, streams[count:]

    def _bind_array(self, parameter: Value, array: ArrayRef) -> None:
        emitter, reach = self.emitter, self._index_ranges.get(parameter, IndexRange.ANY)
        match self._stride_classes[parameter]:
            case StrideClass.FIXED if reach is IndexRange.REGISTERS:
                table = hold(self.f, array, parameter.type.itemsize, emitter.processor)
                access = ArrayAccess(reach, table)
            case StrideClass.FIXED:
                access = ArrayAccess(reach)
            case StrideClass.CONTIGUOUS if not array.shape:
                access = ArrayAccess(is_padded=False)
            case StrideClass.CONTIGUOUS:
                # No processor foresees a long walk down lines that lie far apart.
                size, stride = (Word(emitter.builder, x[-1]) for x in (array.shape, array.strides))
                lead = self.f.choose(size > 2 * _STEPS_AHEAD, stride * _STEPS_AHEAD, 0)
                access = ArrayAccess(is_padded=False, lead=lead)
            case stride_class:
                access = ArrayAccess(moves=stride_class is not StrideClass.PRIVATE)
        emitter.bound[parameter], emitter.arrays[parameter] = array, access

    def _fixed_value(self, parameter: Value, start: Word) -> ll.Value:
        b = self.f.builder
        if isinstance(parameter.declared, PointerType):
            return start.value
        if isinstance(parameter.declared, IndexType):
            return b.trunc(start.value, values.register_type(parameter.type))
        return values.load(b, start.pointer, parameter.type)

    def streamed_gathers(
        self, ops: Iterable[Op], parameters: dict[Value, Stream]
    ) -> dict[Op, Stream]:
        """The gathers that read consecutive elements, as an embedding does, each as a stream."""
        streams = {}
        for op in ops:
            if op.opcode == "gather":
                pointer, offset = op.operands
                if (
                    self._stride_classes[pointer] is StrideClass.CONTIGUOUS
                    and offset not in self._varying
                ):
                    nbytes = (
                        Word(self.f.builder, self.emitter.bound[offset]) * pointer.type.itemsize
                    )
                    streams[op] = Stream(op.result, parameters[pointer].start + nbytes)
        return streams


def _vector_shape(
    kernel: Kernel, plan: SweepPlan, varying: set[Op | Value], processor: Processor, registers: int
) -> tuple[int, int]:
    """The number of lanes, and the bits in a lane of the type that does most of the work.

    A vector is several registers wide, so that their chains of dependent instructions overlap.
    """
    work = Counter(value.type.part.bits for value in kernel.operands)
    pending = [op for sweep in plan.sweeps for op in (*sweep.ops, *sweep.reductions)]
    if sum(OPCODES[op.opcode].cost for op in kernel.walk()) >= _LONG_KERNEL:
        registers = 1
    if any(sum(len(op.results) for op in sweep.reductions) > 2 for sweep in plan.sweeps):
        registers = min(registers, 2)  # or the states would fill all the registers
    indices = widened_indices(kernel)
    while pending:
        op = pending.pop()
        pending += (inner for block in op.usual_blocks for inner in block.ops)
        if op.opcode == "while" and op in varying:
            registers = min(registers, 2)  # every lane waits for the slowest
        elif op.opcode == "while" and len(varying.intersection(op.results)) > 2:
            registers = min(registers, 2)  # as for the states of reductions
        elif not op.blocks and (op in varying or op.opcode == "reduce"):
            typed = [
                v for v in (*op.operands, *op.results) if v.type != boolean and v not in indices
            ]
            for value in typed[-1:]:
                work[value.type.part.bits] += op.cost if op.opcode == "call" else 1
    bits = max(work, key=lambda bits: (work[bits] * bits, bits), default=32)
    return min(MOST_LANES, registers * processor.vector_bits // bits), bits
