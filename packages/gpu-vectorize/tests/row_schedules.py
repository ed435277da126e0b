"""Layouts of rows, and a hold on the thresholds that choose how rows run."""

import math

import numpy as np

from gpu_vectorize._passes.loops import parallel, splitting
from gpu_vectorize._targets.cpu import target
from gpu_vectorize._targets.cpu.tiling import row_tiling, scalar_tiling
from gpu_vectorize._vectorize.calls import raised

LAYOUTS = {
    "rows": lambda x: x,
    "columns": np.asfortranarray,
    "reversed": lambda x: x[::-1, ..., ::-1].copy()[::-1, ..., ::-1],
    "gaps": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
}


class Schedules:
    """Forces one way of running rows on calls of any size, and notes the ways that were taken."""

    def __init__(self, monkeypatch):
        self.taken, self._patch = set(), monkeypatch.setattr
        wrap, load_tile = raised.Raiser.wrap, target.CpuKernel._load_tile

        def plan(*arguments):
            if launch := wrap(*arguments):
                self.taken.add("tensor")
            return launch

        def load(compiled, variant):
            if variant.scalar:
                self.taken.add("loops")
            elif row_tiling.has_own_arrays(compiled._kernel):
                self.taken.add("lanes" if any(variant.stride_classes) else "scalar")
            return load_tile(compiled, variant)

        self._patch(raised.Raiser, "wrap", plan)
        self._patch(target.CpuKernel, "_load_tile", load)

    def force(self, way):
        """With `loops`, each row is optimized as if it were large and alone."""
        self._patch(raised, "LEAST_WORK", 0 if way == "tensor" else math.inf)
        self._patch(raised, "SHORTEST_LOOP", 0)
        self._patch(row_tiling, "LEAST_WORK", math.inf if way in ("scalar", "loops") else 0)
        self._patch(row_tiling.RowTiler, "is_worth_optimizing", lambda *_: way == "loops")
        self._patch(scalar_tiling, "scalar_variant", _as_if_alone)
        self._patch(parallel, "LEAST_WORK", 0)
        self._patch(parallel, "CHUNK_WORK", 16)
        self._patch(splitting, "STRIP_TRIPS", 8)


def _as_if_alone(kernel, layout, variant=scalar_tiling.scalar_variant):
    return variant(kernel, layout)._replace(is_alone=True)
