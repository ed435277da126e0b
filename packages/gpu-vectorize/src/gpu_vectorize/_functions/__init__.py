"""Math functions: one record for each, and the arithmetic that computes them on the CPU."""

from gpu_vectorize._functions import composites, primitives
from gpu_vectorize._functions.expansion import APPROXIMATIONS, expand
from gpu_vectorize._functions.record import FUNCTIONS, MathFunction, named_in, op
from gpu_vectorize._functions.special import (
    bessel,
    bessel_orders,
    beta,
    entropy,
    incomplete,
    normal,
    polygamma,
    quantiles,
)

__all__ = [
    "APPROXIMATIONS", "FUNCTIONS", "MathFunction", "bessel", "bessel_orders", "beta", "composites",
    "entropy", "expand", "incomplete", "named_in", "normal", "op", "polygamma", "primitives",
    "quantiles",
]  # fmt: skip
