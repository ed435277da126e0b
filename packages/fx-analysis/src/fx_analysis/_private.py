"""The private modules and functions of torch that are used. Look here when torch changes."""

from __future__ import annotations

from typing import IO, Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "disable_current_modes",
    "pytree",
]

_native: Any = torch._C
# Where the functions of `torch.nn.functional`, `torch.fft` and the like are defined.
NATIVE_NAMESPACES = _native._nn, _native._fft, _native._linalg, _native._special


def has_kernel(operator: OpOverload) -> bool:
    return torch._C._dispatch_has_kernel(operator.name())


def dispatcher_operators() -> list[str]:
    """Names such as `aten::add.Tensor`."""
    return torch._C._dispatch_get_all_op_names()


def serde() -> Any:
    """The deserializer's module, with `schema` in it. Importing it takes a second."""
    from torch._export.serde import serialize

    return serialize


def load_archive(file: IO[bytes]) -> ExportedProgram:
    """`torch.export.load` logs why a current archive failed, and raises a message without it."""
    from torch.export.pt2_archive._package import load_pt2

    return load_pt2(file).exported_programs["model"]
