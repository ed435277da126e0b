"""The counterpart of ONNX Runtime's `InferenceSession`. Pickles name this module."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from graph_protocol import InputError
from onnx_analysis.runtime import _errors, _outputs
from onnx_analysis.runtime._api import options
from onnx_analysis.runtime._api.binding import IOBinding
from onnx_analysis.runtime._api.devices import (
    CPU_PROVIDER,
    OrtEpDevice,
    OrtMemoryInfo,
    Providers,
    warn_of_other_providers,
)
from onnx_analysis.runtime._api.interface import ModelMetadata, NodeArg
from onnx_analysis.runtime._api.options import RunOptions, SessionOptions
from onnx_analysis.runtime._api.values import OrtValue, held
from onnx_analysis.runtime._engines import DelegatingEngine, unknown_name
from onnx_analysis.runtime._fallback.runtime import RuntimeRefusal, error_for
from onnx_analysis.runtime._import.caches import HIDDEN, Buffers
from onnx_analysis.runtime._model.reading import Source
from onnx_analysis.runtime._model.wire import encode
from onnx_analysis.runtime._opening import open_model

if TYPE_CHECKING:
    from concurrent.futures import Executor

_PICKLE_FORMAT = 2  # format 1 calls the class itself
# The attributes that a pickle does not hold as they are.
_REBUILT = "_engine", "_opened", "_output_positions", "_sess_options", "_model_bytes"

_log = logging.getLogger("onnx_analysis.sessions")


class InferenceSession:
    """Runs a model as compiled kernels, with the interface of ONNX Runtime's class of this name.

    The model is a path, its serialised bytes, or a model of `onnx` or `onnx_ir`. The options are
    this module's or ONNX Runtime's. Nodes that have no kernel run in ONNX Runtime; without
    `fallback` or that package, they raise `InputError`. The first call in each class of shapes
    compiles. Threads may share a session, and it can be pickled.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        fallback: bool = True,
        **kwargs: Any,
    ) -> None:
        warn_of_other_providers(providers)
        # Libraries read these private attributes of ONNX Runtime's session.
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None  # type: ignore[arg-type]
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._providers = [CPU_PROVIDER]
        self._provider_options: dict[str, dict[str, str]] = {CPU_PROVIDER: {}}
        self._enable_fallback = bool(int(kwargs.get("enable_fallback", True)))
        self._has_fallback_nodes = fallback
        self._open(path_or_bytes, sess_options, kwargs.get("disabled_optimizers") or ())

    def _open(self, source: Source, given: Any, disabled_optimizers: Iterable[str] = ()) -> None:
        try:
            self._sess_options, own = options.copied(given), options.copied(given)
            if disabled := ",".join(disabled_optimizers):
                own.add_session_config_entry(options.DISABLED_OPTIMIZERS, disabled)
            self._opened = open_model(source, own, given, fallback=self._has_fallback_nodes)
        except Exception as error:
            raise _for_caller(error) from error.__cause__
        self._engine = self._opened.engine
        self._output_positions = {name: n for n, name in enumerate(self._engine.output_names)}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them, for the inputs in `input_feed`. None is no input.

        Raises `InputError`, a `ValueError`, for inputs that the model cannot take, and `IndexError`
        for an index out of range. Each is also an instance of ONNX Runtime's class for the fault.
        """
        try:
            return self._run(output_names, input_feed, {}, run_options)
        except Exception as error:
            raise _for_caller(error) from error.__cause__

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As `run`, with an `OrtValue` for each result."""
        try:
            feed = {name: held(value) for name, value in input_dict_ort_values.items()}
            hidden = dict.fromkeys(self._engine.output_names, HIDDEN)
            return list(map(OrtValue, self._run(output_names, feed, hidden, run_options)))
        except Exception as error:
            raise _for_caller(error) from error.__cause__

    def run_with_ortvaluevector(
        self,
        run_options: RunOptions | None,
        feed_names: Sequence[str],
        feeds: Sequence[OrtValue],
        fetch_names: Sequence[str],
        fetches: Any,
        fetch_devices: Sequence[Any],
    ) -> None:
        """As `run_with_ort_values`. The results are added to the `OrtValueVector` `fetches`."""
        feed = {name: feeds[position] for position, name in enumerate(feed_names)}
        for value in self.run_with_ort_values(fetch_names, feed, run_options):
            fetches.push_back(value if isinstance(fetches, list) else value._get_c_value())

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on another thread, which then calls `callback(results, user_data, error)`.

        The error is a message, and empty if there was none.
        """
        for each in self._engine.inputs:
            if each.name not in input_feed and not each.type.startswith("optional"):
                raise _for_caller(_errors.InvalidArgument(f"the input {each.name!r} is missing"))
        names, feed = list(output_names or ()), dict(input_feed)

        def run() -> None:
            try:
                results, message = self._run(names, feed, {}, run_options), ""
            except Exception as error:
                results, message = [], str(error) or type(error).__name__
            try:
                callback(results, user_data, message)
            except Exception:
                _log.exception("the callback of run_async failed")

        _async_pool(os.getpid()).submit(run)

    def io_binding(self) -> IOBinding:
        """A new binding for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Compute the bound outputs from the bound inputs. Its errors are `RuntimeError`s too."""
        if iobinding._session is not self:
            raise ValueError("an IOBinding must be used with the session that it was made for")
        buffers, names = iobinding._buffers, list(iobinding._outputs)
        try:
            if not names:
                raise _errors.InvalidArgument("no output is bound")
            feed = {name: held(value) for name, value in iobinding._inputs.items()}
            direct = _outputs.placed(self._engine.output_names, iobinding, feed)
            results = dict(zip(names, self._run(names, feed, direct, run_options), strict=True))
            _outputs.fill(buffers, results)
        except Exception as error:
            raise _for_caller(error, RuntimeError) from error.__cause__
        iobinding._outputs.update({x: OrtValue(results[x]) for x in names if x not in buffers})

    def _run(
        self,
        names: Sequence[str] | None,
        feed: Mapping[str, Any],
        buffers: Buffers,
        run_options: RunOptions | None,
    ) -> list[Any]:
        picked = self._positions_of(names) if names else None
        for value in feed.values():
            if value is None:
                feed = {name: x for name, x in feed.items() if x is not None}
                break
        if run_options is not None:
            options.require_running(run_options)
        results = self._engine.run(feed, buffers, run_options)
        if run_options is not None:
            options.require_running(run_options)
        return results if picked is None else [results[position] for position in picked]

    def _positions_of(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str):
            raise TypeError(f"the output names must be a list, not the string {names!r}")
        try:
            return [self._output_positions[name] for name in names]
        except KeyError as error:
            raise unknown_name("output", error.args[0], self._output_positions) from None

    def explain(self) -> str:
        """What runs where, and why."""
        return self._engine.explain()

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that have no default, each with a `name`, a `type` and a `shape`."""
        return list(self._engine.inputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        return list(self._engine.overridable_initializers)

    def get_outputs(self) -> list[NodeArg]:
        """The outputs. What the model does not declare of their types and shapes is inferred."""
        return list(self._engine.outputs)

    def get_modelmeta(self) -> ModelMetadata:
        """The producer, the names, the descriptions, the version and the `custom_metadata_map`."""
        return self._engine.metadata

    _inputs_meta, _outputs_meta = property(get_inputs), property(get_outputs)
    _overridable_initializers = property(get_overridable_initializers)
    _model_meta = property(get_modelmeta)

    def get_session_options(self) -> SessionOptions:
        """A copy of the options that the session was made with."""
        return self._sess_options

    def get_providers(self) -> list[str]:
        """Models run on the CPU."""
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The CPU has none."""
        return self._provider_options

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Warn of a provider that is preferred to the CPU, where the model stays."""
        warn_of_other_providers(providers)

    def enable_fallback(self) -> None:
        """ONNX Runtime's fallback from a failed provider to the CPU, which has no effect here."""
        self._enable_fallback = True

    def disable_fallback(self) -> None:
        """It has no effect. Nodes are kept from ONNX Runtime by `fallback=False`."""
        self._enable_fallback = False

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        """The CPU's memory, for each input."""
        return [OrtMemoryInfo() for _ in self._engine.inputs]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        """The CPU's memory, for each output."""
        return [OrtMemoryInfo() for _ in self._engine.output_names]

    def get_input_epdevices(self) -> list[OrtEpDevice]:
        """The CPU, for each input."""
        return [OrtEpDevice() for _ in self._engine.inputs]

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """As `OrtValue.ortvalue_from_shape_and_type`."""
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type)

    def end_profiling(self) -> str:
        """With the option `enable_profiling`, write ONNX Runtime's profile and give its path."""
        engine = self._engine
        return str(engine.session.end_profiling()) if isinstance(engine, DelegatingEngine) else ""

    def get_profiling_start_time_ns(self) -> int:
        """When that profile began, or 0."""
        if isinstance(self._engine, DelegatingEngine):
            return int(self._engine.session.get_profiling_start_time_ns())
        return 0

    def get_provider_graph_assignment_info(self) -> Sequence[Any]:
        """ONNX Runtime's record of its nodes, if the options ask for it. Else see `explain`."""
        if not isinstance(self._engine, DelegatingEngine):
            entry = "session.record_ep_graph_assignment_info"
            raise _for_caller(_errors.Fail(f'the option {entry} must be "1" for this'))
        subgraphs: Sequence[Any] = self._engine.session.get_provider_graph_assignment_info()
        return subgraphs

    def get_tuning_results(self) -> list[Any]:
        """The CPU has none."""
        return []

    def set_tuning_results(self, results: Sequence[Any], *, error_on_invalid: bool = False) -> None:
        """They are for other providers, and have no effect."""
        if results and error_on_invalid:
            raise RuntimeError("the CPU takes no tuning results")

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """They are for other providers, and have no effect."""

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """The CPU captures none."""

    def __reduce__(self) -> tuple[Any, ...]:
        subclass = None if type(self) is InferenceSession else type(self)
        return load_session, (_PICKLE_FORMAT, subclass), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the options, and the model or, if it has other files, its path."""
        engine, source, own = self._opened
        if isinstance(engine, DelegatingEngine):
            if own is None:
                raise TypeError(f"this session cannot be pickled, since {engine.reason}")
        elif source is None:
            source = encode(engine.index.model)
        assert source and own
        attributes = {name: value for name, value in vars(self).items() if name not in _REBUILT}
        model = source if isinstance(source, bytes) else str(source)
        return {**attributes, "_pickled_model": model, "_pickled_options": options.as_data(own)}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        attributes = dict(state)
        source, data = attributes.pop("_pickled_model"), attributes.pop("_pickled_options")
        vars(self).update(attributes)
        self._model_bytes = None if self._model_path else source
        self._open(source, options.from_data(data))


def load_session(version: int, subclass: type[InferenceSession] | None) -> InferenceSession:
    """What a pickle calls, before `__setstate__`. It may not be renamed or moved."""
    if version > _PICKLE_FORMAT:
        raise InputError(f"this session was pickled in format {version}; upgrade onnx-analysis")
    return object.__new__(subclass or InferenceSession)


def _for_caller(error: Exception, *also: type[Exception]) -> Exception:
    """The error as one that handlers for ONNX Runtime's errors catch too."""
    made = error_for(error) if isinstance(error, RuntimeRefusal) else error
    return _errors.translated(made, *also).with_traceback(error.__traceback__)


@functools.cache
def _async_pool(process: int) -> Executor:
    """A forked process has none of its parent's threads, so each has a pool of its own."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(thread_name_prefix="run_async")
