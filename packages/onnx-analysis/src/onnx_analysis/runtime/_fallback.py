"""A stage that runs in ONNX Runtime. No other module imports it, and this one only when needed."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnx_analysis._files.convert import all_tensors
from onnx_analysis._files.save import to_proto


def is_available() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


class RuntimeStage:
    """Runs a model on values for `inputs`. With `shares_cores`, its threads rest between calls."""

    kernels = ()

    def __init__(
        self, model: ir.Model, inputs: Sequence[str], options: Any, *, shares_cores: bool
    ) -> None:
        import onnxruntime

        own = onnxruntime.SessionOptions()
        for name in _COPIED_OPTIONS if options else ():
            setattr(own, name, getattr(options, name))
        if shares_cores:
            own.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(
            _with_weights(model, own), own, providers=["CPUExecutionProvider"]
        )
        self._inputs = inputs

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        return self._session.run(None, dict(zip(self._inputs, values, strict=True)))  # type: ignore[no-any-return]


_COPIED_OPTIONS = (
    *("intra_op_num_threads", "inter_op_num_threads", "graph_optimization_level"),
    *("execution_mode", "enable_cpu_mem_arena", "enable_mem_pattern", "log_severity_level"),
)


def _with_weights(model: ir.Model, options: Any) -> bytes:
    """The serialised model. `options` are told the folder of its external weights."""
    for tensor in all_tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            folder = str(Path(tensor.base_dir))
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", folder
            )
            break
    encoded: bytes = to_proto(model).SerializeToString()
    return encoded
