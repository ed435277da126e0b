"""The CPU target."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from gpu_vectorize._functions import expand
from gpu_vectorize._ir import Kernel
from gpu_vectorize._passes.narrow import expand_narrow_casts
from gpu_vectorize._passes.simplify import simplify
from gpu_vectorize._targets.cpu.jit import Code, assembly, optimized_llvm
from gpu_vectorize._targets.cpu.launcher import make_launch
from gpu_vectorize._targets.cpu.plan import Field, Planner, TileFunction
from gpu_vectorize._targets.cpu.pool import pool_function
from gpu_vectorize._targets.cpu.processor import Processor, host
from gpu_vectorize._targets.cpu.tile import build_tile
from gpu_vectorize._targets.layout import Layout
from gpu_vectorize._targets.protocol import CodeCache, Launch, no_cache

_STAGES = {"llvm": optimized_llvm, "asm": assembly}


@dataclass(frozen=True)
class Cpu:
    """SIMD code for a processor. With `openmp`, launches use torch's threads if it has any."""

    processor: Processor = field(default_factory=host)
    openmp: bool = False

    def compile(self, kernel: Kernel, cache: CodeCache = no_cache) -> CpuKernel:
        kernel = expand(simplify(kernel), fma=self.processor.has_fma)
        kernel = expand_narrow_casts(kernel, native_f16=self.processor.has_f16_casts)
        return CpuKernel(self, simplify(kernel), cache)


class CpuKernel:
    """A kernel, with a tile function for each set of moving operands that has been needed."""

    def __init__(self, target: Cpu, kernel: Kernel, cache: CodeCache) -> None:
        @functools.cache
        def variant(moving: tuple[bool, ...]) -> TileFunction:
            tile = build_tile(kernel, moving, target.processor)
            return TileFunction(
                Code(tile.module, target.processor, cache=cache), tile.scratch_per_column
            )

        self._target, self._kernel = target, kernel
        self._failures = kernel.failures
        self._planner = Planner(kernel, variant)

    def bind(self, layout: Layout) -> Launch:
        if layout.size == 0:
            return lambda *operands: None
        plan = self._planner.plan(layout)
        if plan.fields[Field.THREADS] > 1:
            plan.fields[Field.POOL] = pool_function(openmp=self._target.openmp)
        return make_launch(plan, self._failures)

    def inspect(self, stage: str) -> str:
        processor = self._target.processor
        tile = build_tile(self._kernel, self._planner.contiguous(), processor)
        return _STAGES[stage](tile.module, processor)
