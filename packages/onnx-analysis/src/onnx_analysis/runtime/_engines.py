"""What runs a session's model: compiled partitions beside ONNX Runtime's, or ONNX Runtime alone."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gpu_vectorize._internal import Compiler, Cpu, disk_cache, planning_lock
from graph_protocol import InputError
from graph_protocol._support import did_you_mean
from onnx_analysis.runtime import _errors, _onnxruntime
from onnx_analysis.runtime._api import interface, options
from onnx_analysis.runtime._api.interface import ModelMetadata, NodeArg, Parameter
from onnx_analysis.runtime._api.options import SessionOptions
from onnx_analysis.runtime._api.values import unwrapped
from onnx_analysis.runtime._fallback import placement
from onnx_analysis.runtime._fallback.executor import Executor
from onnx_analysis.runtime._fallback.placement import Placement
from onnx_analysis.runtime._fallback.probes import AdapterProbe
from onnx_analysis.runtime._import import instructions, screening
from onnx_analysis.runtime._import.caches import Buffers
from onnx_analysis.runtime._import.tracer import Context
from onnx_analysis.runtime._import.values import Unsupported
from onnx_analysis.runtime._model import types
from onnx_analysis.runtime._model.index import Index
from onnx_analysis.runtime._model.records import Model, Node
from onnx_analysis.runtime._tools import explain

# After this many nodes have turned out to have no kernel, ONNX Runtime gets the whole model.
_MOST_RETRIES = 4
# Before this version of the format every weight was listed as an input, and was not meant as one.
_FIRST_WITH_DEFAULTS = 4


class CompilingEngine:
    """Places a model's nodes, and places them again when a trace meets one that has no kernel.

    With `fallback`, such nodes run in ONNX Runtime if that is installed.
    """

    will_run = True  # a report's engine only plans

    def __init__(self, model: Model, session_options: SessionOptions, *, fallback: bool) -> None:
        self.index = index = Index(model)
        self._options, self._fallback = session_options, fallback
        self.has_fallback = fallback and _onnxruntime.is_installed()
        compiler = _compiler(options.thread_limit(session_options))
        self._context = Context(index, compiler, self.has_fallback, dict(index.input_types))
        self._bodies: dict[Node | None, instructions.Body] = {
            None: instructions.weights(index),
            **{node: instructions.of_node(index, node) for node in index.main.nodes()},
        }
        self.refused = screening.refusals(index, self._bodies)
        self._require_fallback()
        self._parameters = {
            name: Parameter(name, type_, has_default=name in index.main.weights)
            for name, type_ in index.input_types.items()
        }
        self.output_names = index.main.outputs()
        self._calls: dict[tuple[str, ...], tuple[list[Parameter], Executor]] = {}
        self.executors: dict[frozenset[str], Executor] = {}
        self._retries = 0
        self._executor([name for name, x in self._parameters.items() if not x.has_default])

    @functools.cached_property
    def inputs(self) -> list[NodeArg]:
        parameters = self._parameters.values()
        return [interface.described(x.name, x.type) for x in parameters if not x.has_default]

    @functools.cached_property
    def overridable_initializers(self) -> list[NodeArg]:
        if self.index.model.ir_version < _FIRST_WITH_DEFAULTS:
            return []
        parameters = self._parameters.values()
        return [interface.described(x.name, x.type) for x in parameters if x.has_default]

    @functools.cached_property
    def outputs(self) -> list[NodeArg]:
        return interface.outputs(self.index)

    @functools.cached_property
    def metadata(self) -> ModelMetadata:
        return interface.metadata(self.index.model)

    def explain(self) -> str:
        executor = list(self.executors.values())[-1]
        return explain.explain(executor.partitions, executor.fallback_nodes)

    def run(self, feed: Mapping[str, Any], buffers: Buffers, run_options: Any) -> list[Any]:
        """Every output. One that has a buffer may have been written there."""
        if run_options is not None and (adapted := self._adapted(run_options)):
            feed, run_options = {**feed, **adapted}, None  # or ONNX Runtime would add them again
        while True:
            parameters, executor = self._calls.get(tuple(feed)) or self.prepare(feed)
            given = [each.checked(feed[each.name]) for each in parameters]
            try:
                return executor.run(given, buffers, run_options)
            except Unsupported as error:
                self.place_again(error, executor)
            except InputError as error:
                pairs = zip(parameters, given, strict=True)
                shapes = ", ".join(f"{x.name!r} {list(np.shape(y))}" for x, y in pairs)
                raise InputError(f"{error}. The inputs are {shapes}") from error

    def prepare(self, names: Iterable[str]) -> tuple[list[Parameter], Executor]:
        """The parameters of a call that feeds these inputs, in the executor's order."""
        names = tuple(names)
        for name in names:
            if name not in self._parameters:
                raise unknown_name("input", name, self._parameters)
        for name, each in self._parameters.items():
            if each.is_required and name not in names:
                raise _errors.InvalidArgument(f"the input {name!r} is missing")
        fed = {name: each for name, each in self._parameters.items() if name in names}
        with planning_lock():
            self._calls[names] = found = [*fed.values()], self._executor([*fed])
        return found

    def place_again(self, error: Unsupported, executor: Executor) -> None:
        with planning_lock():
            if executor in self.executors.values():
                before = self.refused, self._retries, self.executors
                self.refused = self.refused | screening.refusals_after(self.index, error)
                self._retries, self.executors = self._retries + 1, {}
                try:
                    self._require_fallback()
                    self._executor(executor.inputs)
                except InputError:  # this call fails, and those that worked still do
                    self.refused, self._retries, self.executors = before
                    raise
                self._calls = {}

    def _executor(self, inputs: Sequence[str]) -> Executor:
        if (key := frozenset(inputs)) not in self.executors:
            executor = Executor(self._context, self._bodies, inputs, self._placed(), self._options)
            if self.will_run:
                executor.load_fallback()
            self.executors[key] = executor
        return self.executors[key]

    def _placed(self) -> Placement:
        if not self.refused:
            return Placement({})
        if self._retries > _MOST_RETRIES:
            return placement.whole(self.index.main, "too many others have no kernel", self.refused)
        if not all(each.is_tensor for each in self._parameters.values()):
            reason = "an input of the model is not a tensor of numbers"
            return placement.whole(self.index.main, reason, self.refused)
        return placement.place(self.index, self.refused)

    def _require_fallback(self) -> None:
        if self.refused and not self.has_fallback:
            remedy = "install onnxruntime" if self._fallback else "pass fallback=True"
            heading = f"these operators cannot be compiled; {remedy} to run them in ONNX Runtime:"
            raise _errors.NotImplemented("\n".join([heading, *explain.by_reason(self.refused)]))

    def _adapted(self, run_options: Any) -> Mapping[str, Any]:
        if self.overridable_initializers and options.may_have_adapters(run_options):
            return self._adapter_probe(run_options)
        return {}

    @functools.cached_property
    def _adapter_probe(self) -> AdapterProbe:
        defaults = (x for x in self._parameters.values() if x.has_default and x.is_tensor)
        codes = {each.name: types.element_code(each.type) for each in defaults}
        return AdapterProbe({name: x for name, x in codes.items() if types.is_numpys_own(x)})


