"""What the umbrella's commands may use of the runtime, beyond its public names."""

from onnx_analysis.runtime._fallback.runtime import reference
from onnx_analysis.runtime._tools.examples import example_feed, input_dtypes
from onnx_analysis.runtime._tools.inspection import inspect, profile
from onnx_analysis.runtime._tools.recording import OnnxRecorder

__all__ = ["OnnxRecorder", "example_feed", "input_dtypes", "inspect", "profile", "reference"]
