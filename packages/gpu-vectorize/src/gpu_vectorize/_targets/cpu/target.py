"""The CPU target."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from llvmlite import ir as ll

from gpu_vectorize._functions import expand
from gpu_vectorize._ir import Combiner, Kernel, format_kernel
from gpu_vectorize._passes.blocked_sums import block_sums
from gpu_vectorize._passes.narrow import expand_narrow_casts
from gpu_vectorize._passes.narrow_checks import narrow_checks
from gpu_vectorize._passes.simplify import simplify
from gpu_vectorize._targets.cpu.codegen.horizontal import horizontal_tile
from gpu_vectorize._targets.cpu.codegen.outlining import outline_math
from gpu_vectorize._targets.cpu.codegen.subroutines import find_subroutine
from gpu_vectorize._targets.cpu.codegen.tile import TileModule, Variant
from gpu_vectorize._targets.cpu.codegen.vertical import vertical_tile
from gpu_vectorize._targets.cpu.gemm.packing import plan_packing
from gpu_vectorize._targets.cpu.gemm.tiles import plan_attention, plan_product
from gpu_vectorize._targets.cpu.native.grid import MOST_THREADS, TilePlan
from gpu_vectorize._targets.cpu.native.jit import Code, Recipe, assembly, optimized_llvm
from gpu_vectorize._targets.cpu.native.launcher import make_launch
from gpu_vectorize._targets.cpu.native.pool import pool_function
from gpu_vectorize._targets.cpu.native.program import Header, Step, encode_program
from gpu_vectorize._targets.cpu.native.words import define_words
from gpu_vectorize._targets.cpu.processor import Processor, host
from gpu_vectorize._targets.cpu.tiling.element_tiling import TileFunction, Tiler
from gpu_vectorize._targets.cpu.tiling.row_tiling import RowTiler, has_own_arrays
from gpu_vectorize._tensor.ir.launches import CodeCache, Command, Launch, Place, no_cache
from gpu_vectorize._tensor.ir.layout import Layout, Product

_STAGES = {"llvm": optimized_llvm, "asm": assembly}


@dataclass(frozen=True)
class Cpu:
    """SIMD code for a processor. With `openmp`, launches use torch's threads if it has any."""

    processor: Processor = field(default_factory=host)
    openmp: bool = False
    most_threads: int = MOST_THREADS
    is_gpu = False

    def compile(self, kernel: Kernel, cache: CodeCache = no_cache) -> CpuKernel:
        fma = self.processor.has_fma
        kernel = simplify(narrow_checks(block_sums(kernel)))
        kernel = expand(outline_math(kernel, fma=fma), fma=fma, calls=True)
        kernel = expand_narrow_casts(kernel, native_f16=self.processor.has_f16_casts)
        return CpuKernel(self, simplify(kernel), cache)

    def link(self, commands: Sequence[Command], arguments: int) -> Launch:
        @functools.cache
        def plan(kernel: CpuKernel | None, layout: Layout) -> TilePlan:
            if kernel is None:
                return plan_packing(layout, self.processor)
            return kernel.plan(layout)

        steps = [
            Step(plan(kernel, layout), operands, getattr(kernel, "failures", ()))
            for kernel, layout, operands in commands
            if layout.size
        ]
        program = encode_program(steps, arguments)
        program[Header.THREADS] = min(program[Header.THREADS], self.most_threads)
        if program[Header.THREADS] > 1:
            program[Header.POOL] = pool_function(openmp=self.openmp)
        return make_launch(program, steps)


class CpuKernel:
    """A kernel, with a tile function for each variant that has been needed."""

    def __init__(self, target: Cpu, kernel: Kernel, cache: CodeCache) -> None:
        function = functools.cache(functools.partial(_load_tile, kernel, target.processor, cache))
        self._target, self._kernel, self.failures = target, kernel, kernel.failures
        tiler = RowTiler if has_own_arrays(kernel) else Tiler
        self._tiler = tiler(kernel, function, target.processor)

    def plan(self, layout: Layout) -> TilePlan:
        if layout.contraction is None:
            return self._tiler.plan(layout)
        assert isinstance(self._tiler, Tiler)
        plan = plan_product if isinstance(layout.contraction, Product) else plan_attention
        return plan(layout, self._tiler, self._target.processor)

    def bind(self, layout: Layout) -> Launch:
        places = tuple(map(Place, range(len(layout.strides))))
        return self._target.link([Command(self, layout, places)], len(places))

    def inspect(self, stage: str) -> str:
        processor = self._target.processor
        tile = _build_tile(self._kernel, self._tiler.contiguous(), processor)
        return _STAGES[stage](tile.module, processor)


def _load_tile(
    kernel: Kernel, processor: Processor, cache: CodeCache, variant: Variant
) -> TileFunction:
    """The code holds its lanes and its need of scratch memory, so a cached tile is not written."""

    def write() -> ll.Module:
        module, *scratch = _build_tile(kernel, variant, processor)
        define_words(module, "scratch", scratch)
        return module

    folds = [op.attribute for op in kernel.ops if isinstance(op.attribute, Combiner)]
    texts = map(format_kernel, (kernel, *(fold.kernel for fold in folds)))
    recipe = Recipe(f"{variant} {[fold.identity for fold in folds]} {''.join(texts)}", write)
    resolve = functools.partial(find_subroutine, kernel, processor)
    code = Code(recipe, processor, cache=cache, resolve=resolve)
    return TileFunction(code, *(ctypes.c_int64 * 3).from_address(code["scratch"]))


def _build_tile(kernel: Kernel, variant: Variant, processor: Processor) -> TileModule:
    write = horizontal_tile if variant.moves_along_rows is None else vertical_tile
    return write(kernel, variant, processor)
