"""What irloom and kernel-codegen use of this package. Not public: they pin this exact version."""

from gpu_vectorize import _ir as ir
from gpu_vectorize._autodiff import GradientError, jvp, vjp
from gpu_vectorize._cpu import Cpu
from gpu_vectorize._cuda import cuda_target, ptx_target
from gpu_vectorize._layout import Layout, broadcast_strides
from gpu_vectorize._target import Launch, Program, Target

__all__ = [
    "Cpu",
    "GradientError",
    "Launch",
    "Layout",
    "Program",
    "Target",
    "broadcast_strides",
    "cuda_target",
    "ir",
    "jvp",
    "ptx_target",
    "vjp",
]
