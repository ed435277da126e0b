"""From ONNX nodes to tensor programs: the tracer and the op table."""
