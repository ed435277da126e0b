"""The machine code of subroutines, which is built once and shared by all kernels.

There is a function for each number of lanes that callers have, such as `sin.f64:32`. It takes its
operands as vectors, and gives a structure of its results.
"""

from __future__ import annotations

import functools

from llvmlite import ir as ll

from gpu_vectorize._ir import Kernel, Subroutine
from gpu_vectorize._passes.dataflow import varying
from gpu_vectorize._passes.simplify import simplify
from gpu_vectorize._targets.cpu.codegen.simd import SimdEmitter
from gpu_vectorize._targets.cpu.native.jit import Recipe, runtime_code
from gpu_vectorize._targets.cpu.native.words import NativeFunction
from gpu_vectorize._targets.cpu.processor import Processor
from gpu_vectorize._targets.llvm.values import register_type


def find_subroutine(kernel: Kernel, processor: Processor, symbol: str) -> int | None:
    """The address of a symbol, if it is that of a subroutine which the kernel calls."""
    name, _, lanes = symbol.partition(":")
    called = (op.attribute for op in kernel.walk() if lanes and op.opcode == "call")
    return next((_address(x, int(lanes), processor) for x in called if x.name == name), None)


@functools.cache
def _address(subroutine: Subroutine, lanes: int, processor: Processor) -> int:
    write = functools.partial(_write, subroutine, lanes, processor)
    return runtime_code(Recipe(f"{subroutine.name}:{lanes}", write), processor)["run"]


def _write(subroutine: Subroutine, lanes: int, processor: Processor) -> ll.Module:
    kernel = simplify(subroutine.build())
    takes, gives = (
        [register_type(x.type, lanes) for x in part] for part in (kernel.arguments, kernel.results)
    )
    f = NativeFunction(ll.Module(), "run", ll.FunctionType(ll.LiteralStructType(gives), takes))
    varies = varying(kernel, kernel.arguments if lanes > 1 else [])
    emitter = SimdEmitter(f, kernel, processor, varies, lanes, kernel.arguments[0].type.bits)
    emitter.bound.update(zip(kernel.arguments, f.function.args, strict=True))
    emitter.ops(kernel.ops)
    results = ll.Constant(f.function.ftype.return_type, ll.Undefined)
    for index, result in enumerate(kernel.results):
        value = emitter.vector(result) if lanes > 1 else emitter.bound[result]
        results = f.builder.insert_value(results, value, index)
    f.builder.ret(results)
    return f.function.module
