"""The op table: each ONNX operator in terms of the tensor IR."""

from onnx_analysis.runtime._import.ops import (
    attention,
    contrib,
    contrib_attention,
    indexing,
    movement,
    normalization,
    pointwise,
    products,
    quantization,
    quantized_products,
    random,
    recurrent,
    reductions,
    resize,
    selection,
    signals,
    windows,
)
from onnx_analysis.runtime._import.ops.table import RULES, Rule

__all__ = [
    "RULES", "Rule", "attention", "contrib", "contrib_attention", "indexing", "movement",
    "normalization", "pointwise", "products", "quantization", "quantized_products", "random",
    "recurrent", "reductions", "resize", "selection", "signals", "windows",
]  # fmt: skip
