"""Math functions: one record for each, and the arithmetic that computes them on the CPU."""

from gpu_vectorize._functions import composites, primitives
from gpu_vectorize._functions.expansion import APPROXIMATIONS, expand
from gpu_vectorize._functions.record import FUNCTIONS, MathFunction, named_in, op

__all__ = [
    "APPROXIMATIONS", "FUNCTIONS", "MathFunction", "composites", "expand", "named_in", "op",
    "primitives",
]  # fmt: skip
