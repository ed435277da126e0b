"""`quantize=`: a copy of a module or a program whose linear layers have 8-bit or 4-bit weights."""

from irloom._torch.quantization.modules import quantized_module
from irloom._torch.quantization.programs import quantized_program
from irloom._torch.quantization.rounding import BITS

__all__ = ["BITS", "quantized_module", "quantized_program"]
