"""Running ONNX models as compiled kernels, under the names of ONNX Runtime's Python interface.

It needs the extra `onnx-analysis[runtime]`.
"""

import importlib.util
import sys
from typing import TYPE_CHECKING, Any

if importlib.util.find_spec("gpu_vectorize") is None:
    raise ImportError("running a model needs gpu-vectorize: install onnx-analysis[runtime]")

from onnx_analysis.runtime import _onnxruntime, capi
from onnx_analysis.runtime._api.binding import IOBinding
from onnx_analysis.runtime._api.devices import (
    OrtArenaCfg,
    OrtDevice,
    OrtEpDevice,
    OrtHardwareDevice,
    OrtMemoryInfo,
)
from onnx_analysis.runtime._api.enums import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtAllocatorType,
    OrtDeviceMemoryType,
    OrtExecutionProviderDevicePolicy,
    OrtHardwareDeviceType,
    OrtMemType,
)
from onnx_analysis.runtime._api.interface import ModelMetadata, NodeArg
from onnx_analysis.runtime._api.options import RunOptions, SessionOptions
from onnx_analysis.runtime._api.process import (
    create_and_register_allocator,
    create_and_register_allocator_v2,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_ep_devices,
    get_version_string,
    has_collective_ops,
    preload_dlls,
    print_debug_info,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from onnx_analysis.runtime._api.values import OrtValue, copy_tensors
from onnx_analysis.runtime._session import InferenceSession

if TYPE_CHECKING:
    from onnx_analysis.runtime._api.backend import Backend

__all__ = [
    "Backend", "ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "IOBinding",
    "InferenceSession", "ModelMetadata", "NodeArg", "OrtAllocatorType", "OrtArenaCfg", "OrtDevice",
    "OrtDeviceMemoryType", "OrtEpDevice", "OrtExecutionProviderDevicePolicy", "OrtHardwareDevice",
    "OrtHardwareDeviceType", "OrtMemType", "OrtMemoryInfo", "OrtValue", "RunOptions",
    "SessionOptions", "capi", "copy_tensors", "create_and_register_allocator",
    "create_and_register_allocator_v2", "disable_telemetry_events", "enable_telemetry_events",
    "get_all_providers", "get_available_providers", "get_build_info", "get_device",
    "get_ep_devices", "get_version_string", "has_collective_ops", "preload_dlls",
    "print_debug_info", "replace_onnxruntime", "set_default_logger_severity",
    "set_default_logger_verbosity", "set_global_thread_pool_sizes", "set_seed",
]  # fmt: skip

# The rest of ONNX Runtime's names. They are for its own formats and providers, and stay its own.
_THEIRS = """AdapterFormat LoraAdapter ModelCompiler ModelPackage ModelPackageComponentContext
    ModelPackageContext ModelPackageOptions ModelPackageWriteMode OrtCompileApiFlags
    OrtDeviceVendorId OrtEpAssignedNode OrtEpAssignedSubgraph OrtEpContextData
    OrtEpContextDataBuffer OrtExternalInitializerInfo OrtMemoryInfoDeviceType OrtSparseFormat
    OrtSyncStream SessionIOBinding SparseTensor register_execution_provider_library
    set_default_logger_callback unregister_execution_provider_library"""


def replace_onnxruntime() -> None:
    """Make the libraries that are imported from now on run their models here.

    If ONNX Runtime is installed, its sessions, bindings and values are replaced, and its tools
    stay. If not, `import onnxruntime` gives this module.
    """
    if not _onnxruntime.is_installed():
        sys.modules["onnxruntime"] = sys.modules[__name__]
        return
    for kind in InferenceSession, IOBinding, OrtValue:
        setattr(_onnxruntime.load().package, kind.__name__, kind)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "Backend":  # which imports onnx
            return importlib.import_module(f"{__name__}._api.backend").Backend
        if name in ("__version__", "version"):
            return get_version_string()
        if name not in _THEIRS.split():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if not _onnxruntime.is_installed():
            raise AttributeError(f"only ONNX Runtime itself has {name}; install onnxruntime")
        return getattr(_onnxruntime.load().package, name)
