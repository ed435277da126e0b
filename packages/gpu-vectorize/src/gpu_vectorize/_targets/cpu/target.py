"""The CPU target."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from llvmlite import ir as ll

from gpu_vectorize._functions import expand
from gpu_vectorize._ir import Combiner, Kernel, f32, f64, format_kernel
from gpu_vectorize._passes.blocked_sums import block_sums
from gpu_vectorize._passes.loops import Notes, optimize_loops
from gpu_vectorize._passes.loops.matmuls import large_matmul_test
from gpu_vectorize._passes.narrow import expand_narrow_casts
from gpu_vectorize._passes.narrow_checks import narrow_checks
from gpu_vectorize._passes.simplify import simplify
from gpu_vectorize._targets.cpu.codegen.horizontal import horizontal_tile
from gpu_vectorize._targets.cpu.codegen.outlining import outline_math
from gpu_vectorize._targets.cpu.codegen.products import matmul_symbol
from gpu_vectorize._targets.cpu.codegen.scalar import scalar_tile
from gpu_vectorize._targets.cpu.codegen.subroutines import find_subroutine
from gpu_vectorize._targets.cpu.codegen.tile import TileModule, Variant
from gpu_vectorize._targets.cpu.codegen.vertical import vertical_tile
from gpu_vectorize._targets.cpu.dynamic_matmul import matmul_address
from gpu_vectorize._targets.cpu.gemm.attention import plan_attention, plan_decoding
from gpu_vectorize._targets.cpu.gemm.operations import (
    AttentionLaunch,
    BlockedLaunch,
    DecodingLaunch,
    DepthwiseLaunch,
    GemmLaunch,
    GroupedLaunch,
    PackLaunch,
    TransformLaunch,
)
from gpu_vectorize._targets.cpu.gemm.packing import plan_packing, plan_schedules
from gpu_vectorize._targets.cpu.gemm.tiles import (
    plan_blocked,
    plan_depthwise,
    plan_gemm,
    plan_grouped,
    plan_transform,
)
from gpu_vectorize._targets.cpu.native.chunks import RUN_CHUNKS, run_chunks_address
from gpu_vectorize._targets.cpu.native.grid import MOST_THREADS, TilePlan
from gpu_vectorize._targets.cpu.native.jit import Code, Recipe, assembly, optimized_llvm
from gpu_vectorize._targets.cpu.native.launcher import launch_maker
from gpu_vectorize._targets.cpu.native.pool import pool_function
from gpu_vectorize._targets.cpu.native.program import (
    PlannedLaunch,
    PlannedLoop,
    assemble,
    launches_in,
    program_words,
)
from gpu_vectorize._targets.cpu.native.thread_limits import get_num_threads
from gpu_vectorize._targets.cpu.native.words import define_words
from gpu_vectorize._targets.cpu.processor import Processor, host
from gpu_vectorize._targets.cpu.tiling.element_tiling import TileFunction, Tiler
from gpu_vectorize._targets.cpu.tiling.row_tiling import RowTiler, has_own_arrays, has_pointers
from gpu_vectorize._tensor.ir.launches import (
    CodeCache,
    Command,
    Launch,
    Linked,
    LoopLaunch,
    Place,
    no_cache,
)
from gpu_vectorize._tensor.ir.layout import Layout
from gpu_vectorize._tensor.ir.sizes import minimum, same

if TYPE_CHECKING:
    from gpu_vectorize._tensor.ir.graph import TensorGraph

_STAGES = {"llvm": optimized_llvm, "asm": assembly}
_PLANNERS: dict[type, Callable[[Layout, Tiler, int], TilePlan]] = {
    GemmLaunch: plan_gemm,
    GroupedLaunch: plan_grouped,
    TransformLaunch: plan_transform,
    BlockedLaunch: plan_blocked,
    DepthwiseLaunch: plan_depthwise,
    AttentionLaunch: plan_attention,
    DecodingLaunch: plan_decoding,
}


@dataclass(frozen=True)
class Cpu:
    """SIMD code for a processor. With `openmp`, launches use torch's threads if it has any."""

    processor: Processor = field(default_factory=host)
    openmp: bool = False
    most_threads: int = MOST_THREADS
    is_gpu = False

    def compile(self, kernel: Kernel, cache: CodeCache = no_cache) -> CpuKernel:
        return CpuKernel(self, kernel, cache)

    def lower(self, graph: TensorGraph, *, speculate: bool) -> TensorGraph:
        from gpu_vectorize._targets.cpu.lowering import lower  # functions of elements never need it

        return lower(graph, self.processor, speculate=speculate)

    def link(self, commands: Sequence[Command], arguments: int) -> Linked:
        launches = self.plan_launches(commands, min(get_num_threads(), self.most_threads))
        program = assemble(launches, arguments)
        threads = minimum(program.threads, self.most_threads)
        pool = 0 if same(threads, 1) else pool_function(openmp=self.openmp)
        encoded = program_words(program._replace(threads=threads, pool=pool))
        make_launch = launch_maker(arguments, launches_in(launches))
        return lambda numbers: make_launch(encoded(numbers))

    def plan_launches(
        self, commands: Sequence[Command], threads: int
    ) -> list[PlannedLaunch | PlannedLoop]:
        """Cut each command into tiles that suit this many threads. Any number can run them."""

        @functools.cache
        def plan(kernel: CpuKernel | None, layout: Layout) -> TilePlan:
            if kernel is None:
                is_packing = isinstance(layout.operation, PackLaunch)
                return (plan_packing if is_packing else plan_schedules)(layout, self.processor)
            return kernel.plan(layout, threads)

        def planned(command: Command) -> PlannedLaunch | PlannedLoop:
            kernel, layout, operands = command
            if isinstance(layout.operation, LoopLaunch):
                ((iterations, advances),) = layout.unmerged_axes()
                body = self.plan_launches(layout.operation.body, threads)
                return PlannedLoop(iterations, operands, advances, body)
            return PlannedLaunch(plan(kernel, layout), operands, getattr(kernel, "failures", ()))

        return [planned(command) for command in commands if all(command.layout.shape)]


