"""The counterpart of ONNX Runtime's `InferenceSession`."""

from __future__ import annotations

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from gpu_vectorize._internal import Compiler, Cpu, disk_cache, planning_lock
from graph_protocol import InputError
from graph_protocol._support import did_you_mean
from onnx_analysis._collector import collector_paused
from onnx_analysis._files.convert import all_tensors
from onnx_analysis._files.load import load
from onnx_analysis._files.save import to_proto
from onnx_analysis._program import ModelIndex
from onnx_analysis.runtime._api import interface
from onnx_analysis.runtime._api.interface import ModelMetadata, NodeArg, Parameter
from onnx_analysis.runtime._api.options import (
    NeedsRuntime,
    Settings,
    SuppliedByOptions,
    added_initializers,
    read_settings,
)
from onnx_analysis.runtime._fallback import placement, runtime
from onnx_analysis.runtime._fallback.executor import Executor
from onnx_analysis.runtime._fallback.placement import Placement
from onnx_analysis.runtime._import import instructions, screening, weights
from onnx_analysis.runtime._import.tracer import Context
from onnx_analysis.runtime._import.values import Unsupported
from onnx_analysis.runtime._tools import explain

Source: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto | ir.Model

_CPU = "CPUExecutionProvider"
# After this many nodes have turned out to have no kernel, ONNX Runtime gets the whole model.
_MOST_RETRIES = 4
_PICKLE_FORMAT = 2  # format 1 calls the class itself


