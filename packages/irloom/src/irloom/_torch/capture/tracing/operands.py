"""Looking at each op of a trace before torch does."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from irloom._torch import private
from irloom._torch.aten.layers import quantized
from irloom._torch.capture.state.recorder import Recorder, Unfollowed
from irloom._torch.capture.state.watcher import unwatched
from irloom._torch.capture.tracing import recurrent
from irloom._torch.capture.tracing.inputs import Inputs
from irloom._torch.capture.tracing.replay import Replay
from irloom._torch.capture.tracing.signals import HeldSignals
from irloom._torch.capture.tracing.tape import Tape
from irloom._torch.private import pytree
from irloom._torch.regions.calling import guards

_DATA: Any = torch.Tensor.data
# What a tensor tells of itself without any op, and whatever its strides.
_QUERIES = frozenset({"device", "dim", "dtype", "is_floating_point", "ndim", "shape", "size"})
_CONCATENATIONS = (torch.cat, torch.concat, torch.concatenate)


class Operands(TorchFunctionMode):
    """Puts a traced tensor in the place of each real one in the state.

    Only `tolist` and `numpy` see a real tensor's values, which are then guarded. `traced` has the
    traced tensors so far, by the ids of the real ones.
    """

    def __init__(
        self, recorder: Recorder, signals: HeldSignals, inputs: Inputs, tape: Tape, replay: Replay
    ) -> None:
        super().__init__()
        self._recorder, self._signals, self._inputs = recorder, signals, inputs
        self._tape, self._replay = tape, replay
        self.traced: dict[int, torch.Tensor] = {}
        self.reads_layout = False

    def stand_in(self, x: Any) -> Any:
        if id(x) in self._recorder.weights and id(x) not in self.traced:
            self.add_weights([x])
        return self.traced.get(id(x), x)

    def add_weights(self, reals: Iterable[torch.Tensor]) -> None:
        """Any other kind of tensor is left to torch, which makes it a constant."""
        with private.untraced():
            for real in reals:
                if id(real) not in self.traced and all(
                    map(guards.is_plain, guards.unwrapped([real]))
                ):
                    self.traced[id(real)] = self._add_weight(real)

    def _add_weight(self, real: Any) -> torch.Tensor:
        """A subclass that wraps other tensors, as a quantised weight does, wraps their fakes."""
        if not private.is_wrapper(real):
            return self._tape.add_weight(real)
        names, context = real.__tensor_flatten__()
        self.add_weights(getattr(real, name) for name in names)
        parts = {name: self.traced[id(getattr(real, name))] for name in names}
        traced: torch.Tensor = real.__tensor_unflatten__(parts, context, real.shape, real.stride())
        return traced

    def before_control_flow(self) -> None:
        """Dynamo traces the branches of `torch.cond`, and their ops do not come by here."""
        self._replay.stop()
        self._inputs.depend_on_gaps(self._inputs.traced)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs or {})
        was_in_model, self._signals.is_in_model = self._signals.is_in_model, False
        try:
            result = unwatched(self._call, func, types, args, kwargs or {})
        finally:
            self._signals.is_in_model = was_in_model
        self._signals.deliver()
        return result

    def _call(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        if getattr(func, "__self__", None) is _DATA:
            if name == "__set__":
                raise Unfollowed(f"forward changes {self._name_of(args[0])}.data")
            func, name = torch.Tensor.detach, "detach"  # a trace loses track of `data`
        elif name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in _QUERIES and private.is_fake(args[0]):
            with private.plain_tensors():
                return func(*args, **kwargs)
        if name in ("tolist", "numpy", "__array__") and id(args[0]) in self._recorder.weights:
            with private.untraced():
                self._recorder.weights[id(args[0])].values = args[0].tolist()
                return func(args[0].clone(), *args[1:], **kwargs)
        operands = _tensors_in((*args, *kwargs.values()))
        if any(id(x) in self._recorder.weights for x in operands):
            args, kwargs = pytree.tree_map(self.stand_in, (args, kwargs))
        for kind in filter(private.is_wrapper_type, types):
            if private.calls_subclasses():
                with self:  # the ops on its parts come by here too
                    return kind.__torch_function__(func, types, args, kwargs)
        self._inputs.depend_on_gaps(_whose_gaps_matter(name, func, operands, kwargs))
        if name in ("stride", "storage_offset"):
            self.reads_layout = True
        elif name.startswith("squeeze"):
            _guard_squeezed_sizes(*args, **kwargs)
        elif recurrent.is_plain_layer(self._tape, func, args, kwargs):
            return recurrent.record(self._tape, name, args)
        elif func in (nn.functional.linear, quantized.linear) and _has_static_features(*args):
            # Its sizes follow from its operands', but torch asks on the way if the batch is 1.
            with private.without_guards(args[0]):
                return self._replay.call(name, func, args, kwargs)
        return self._replay.call(name, func, args, kwargs)

    def _name_of(self, tensor: torch.Tensor) -> str:
        for real, pattern in self._recorder.weights.items():
            if real == id(tensor) or self.traced.get(real) is tensor:
                return pattern.name
        return "a tensor's"


def _tensors_in(arguments: Iterable[Any]) -> list[Any]:
    tensors = []
    for x in arguments:
        if isinstance(x, torch.Tensor):
            tensors.append(x)
        elif isinstance(x, list | tuple | dict):
            tensors += _tensors_in(x.values() if isinstance(x, dict) else x)
    return tensors


def _whose_gaps_matter(name: str, func: Any, operands: list[Any], kwargs: Any) -> list[Any]:
    if name == "numel" or (func in _CONCATENATIONS and "out" not in kwargs):
        return []
    if func is nn.functional.scaled_dot_product_attention and "query" not in kwargs:
        return operands[:1]  # the result is laid out as the query is
    return operands


def _has_static_features(x: Any = None, *weights: Any) -> bool:
    if not (private.is_fake(x) and x.ndim and weights):
        return False
    sizes = [size for each in weights if each is not None for size in each.shape]
    return all(type(size) is int for size in (x.shape[-1], *sizes))


def _guard_squeezed_sizes(input: torch.Tensor, dim: Any = None, axis: Any = None) -> None:
    """The rank of the result depends on which sizes are 1, which torch may take for granted."""
    axes = axis if dim is None else dim
    if axes is None:
        axes = range(input.ndim)
    for each in [axes] if isinstance(axes, int) else axes:
        bool(input.ndim and input.shape[each] == 1)
