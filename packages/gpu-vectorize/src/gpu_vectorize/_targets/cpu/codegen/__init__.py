"""From a kernel to the LLVM IR of its tile function."""
