"""A stage that runs in ONNX Runtime. No other module imports it, and this one only when needed."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnx_analysis._files.convert import all_tensors, tensor_protos
from onnx_analysis._files.save import to_proto

_STOPS_SPINNING = "session.force_spinning_stop"
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


def is_available() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


class RuntimeStage:
    """Runs a model on values for `inputs`. With `shares_cores`, its threads rest between calls.

    The caller's own `options` gain only the folder of any external weights.
    """

    kernels = ()

    def __init__(
        self, model: ir.Model, inputs: Sequence[str], options: Any, *, shares_cores: bool
    ) -> None:
        import onnxruntime

        if options is None:
            options = onnxruntime.SessionOptions()
            options.add_session_config_entry(_STOPS_SPINNING, str(int(shares_cores)))
        proto, providers = to_proto(model), ["CPUExecutionProvider"]
        if folder := _resolve_links(model, proto):
            options.add_session_config_entry(_WEIGHTS_FOLDER, folder)
        self._session = onnxruntime.InferenceSession(proto.SerializeToString(), options, providers)
        self._inputs = inputs

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        results: list[Any] = self._session.run(None, dict(zip(self._inputs, values, strict=True)))
        return results


def _resolve_links(model: ir.Model, proto: onnx.ModelProto) -> str | None:
    """Locate the external weights from a folder that really holds them, as the runtime demands."""
    files = [Path(x.path).resolve() for x in all_tensors(model) if isinstance(x, ir.ExternalTensor)]
    if not files:
        return None
    folder = os.path.commonpath({file.parent for file in files})
    fields = (field for x in tensor_protos(proto) for field in x.external_data)
    for field, file in zip((x for x in fields if x.key == "location"), files, strict=True):
        field.value = str(file.relative_to(folder))
    return folder


def reference(model: ir.Model, inputs: Sequence[str]) -> RuntimeStage:
    """The whole model in ONNX Runtime, with its default settings and without its log."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return RuntimeStage(model, inputs, options, shares_cores=False)
