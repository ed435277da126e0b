"""Devices and providers, as ONNX Runtime describes them. There is only the CPU."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from onnx_analysis.runtime._api.enums import (
    OrtAllocatorType,
    OrtDeviceMemoryType,
    OrtHardwareDeviceType,
    OrtMemType,
)
from onnx_analysis.runtime._errors import InvalidArgument, translated

CPU_PROVIDER = "CPUExecutionProvider"
Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]


def require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        error = InvalidArgument(f"values live on the CPU, and not on {device_type!r}")
        raise translated(error, RuntimeError)


def warn_of_other_providers(providers: Providers | None) -> None:
    """Warn of the first one that is preferred to the CPU. Azure's only calls remote models."""
    for provider in [providers] if isinstance(providers, str) else providers or ():
        name = provider if isinstance(provider, str) else provider[0]
        if name == CPU_PROVIDER:
            return
        if name != "AzureExecutionProvider":
            warnings.warn(f"the model runs on the CPU, and not through {name}", stacklevel=3)
            return


class OrtDevice:
    """The CPU."""

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        """The name must be `"cpu"`."""
        require_cpu(ort_device_name)
        return OrtDevice()

    def device_id(self) -> int:
        return 0

    def device_type(self) -> int:
        return OrtHardwareDeviceType.CPU

    def device_vendor_id(self) -> int:
        return 0

    def device_mem_type(self) -> int:
        return OrtDeviceMemoryType.DEFAULT


@dataclass(frozen=True)
class OrtMemoryInfo:
    """Where a value's memory comes from."""

    name: str = "Cpu"
    allocator_type: OrtAllocatorType = OrtAllocatorType.ORT_ARENA_ALLOCATOR
    device_id: int = 0
    mem_type: OrtMemType = OrtMemType.DEFAULT
    device_mem_type: OrtDeviceMemoryType = OrtDeviceMemoryType.DEFAULT
    device_vendor_id: int = 0


class OrtArenaCfg:
    """The settings of an allocator, which have no effect."""

    def __init__(self, *settings: Any) -> None:
        names = "max_mem arena_extend_strategy initial_chunk_size_bytes max_dead_bytes_per_chunk"
        is_named = len(settings) == 1
        vars(self).update(settings[0] if is_named else zip(names.split(), settings, strict=True))


@dataclass(frozen=True)
class OrtHardwareDevice:
    """A processor."""

    type: OrtHardwareDeviceType = OrtHardwareDeviceType.CPU
    vendor: str = ""
    vendor_id: int = 0
    device_id: int = 0
    metadata: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class OrtEpDevice:
    """A provider with the device that it runs on."""

    ep_name: str = CPU_PROVIDER
    ep_vendor: str = "irloom"
    ep_metadata: Mapping[str, str] = field(default_factory=dict)
    ep_options: Mapping[str, str] = field(default_factory=dict)
    device: OrtHardwareDevice = field(default_factory=OrtHardwareDevice)

    def memory_info(self, memory_type: OrtDeviceMemoryType) -> OrtMemoryInfo:
        return OrtMemoryInfo()
