"""Turn one YAML entry into a complete PyTorch operator."""
