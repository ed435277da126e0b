"""A plan bound to NumPy: it allocates the results, and makes one native call."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Sequence

import numpy as np

from gpu_vectorize._internal import (
    Compiler,
    Cpu,
    Input,
    Plan,
    Preparation,
    Tensor,
    TensorGraph,
    compile_plan,
    disk_cache,
    profiling,
    strides,
)
from onnx_analysis.runtime._import.values import DTYPES, Array

_ALIGNMENT = 64
_current_stopwatch = profiling.Stopwatch.current.get


@functools.cache
def _compiler() -> Compiler:
    return Compiler(Cpu(), disk_cache)


def _aligned(nbytes: int) -> Array:
    memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:nbytes]


class Resources:
    """What the plans of one session share: packed weights, and an arena for each calling thread."""

    def __init__(self, most_threads: int = 0) -> None:
        self.arenas: list[Array] = []
        self._target = _compiler().target
        if most_threads:
            self._target = Cpu(most_threads=most_threads)
        self._packed: dict[Hashable, tuple[Array, Array]] = {}
        self._packers: dict[Hashable, Plan] = {}

    def compile(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Plan:
        wanted = [(x, strides.row_major(x.shape)) for x in outputs]
        plan = compile_plan(_compiler(), inputs, wanted)
        return dataclasses.replace(plan, target=self._target)

    def packed(self, preparation: Preparation, weight: Array) -> Array:
        kind = weight.dtype, preparation.key
        if (key := (weight.ctypes.data, kind)) not in self._packed:
            if kind not in self._packers:
                self._packers[kind] = dataclasses.replace(
                    preparation.compile(), target=self._target
                )
            plan, panels = self._packers[kind], _aligned(preparation.nbytes)
            (launch,) = plan.segments
            launch(weight, panels, _aligned(plan.arena_bytes))  # type: ignore[operator]
            # The weight is kept, so that no other array can take its address.
            self._packed[key] = panels, weight
        return self._packed[key][0]


class BoundPlan:
    """Computes `outputs` from contiguous arrays for `inputs`. An output that is an array is copied.

    `nbytes` counts the constants that this plan alone keeps alive.
    """

    def __init__(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor | Array], resources: Resources
    ) -> None:
        computed = [x for x in outputs if isinstance(x, Tensor)]
        leaves = TensorGraph(x.node for x in computed).inputs()
        constants = {x: x.memory for x in leaves if isinstance(x, Input) and x.memory is not None}
        plan = resources.compile([*inputs, *(node.whole for node in constants)], computed)
        memories = list(constants.values())
        packed = [resources.packed(x, memories[x.input - len(inputs)]) for x in plan.preparations]
        self.plan, self.kernels = plan, plan.kernels
        self.nbytes = sum(memory.nbytes for node, memory in constants.items() if not node.is_frozen)
        self._constants = *memories, *packed
        self._new = [(x.shape, DTYPES[x.type]) for x in computed]
        self._known = [(n, x) for n, x in enumerate(outputs) if not isinstance(x, Tensor)]
        self._arenas, self._arena_bytes = resources.arenas, plan.arena_bytes
        self._launch = plan.target.link(plan.commands, plan.arguments)  # type: ignore[arg-type]

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        results = [np.empty(*each) for each in self._new]
        try:
            arena = self._arenas.pop()
        except IndexError:  # other threads have them all
            arena = _aligned(0)
        if arena.size < self._arena_bytes:
            arena = _aligned(self._arena_bytes)
        if stopwatch := _current_stopwatch():
            stopwatch.run(self.plan, [*arrays, *self._constants, *results, arena])
        else:
            self._launch(*arrays, *self._constants, *results, arena)
        self._arenas.append(arena)
        for position, array in self._known:
            results.insert(position, array.copy())
        return results
