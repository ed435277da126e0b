"""The op table: each ONNX operator in terms of the tensor IR."""

from onnx_analysis.runtime._import.ops import arrays, contrib, layers, quantized
from onnx_analysis.runtime._import.ops.table import RULES, Rule

__all__ = ["RULES", "Rule", "arrays", "contrib", "layers", "quantized"]
