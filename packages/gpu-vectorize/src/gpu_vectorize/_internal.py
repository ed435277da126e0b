"""What the sibling packages use of this one. Not public: they pin this exact version."""

from gpu_vectorize import _functions as functions
from gpu_vectorize import _ir as ir
from gpu_vectorize import _tensor as tensor
from gpu_vectorize._functions import APPROXIMATIONS, composites, expand, op
from gpu_vectorize._ir import Value
from gpu_vectorize._passes.autodiff import GradientError, vjp
from gpu_vectorize._passes.simplify import simplify
from gpu_vectorize._python import (
    FORMULA_NAMES,
    CompileError,
    Function,
    Weak,
    parse_formula,
    parse_source,
    translate,
)
from gpu_vectorize._python.ufuncs import call as call_ufunc
from gpu_vectorize._targets.cpu import Cpu, twister
from gpu_vectorize._targets.cpu.processor import host
from gpu_vectorize._targets.cuda import cuda_target
from gpu_vectorize._targets.disk_cache import disk_cache
from gpu_vectorize._targets.layout import Ints
from gpu_vectorize._targets.protocol import Target
from gpu_vectorize._tensor import (
    ShapeError,
    Tensor,
    arranging,
    attention,
    contraction,
    convolution,
    indexing,
    normalization,
    ops,
    pooling,
    statistics,
)

__all__ = [
    "APPROXIMATIONS", "FORMULA_NAMES", "CompileError", "Cpu", "Function", "GradientError", "Ints",
    "ShapeError", "Target", "Tensor", "Value", "Weak", "arranging", "attention", "call_ufunc",
    "composites", "contraction", "convolution", "cuda_target", "disk_cache", "expand", "functions",
    "host", "indexing", "ir", "normalization", "op", "ops", "parse_formula", "parse_source",
    "pooling", "simplify", "statistics", "tensor", "translate", "twister", "vjp",
]  # fmt: skip
