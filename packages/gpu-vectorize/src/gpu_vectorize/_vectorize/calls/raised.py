"""Running a function of rows as a tensor program, where its loops allow that and it pays."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpu_vectorize._ir import Kernel
from gpu_vectorize._passes.extents import estimate
from gpu_vectorize._passes.simplify import simplify
from gpu_vectorize._python.raising import raise_kernel
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.launches import CodeCache, Launch, Target
from gpu_vectorize._tensor.ir.layout import Ints, Layout
from gpu_vectorize._tensor.ir.strides import dense_strides, memory_order, row_major, same_layout
from gpu_vectorize._tensor.pipeline import compile_plan
from gpu_vectorize._tensor.schedule.codegen import Compiler, FusedKernel

# Scheduling takes about a millisecond for each new shape, which less work never repays.
LEAST_WORK = 1 << 16
# Shorter loops are better with one row in each lane, if there are enough rows.
SHORTEST_LOOP, _ENOUGH_ROWS = 48, 16
# Rows that are broadcast, as for pairwise distances, are put in lanes once and then used often.
_REUSE_FACTOR = 5


class Raiser:
    """Plans one kernel's launches on one target. Its first `arity` parameters are only read."""

    def __init__(self, kernel: Kernel, arity: int, target: Target, cache: CodeCache) -> None:
        self._kernel, self._arity = simplify(kernel), arity
        self._compiler = Compiler(target, cache)
        self._kernels: set[FusedKernel] = set()  # which the compiler keeps only while someone does

    def bind(self, layout: Layout) -> Launch | None:
        """A launch like the kernel's own, if there is one. It ignores the scratch operands."""
        kernel, is_gpu = self._kernel, self._compiler.target.is_gpu
        positions = [n for n, x in enumerate(kernel.arguments) if x.has_core]
        cores = dict(zip(positions, layout.cores, strict=True))
        shapes = {n: core.shape for n, core in cores.items()}
        cost = estimate(kernel, {kernel.arguments[n]: shapes[n] for n in positions}).cost
        if cost * layout.size < LEAST_WORK or any(0 in shape for shape in shapes.values()):
            return None
        if is_gpu and None in layout.strides:  # a linked plan takes only device addresses
            return None

        views: dict[int, tuple[Ints, Ints]] = {}
        for n, (operand, outer) in enumerate(zip(kernel.operands, layout.strides, strict=True)):
            shape, strides = cores.get(n, ((), ()))
            strides = (*(outer or (0,) * len(layout.shape)), *strides)
            size = operand.type.itemsize
            views[n] = (*layout.shape, *shape), tuple(stride // size for stride in strides)
        wanted = [n for n in range(self._arity, len(views)) if n not in layout.scratch]
        if not all(_is_dense(*views[n]) for n in wanted):
            return None
        inputs = [ops.placeholder(kernel.arguments[n].type, *views[n]) for n in range(self._arity)]
        undefined = (*layout.undefined, *layout.scratch)
        raised = raise_kernel(kernel, layout.shape, inputs, shapes, undefined, wanted)
        if raised is None or (not is_gpu and _suits_lanes(layout, cores, raised.longest_loop)):
            return None

        outputs = [(x, views[n][1]) for x, n in zip(raised.tensors, wanted, strict=True)]
        if raised.checks:
            outputs.append((raised.checks, row_major(raised.checks.shape)))
        plan = compile_plan(self._compiler, inputs, outputs)
        # The plan's other arguments: a byte for each row that is checked, and the arena.
        sizes = [*(x.size for x, _ in outputs[len(wanted) :]), plan.arena_bytes]
        if is_gpu and any(sizes):
            return None
        self._kernels.update(plan.kernels)
        (run,), pick = plan.segments, operator.itemgetter(*range(self._arity), *wanted)
        assert callable(run)

        def launch(*operands: Any) -> None:
            run(*pick(operands), *[np.empty(size, np.uint8) if size else 0 for size in sizes])

        return launch


def _suits_lanes(layout: Layout, arrays: Iterable[int], longest_loop: int) -> bool:
    axes = [axis for axis in layout.axes() if axis.size >= _ENOUGH_ROWS]
    moves = ([bool(axis.strides[n]) for axis in axes] for n in arrays)
    is_reused = any(any(along) and not all(along) for along in moves)
    return bool(axes) and longest_loop < SHORTEST_LOOP * (_REUSE_FACTOR if is_reused else 1)


def _is_dense(shape: Ints, strides: Ints) -> bool:
    return same_layout(shape, strides, dense_strides(shape, memory_order(shape, strides)))
