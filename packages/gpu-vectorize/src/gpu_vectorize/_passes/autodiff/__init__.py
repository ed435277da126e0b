"""Differentiating kernels. The result is a kernel too, so it can be differentiated again."""

from gpu_vectorize._passes.autodiff.activity import GradientError
from gpu_vectorize._passes.autodiff.kernels import is_continuous, jvp, vjp

__all__ = ["GradientError", "is_continuous", "jvp", "vjp"]
