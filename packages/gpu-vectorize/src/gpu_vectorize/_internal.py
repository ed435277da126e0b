"""What irloom and kernel-codegen use of this package. Not public: they pin this exact version."""

from gpu_vectorize import _ir as ir
from gpu_vectorize._autodiff import GradientError, jvp, vjp
from gpu_vectorize._cpu import Cpu
from gpu_vectorize._cuda import cuda_target, ptx_target
from gpu_vectorize._frontend import (
    FORMULA_NAMES,
    CompileError,
    Function,
    Weak,
    parse_formula,
    parse_source,
    translate,
)
from gpu_vectorize._layout import Layout, broadcast_strides
from gpu_vectorize._math import EXPANSIONS, expand
from gpu_vectorize._target import Launch, Program, Target
from gpu_vectorize._ufuncs import call as call_ufunc

__all__ = [
    "EXPANSIONS",
    "FORMULA_NAMES",
    "CompileError",
    "Cpu",
    "Function",
    "GradientError",
    "Launch",
    "Layout",
    "Program",
    "Target",
    "Weak",
    "broadcast_strides",
    "call_ufunc",
    "cuda_target",
    "expand",
    "ir",
    "jvp",
    "parse_formula",
    "parse_source",
    "ptx_target",
    "translate",
    "vjp",
]
