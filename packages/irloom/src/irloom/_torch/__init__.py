"""PyTorch models on the compiler."""
