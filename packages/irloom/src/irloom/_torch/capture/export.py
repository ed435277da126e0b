"""What a trace leaves: a graph with the checks on which calls it is right for, or a refusal."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from irloom._torch import private
from irloom._torch.aten import Unsupported
from irloom._torch.capture.conditions import Conditions
from irloom._torch.capture.graph import CapturedGraph, Recognizer, obstacle, written_inputs
from irloom._torch.capture.state.guard import Bound, StateGuard
from irloom._torch.capture.state.patterns import Pattern, Weight, signature
from irloom._torch.capture.state.recorder import Unfollowed
from irloom._torch.capture.structure import builder, matcher
from irloom._torch.capture.tracing.tape import Recording
from irloom._torch.capture.tracing.trace import Call, Trace
from irloom._torch.regions.calling.caches import CACHED, pin_shared
from irloom._torch.regions.examples import example
from irloom._torch.regions.rewrite import Fuser

aten = torch.ops.aten

# The thread's settings that Python code can ask for, by the names that it would use.
_SETTINGS = {
    "is_grad_enabled": torch.is_grad_enabled,
    "is_inference_mode_enabled": torch.is_inference_mode_enabled,
    "are_deterministic_algorithms_enabled": torch.are_deterministic_algorithms_enabled,
}


def _function_modes() -> Any:
    """The active modes. `torch.set_default_device` is one, and is known by its device."""
    count = private.count_function_modes()
    return count and [getattr(mode, "device", mode) for mode in private.function_modes()]


class Scope:
    """The calls that would be traced just as one was."""

    def __init__(self, trace: Trace, state: StateGuard, conditions: Conditions) -> None:
        self.skeleton, self.state, self.conditions = trace.call.skeleton, state, conditions
        asked = [get for name, get in _SETTINGS.items() if name in trace.recorder.names]
        self.getters: list[Callable[[], Any]] = [torch.get_default_dtype, _function_modes, *asked]
        with torch.set_grad_enabled(trace.with_gradients):
            self._settings = list(map(operator.call, self.getters))

    def has_settings(self) -> bool:
        return list(map(operator.call, self.getters)) == self._settings

    def __deepcopy__(self, memo: dict[int, Any]) -> Scope:
        """A copy of a module shares its graphs, but has its own live objects to check."""
        clone = copy.copy(self)
        clone.state = copy.deepcopy(self.state, memo)
        return clone


class Refusal(Scope):
    """Calls that run unfused, without another try at exporting them."""

    def __init__(self, trace: Trace, traced: Sequence[Any], reason: str) -> None:
        super().__init__(trace, trace.guard(), Conditions(traced, False, trace.inputs.any_gaps))
        self.reason = reason

    def covers(self, call: Call) -> bool:
        leaves = call.flat.leaves
        return bool(
            call.skeleton == self.skeleton
            and self.has_settings()
            and self.conditions.have_kinds(leaves)
            and self.conditions.hold(leaves)
            and self.state.check(call.module, call.override)
        )


class Export(Scope):
    """A fused graph of a module.

    The graph takes constants, weights, the leaves of the call, and then the attributes that are
    inputs. `state` fetches the weights, those of them that `forward` only looked at, and the
    attributes.
    """

    def __init__(self, trace: Trace, recording: Recording) -> None:
        self._module, self._constants, self._weights, self._frozen = _lifted(trace, recording)
        used = set(self._weights)
        # A wrapper is guarded as an object, and the tensors in it are weights.
        self._checked = self._weights + [
            x
            for x in trace.recorder.weights.values()
            if x.signature and x not in used and not private.is_wrapper_type(x.signature[0])
        ]
        count = len(trace.call.flat.leaves)
        names = list(trace.dynamism.attributes)
        self.numbers = [trace.numbers[name] for name in names if name in trace.numbers]
        attributes = dict(zip(names, trace.inputs.traced[count:], strict=True))
        values = trace.inputs.traced[:count] + [attributes[x] for x in names if x in trace.numbers]
        conditions = Conditions(values, trace.reads_layout, trace.inputs.any_gaps)
        super().__init__(trace, trace.guard([*self._checked, *self.numbers]), conditions)
        self.match = matcher(self.skeleton)
        self._build = builder(trace.results, len(trace.call.flat.objects))
        given = self._module.graph.find_nodes(op="placeholder")[len(recording.tensors) :]
        self._cached = [n for n, node in enumerate(given) if node.meta.get(CACHED)]
        self._assigned = [(each.table, each.key) for each in trace.assignments]
        self._input_flags = self._weight_flags = None
        if "requires_grad" in trace.recorder.names:
            self._input_flags = _flags(trace.call.flat.leaves[n] for n in self.conditions.tensors)
            self._weight_flags = _flags(map(trace.recorder.values.get, self._checked))
        self._known_weights = Recognizer(any_sizes=False)
        self._known_inputs = Recognizer(any_sizes=True)

    def capture(self, fuser: Fuser, freeze: bool) -> None:
        self.graph = CapturedGraph(self._module, fuser, self._frozen if freeze else ())
        del self._module, self._frozen

    def __deepcopy__(self, memo: dict[int, Any]) -> Export:
        clone: Any = super().__deepcopy__(memo)
        clone._known_weights = Recognizer(any_sizes=False)
        return clone  # type: ignore[no-any-return]

    def admit(
        self, module: Any, override: Any, leaves: list[Any]
    ) -> tuple[Bound, list[Any], list[Any]] | None:
        """The graph's inputs for a call and what must outlive it, or None if the graph is wrong.

        Raises `Unsupported` if no graph could run the call.
        """
        pinned = pin_shared(leaves, self._cached) if self._cached else []
        tensors = [leaves[n] for n in self.conditions.tensors]
        if not self._known_inputs.knows(tensors):
            if not (_are_distinct(tensors) and self.conditions.have_kinds(leaves)):
                return None
            if self._input_flags not in (None, _flags(tensors)):
                return None
            _learn(self._known_inputs, tensors)
        if not self.has_settings() or not (bound := self.state.check(module, override)):
            return None
        try:
            weights = bound.fetched.values()
        except LookupError:  # another thread has just removed one
            return None
        values = leaves + weights[len(self._checked) :]
        del weights[len(self._checked) :]
        if not self.conditions.hold(values):
            return None
        if not self._known_weights.knows(weights):
            expected = [x.signature for x in self._checked]
            if not _are_distinct(weights) or list(map(signature, weights)) != expected:
                self.state.release()
                return None
            if self._weight_flags not in (None, _flags(weights)):
                return None
            _learn(self._known_weights, weights)
        weights[len(self._weights) :] = values
        return bound, weights, pinned

    def run(self, bound: Bound, inputs: list[Any], pinned: list[Any], caches: list[Any]) -> Any:
        result, _, values = self._build(self.graph.forward(*self._constants, *inputs), caches)
        for (table, key), value in zip(self._assigned, values, strict=True):
            bound.binding.dictionaries[table][key] = value
        return result


def _are_distinct(tensors: Sequence[torch.Tensor]) -> bool:
    return len(set(map(id, tensors))) == len(tensors)


def _flags(tensors: Iterable[Any]) -> list[bool]:
    return [x.requires_grad for x in tensors]


def _learn(recognizer: Recognizer, tensors: Sequence[torch.Tensor]) -> None:
    if reason := obstacle(tensors):
        raise Unsupported(reason)
    recognizer.learn(tensors)


def _lifted(
    trace: Trace, recording: Recording
) -> tuple[fx.GraphModule, list[Any], list[Weight], list[fx.Node]]:
    """A trace's graph, with its inputs in the order that `Export` gives them in.

    With it come its constants, the patterns of its weights, and the placeholders to freeze.
    """
    graph, recorder = recording.module.graph, trace.recorder
    placeholders = graph.find_nodes(op="placeholder")
    inputs = placeholders[len(recording.tensors) :]
    constants: dict[fx.Node, Any] = {}
    weights: dict[fx.Node, Weight] = {}
    for node, tensor in zip(placeholders, recording.tensors, strict=False):
        if pattern := recorder.weights.get(id(tensor)):
            weights[node] = pattern
        else:
            constants[node] = tensor
    if weights:
        for node in constants:
            next(iter(weights)).prepend(node)

    count = len(trace.call.flat.leaves)
    reals: list[Any] = [*trace.call.flat.leaves, *trace.dynamism.attributes.values()]
    for node, real in zip(inputs, reals, strict=True):
        if type(real) is float:
            _bypass_users(node, aten.item.default)
            node.meta["val"] = real
    for node, name in zip(inputs[count:], trace.dynamism.attributes, strict=True):
        if name not in trace.numbers:
            graph.erase_node(node)

    for position in trace.inputs.any_gaps.intersection(trace.call.flat.cached):
        if reals[position].is_cpu and graph.output_node() not in inputs[position].users:
            inputs[position].meta[CACHED] = True

    if inspected := {node for node, pattern in weights.items() if pattern.values is not None}:
        for node in inspected & written_inputs(graph):
            raise Unfollowed(f"forward reads the values of {weights[node].name}, and changes them")

    assigned: set[Pattern] = {each.old for each in trace.assignments}
    frozen = [x for x in (*constants, *weights) if weights.get(x) not in assigned]
    if generates(trace.call.module):
        # Its matrices fill the memory, and a step of decoding reads them as fast unpacked.
        frozen = [x for x in frozen if not _is_float32_matrix(example(x))]
    return recording.module, list(constants.values()), list(weights.values()), frozen


def _is_float32_matrix(x: torch.Tensor) -> bool:
    return isinstance(x, torch.nn.Parameter) and (x.ndim, x.dtype) == (2, torch.float32)


def generates(module: Any) -> bool:
    return callable(getattr(type(module), "generate", None))


def _bypass_users(node: fx.Node, op: Any) -> None:
    for user in list(node.users):
        if user.target is op:
            user.replace_all_uses_with(node)
            node.graph.erase_node(user)
