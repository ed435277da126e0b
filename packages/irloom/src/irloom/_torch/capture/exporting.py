"""Exporting a module, and noticing when the graph would not do all that the module does."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from graph_protocol import InputError
from irloom._torch.aten import Unsupported

_TRAINING = attrgetter("training")
_OWN_ATTRIBUTES = frozenset(vars(nn.Module()))


class Snapshot:
    """The submodules of a model, with their modes and hooks, all of which an export builds in."""

    def __init__(self, model: nn.Module | None) -> None:
        self._parts = parts = [] if model is None else list(model.modules())
        self._modes = list(map(_TRAINING, parts))
        self._children = [part._modules for part in parts if part._modules]
        self._hooks = [table for p in parts for table in (p._forward_pre_hooks, p._forward_hooks)]
        self._old_children = list(map(dict, self._children))
        self._old_hooks = list(map(dict, self._hooks))

    def same_hooks(self) -> bool:
        return self._old_hooks == self._hooks

    def is_current(self) -> bool:
        return (
            self._modes == list(map(_TRAINING, self._parts))
            and self._old_children == self._children
            and self._old_hooks == self._hooks
        )


def export(
    module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    """Raises `InputError` if tracing fails, `Unsupported` if `forward` changes Python objects."""
    seen: set[int] = set()

    def distinct(tensor: torch.Tensor) -> torch.Tensor:
        # Export would read a tensor that is passed twice from only one of its places.
        repeated = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.detach().clone() if repeated else tensor

    args, kwargs = pytree.tree_map_only(torch.Tensor, distinct, (args, dict(kwargs)))
    try:
        with _as_kernels_run(), _watching(module) as changed:
            program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    except Exception as error:  # tracing runs the user's code, which may raise anything
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"torch.export cannot trace {type(module).__name__}: {cause}") from error
    if changed:
        raise Unsupported(f"forward changes {changed[0]}, which only torch.compile can follow")
    return program


@contextlib.contextmanager
def _as_kernels_run() -> Iterator[None]:
    """Turn off gradients and autocast, since a graph keeps the modes that it was traced in."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextlib.contextmanager
def _watching(module: nn.Module) -> Iterator[list[str]]:
    """Collect the names of what a call of `module` changes, and a graph would not.

    It takes hooks to see them, since export undoes the changes before it returns.
    """
    changed: list[str] = []
    state: dict[str, list[Any]] = {}
    buffers: dict[str, torch.Tensor] = {}

    def before(_: nn.Module, *arguments: Any) -> None:
        state.update(_python_state(module, arguments))
        buffers.update(module.named_buffers())

    def after(_: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        now = _python_state(module, (args, kwargs))
        changed.extend(name for name in state | now if state.get(name) != now.get(name))
        # Export turns assigning to a buffer into overwriting it, which spoils the old value.
        returned = {id(x) for leaf in pytree.tree_leaves(result) for x in (leaf, _base(leaf))}
        for name, buffer in module.named_buffers():
            old = buffers.get(name, buffer)
            if old is not buffer and id(old) in returned:
                changed.append(f"self.{name}")

    with (
        module.register_forward_pre_hook(before, with_kwargs=True),
        module.register_forward_hook(after, with_kwargs=True),
    ):
        yield changed


def _base(value: Any) -> Any:
    return value._base if isinstance(value, torch.Tensor) else None


def _python_state(module: nn.Module, arguments: Any) -> dict[str, list[Any]]:
    """What the attributes and the arguments hold, in a form that compares by identity."""
    values = {
        ".".join(filter(None, ("self", path, name))): value
        for path, part in module.named_modules()
        if not type(part).__module__.startswith("torch.")  # those assign only to caches of weights
        for name, value in vars(part).items()
        if name not in _OWN_ATTRIBUTES
    }
    values["a container among its arguments"] = arguments
    return {name: list(map(_token, pytree.tree_leaves(value))) for name, value in values.items()}


def _token(leaf: Any) -> Any:
    # The object is kept, so that no other takes its id. A tuple compares it by identity first.
    return repr(leaf) if type(leaf) in (int, float, str) else (id(leaf), leaf)
