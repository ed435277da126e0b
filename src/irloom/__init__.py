"""Run the elementwise work of PyTorch models as fused native kernels."""
