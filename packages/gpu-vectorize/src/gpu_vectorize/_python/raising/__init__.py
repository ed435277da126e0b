"""Raising a kernel's loops over its arrays to the tensor IR, once the shapes are known.

The kernel is run on symbols. Each counted loop is run once, with its counter as a new axis. A load
at an affine index is then a view, arithmetic is a map, and a running sum is a reduction:

    total = 0                                   e = exp(a)          # (rows, n)
    for i in range(n): total += exp(a[i])       total = sum(e, -1)  # (rows,)
    for i in range(n): out[i] = a[i] / total    out = a / total[:, None]

That reorders the iterations of a loop. So it is done only if no iteration reads what another wrote,
if every running value may be reduced in any order, and if no check could fail on only some
iterations.
"""

from gpu_vectorize._python.raising.interpreter import Raised, raise_kernel
from gpu_vectorize._python.raising.symbols import NotRaisable

__all__ = ["NotRaisable", "Raised", "raise_kernel"]
