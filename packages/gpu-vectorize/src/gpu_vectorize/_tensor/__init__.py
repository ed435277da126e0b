"""The tensor IR, its scheduler and its plans. It knows neither torch nor ONNX.

A front end builds `Tensor`s through `ops`, `indexing` and `statistics`, and calls `compile_plan`:

    splitting   gives each reduction one axis, and cuts long ones into chunks
    inlining    decides by `costs` which nodes are stored, and builds a loop nest for each
    fusion      joins nests into launches
    memory      places the stored nodes in an arena
    codegen     turns each distinct nest into a kernel
"""

from gpu_vectorize._tensor import (
    arranging,
    attention,
    contraction,
    convolution,
    indexing,
    normalization,
    ops,
    pooling,
    profiling,
    statistics,
    strides,
)
from gpu_vectorize._tensor.codegen import Compiler, FusedKernel
from gpu_vectorize._tensor.commands import ArrayView
from gpu_vectorize._tensor.costs import arithmetic_of
from gpu_vectorize._tensor.folding import fold
from gpu_vectorize._tensor.graph import TensorGraph, claim
from gpu_vectorize._tensor.nodes import Fold, Input, Node, Origin, Scatter
from gpu_vectorize._tensor.plan import Plan, Preparation, compile_plan
from gpu_vectorize._tensor.strides import ShapeError
from gpu_vectorize._tensor.tensor import Tensor, replaced

__all__ = [
    "ArrayView", "Compiler", "Fold", "FusedKernel", "Input", "Node", "Origin", "Plan",
    "Preparation", "Scatter", "ShapeError", "Tensor", "TensorGraph", "arithmetic_of", "arranging",
    "attention", "claim", "compile_plan", "contraction", "convolution", "fold", "indexing",
    "normalization", "ops", "pooling", "profiling", "replaced", "statistics", "strides",
]  # fmt: skip
