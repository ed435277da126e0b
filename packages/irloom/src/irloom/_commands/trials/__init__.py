"""Compiling a model and racing it against its reference, for `fuse` and `demo`."""
