"""The machine code of a kernel: a function that runs it over a tile of rows and columns.

    tile(addresses, row_strides, rows, columns, cores, scratch) -> the failure's number, or 0

Along a row, each operand either *moves* by one element or stays where it is. The launcher copies
any other into a buffer first, so one function serves every layout with the same moving operands.
`cores` holds the shape and then the strides of each array parameter.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple

from llvmlite import ir as ll

from gpu_vectorize._ir import OPCODES, ArrayType, Kernel, Op, Value, boolean
from gpu_vectorize._passes.sweeps import SweepPlan, plan_sweeps
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.cpu.simd import SimdEmitter
from gpu_vectorize._targets.cpu.sweep import Stream, emit_sweep
from gpu_vectorize._targets.cpu.words import NativeFunction, Word
from gpu_vectorize._targets.llvm import values
from gpu_vectorize._targets.llvm.emitter import ArrayRef

MOST_LANES = 64
# A value that costs more than this is kept for a later sweep rather than computed again.
_KEEP_ABOVE = 5
# From this cost on, overlapping several registers is not worth the compile time.
_LONG_KERNEL = 2000


class Tile(NamedTuple):
    """A module with the function `tile`, and the scratch bytes that it needs per column."""

    module: ll.Module
    scratch_per_column: int


def build_tile(kernel: Kernel, moving: Sequence[bool], processor: Processor) -> Tile:
    """Generate the tile function, given for each operand whether it moves along the row."""
    count = len(kernel.arguments)
    plan = plan_sweeps(kernel, compress(kernel.arguments, moving), keep_above=_KEEP_ABOVE)
    f = NativeFunction(ll.Module(), "tile", 6)
    addresses, row_strides, rows, columns, cores, scratch = f.arguments
    shape = _vector_shape(kernel, plan, processor)
    emitter = SimdEmitter(f, kernel, processor, plan.varying, *shape)
    emitter.bound.update((op.result, columns.value) for op in kernel.ops if op.opcode == "row_size")

    kept: dict[Value, Word] = {}
    scratch_per_column = 0
    for value in (value for sweep in plan.sweeps for value in sweep.kept):
        kept[value] = scratch + (columns + (MOST_LANES - 1) & -MOST_LANES) * scratch_per_column
        scratch_per_column += value.type.itemsize

    firsts = [(addresses[i], row_strides[i]) for i in range(len(moving))]
    with f.for_(0, rows) as row:
        here = [first + row * stride for first, stride in firsts]
        parameters = dict(zip(kernel.arguments, here, strict=False))
        _bind_parameters(
            emitter, {p: at for p, at in parameters.items() if p not in plan.varying}, cores
        )
        starts = parameters | kept
        results = list(map(Stream, kernel.results, here[count:]))
        stored_once = [
            result for result, moves in zip(results, moving[count:], strict=True) if not moves
        ]
        if any(value in plan.varying for value, _ in stored_once):
            raise ValueError("a result that varies along the row cannot be stored once per row")

        for sweep in plan.sweeps:
            emitter.ops(sweep.before)
            reads = [Stream(value, starts[value]) for value in sweep.inputs]
            if sweep.reductions:
                writes, once = [Stream(value, kept[value]) for value in sweep.kept], []
            else:
                writes, once = list(compress(results, moving[count:])), stored_once
            body = partial(_emit_body, emitter, sweep.ops, once)
            if sweep.ops or sweep.reductions or writes:
                emit_sweep(f, emitter, columns, reads, body, writes, sweep.reductions)
            else:
                body()
    f.give()
    return Tile(f.function.module, scratch_per_column)


def _vector_shape(kernel: Kernel, plan: SweepPlan, processor: Processor) -> tuple[int, int]:
    """The number of lanes, and the bits in a lane of the type that does most of the work.

    A vector is several registers wide, so that their chains of dependent instructions overlap.
    """
    work = Counter(value.type.part.bits for value in kernel.operands)
    pending = [op for sweep in plan.sweeps for op in sweep.ops]
    registers = 4 if sum(OPCODES[op.opcode].cost for op in kernel.walk()) < _LONG_KERNEL else 1
    while pending:
        op = pending.pop()
        pending += (inner for block in op.usual_blocks for inner in block.ops)
        if op.opcode == "while" and op in plan.varying:
            registers = min(registers, 2)  # every lane waits for the slowest
        elif not op.blocks and op in plan.varying:
            typed = [v for v in (*op.operands, *op.results) if v.type != boolean]
            work.update(value.type.part.bits for value in typed[-1:])
    bits = max(work, key=lambda bits: (work[bits] * bits, bits), default=32)
    return min(MOST_LANES, registers * processor.vector_bits // bits), bits


def _bind_parameters(emitter: SimdEmitter, starts: dict[Value, Word], cores: Word) -> None:
    """Bind the parameters that stay where they are along the row."""
    for parameter, start in starts.items():
        if isinstance(parameter.declared, ArrayType):
            ndim = parameter.declared.ndim
            words = [cores[i].value for i in range(2 * ndim)]
            emitter.bound[parameter] = ArrayRef(start.pointer, words[:ndim], words[ndim:])
            cores = cores.at(2 * ndim)
        else:
            emitter.bound[parameter] = values.load(emitter.builder, start.pointer, parameter.type)


def _emit_body(emitter: SimdEmitter, ops: Sequence[Op], once: Sequence[Stream]) -> None:
    """Emit ops, and then store the results that are stored once per row."""
    emitter.ops(ops)
    for value, start in once:
        values.store(emitter.builder, emitter.bound[value], start.pointer, value.type)
