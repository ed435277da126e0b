"""What irloom and kernel-codegen use of this package. Not public: they pin this exact version."""

from gpu_vectorize import _ir as ir
from gpu_vectorize._autodiff import GradientError, vjp
from gpu_vectorize._cpu import Cpu
from gpu_vectorize._cuda import cuda_target
from gpu_vectorize._frontend import (
    FORMULA_NAMES,
    CompileError,
    Function,
    Weak,
    parse_formula,
    parse_source,
    translate,
)
from gpu_vectorize._layout import Layout
from gpu_vectorize._math import EXPANSIONS, expand
from gpu_vectorize._target import Program, Target
from gpu_vectorize._ufuncs import call as call_ufunc

__all__ = [
    "EXPANSIONS",
    "FORMULA_NAMES",
    "CompileError",
    "Cpu",
    "Function",
    "GradientError",
    "Layout",
    "Program",
    "Target",
    "Weak",
    "call_ufunc",
    "cuda_target",
    "expand",
    "ir",
    "parse_formula",
    "parse_source",
    "translate",
    "vjp",
]
