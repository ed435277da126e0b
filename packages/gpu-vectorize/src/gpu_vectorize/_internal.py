"""What the sibling packages use of this one. Not public: they pin this exact version."""

from gpu_vectorize import _functions as functions
from gpu_vectorize import _ir as ir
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
from gpu_vectorize._tensor import profiling
from gpu_vectorize._tensor.ir import ops, strides
from gpu_vectorize._tensor.ir.graph import TensorGraph, claim
from gpu_vectorize._tensor.ir.launches import Target
from gpu_vectorize._tensor.ir.layout import Ints
from gpu_vectorize._tensor.ir.nodes import Input, Node, Origin, Reduction, Scatter
from gpu_vectorize._tensor.ir.strides import ShapeError
from gpu_vectorize._tensor.ir.tensor import Tensor, replaced
from gpu_vectorize._tensor.library import (
    arranging,
    attention,
    contraction,
    convolution,
    indexing,
    normalization,
    pooling,
    statistics,
)
from gpu_vectorize._tensor.passes.folding import fold
from gpu_vectorize._tensor.pipeline import Plan, Preparation, compile_plan
from gpu_vectorize._tensor.schedule.codegen import Compiler, FusedKernel
from gpu_vectorize._tensor.schedule.costs import arithmetic_of

__all__ = [
    "APPROXIMATIONS",
    "FORMULA_NAMES",
    "CompileError",
    "Compiler",
    "Cpu",
    "Function",
    "FusedKernel",
    "GradientError",
    "Input",
    "Ints",
    "Node",
    "Origin",
    "Plan",
    "Preparation",
    "Reduction",
    "Scatter",
    "ShapeError",
    "Target",
    "Tensor",
    "TensorGraph",
    "Value",
    "Weak",
    "arithmetic_of",
    "arranging",
    "attention",
    "call_ufunc",
    "claim",
    "compile_plan",
    "composites",
    "contraction",
    "convolution",
    "cuda_target",
    "disk_cache",
    "expand",
    "fold",
    "functions",
    "host",
    "indexing",
    "ir",
    "normalization",
    "op",
    "ops",
    "parse_formula",
    "parse_source",
    "pooling",
    "profiling",
    "replaced",
    "simplify",
    "statistics",
    "strides",
    "translate",
    "twister",
    "vjp",
]  # fmt: skip
