"""Operators on quantised tensors."""

from onnx_analysis.runtime._import.ops.quantized import products, quantization

__all__ = ["products", "quantization"]
