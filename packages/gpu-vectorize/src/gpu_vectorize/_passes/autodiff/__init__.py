"""Differentiating kernels. The result is a kernel too, so it can be differentiated again."""

from gpu_vectorize._passes.autodiff.activity import GradientError
from gpu_vectorize._passes.autodiff.kernels import (
    Derived,
    forward_mode,
    is_continuous,
    jvp,
    reverse_mode,
    vjp,
)

__all__ = [
    "Derived",
    "GradientError",
    "forward_mode",
    "is_continuous",
    "jvp",
    "reverse_mode",
    "vjp",
]
