"""The names of ONNX Runtime's interface, apart from the session itself."""
