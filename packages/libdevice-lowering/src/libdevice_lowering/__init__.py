"""Call NVIDIA's libdevice from llvmlite, link it and emit PTX."""

from libdevice_lowering._backend import architectures
from libdevice_lowering._call import call
from libdevice_lowering._compile import compile_ptx
from libdevice_lowering._find import find_libdevice, find_ptxas
from libdevice_lowering._ptxas import Assembly, Resources, assemble
from libdevice_lowering._table import Parameter, Signature, functions
from libdevice_lowering._types import lookup

__all__ = [
    "Assembly",
    "Parameter",
    "Resources",
    "Signature",
    "architectures",
    "assemble",
    "call",
    "compile_ptx",
    "find_libdevice",
    "find_ptxas",
    "functions",
    "lookup",
]
