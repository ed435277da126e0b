"""Turn one YAML entry into a complete PyTorch operator."""

from kernel_codegen._build import build
from kernel_codegen._generate import generate
from kernel_codegen._library import Library, check, load
from kernel_codegen._schema.groups import StructuredGroup
from kernel_codegen._schema.signatures import Binding, impl_arguments, meta_arguments, out_arguments

__all__ = [
    "Binding",
    "Library",
    "StructuredGroup",
    "build",
    "check",
    "generate",
    "impl_arguments",
    "load",
    "meta_arguments",
    "out_arguments",
]
