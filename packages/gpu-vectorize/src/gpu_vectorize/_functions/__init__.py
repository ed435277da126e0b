"""Math functions: one record for each, and the arithmetic that computes them on the CPU."""

from gpu_vectorize._functions import composites, primitives
from gpu_vectorize._functions.expansion import APPROXIMATIONS, expand
from gpu_vectorize._functions.record import FUNCTIONS, MathFunction, named_in, op
from gpu_vectorize._functions.special import bessel, beta, entropy, incomplete, normal, polygamma

__all__ = [
    "APPROXIMATIONS", "FUNCTIONS", "MathFunction", "bessel", "beta", "composites", "entropy",
    "expand", "incomplete", "named_in", "normal", "op", "polygamma", "primitives",
]  # fmt: skip
