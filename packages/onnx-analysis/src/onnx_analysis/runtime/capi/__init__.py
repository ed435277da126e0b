"""The modules from which programs import ONNX Runtime's exceptions and classes."""

from onnx_analysis.runtime.capi import onnxruntime_inference_collection, onnxruntime_pybind11_state

__all__ = ["onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