class CpuKernel:
    """A kernel, with a tile function for each variant that has been needed."""

    def __init__(self, target: Cpu, kernel: Kernel, cache: CodeCache) -> None:
        self._target, self._source, self._cache = target, kernel, cache
        self._kernel = _expanded(narrow_checks(block_sums(kernel)), target.processor)
        self.failures = self._kernel.failures
        self._function = functools.cache(self._load_tile)
        has_loops = any(op.opcode == "while" for op in self._kernel.walk())
        self._may_run_alone = has_loops and not (kernel.has_rows or has_pointers(kernel))
        self._tiler: RowTiler | Tiler = (
            self._row_tiler
            if has_own_arrays(kernel)
            else Tiler(self._kernel, self._function, target.processor)
        )

    @functools.cached_property
    def _row_tiler(self) -> RowTiler:
        target = self._target

        def threads() -> tuple[int, int]:
            return pool_function(openmp=target.openmp), target.most_threads

        def has_large_matmul(layout: Layout) -> bool:
            return is_large([core.shape for core in layout.cores])

        is_large = large_matmul_test(self._source)
        return RowTiler(self._kernel, self._function, target.processor, threads, has_large_matmul)

    def _tiler_for(self, layout: Layout) -> RowTiler | Tiler:
        """A single element would leave all lanes but one idle."""
        is_alone = self._may_run_alone and same(layout.size, 1)
        return (
            self._row_tiler
            if is_alone and self._row_tiler.is_worth_optimizing(layout)
            else self._tiler
        )

    def plan(self, layout: Layout, threads: int) -> TilePlan:
        if layout.operation is None:
            return self._tiler_for(layout).plan(layout, threads)
        assert isinstance(self._tiler, Tiler)
        return _PLANNERS[type(layout.operation)](layout, self._tiler, threads)

    def bind(self, layout: Layout) -> Launch:
        places = tuple(map(Place, range(len(layout.strides))))
        return self._target.link([Command(self, layout, places)], len(places))(())

    def inspect(self, stage: str, layout: Layout | None = None) -> str:
        tiler = self._tiler_for(layout) if layout else self._tiler
        variant = (
            tiler.choose(layout)[0]
            if layout and isinstance(tiler, RowTiler)
            else tiler.contiguous()
        )
        return _STAGES[stage](self._build_tile(variant).module, self._target.processor)

    def explain(self, layout: Layout) -> list[str]:
        """How a launch runs, and then the reasons."""
        tiler = self._tiler_for(layout)
        if not isinstance(tiler, RowTiler):
            return ["one element in each SIMD lane"]
        variant, reason = tiler.choose(layout)
        if not reason:
            return ["one row in each SIMD lane"]
        lines = ["one row at a time", f"not one row in each lane, since {reason}"]
        if not (scalar := variant.scalar):
            return [*lines, "its loops are not optimized, since the call is small"]
        optimize_loops(
            self._unblocked, scalar.lengths, is_alone=scalar.is_alone, notes=(notes := Notes())
        )
        return [*lines, *notes.lines()]

    @functools.cached_property
    def _unblocked(self) -> Kernel:
        """The kernel for LLVM to vectorize, which does better without `block_sums`."""
        return _expanded(self._source, self._target.processor)

    def _load_tile(self, variant: Variant) -> TileFunction:
        """The code holds its lanes and its need of scratch, so a cached tile is not written."""
        processor = self._target.processor
        kernel = self._unblocked if variant.scalar else self._kernel

        def write() -> ll.Module:
            module, *scratch = self._build_tile(variant)
            define_words(module, "scratch", scratch)
            return module

        def resolve(symbol: str) -> int | None:
            if symbol == RUN_CHUNKS:
                return run_chunks_address()
            for type_ in (f32, f64):
                if symbol == matmul_symbol(type_):
                    return matmul_address(type_, processor)
            return find_subroutine(kernel, processor, symbol)

        combiners = [op.attribute for op in kernel.ops if isinstance(op.attribute, Combiner)]
        texts = map(format_kernel, (kernel, *(each.kernel for each in combiners)))
        recipe = Recipe(
            f"{variant} {[each.identity for each in combiners]} {''.join(texts)}", write
        )
        code = Code(recipe, processor, cache=self._cache, resolve=resolve)
        return TileFunction(code, *(ctypes.c_int64 * 3).from_address(code["scratch"]))

    def _build_tile(self, variant: Variant) -> TileModule:
        processor = self._target.processor
        if scalar := variant.scalar:
            kernel = optimize_loops(self._unblocked, scalar.lengths, is_alone=scalar.is_alone)
            return scalar_tile(kernel, self.failures, scalar, processor)
        write = horizontal_tile if variant.moves_along_rows is None else vertical_tile
        return write(self._kernel, variant, processor)


def _expanded(kernel: Kernel, processor: Processor) -> Kernel:
    """The kernel with only the ops that this processor has."""
    fma = processor.has_fma
    kernel = expand(outline_math(simplify(kernel), fma=fma), fma=fma, calls=True)
    return simplify(expand_narrow_casts(kernel, native_f16=processor.has_f16_casts))
