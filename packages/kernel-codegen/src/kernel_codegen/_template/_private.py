"""The private modules and functions of PyTorch that this package uses."""

import torch
from torch._decomp import pre_autograd_decomposition_table
from torch._functorch.utils import enable_single_level_autograd_function
from torch._prims_common import compute_elementwise_output_strides
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd.forward_ad import _set_fwd_grad_enabled as forward_mode
from torch.autograd.function import _SingleLevelFunction as SingleLevelFunction
from torch.utils import _pytree as pytree

__all__ = [
    "FunctionalTensorMode",
    "SingleLevelFunction",
    "compute_elementwise_output_strides",
    "enable_single_level_autograd_function",
    "forward_mode",
    "pre_autograd_decomposition_table",
    "pytree",
]

below_autograd = torch._C._AutoDispatchBelowAutograd
is_forward_mode_enabled = torch._C._is_fwd_grad_enabled
schemas_named = torch._C._jit_get_schemas_for_operator


def set_modes(*, reverse: bool, forward: bool) -> None:
    """Turn the modes of differentiation on or off, and leave them so."""
    torch._C._set_grad_enabled(reverse)
    torch._C._set_fwd_grad_enabled(forward)