class DelegatingEngine:
    """A session of ONNX Runtime that has the whole model, for the `reason` given."""

    def __init__(self, session: Any, reason: str) -> None:
        self.session, self.reason = session, reason
        self.inputs = _described(session.get_inputs())
        self.overridable_initializers = _described(session.get_overridable_initializers())
        self.outputs = _described(session.get_outputs())
        self.output_names: Sequence[str] = [each.name for each in self.outputs]
        theirs = session.get_modelmeta()
        self.metadata = ModelMetadata(*(getattr(theirs, x) for x in ModelMetadata.__annotations__))

    def explain(self) -> str:
        return f"ONNX Runtime runs the whole model, since {self.reason}."

    def run(self, feed: Mapping[str, Any], buffers: Buffers, run_options: Any) -> list[Any]:
        plain = {name: unwrapped(value) for name, value in feed.items()}
        results: list[Any] = self.session.run(None, plain, options.native_run_options(run_options))
        return results


def _described(values: Iterable[Any]) -> list[NodeArg]:
    return [NodeArg(each.name, each.type, each.shape) for each in values]


def unknown_name(side: str, name: object, known: Iterable[str]) -> InputError:
    hint = did_you_mean(str(name), known) or f"; it has {', '.join(map(repr, known))}"
    return _errors.InvalidArgument(f"the model has no {side} {name!r}{hint}")


@functools.cache
def _compiler(most_threads: int) -> Compiler:
    return Compiler(Cpu(most_threads=most_threads) if most_threads else Cpu(), disk_cache)
