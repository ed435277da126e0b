"""The layers of neural networks."""

from onnx_analysis.runtime._import.ops.layers import (
    attention,
    normalization,
    products,
    recurrent,
    resize,
    windows,
)

__all__ = ["attention", "normalization", "products", "recurrent", "resize", "windows"]
