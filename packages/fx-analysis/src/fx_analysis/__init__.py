"""Effects, devices, costs and partitioning for torch.fx graphs."""
