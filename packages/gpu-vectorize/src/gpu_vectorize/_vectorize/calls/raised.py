"""Running a function of rows as a tensor program, where its loops allow that and it pays."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gpu_vectorize._ir import Kernel
from gpu_vectorize._passes.extents import estimate
from gpu_vectorize._passes.loops.matmuls import large_matmul_test
from gpu_vectorize._passes.simplify import simplify
from gpu_vectorize._python.raising import NotRaisable, raise_kernel
from gpu_vectorize._runtime.executable import BoundPlan, Executable, Signature, Traced
from gpu_vectorize._tensor.ir import ops
from gpu_vectorize._tensor.ir.launches import CodeCache, Launch, Target
from gpu_vectorize._tensor.ir.layout import Layout
from gpu_vectorize._tensor.ir.sizes import Ints, Size
from gpu_vectorize._tensor.ir.strides import dense_strides, memory_order, row_major, same_layout
from gpu_vectorize._tensor.schedule.codegen import Compiler
from gpu_vectorize._tensor.schedule.plan import Plan, Program

# Scheduling takes about a millisecond for each new shape, which less work never repays.
LEAST_WORK = 1 << 16
# Shorter loops are better with one row in each lane, if there are enough rows.
SHORTEST_LOOP, _ENOUGH_ROWS = 48, 16
# Rows that are broadcast, as for pairwise distances, are put in lanes once and then used often.
_REUSE_FACTOR = 5


class _Interface(NamedTuple):
    """The kernel's operands that the plan takes. Each row that it checks needs a byte more."""

    operands: Sequence[int]
    checked_rows: int


class Raiser(Executable[Layout, Launch | None]):
    """Plans one kernel's launches on one target. Its first `arity` parameters are only read.

    `find` gives a launch like the kernel's own, if there is one. It ignores the scratch operands.
    """

    def __init__(self, kernel: Kernel, arity: int, target: Target, cache: CodeCache) -> None:
        super().__init__(Compiler(target, cache))
        self._kernel, self._arity = simplify(kernel), arity
        self._has_large_matmul = large_matmul_test(self._kernel)

    def signature(self, key: Layout) -> Signature:
        """The number of rows is symbolic. Raising needs the lengths of the loops inside a row."""
        if not key.shape:
            return Signature(key)
        return Signature(key._replace(shape=(0, *key.shape[1:])), key.shape[:1])

    def obstacle(self, layout: Layout) -> str:
        """Why `find` gives no launch."""
        try:
            self._raised(layout)
        except NotRaisable as reason:
            return str(reason)
        return "on a GPU it may have no temporary array and no check"

    def wrap(self, plan: BoundPlan, interface: _Interface | None) -> Launch | None:
        if interface is None:
            return None
        pick, checked_rows = operator.itemgetter(*interface.operands), interface.checked_rows
        if checked_rows:
            return lambda *operands: plan([*pick(operands), np.empty(checked_rows, np.uint8)])
        return lambda *operands: plan(pick(operands))

    def trace(self, kind: Layout, sizes: Sequence[Size]) -> Traced:
        try:
            return self._raised(kind._replace(shape=(*sizes, *kind.shape[1:])))
        except NotRaisable:
            return Traced(Program([], []), lambda _: None)

    def _raised(self, layout: Layout) -> Traced:
        kernel, is_gpu = self._kernel, self.compiler.target.is_gpu
        positions = [n for n, x in enumerate(kernel.arguments) if x.has_core]
        cores = dict(zip(positions, layout.cores, strict=True))
        shapes = {n: core.shape for n, core in cores.items()}
        cost = estimate(kernel, {kernel.arguments[n]: shapes[n] for n in positions}).cost
        if cost * layout.size < LEAST_WORK or any(0 in shape for shape in shapes.values()):
            raise NotRaisable("the call is small")
        if any(x.is_position for x in kernel.arguments):
            raise NotRaisable("it draws random numbers")
        if is_gpu and None in layout.strides:  # a linked plan takes only device addresses
            raise NotRaisable("on a GPU it may take no Python number")
        if not is_gpu and self._has_large_matmul([*shapes.values()]):
            raise NotRaisable("its matmuls are large enough for the microkernel")

        views: dict[int, tuple[Ints, Ints]] = {}
        for n, (operand, outer) in enumerate(zip(kernel.operands, layout.strides, strict=True)):
            shape, strides = cores.get(n, ((), ()))
            strides = (*(outer or (0,) * len(layout.shape)), *strides)
            size = operand.type.itemsize
            views[n] = (*layout.shape, *shape), tuple(stride // size for stride in strides)
        wanted = [n for n in range(self._arity, len(views)) if n not in layout.scratch]
        if not all(_is_dense(*views[n]) for n in wanted):
            raise NotRaisable("`out` has gaps")
        inputs = [ops.placeholder(kernel.arguments[n].type, *views[n]) for n in range(self._arity)]
        undefined = (*layout.undefined, *layout.scratch)
        raised = raise_kernel(kernel, layout.shape, inputs, shapes, undefined, wanted)
        if not is_gpu and _suits_lanes(layout, cores, raised.longest_loop):
            raise NotRaisable("its rows are many and short")

        outputs = [(x, views[n][1]) for x, n in zip(raised.tensors, wanted, strict=True)]
        if raised.checks:
            outputs.append((raised.checks, row_major(raised.checks.shape)))
        checked_rows = raised.checks.size if raised.checks else 0

        def interface(plan: Plan) -> _Interface | None:
            if is_gpu and (checked_rows or plan.arena_bytes):  # those are in the host's memory
                return None
            return _Interface([*range(self._arity), *wanted], checked_rows)

        return Traced(Program([x.node for x in inputs], outputs), interface)


def _suits_lanes(layout: Layout, arrays: Iterable[int], longest_loop: int) -> bool:
    axes = [axis for axis in layout.axes() if axis.size >= _ENOUGH_ROWS]
    moves = ([bool(axis.strides[n]) for axis in axes] for n in arrays)
    is_reused = any(any(along) and not all(along) for along in moves)
    return bool(axes) and longest_loop < SHORTEST_LOOP * (_REUSE_FACTOR if is_reused else 1)


def _is_dense(shape: Ints, strides: Ints) -> bool:
    return same_layout(shape, strides, dense_strides(shape, memory_order(shape, strides)))