class InferenceSession:
    """Runs a model as compiled kernels, with the interface of ONNX Runtime's class of this name.

    The model is a path, its serialised bytes, or a model of `onnx` or `onnx_ir`. Nodes that have no
    kernel run in ONNX Runtime; without `fallback` or that package, they raise `InputError`. The
    first call in each class of shapes compiles. Threads may share a session, and it can be pickled.
    """

    _will_run = True  # a report's session only plans

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        fallback: bool = True,
    ) -> None:
        _warn_of_other_providers(providers or ())
        settings = read_settings(sess_options)
        self._load(path_or_bytes, settings, fallback, sess_options)

    def _load(self, source: Source, settings: Settings, fallback: bool, options: Any) -> None:
        """`options` are the caller's own, for what `settings` cannot copy from them."""
        self._path = Path(source).absolute() if isinstance(source, str | os.PathLike) else None
        self._model = source if isinstance(source, ir.Model) else load(source)
        self._fallback, self._has_fallback = fallback, fallback and runtime.is_available()
        self._whole: tuple[NeedsRuntime, Any] | None = None  # with its session of ONNX Runtime
        try:
            names = {str(value.name): None for value in weights.initializers(self._model)}
            if added := added_initializers(options, names):
                settings = dataclasses.replace(settings, initializers=added)
        except NeedsRuntime as reason:
            self._leave_to_runtime(reason, options)
        self._settings = settings
        if settings.initializers:
            self._model = self._model.clone() if self._model is source else self._model
            weights.replace_initializers(self._model, settings.initializers)
        self._program = program = ModelIndex(self._model)
        if self._model is not source:
            weights.detach_weights(self._model)
        screening.require_valid(program)
        self._context = Context(
            program, weights.Weights(self._model), _compiler(settings.threads), self._has_fallback
        )
        with collector_paused():
            self._bodies: dict[ir.Node | None, instructions.Body] = {
                None: instructions.weights(self._model.graph),
                **{node: instructions.of_node(program, node) for node in program.main.nodes()},
            }
        self._refused = screening.refusals(program, self._bodies)
        self._require_fallback()
        self._parameters = {value: Parameter(value) for value in self._model.graph.inputs}
        self._positions = {str(value.name): n for n, value in enumerate(program.main.outputs())}
        self._calls: dict[tuple[str, ...], tuple[list[Parameter], Executor]] = {}
        self._executors: dict[frozenset[ir.Value], Executor] = {}
        self._retries = 0
        required = [value for value in self._parameters if value.const_value is None]
        try:
            self._executor(required)
        except runtime.RuntimeRefusal:
            if not hasattr(options, "register_custom_ops_library"):
                raise
            self._leave_to_runtime(SuppliedByOptions("the options supply operators"), options)
            self._executor(required)

    def _leave_to_runtime(self, reason: NeedsRuntime, options: Any) -> None:
        if not self._fallback:
            raise InputError(f"{reason}, which needs ONNX Runtime; pass fallback=True")
        source = self._path or to_proto(self._model).SerializeToString()
        self._whole = reason, runtime.open_session(source, options)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The named outputs, or all of them, for the inputs in `input_feed`.

        Raises `InputError`, a `ValueError`, for inputs that the model cannot take, and `IndexError`
        for an index out of range.
        """
        picked = [self._position(name) for name in output_names or ()]
        while True:
            parameters, executor = self._calls.get(tuple(input_feed)) or self._prepare(input_feed)
            given = [each.checked(input_feed[each.name]) for each in parameters]
            try:
                results = executor.run(given)
            except Unsupported as error:
                self._hand_over(error, executor)
            except InputError as error:
                shapes = (
                    f"{x.name!r} {list(np.shape(y))}"
                    for x, y in zip(parameters, given, strict=True)
                )
                raise InputError(f"{error}. The inputs are {', '.join(shapes)}") from error
            else:
                return [results[position] for position in picked] if picked else results

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that have no default, each with a `name`, a `type` and a `shape`."""
        return [interface.described(x) for x in self._parameters if x.const_value is None]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        return [interface.described(x) for x in self._parameters if x.const_value is not None]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, each with a `name`, a `type` and a `shape`."""
        return list(map(interface.described, self._model.graph.outputs))

    def get_modelmeta(self) -> ModelMetadata:
        """The producer, the names, the descriptions, the version and the `custom_metadata_map`."""
        return interface.metadata(self._model)

    def get_providers(self) -> list[str]:
        """Models run on the CPU."""
        return [_CPU]

    def explain(self) -> str:
        """What runs where, and why."""
        executor = list(self._executors.values())[-1]
        return explain.explain(executor.partitions, executor.fallback_nodes)

    def __reduce__(self) -> tuple[Callable[..., InferenceSession], tuple[Any, ...]]:
        """A pickle holds the options, and the model or, if it has other files, its path."""
        if self._whole and isinstance(self._whole[0], SuppliedByOptions):
            raise TypeError(f"this session cannot be pickled, since {self._whole[0]}")
        is_external = any(map(weights.is_external, all_tensors(self._model)))
        source: str | bytes
        if is_external and self._path:
            source, settings = str(self._path), self._settings
        else:
            source = runtime.self_contained(self._model, self._context.weights).SerializeToString()
            settings = dataclasses.replace(self._settings, initializers={})
        return load_session, (_PICKLE_FORMAT, source, vars(settings), self._fallback)

    def _position(self, name: str) -> int:
        if name not in self._positions:
            hint = (
                did_you_mean(str(name), self._positions)
                or f"; it has {', '.join(map(repr, self._positions))}"
            )
            raise InputError(f"the model has no output {name!r}{hint}")
        return self._positions[name]

    def _prepare(self, feed: Mapping[str, Any]) -> tuple[list[Parameter], Executor]:
        names = [each.name for each in self._parameters.values()]
        for name in feed:
            if name not in names:
                hint = did_you_mean(str(name), names) or f"; it has {', '.join(map(repr, names))}"
                raise InputError(f"the model has no input {name!r}{hint}")
        fed = {value: each for value, each in self._parameters.items() if each.name in feed}
        for value, each in self._parameters.items():
            if value not in fed and value.const_value is None and not each.is_optional:
                raise InputError(f"the input {each.name!r} is missing")
        with planning_lock():
            self._calls[tuple(feed)] = found = [*fed.values()], self._executor([*fed])
        return found

    def _executor(self, inputs: Sequence[ir.Value]) -> Executor:
        if (key := frozenset(inputs)) not in self._executors:
            whole = self._whole and self._whole[1]
            executor = Executor(
                self._context, self._bodies, inputs, self._placed(), self._settings, whole
            )
            if self._will_run:
                executor.load_fallback()
            self._executors[key] = executor
        return self._executors[key]

    def _placed(self) -> Placement:
        if self._whole:
            return placement.whole(self._program, str(self._whole[0]), {})
        if not self._refused:
            return Placement({})
        if self._retries > _MOST_RETRIES or not all(
            each.is_tensor for each in self._parameters.values()
        ):
            return placement.whole(self._program, "the whole model was handed over", self._refused)
        return placement.place(self._program, self._refused)

    def _hand_over(self, error: Unsupported, executor: Executor) -> None:
        """Place the nodes again, now that a trace has met one that has no kernel."""
        with planning_lock():
            if executor in self._executors.values():
                before = self._refused, self._retries, self._executors
                self._refused = self._refused | screening.blamed(self._program, error)
                self._retries, self._executors = self._retries + 1, {}
                try:
                    self._require_fallback()
                    self._executor(executor.inputs)
                except InputError:  # this call fails, and those that worked still do
                    self._refused, self._retries, self._executors = before
                    raise
                self._calls = {}

    def _require_fallback(self) -> None:
        if self._refused and not self._has_fallback:
            remedy = "install onnxruntime" if self._fallback else "pass fallback=True"
            heading = f"these operators cannot be compiled; {remedy} to run them in ONNX Runtime:"
            raise InputError("\n".join([heading, *explain.by_reason(self._refused)]))


@functools.cache
def _compiler(most_threads: int) -> Compiler:
    return Compiler(Cpu(most_threads=most_threads) if most_threads else Cpu(), disk_cache)


def load_session(
    version: int, source: str | bytes, settings: Mapping[str, Any], fallback: bool
) -> InferenceSession:
    """What a pickle calls. Neither this function nor this module may be renamed."""
    if version > _PICKLE_FORMAT:
        raise InputError(f"this session was pickled in format {version}; upgrade onnx-analysis")
    session = object.__new__(InferenceSession)
    session._load(source, Settings(**settings), fallback, None)
    return session


def _warn_of_other_providers(providers: Sequence[str | tuple[str, Any]]) -> None:
    names = [each if isinstance(each, str) else each[0] for each in providers]
    if others := [name for name in names[: [*names, _CPU].index(_CPU)] if "Azure" not in name]:
        warnings.warn(f"the model runs on the CPU, and not through {others[0]}", stacklevel=3)
