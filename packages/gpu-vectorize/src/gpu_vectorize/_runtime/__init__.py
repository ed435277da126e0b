"""Running plans: the one executable under PyTorch models, ONNX sessions and functions of rows."""
