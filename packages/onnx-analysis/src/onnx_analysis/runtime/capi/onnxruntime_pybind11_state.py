"""The exceptions and classes that ONNX Runtime defines in its module of this name."""

from onnx_analysis.runtime._api.enums import ExecutionMode, ExecutionOrder, GraphOptimizationLevel
from onnx_analysis.runtime._api.interface import ModelMetadata, NodeArg
from onnx_analysis.runtime._api.options import RunOptions, SessionOptions
from onnx_analysis.runtime._api.process import get_available_providers, get_device
from onnx_analysis.runtime._api.values import OrtValueVector
from onnx_analysis.runtime._errors import CLASSES as _EXCEPTIONS

__all__ = [
    "ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "ModelMetadata", "NodeArg",
    "OrtValueVector", "RunOptions", "SessionOptions", "get_available_providers", "get_device",
]  # fmt: skip

globals().update(_EXCEPTIONS)
__all__ += list(_EXCEPTIONS)
