"""A partition that runs in ONNX Runtime, which is imported only when one is needed."""

from __future__ import annotations

import functools
import importlib.util
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from graph_protocol import InputError
from onnx_analysis._files.convert import all_tensors, tensor_protos
from onnx_analysis._files.save import to_proto
from onnx_analysis.runtime._api.options import Settings
from onnx_analysis.runtime._import.weights import Weights, is_external

_STOPS_SPINNING = "session.force_spinning_stop"
_PROFILED_RUNS = 5


class RuntimeRefusal(InputError):
    """ONNX Runtime cannot load a model."""


def is_available() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


class RuntimePartition:
    """Runs a session of ONNX Runtime on values for `inputs`. `load` makes it when it is needed."""

    kernels = ()

    def __init__(self, load: Callable[[], Any], inputs: Sequence[str]) -> None:
        self.session, self._inputs = functools.cache(load), inputs

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        results: list[Any] = self.session().run(None, dict(zip(self._inputs, values, strict=True)))
        return results


def session_options(settings: Settings, *, shares_cores: bool, is_parallel: bool = True) -> Any:
    """New options. With `shares_cores` the threads rest between calls."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    for name, value in settings.attributes.items():
        setattr(options, name, type(getattr(options, name))(value))
    for key, text in {**settings.entries, _STOPS_SPINNING: str(int(shares_cores))}.items():
        options.add_session_config_entry(key, text)
    if not is_parallel:
        options.intra_op_num_threads = options.inter_op_num_threads = 1
    return options


def open_session(source: Path | bytes, options: Any) -> Any:
    import onnxruntime

    try:
        return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        cause = str(error).strip().partition("\n")[0]
        raise RuntimeRefusal(f"ONNX Runtime cannot load the model: {cause}") from error


def load_session(model: ir.Model, weights: Weights, options: Any) -> Any:
    """External weights come from `weights`, not from their files, and are added to `options`."""
    import onnxruntime

    # Options can supply only the main graph's initializers, and only in NumPy's own types.
    supplied = {
        name: tensor
        for name, value in model.graph.initializers.items()
        if (tensor := value.const_value) is not None and is_external(tensor)
        if tensor.dtype.numpy().isbuiltin == 1
    }
    values = [
        onnxruntime.OrtValue.ortvalue_from_numpy(weights.elements(x)) for x in supplied.values()
    ]
    if supplied:
        options.add_external_initializers(list(supplied), values)
    proto = self_contained(model, weights, but=supplied.values())
    return open_session(proto.SerializeToString(), options)


def self_contained(
    model: ir.Model, weights: Weights, but: Iterable[ir.TensorProtocol] = ()
) -> onnx.ModelProto:
    """The model with its external weights inside it."""
    proto, excepted = to_proto(model), set(map(id, but))
    for tensor, written in zip(all_tensors(model), tensor_protos(proto), strict=True):
        if isinstance(tensor, ir.ExternalTensor) and id(tensor) not in excepted:
            written.raw_data = weights.external_bytes(tensor).tobytes()
            written.data_location = onnx.TensorProto.DEFAULT
            del written.external_data[:]
    return proto


def _quiet_options(*, optimize: bool) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def reference(model: ir.Model, inputs: Sequence[str], *, optimize: bool = True) -> RuntimePartition:
    """The whole model in ONNX Runtime, with its default settings and without its log."""
    options = _quiet_options(optimize=optimize)
    return RuntimePartition(lambda: load_session(model, Weights(model), options), inputs)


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
        partition = RuntimePartition(lambda: load_session(model, Weights(model), options), inputs)
        for _ in range(_PROFILED_RUNS):
            partition(values)
        events = json.loads(Path(partition.session().end_profiling()).read_text(encoding="utf-8"))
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
