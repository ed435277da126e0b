"""The code generator that the CPU and CUDA targets share: kernel IR to LLVM IR."""
