"""The tile function that takes one row at a time. Any reduction runs along the lanes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import compress

from gpu_vectorize._ir import Kernel, Op
from gpu_vectorize._passes.sweeps import plan_sweeps
from gpu_vectorize._targets.cpu.codegen.reductions import Prefix
from gpu_vectorize._targets.cpu.codegen.simd import SimdEmitter
from gpu_vectorize._targets.cpu.codegen.sweep import Stream, emit_sweep
from gpu_vectorize._targets.cpu.codegen.tile import KEEP_ABOVE, TileModule, TileWriter, Variant
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.llvm import values


def horizontal_tile(kernel: Kernel, variant: Variant, processor: Processor) -> TileModule:
    stride_classes = variant.stride_classes
    plan = plan_sweeps(kernel, compress(kernel.arguments, stride_classes), keep_above=KEEP_ABOVE)
    writer = TileWriter(kernel, variant, plan, plan.varying, processor)
    f, emitter, moves = writer.f, writer.emitter, stride_classes[len(kernel.arguments) :]
    kept = {value: writer.scratch_line(value) for sweep in plan.sweeps for value in sweep.kept}
    with f.for_(0, writer.rows) as row:
        parameters, results = writer.enter_row(row)
        stored_once = [
            result for result, stride_class in zip(results, moves, strict=True) if not stride_class
        ]
        if any(result.value in plan.varying for result in stored_once):
            raise ValueError("a result that varies along the row cannot be stored once per row")

        for sweep in plan.sweeps:
            emitter.ops(sweep.before)
            ready = [op for op in sweep.ops if op.operands and op.operands[-1] in emitter.bound]
            gathers = writer.streamed_gathers(ready, parameters)
            ops = [op for op in sweep.ops if op not in gathers]
            emitter.scans = {op: Prefix(f, op, emitter.lanes) for op in ops if op.opcode == "scan"}
            reads = [*map((parameters | kept).__getitem__, sweep.inputs), *gathers.values()]
            if len(plan.sweeps) > 1 and sweep is plan.sweeps[1]:
                # This row is in the cache by now, so memory is free to bring the next.
                reads = [x._replace(prefetch=writer.row_strides.get(x.value)) for x in reads]
            if sweep.reductions:
                writes, once = [kept[value] for value in sweep.kept], []
            else:
                writes, once = list(compress(results, moves)), stored_once
            body = partial(_emit_body, emitter, ops, once)
            if ops or sweep.reductions or writes:
                emit_sweep(f, emitter, writer.columns, reads, body, writes, sweep.reductions)
            else:
                body()
    return writer.finish()


def _emit_body(emitter: SimdEmitter, ops: Sequence[Op], once: Sequence[Stream]) -> None:
    """Emit ops, and then store the results that are stored once per row."""
    emitter.ops(ops)
    for value, start, *_ in once:
        values.store(emitter.builder, emitter.bound[value], start.pointer, value.type)
