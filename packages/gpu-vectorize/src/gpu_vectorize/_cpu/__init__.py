"""The CPU target: explicit SIMD vectors, tiles, and threads."""

from gpu_vectorize._cpu.pool import get_num_threads, set_num_threads
from gpu_vectorize._cpu.processor import PROCESSORS
from gpu_vectorize._cpu.target import Cpu

__all__ = ["PROCESSORS", "Cpu", "get_num_threads", "set_num_threads"]
