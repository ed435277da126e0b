"""The counterpart of ONNX Runtime's `InferenceSession`."""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graph_protocol import InputError
from graph_protocol._support import did_you_mean
from onnx_analysis._collector import collector_paused
from onnx_analysis._files.convert import all_tensors
from onnx_analysis._files.load import load
from onnx_analysis._files.save import to_proto
from onnx_analysis._program import ModelIndex
from onnx_analysis._propagation.pins import Pins
from onnx_analysis.runtime import (
    _explain,
    _fallback,
    _instructions,
    _interface,
    _placement,
    _screening,
    _weights,
)
from onnx_analysis.runtime._binding import Resources
from onnx_analysis.runtime._executor import Executor
from onnx_analysis.runtime._interface import ModelMetadata, NodeArg, Parameter
from onnx_analysis.runtime._tracer import Context
from onnx_analysis.runtime._values import Unsupported

_CPU = "CPUExecutionProvider"
# After this many nodes have turned out to have no kernel, ONNX Runtime gets the whole model.
_MOST_SURPRISES = 4


class InferenceSession:
    """Runs a model as compiled kernels, with the interface of ONNX Runtime's class of this name.

    The model is a path, its serialised bytes, or a model of `onnx` or `onnx_ir`. Nodes that have no
    kernel run in ONNX Runtime; without `fallback` or that package, they raise `InputError`. The
    first call with new input shapes compiles. Threads may share a session, and it can be pickled.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | onnx.ModelProto | ir.Model,
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        fallback: bool = True,
    ) -> None:
        _warn_of_other_providers(providers or ())
        source = path_or_bytes
        self._path = Path(source).absolute() if isinstance(source, str | os.PathLike) else None
        self._model = source if isinstance(source, ir.Model) else load(source)
        self._options, self._fallback = sess_options, fallback
        self._has_fallback = fallback and _fallback.is_available()
        self._program = program = ModelIndex(self._model)
        if self._model is not source:
            _weights.detach_weights(self._model)
        _screening.require_valid(program)
        if self._model is not source:
            _weights.map_weights(self._model)
        with collector_paused():
            self._bodies: dict[ir.Node | None, _instructions.Body] = {
                None: _instructions.weights(self._model.graph),
                **{node: _instructions.of_node(program, node) for node in program.main.nodes()},
            }
        self._refused = _screening.refusals(program, self._bodies)
        self._require_fallback()
        self._resources = Resources(getattr(sess_options, "intra_op_num_threads", 0))
        self._parameters = {value: Parameter(value) for value in self._model.graph.inputs}
        self._positions = {str(value.name): n for n, value in enumerate(program.main.outputs())}
        self._calls: dict[tuple[str, ...], tuple[list[Parameter], Executor]] = {}
        self._executors: dict[frozenset[str], Executor] = {}
        self._surprises = 0
        self._lock = threading.Lock()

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
        return [_interface.described(x) for x in self._parameters if x.const_value is None]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        return [_interface.described(x) for x in self._parameters if x.const_value is not None]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, each with a `name`, a `type` and a `shape`."""
        return list(map(_interface.described, self._model.graph.outputs))

    def get_modelmeta(self) -> ModelMetadata:
        """The producer, the names, the descriptions, the version and the `custom_metadata_map`."""
        return _interface.metadata(self._model)

    def get_providers(self) -> list[str]:
        """Models run on the CPU."""
        return [_CPU]

    def explain(self) -> str:
        """What runs where, and why. The first call decides where the model is cut."""
        if executors := list(self._executors.values()):
            return _explain.explain(executors[-1].stages, executors[-1].handed)
        outlook = "These go to ONNX Runtime:" if self._refused else "Every operator has a kernel."
        return "\n".join([f"Nothing has run yet. {outlook}", *_explain.by_reason(self._refused)])

    def __reduce__(self) -> tuple[Callable[..., InferenceSession], tuple[Any, ...]]:
        """A pickle holds the model, or its path if it has weights in other files."""
        is_external = any(isinstance(x, ir.ExternalTensor) for x in all_tensors(self._model))
        source = (
            self._path if is_external and self._path else to_proto(self._model).SerializeToString()
        )
        return functools.partial(InferenceSession, fallback=self._fallback), (source,)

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
        given = {each.name: each.checked(feed[each.name]) for each in fed.values()}
        with self._lock:
            if (key := frozenset(feed)) not in self._executors:
                context = Context(self._program, self._resources, self._has_fallback)
                handed = self._placed(given)
                self._executors[key] = Executor(
                    context, self._bodies, [*fed], handed, self._options
                )
            self._calls[tuple(feed)] = found = [*fed.values()], self._executors[key]
        return found

    def _placed(self, given: Mapping[str, Any]) -> Mapping[ir.Node, str]:
        if not self._refused:
            return {}
        if self._surprises > _MOST_SURPRISES or not all(
            isinstance(x, np.ndarray) for x in given.values()
        ):
            nodes = (node for node in self._model.graph if node.op_type != "Constant")
            return dict.fromkeys(nodes, "the whole model was handed over") | self._refused
        pins = Pins(self._program, {name: x.shape for name, x in given.items()}, assume=True)
        return _placement.hand_over(self._program, self._refused, pins)

    def _hand_over(self, error: Unsupported, executor: Executor) -> None:
        """Place the nodes again, now that a trace has met one that has no kernel."""
        with self._lock:
            if executor in self._executors.values():
                self._refused |= _screening.blamed(self._program, error)
                self._require_fallback()
                self._surprises += 1
                self._calls, self._executors = {}, {}

    def _require_fallback(self) -> None:
        if self._refused and not self._has_fallback:
            remedy = "install onnxruntime" if self._fallback else "pass fallback=True"
            heading = f"these operators cannot be compiled; {remedy} to run them in ONNX Runtime:"
            raise InputError("\n".join([heading, *_explain.by_reason(self._refused)]))


def _warn_of_other_providers(providers: Sequence[str | tuple[str, Any]]) -> None:
    names = [each if isinstance(each, str) else each[0] for each in providers]
    if others := [name for name in names[: [*names, _CPU].index(_CPU)] if "Azure" not in name]:
        warnings.warn(f"the model runs on the CPU, and not through {others[0]}", stacklevel=3)
