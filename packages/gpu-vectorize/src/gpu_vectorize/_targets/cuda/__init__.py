"""The CUDA target: kernel IR to LLVM, to PTX through libdevice, launched by CuPy."""

from gpu_vectorize._targets.cuda.cupy_device import cuda_target
from gpu_vectorize._targets.cuda.target import ptx_target

__all__ = ["cuda_target", "ptx_target"]
