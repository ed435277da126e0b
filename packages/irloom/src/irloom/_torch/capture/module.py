"""`irloom.fuse` and the module that it returns."""

from __future__ import annotations

import copy
import functools
import io
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from irloom._torch.capture import exclusion
from irloom._torch.capture.dispatch import Dispatcher, ModuleDispatcher, ProgramDispatcher
from irloom._torch.regions.explain import explain
from irloom._torch.regions.kernels import Kernel
from irloom._torch.regions.rewrite import Region
from irloom._torch.regions.selection import Unfused


def fuse(
    model: ExportedProgram | nn.Module,
    example_inputs: Sequence[Any] | torch.Tensor | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    freeze: bool = False,
) -> FusedModule:
    """Compile a model for inference.

    `model` is an exported program, or a module to export with the other arguments, which are
    those of `torch.export.export`. The result shares the model's weights. With `freeze`, you
    promise not to change them in place, and they may be packed once. Kernels run when no gradient
    is being recorded, as under `torch.no_grad()`; other calls run as they did before.
    """
    has_examples = example_inputs is not None or example_kwargs is not None
    if isinstance(model, ExportedProgram):
        if has_examples or dynamic_shapes is not None:
            raise TypeError("an exported program takes no example inputs or dynamic shapes")
        return FusedModule(ProgramDispatcher(model, freeze))
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an ExportedProgram or an nn.Module, not {type(model).__name__}")
    if not has_examples:
        raise TypeError("fusing a module needs example inputs: fuse(module, (x,))")
    args = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else example_inputs or ()
    if not isinstance(args, tuple | list):
        raise TypeError(f"example_inputs must be a tuple, not {type(args).__name__}")
    fused = _wrap(model, freeze)
    assert isinstance(fused._dispatcher, ModuleDispatcher)
    fused._dispatcher.prepare(tuple(args), example_kwargs or {}, dynamic_shapes)
    return fused


class FusedModule(nn.Module):
    """A model that runs on fused kernels. `irloom.fuse` makes one.

    One made from a module is also an instance of that module's class, so it has its attributes, and
    methods such as `generate` call the fused `forward`.
    """

    # While another thread exports, `nn.Module.__call__` is a tracer's.
    __call__ = nn.Module.__call__

    def __init__(self, dispatcher: Dispatcher) -> None:
        nn.Module.__init__(self)
        # Sharing the tables keeps the names of the weights, and lets `to` and `train` reach them.
        attributes = vars(dispatcher.original)
        shared = attributes if isinstance(dispatcher, ModuleDispatcher) else _TABLES
        own = [name for name in vars(self) if "forward" in name or "backward" in name]
        vars(self).update({x: attributes[x] for x in shared if x not in (*own, "forward")})
        self._dispatcher = dispatcher

    @property
    def kernels(self) -> list[Kernel]:
        """The distinct kernels compiled so far."""
        return self._dispatcher.fuser.kernels

    @property
    def regions(self) -> list[Region]:
        """The distinct fused regions of the latest graph."""
        return self._dispatcher.fusion.regions

    @property
    def unfused(self) -> list[Unfused]:
        """The latest graph's ops that are left to torch, with the reasons. Views are not listed."""
        return list(self._dispatcher.fusion.unfused)

    def explain(self) -> str:
        """What was fused, what was not, and why any calls so far ran eagerly."""
        return explain(self.regions, self.unfused, self._dispatcher.fallbacks)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        dispatcher = self._dispatcher
        if torch.compiler.is_dynamo_compiling():
            return dispatcher.original(*args, **kwargs)
        call = exclusion.enter_call()
        try:
            return dispatcher.call(args, kwargs)
        finally:
            exclusion.leave_call(call)

    def train(self, mode: bool = True) -> Self:
        if isinstance(self._dispatcher, ModuleDispatcher):
            self._dispatcher.original.train(mode)
        self.training = mode
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = memo[id(self)] = object.__new__(type(self))
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Only the model is saved. It is fused again where it is loaded."""
        dispatcher = self._dispatcher
        if isinstance(dispatcher, ModuleDispatcher):
            return _wrap, (dispatcher.original, dispatcher.freeze)
        assert isinstance(dispatcher, ProgramDispatcher)
        torch.export.save(dispatcher.program, file := io.BytesIO())
        return _load_program, (file.getvalue(), self.state_dict(), dispatcher.freeze)


_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules", "training")


def _wrap(model: nn.Module, freeze: bool) -> FusedModule:
    if isinstance(model, FusedModule) and isinstance(model._dispatcher, ModuleDispatcher):
        model = model._dispatcher.original
    kind: type = type(model)
    is_generated = issubclass(kind, fx.GraphModule | FusedModule)
    fused = object.__new__(FusedModule if is_generated else _subclass(kind))
    FusedModule.__init__(fused, ModuleDispatcher(model, freeze))
    return fused


@functools.cache
def _subclass(kind: type[nn.Module]) -> type[FusedModule]:
    """It has the name of the class and the signature of its `forward`, which transformers reads."""

    @functools.wraps(kind.forward)
    def forward(self: FusedModule, *args: Any, **kwargs: Any) -> Any:
        return FusedModule.forward(self, *args, **kwargs)

    # A method that makes another of its class, as slicing a `Sequential` does, gets a plain one.
    members = {"forward": forward, "__new__": lambda _, *args, **kwargs: kind(*args, **kwargs)}
    return type(kind.__name__, (FusedModule, kind), {**members, "__module__": kind.__module__})


def _load_program(saved: bytes, weights: Mapping[str, torch.Tensor], freeze: bool) -> FusedModule:
    fused = fuse(torch.export.load(io.BytesIO(saved)), freeze=freeze)
    fused.load_state_dict(weights, assign=True)
    return fused
