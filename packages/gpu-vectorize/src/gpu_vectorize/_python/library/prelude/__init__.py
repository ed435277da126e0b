"""Library functions that are written in the kernel language, and inlined like the user's own.

Python never runs them. They have NumPy's type rules, whoever calls them.
"""

from gpu_vectorize._python.library.prelude import (
    assembling,
    distributions,
    linalg,
    lists,
    methods,
    numerics,
    ordering,
    softmax,
    statistics,
    summaries,
)
from gpu_vectorize._python.library.prelude.table import (
    along,
    drop_last,
    is_in_bounds,
    random_bits,
    stand_in,
)

__all__ = [
    "along", "assembling",
    "distributions",
    "drop_last",
    "is_in_bounds",
    "linalg",
    "lists",
    "methods",
    "numerics",
    "ordering",
    "random_bits",
    "softmax",
    "stand_in",
    "statistics",
    "summaries",
]  # fmt: skip
