"""Cutting a model into partitions, of which ONNX Runtime runs those that have no kernels."""
