"""The machine code around the kernels: loading it, calling it, and sharing it among threads."""
