"""Passes over the loops of a kernel that runs one element at a time, over large arrays.

They leave plain counted loops with no checks in them, which LLVM's vectorizer can take.
"""

from __future__ import annotations

from gpu_vectorize._ir import Kernel
from gpu_vectorize._passes.bounds import prove_comparisons
from gpu_vectorize._passes.loops.hoisting import hoist_invariants, select_arrays
from gpu_vectorize._passes.loops.index_checks import merge_index_checks
from gpu_vectorize._passes.loops.matmuls import mark_matmuls
from gpu_vectorize._passes.loops.notes import Notes
from gpu_vectorize._passes.loops.parallel import parallelize
from gpu_vectorize._passes.loops.speculation import speculate_checks
from gpu_vectorize._passes.loops.splitting import split_interiors
from gpu_vectorize._passes.loops.typical import MOST_FIXED, Lengths
from gpu_vectorize._passes.loops.unrolling import fix_lengths, unroll
from gpu_vectorize._passes.simplify import simplify

__all__ = ["MOST_FIXED", "Lengths", "Notes", "optimize_loops"]


def optimize_loops(
    kernel: Kernel, lengths: Lengths, *, is_alone: bool, notes: Notes | None = None
) -> Kernel:
    """An equal kernel for arrays of these lengths. If it `is_alone`, its loops may use threads."""
    notes = Notes() if notes is None else notes
    kernel = simplify(unroll(simplify(fix_lengths(kernel, lengths))))
    kernel = simplify(hoist_invariants(select_arrays(prove_comparisons(kernel))))
    mark_matmuls(kernel, lengths, notes)
    if is_alone:
        kernel = simplify(parallelize(kernel, lengths, notes))
    kernel = simplify(split_interiors(kernel, lengths, notes))
    return simplify(speculate_checks(merge_index_checks(kernel)))
