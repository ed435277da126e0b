"""torch as an array library."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from gpu_vectorize._ir import TYPES, Type, bf16
from gpu_vectorize._targets.cpu import Cpu
from gpu_vectorize._targets.cuda import cuda_target
from gpu_vectorize._tensor.ir.launches import Target
from gpu_vectorize._vectorize.calls.geometry import Geometry
from gpu_vectorize._vectorize.calls.libraries import NUMPY, mixed_devices

DTYPES = {t: torch.bfloat16 if t == bf16 else getattr(torch, t.dtype.name) for t in TYPES.values()}
_TYPES = {dtype: type_ for type_, dtype in DTYPES.items()}
_CPU = Cpu(openmp=True)


def device_of(values: Iterable[Any]) -> torch.device:
    """Where a call runs: with its first tensor that is not on the CPU, if it has one."""
    for value in values:
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            return value.device
    return torch.device("cpu")


class Tensors:
    """The tensors of one device, which may be fake or wrapped by a transform."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @functools.cached_property
    def target(self) -> Target:
        if self.device.type == "cuda":
            return cuda_target("torch", self.device.index)
        if self.device.type != "cpu":
            raise TypeError(f"kernels run on the CPU and on CUDA, not on {self.device}")
        return _CPU

    def owns(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def adopt(self, value: Any) -> Any:
        tensor = value if isinstance(value, torch.Tensor) else _as_tensor(value)
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError("kernels take dense tensors, not sparse or nested ones")
        is_scalar = tensor.is_cpu and tensor.ndim == 0  # which torch lets join any device
        if tensor.device == self.device or is_scalar:
            return tensor
        raise mixed_devices(str(self.device), str(tensor.device))

    def type_of(self, array: Any) -> Type:
        if array.dtype not in _TYPES:
            raise TypeError(f"kernels have no dtype {array.dtype}; convert it with Tensor.to")
        return _TYPES[array.dtype]

    def geometry(self, array: Any) -> Geometry:
        itemsize = array.itemsize
        return Geometry(tuple(array.shape), tuple([stride * itemsize for stride in array.stride()]))

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def empty(self, type_: Type, geometry: Geometry) -> Any:
        strides = [stride // type_.itemsize for stride in geometry.strides]
        return torch.empty_strided(geometry.shape, strides, dtype=DTYPES[type_], device=self.device)

    def copy(self, array: Any) -> Any:
        return array.clone()

    def claim(self, out: Any) -> None:
        if out.device != self.device:
            raise mixed_devices(str(self.device), str(out.device))
        # Autograd must learn of the write, in case it has saved the old values.
        torch.autograd.graph.increment_version(out)


class RealTensors(Tensors):
    """Tensors whose memory holds just what they mean."""

    def adopt(self, value: Any) -> Any:
        tensor = super().adopt(value)
        if tensor.device != self.device:
            return self._by_value(tensor)
        if tensor._is_zerotensor():
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device=self.device)
        if tensor.is_conj() or tensor.is_neg():
            return tensor.resolve_conj().resolve_neg()
        address = tensor.data_ptr()
        if not address and tensor.numel():
            raise ValueError("a tensor's storage has been freed")
        if address % tensor.itemsize:  # on which `Tensor.clone` may crash
            view = tensor.storage_offset(), tensor.shape, tensor.stride()
            return tensor.new_empty(0).set_(tensor.untyped_storage().clone(), *view)
        return tensor

    def _by_value(self, scalar: torch.Tensor) -> Any:
        """A CPU scalar in a call on a GPU. A copy to the device would wait for the stream."""
        type_ = self.type_of(scalar)
        if type_ == bf16:  # NumPy has no such scalar, but torch's fill takes it by value
            return torch.full((), scalar.item(), dtype=scalar.dtype, device=self.device)
        return type_.dtype.type(scalar.item())


real_tensors = functools.cache(RealTensors)


def _as_tensor(value: Any) -> torch.Tensor:
    if hasattr(value, "__cuda_array_interface__"):
        # torch has no negative strides. DLPack orders the work of the two libraries' streams.
        return from_dlpack(value.copy() if min(value.strides, default=0) < 0 else value)
    if np.ma.is_masked(value):
        raise TypeError("a tensor cannot carry a mask; fill the masked array first")
    array = NUMPY.adopt(value)
    dtype = NUMPY.type_of(array).dtype
    fits = array.flags.writeable and all(s >= 0 and s % array.itemsize == 0 for s in array.strides)
    return torch.from_numpy((array if fits else array.copy()).view(dtype))
