"""The machine code of subroutines, which is built once and shared by all kernels.

    run(frame, lanes)

The frame has a line for each operand and then one for each result, and each line has room for the
widest vector. `run` takes them one register at a time, so it suits callers of any width.
"""

from __future__ import annotations

import functools

from llvmlite import ir as ll

from gpu_vectorize._ir import Kernel, Subroutine
from gpu_vectorize._passes.dataflow import varying
from gpu_vectorize._passes.simplify import simplify
from gpu_vectorize._targets.cpu.jit import Code, Recipe, runtime_code
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.cpu.simd import FRAME_LINE, SimdEmitter, symbol_of
from gpu_vectorize._targets.cpu.words import NativeFunction
from gpu_vectorize._targets.llvm import values


def subroutine_addresses(kernel: Kernel, processor: Processor) -> dict[str, int]:
    """What a tile function of this kernel imports."""
    called = {op.attribute for op in kernel.walk() if op.opcode == "call"}
    return {symbol_of(each): _code(each, processor)["run"] for each in called}


@functools.cache
def _code(subroutine: Subroutine, processor: Processor) -> Code:
    write = functools.partial(_write, subroutine, processor)
    return runtime_code(Recipe(f"subroutine {subroutine.name}", write), processor)


def _write(subroutine: Subroutine, processor: Processor) -> ll.Module:
    f, kernel = NativeFunction(ll.Module(), "run", 2), simplify(subroutine.build())
    (frame, count), bits = f.arguments, max(value.type.bits for value in kernel.operands)
    lanes = processor.vector_bits // bits
    emitter = SimdEmitter(f, kernel, processor, varying(kernel, kernel.arguments), lanes, bits)
    with f.for_(0, count, lanes) as lane:
        places = [
            (frame + line * FRAME_LINE + lane * value.type.itemsize).pointer
            for line, value in enumerate(kernel.operands)
        ]
        for parameter, place in zip(kernel.arguments, places, strict=False):
            emitter.bound[parameter] = values.load(f.builder, place, parameter.type, lanes)
        emitter.ops(kernel.ops)
        for result, place in zip(kernel.results, places[len(kernel.arguments) :], strict=True):
            values.store(f.builder, emitter.vector(result), place, result.type)
    f.give()
    return f.function.module
