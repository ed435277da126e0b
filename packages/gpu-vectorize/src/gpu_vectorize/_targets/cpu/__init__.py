"""The CPU target: explicit SIMD vectors, tiles, and threads."""

from gpu_vectorize._targets.cpu.native.thread_limits import get_num_threads, set_num_threads
from gpu_vectorize._targets.cpu.processor import PROCESSORS
from gpu_vectorize._targets.cpu.target import Cpu

__all__ = ["PROCESSORS", "Cpu", "get_num_threads", "set_num_threads"]
