"""The files that every generated project gets a copy of. They depend on PyTorch alone."""
