"""Cutting a kernel's launch into tiles, and staging the operands that need a buffer."""
