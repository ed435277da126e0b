"""Captures, checks, costs and surgery for ONNX models, through control flow."""
