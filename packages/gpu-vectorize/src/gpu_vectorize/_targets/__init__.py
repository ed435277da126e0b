"""From a kernel to machine code, and from there to a launch."""
