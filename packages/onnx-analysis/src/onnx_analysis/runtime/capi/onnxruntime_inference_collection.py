"""The classes that ONNX Runtime defines in its module of this name."""

from onnx_analysis.runtime._api.binding import IOBinding
from onnx_analysis.runtime._api.devices import OrtDevice
from onnx_analysis.runtime._api.values import OrtValue
from onnx_analysis.runtime._session import InferenceSession

Session = InferenceSession

__all__ = ["IOBinding", "InferenceSession", "OrtDevice", "OrtValue", "Session"]
