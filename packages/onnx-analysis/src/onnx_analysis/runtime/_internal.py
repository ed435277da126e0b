"""What the umbrella's commands may use of the runtime, beyond its public names."""

from onnx_analysis.runtime._examples import example_feed
from onnx_analysis.runtime._fallback import reference

__all__ = ["example_feed", "reference"]
