"""What the sibling packages use of this one. Not public: they pin this exact version."""

import importlib
from typing import TYPE_CHECKING

from gpu_vectorize import _functions as functions
from gpu_vectorize import _ir as ir
from gpu_vectorize._functions import APPROXIMATIONS, composites, expand, op
from gpu_vectorize._functions.loops import call_ufunc
from gpu_vectorize._ir import Value
from gpu_vectorize._passes.autodiff import GradientError, vjp
from gpu_vectorize._passes.simplify import simplify
from gpu_vectorize._runtime import profiling
from gpu_vectorize._runtime.arenas import HOST_ARENAS, Arena, Arenas
from gpu_vectorize._runtime.cache import planning_lock
from gpu_vectorize._runtime.executable import BoundPlan, Executable, Signature, Traced
from gpu_vectorize._runtime.weights import Source, Weights, release_pages
from gpu_vectorize._targets.cpu import Cpu, twister
from gpu_vectorize._targets.cpu.native.system import advise_huge_pages
from gpu_vectorize._targets.cpu.processor import host
from gpu_vectorize._targets.disk_cache import disk_cache, quiet_disk_cache, source_version
from gpu_vectorize._tensor.ir import ops, sizes, strides
from gpu_vectorize._tensor.ir.graph import TensorGraph, claim
from gpu_vectorize._tensor.ir.interpreter import MOST_ELEMENTS, Interpreter
from gpu_vectorize._tensor.ir.launches import Target
from gpu_vectorize._tensor.ir.nodes import Origin, Scatter, Window
from gpu_vectorize._tensor.ir.sizes import Ints, Shape, Size, Symbolic
from gpu_vectorize._tensor.ir.strides import ShapeError
from gpu_vectorize._tensor.ir.templates import template
from gpu_vectorize._tensor.ir.tensor import Tensor, replaced, sliced
from gpu_vectorize._tensor.library.arrays import (
    arranging,
    distributions,
    fourier,
    indexing,
    searching,
    selection,
    statistics,
)
from gpu_vectorize._tensor.library.arrays.loops import CountedLoop
from gpu_vectorize._tensor.library.arrays.matmul import grouped_matmul, matmul
from gpu_vectorize._tensor.library.layers import (
    attention,
    convolution,
    normalization,
    pooling,
    quantization,
    recurrent,
    resampling,
    sampling,
)
from gpu_vectorize._tensor.passes.appending import Growth, growth_of
from gpu_vectorize._tensor.passes.hoisting import FrozenNodes, fingerprint
from gpu_vectorize._tensor.schedule.codegen import Compiler, FusedKernel
from gpu_vectorize._tensor.schedule.costs import arithmetic_of
from gpu_vectorize._tensor.schedule.plan import Plan, Program
from gpu_vectorize._tensor.schedule.work import Work

if TYPE_CHECKING:
    from gpu_vectorize._python.errors import CompileError
    from gpu_vectorize._python.functions import Function
    from gpu_vectorize._python.kinds import Weak
    from gpu_vectorize._python.syntax.text import FORMULA_NAMES, parse_formula, parse_source
    from gpu_vectorize._python.translate import translate
    from gpu_vectorize._targets.cuda import cuda_target

__all__ = [
    "APPROXIMATIONS", "FORMULA_NAMES", "HOST_ARENAS", "MOST_ELEMENTS", "Arena", "Arenas",
    "BoundPlan", "CompileError", "Compiler", "CountedLoop", "Cpu", "Executable", "FrozenNodes",
    "Function", "FusedKernel", "GradientError", "Growth", "Interpreter", "Ints", "Origin", "Plan",
    "Program", "Scatter", "Shape", "ShapeError", "Signature", "Size", "Source", "Symbolic",
    "Target", "Tensor", "TensorGraph", "Traced", "Value", "Weak", "Weights", "Window", "Work",
    "advise_huge_pages", "arithmetic_of", "arranging", "attention", "call_ufunc", "claim",
    "composites", "convolution", "cuda_target", "disk_cache", "distributions", "expand",
    "fingerprint", "fourier", "functions", "grouped_matmul", "growth_of", "host", "indexing", "ir",
    "matmul", "normalization", "op", "ops", "parse_formula", "parse_source", "planning_lock",
    "pooling", "profiling", "quantization", "quiet_disk_cache", "recurrent", "release_pages",
    "replaced", "resampling", "sampling", "searching", "selection", "simplify", "sizes", "sliced",
    "source_version", "statistics", "strides", "template", "translate", "twister", "vjp",
]  # fmt: skip

# These are imported on first use, since a model that runs on the CPU needs none of them.
_HOMES = {
    "CompileError": "_python.errors",
    "FORMULA_NAMES": "_python.syntax.text",
    "Function": "_python.functions",
    "Weak": "_python.kinds",
    "cuda_target": "_targets.cuda",
    "parse_formula": "_python.syntax.text",
    "parse_source": "_python.syntax.text",
    "translate": "_python.translate",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"gpu_vectorize.{_HOMES[name]}"), name)
