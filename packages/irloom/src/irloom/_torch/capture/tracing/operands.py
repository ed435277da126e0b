"""Looking at each op of a trace before torch does."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from irloom._torch import private
from irloom._torch.capture.state.patterns import Weight
from irloom._torch.capture.state.recorder import Recorder, Unfollowed
from irloom._torch.capture.state.watcher import unwatched
from irloom._torch.capture.tracing.signals import HeldSignals
from irloom._torch.private import pytree

_DATA: Any = torch.Tensor.data


class Operands(TorchFunctionMode):
    """Puts a traced tensor in the place of each real one in the state.

    Only `tolist` and `numpy` see a real tensor's values, which are then guarded. `traced` has the
    traced tensors of the module's weights, by the ids of the real ones. Any other tensor becomes a
    constant of the program: `aliases` has the pattern of each such constant, by its id.
    """

    def __init__(self, recorder: Recorder, signals: HeldSignals) -> None:
        super().__init__()
        self._recorder, self._signals = recorder, signals
        self.traced: dict[int, torch.Tensor] = {}
        self.used: dict[int, torch.Tensor] = {}  # the alias of each real tensor, by that one's id
        self.aliases: dict[int, Weight] = {}
        self.reads_layout = False

    def stand_in(self, x: Any) -> Any:
        if id(x) in self.traced:
            return self.traced[id(x)]
        if id(x) not in self._recorder.weights:
            return x
        if id(x) not in self.used:
            with private.untraced():
                alias = self.used[id(x)] = x.detach()
            self.aliases[id(alias)] = self._recorder.weights[id(x)]
        return torch.ops.aten.alias.default(self.used[id(x)])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs or {})
        was_in_model, self._signals.is_in_model = self._signals.is_in_model, False
        try:
            result = unwatched(self._call, func, args, kwargs or {})
        finally:
            self._signals.is_in_model = was_in_model
        self._signals.deliver()
        return result

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        if getattr(func, "__self__", None) is _DATA:
            if name == "__set__":
                raise Unfollowed(f"forward changes {self._name_of(args[0])}.data")
            func = torch.Tensor.detach  # a trace loses track of `data`
        if name in ("tolist", "numpy", "__array__") and id(args[0]) in self._recorder.weights:
            with private.untraced():
                self._recorder.weights[id(args[0])].values = args[0].tolist()
                return func(args[0].clone(), *args[1:], **kwargs)
        if any(id(x) in self._recorder.weights for x in pytree.arg_tree_leaves(*args, **kwargs)):
            args, kwargs = pytree.tree_map(self.stand_in, (args, kwargs))
        if name in ("stride", "storage_offset"):
            self.reads_layout = True
        elif name.startswith("squeeze"):
            _guard_squeezed_sizes(*args, **kwargs)
        elif func is nn.functional.linear and _has_static_features(*args):
            # Its sizes follow from its operands', but torch asks on the way if the batch is 1.
            with private.without_guards(args[0]):
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _name_of(self, tensor: torch.Tensor) -> str:
        for real, pattern in self._recorder.weights.items():
            if real == id(tensor) or self.traced.get(real) is tensor:
                return pattern.name
        return "a tensor's"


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
