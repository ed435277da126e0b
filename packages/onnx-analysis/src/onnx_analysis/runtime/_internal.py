"""What the umbrella's commands may use of the runtime, beyond its public names."""

from onnx_analysis.runtime._examples import example_feed
from onnx_analysis.runtime._fallback import reference
from onnx_analysis.runtime._inspection import inspect, profile
from onnx_analysis.runtime._recording import OnnxRecorder

__all__ = ["OnnxRecorder", "example_feed", "inspect", "profile", "reference"]
