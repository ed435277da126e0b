"""A partition that runs in ONNX Runtime."""

from __future__ import annotations

import functools
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gpu_vectorize._internal import release_pages
from graph_protocol import InputError
from onnx_analysis.runtime import _errors, _onnxruntime
from onnx_analysis.runtime._api.devices import CPU_PROVIDER
from onnx_analysis.runtime._api.options import native_run_options
from onnx_analysis.runtime._model import types, weights
from onnx_analysis.runtime._model.reading import Source, load_model
from onnx_analysis.runtime._model.records import Entry, Model, Tensor
from onnx_analysis.runtime._model.wire import encode

_PROFILED_RUNS = 5


class RuntimeRefusal(InputError):
    """ONNX Runtime cannot load a model. Its own error is the cause."""


class RuntimePartition:
    """Runs a session of ONNX Runtime on values for `inputs`. `load` makes it when it is needed."""

    kernels = ()

    def __init__(self, load: Callable[[], Any], inputs: Sequence[str]) -> None:
        self.session, self._inputs = functools.cache(load), inputs

    def __call__(self, values: Sequence[Any], run_options: Any = None) -> list[Any]:
        feed = dict(zip(self._inputs, values, strict=True))
        results: list[Any] = self._run(feed, native_run_options(run_options))
        return results

    @functools.cached_property
    def _run(self) -> Callable[..., Any]:
        """The native session's. Its Python class would check the feed a second time."""
        session = self.session()
        return functools.partial(session._sess.run, [each.name for each in session.get_outputs()])


def open_session(source: Path | bytes, options: Any) -> Any:
    session = _onnxruntime.load().classes.InferenceSession
    try:
        return session(source, options, [CPU_PROVIDER], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        cause = str(error).strip().partition("\n")[0]
        raise RuntimeRefusal(f"ONNX Runtime cannot load the model: {cause}") from error


def error_for(refusal: RuntimeRefusal) -> Exception:
    """The refusal as an error of the class that ONNX Runtime raised."""
    kind = _errors.CLASSES.get(type(refusal.__cause__).__name__, _errors.Fail)
    return _errors.translated(kind(str(refusal)), InputError)


def load_session(model: Model, options: Any) -> Any:
    """The large weights are added to `options`, which saves a copy and lifts the 2 GiB limit."""
    # Options can supply only the main graph's initializers, and only in NumPy's own types.
    supplied = {
        tensor: weights.elements(tensor)
        for tensor in model.graph.initializer
        if tensor.size > weights.MOST_SMALL and types.is_numpys_own(tensor.data_type)
    }
    values = list(map(_onnxruntime.load().classes.OrtValue.ortvalue_from_numpy, supplied.values()))
    if supplied:
        options.add_external_initializers([tensor.name for tensor in supplied], values)
    stubs = {tensor: external_stub(tensor, "supplied") for tensor in supplied}
    session = open_session(encode(model, stubs), options)
    for array in supplied.values():
        release_pages(array)
    return session


def external_stub(tensor: Tensor, location: str) -> Tensor:
    place = [Entry(key="location", value=location)]
    return weights.without_data(tensor).replace(external_data=place, data_location=Tensor.EXTERNAL)


def quiet_options(*, optimize: bool) -> Any:
    native = _onnxruntime.load().native
    options = native.SessionOptions()
    options.log_severity_level = 4
    if not optimize:
        options.graph_optimization_level = native.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def reference(source: Source, inputs: Sequence[str], *, optimize: bool = True) -> RuntimePartition:
    """The whole model in ONNX Runtime, with its default settings and without its log."""
    options = quiet_options(optimize=optimize)
    return RuntimePartition(lambda: load_session(load_model(source), options), inputs)


def profile(
    model: Model, inputs: Sequence[str], values: Sequence[Any]
) -> dict[tuple[str, str], tuple[int, float]]:
    """By name and operator, how often each node runs in a call, and its best time for all those.

    The graph is not optimised, since that would replace the nodes.
    """
    options = quiet_options(optimize=False)
    options.enable_profiling = True
    with tempfile.TemporaryDirectory() as folder:
        options.profile_file_prefix = str(Path(folder, "profile"))
        partition = RuntimePartition(lambda: load_session(model, options), inputs)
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
