"""Running ONNX models as compiled kernels. It needs the extra `onnx-analysis[runtime]`."""

import importlib.util

if importlib.util.find_spec("gpu_vectorize") is None:
    raise ImportError("running a model needs gpu-vectorize: install onnx-analysis[runtime]")

from onnx_analysis.runtime._api.backend import Backend
from onnx_analysis.runtime._session import InferenceSession

__all__ = ["Backend", "InferenceSession"]
