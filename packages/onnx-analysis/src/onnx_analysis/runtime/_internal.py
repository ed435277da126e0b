"""What the umbrella's commands may use of the runtime, beyond its public names."""

from onnx_analysis.runtime._examples import example_feed
from onnx_analysis.runtime._fallback import reference
from onnx_analysis.runtime._inspection import inspect, profile

__all__ = ["example_feed", "inspect", "profile", "reference"]
