"""Library functions that are written in the kernel language, and inlined like the user's own.

Python never runs them. They have NumPy's type rules, whoever calls them.
"""

from gpu_vectorize._python.prelude import assembling, linalg, lists, numerics, ordering, statistics
from gpu_vectorize._python.prelude.table import PRELUDE, drop_last

__all__ = [
    "PRELUDE", "assembling", "drop_last", "linalg", "lists", "numerics", "ordering", "statistics",
]  # fmt: skip
