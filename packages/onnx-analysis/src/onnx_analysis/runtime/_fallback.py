"""A stage that runs in ONNX Runtime. No other module imports it, and this one only when needed."""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnx_analysis._files.convert import all_tensors, tensor_protos
from onnx_analysis._files.save import to_proto

_STOPS_SPINNING = "session.force_spinning_stop"
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_PROFILED_RUNS = 5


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
        self._model, self._inputs = model, inputs
        self._options, self._shares_cores = options, shares_cores

    @functools.cached_property
    def session(self) -> Any:
        """Made when first needed, since that reads and rewrites the whole model."""
        import onnxruntime

        if (options := self._options) is None:
            options = onnxruntime.SessionOptions()
            options.add_session_config_entry(_STOPS_SPINNING, str(int(self._shares_cores)))
        proto, providers = to_proto(self._model), ["CPUExecutionProvider"]
        if folder := _resolve_links(self._model, proto):
            options.add_session_config_entry(_WEIGHTS_FOLDER, folder)
        return onnxruntime.InferenceSession(proto.SerializeToString(), options, providers)

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        results: list[Any] = self.session.run(None, dict(zip(self._inputs, values, strict=True)))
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


def _quiet_options(*, optimize: bool) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def reference(model: ir.Model, inputs: Sequence[str], *, optimize: bool = True) -> RuntimeStage:
    """The whole model in ONNX Runtime, with its default settings and without its log."""
    return RuntimeStage(model, inputs, _quiet_options(optimize=optimize), shares_cores=False)


def silence() -> None:
    """Turn off ONNX Runtime's log, for a command. It repeats the errors that are raised."""
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)


def profile(
    model: ir.Model, inputs: Sequence[str], values: Sequence[Any]
) -> dict[tuple[str, str], tuple[int, float]]:
    """By name and operator, how often each node runs in a call, and its best time for all those.

    The graph is not optimised, since that would replace the nodes.
    """
    options = _quiet_options(optimize=False)
    options.enable_profiling = True
    with tempfile.TemporaryDirectory() as folder:
        options.profile_file_prefix = str(Path(folder, "profile"))
        stage = RuntimeStage(model, inputs, options, shares_cores=False)
        for _ in range(_PROFILED_RUNS):
            stage(values)
        events = json.loads(Path(stage.session.end_profiling()).read_text(encoding="utf-8"))
    best: dict[tuple[str, str], tuple[int, float]] = {}
    laps: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    for event in events:
        if event["name"].endswith("_kernel_time"):
            laps[event["name"], event["args"]["op_name"]].append(event["dur"] * 1e-6)
        elif event["name"] == "model_run":
            for node, times in laps.items():
                timing = len(times), sum(times)
                best[node] = min(best.get(node, timing), timing)
            laps.clear()
    return best
