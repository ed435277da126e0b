"""ONNX Runtime's own operators, apart from the quantised ones."""

from onnx_analysis.runtime._import.ops.contrib import attention, fused

__all__ = ["attention", "fused"]
