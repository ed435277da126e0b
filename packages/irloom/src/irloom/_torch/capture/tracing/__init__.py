"""Running `torch.export` on a call, without disturbing the module or the rest of the process."""
