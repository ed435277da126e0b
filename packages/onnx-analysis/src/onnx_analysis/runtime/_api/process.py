"""The functions of ONNX Runtime's module."""

from __future__ import annotations

from typing import Any

from onnx_analysis.runtime import _onnxruntime
from onnx_analysis.runtime._api.devices import CPU_PROVIDER, OrtEpDevice

# The release of ONNX Runtime whose interface this one follows.
_FOLLOWED_VERSION = "1.32.0"


def get_version_string() -> str:
    """The version of the installed ONNX Runtime, or else of the one whose interface this is."""
    from importlib import metadata  # which is slow to import

    try:
        return metadata.version("onnxruntime")
    except metadata.PackageNotFoundError:
        return _FOLLOWED_VERSION


def get_build_info() -> str:
    """What this module is."""
    return f"irloom's onnx_analysis.runtime, with the interface of ONNX Runtime {_FOLLOWED_VERSION}"


def print_debug_info() -> None:
    """Print `get_build_info()`. `irloom doctor` says more."""
    print(get_build_info())


def get_device() -> str:
    """Models run on the CPU."""
    return "CPU"


def get_available_providers() -> list[str]:
    """Only the CPU's."""
    return [CPU_PROVIDER]


def get_all_providers() -> list[str]:
    """Only the CPU's."""
    return [CPU_PROVIDER]


def get_ep_devices() -> list[OrtEpDevice]:
    """Only the CPU."""
    return [OrtEpDevice()]


def has_collective_ops() -> bool:
    """There are none."""
    return False


def set_default_logger_severity(severity: int, /) -> None:
    """For ONNX Runtime's log of the nodes that it runs, from 0 for everything to 4."""
    if not 0 <= severity <= 4:
        raise RuntimeError(f"the severity of the log must be from 0 to 4, not {severity}")
    _onnxruntime.call_when_loaded("set_default_logger_severity", severity)


def set_default_logger_verbosity(verbosity: int, /) -> None:
    """For ONNX Runtime's log of the nodes that it runs."""
    _onnxruntime.call_when_loaded("set_default_logger_verbosity", verbosity)


def set_seed(seed: int, /) -> None:
    """Seed the random operators, which ONNX Runtime runs."""
    _onnxruntime.call_when_loaded("set_seed", seed)


def enable_telemetry_events() -> None:
    """It has no effect: nothing here sends any."""


def disable_telemetry_events() -> None:
    """Nothing here sends any. This also turns off those of ONNX Runtime."""
    _onnxruntime.call_when_loaded("disable_telemetry_events")


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """It has no effect: the CPU needs none."""


def set_global_thread_pool_sizes(
    intra_op_num_threads: int = 0, inter_op_num_threads: int = 0
) -> None:
    """It has no effect. Sessions share one pool, which `gpu_vectorize.set_num_threads` sizes."""


def create_and_register_allocator(memory_info: Any, arena_settings: Any, /) -> None:
    """It has no effect: sessions always share their arenas."""


def create_and_register_allocator_v2(
    provider: str, memory_info: Any, provider_options: Any, arena_settings: Any, /
) -> None:
    """It has no effect: sessions always share their arenas."""
