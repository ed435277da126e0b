"""The CPU target."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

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
from gpu_vectorize._targets.cpu.gemm.operations import (
    AttentionLaunch,
    DepthwiseLaunch,
    GemmLaunch,
    PackLaunch,
)
from gpu_vectorize._targets.cpu.gemm.packing import plan_packing, plan_schedules
from gpu_vectorize._targets.cpu.gemm.tiles import plan_attention, plan_depthwise, plan_gemm
from gpu_vectorize._targets.cpu.native.grid import MOST_THREADS, TilePlan
from gpu_vectorize._targets.cpu.native.jit import Code, Recipe, assembly, optimized_llvm
from gpu_vectorize._targets.cpu.native.launcher import launch_maker
from gpu_vectorize._targets.cpu.native.pool import pool_function
from gpu_vectorize._targets.cpu.native.program import PlannedLaunch, assemble, program_words
from gpu_vectorize._targets.cpu.native.thread_limits import get_num_threads
from gpu_vectorize._targets.cpu.native.words import define_words
from gpu_vectorize._targets.cpu.processor import Processor, host
from gpu_vectorize._targets.cpu.tiling.element_tiling import TileFunction, Tiler
from gpu_vectorize._targets.cpu.tiling.row_tiling import RowTiler, has_own_arrays
from gpu_vectorize._tensor.ir.launches import CodeCache, Command, Launch, Linked, Place, no_cache
from gpu_vectorize._tensor.ir.layout import Layout
from gpu_vectorize._tensor.ir.sizes import minimum, same

if TYPE_CHECKING:
    from gpu_vectorize._tensor.ir.graph import TensorGraph

_STAGES = {"llvm": optimized_llvm, "asm": assembly}
_PLANNERS: dict[type, Callable[[Layout, Tiler, int], TilePlan]] = {
    GemmLaunch: plan_gemm,
    DepthwiseLaunch: plan_depthwise,
    AttentionLaunch: plan_attention,
}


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

    def lower(self, graph: TensorGraph, *, speculate: bool) -> TensorGraph:
        from gpu_vectorize._targets.cpu.lowering import lower  # functions of elements never need it

        return lower(graph, self.processor, speculate=speculate)

    def link(self, commands: Sequence[Command], arguments: int) -> Linked:
        launches = self.plan_launches(commands, min(get_num_threads(), self.most_threads))
        program = assemble(launches, arguments)
        threads = minimum(program.threads, self.most_threads)
        pool = 0 if same(threads, 1) else pool_function(openmp=self.openmp)
        encoded = program_words(program._replace(threads=threads, pool=pool))
        make_launch = launch_maker(arguments, launches)
        return lambda numbers: make_launch(encoded(numbers))

    def plan_launches(self, commands: Sequence[Command], threads: int) -> list[PlannedLaunch]:
        """Cut each command into tiles that suit this many threads. Any number can run them."""

        @functools.cache
        def plan(kernel: CpuKernel | None, layout: Layout) -> TilePlan:
            if kernel is None:
                is_packing = isinstance(layout.operation, PackLaunch)
                return (plan_packing if is_packing else plan_schedules)(layout, self.processor)
            return kernel.plan(layout, threads)

        return [
            PlannedLaunch(plan(kernel, layout), operands, getattr(kernel, "failures", ()))
            for kernel, layout, operands in commands
            if all(layout.shape)
        ]


class CpuKernel:
    """A kernel, with a tile function for each variant that has been needed."""

    def __init__(self, target: Cpu, kernel: Kernel, cache: CodeCache) -> None:
        function = functools.cache(functools.partial(_load_tile, kernel, target.processor, cache))
        self._target, self._kernel, self.failures = target, kernel, kernel.failures
        tiler = RowTiler if has_own_arrays(kernel) else Tiler
        self._tiler = tiler(kernel, function, target.processor)

    def plan(self, layout: Layout, threads: int) -> TilePlan:
        if layout.operation is None:
            return self._tiler.plan(layout, threads)
        assert isinstance(self._tiler, Tiler)
        return _PLANNERS[type(layout.operation)](layout, self._tiler, threads)

    def bind(self, layout: Layout) -> Launch:
        places = tuple(map(Place, range(len(layout.strides))))
        return self._target.link([Command(self, layout, places)], len(places))(())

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

    combiners = [op.attribute for op in kernel.ops if isinstance(op.attribute, Combiner)]
    texts = map(format_kernel, (kernel, *(each.kernel for each in combiners)))
    recipe = Recipe(f"{variant} {[each.identity for each in combiners]} {''.join(texts)}", write)
    resolve = functools.partial(find_subroutine, kernel, processor)
    code = Code(recipe, processor, cache=cache, resolve=resolve)
    return TileFunction(code, *(ctypes.c_int64 * 3).from_address(code["scratch"]))


def _build_tile(kernel: Kernel, variant: Variant, processor: Processor) -> TileModule:
    write = horizontal_tile if variant.moves_along_rows is None else vertical_tile
    return write(kernel, variant, processor)
