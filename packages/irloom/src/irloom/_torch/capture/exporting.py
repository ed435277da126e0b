"""Exporting a module, and noticing when the graph would not do all that the module does."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from graph_protocol import InputError
from irloom._torch.aten import Unsupported
from irloom._torch.capture.structure import Flattener, unflatten
from irloom._torch.private import assume, pytree

_TRAINING = attrgetter("training")
_OWN_ATTRIBUTES = frozenset({*vars(nn.Module()), "_output_capturing_hooks_installed"})


class Snapshot:
    """The submodules of a model, with their modes and hooks, all of which an export builds in."""

    def __init__(self, model: nn.Module) -> None:
        self._parts = parts = list(model.modules())
        self._modes = list(map(_TRAINING, parts))
        self._children = [part._modules for part in parts if part._modules]
        self._hooks = [table for p in parts for table in (p._forward_pre_hooks, p._forward_hooks)]
        self._old_children = list(map(dict, self._children))
        self._old_hooks = list(map(dict, self._hooks))

    def same_hooks(self) -> bool:
        if self._old_hooks == self._hooks:
            return True
        if list(map(_users_hooks, self._old_hooks)) != list(map(_users_hooks, self._hooks)):
            return False
        self._old_hooks = list(map(dict, self._hooks))
        return True

    def is_current(self) -> bool:
        same_modes = self._modes == list(map(_TRAINING, self._parts))
        return same_modes and self._old_children == self._children and self.same_hooks()


def _users_hooks(table: Mapping[int, Any]) -> list[Any]:
    """transformers adds hooks of its own, which act only in a call that asks for hidden states."""
    modules = ((hook, getattr(hook, "__module__", "")) for hook in table.values())
    return [hook for hook, module in modules if not module.startswith("transformers.")]


class _FlatCall(nn.Module):
    """A call of a model as a function of its leaves. Tracing it sets `results`, their skeleton."""

    def __init__(
        self, model: nn.Module, skeleton: Any, flat: Flattener, results: list[Any]
    ) -> None:
        super().__init__()
        self.model = model

        def call(leaves: tuple[Any, ...]) -> tuple[Any, ...]:
            _equate_cache_sizes([(leaves[n], flat.leaves[n]) for n in sorted(flat.cached)])
            objects: dict[int, Any] = {}
            args, *kwargs = unflatten(skeleton, leaves, objects)
            result = self.model(*args, **dict(*kwargs))
            after = Flattener([objects[number] for number in range(len(objects))])
            results.append(after.flatten((result, list(after.objects))))
            return tuple(after.leaves)

        self._call = call

    def forward(self, *leaves: Any) -> tuple[Any, ...]:
        return self._call(leaves)


def _equate_cache_sizes(pairs: Sequence[tuple[Any, Any]]) -> None:
    """The layers of a cache grow together. With one symbol for all, tracing is much faster."""
    firsts: dict[torch.Size, torch.Tensor] = {}
    for traced, example in pairs:
        if isinstance(example, torch.Tensor):
            for size, same in zip(
                traced.shape, firsts.setdefault(example.shape, traced).shape, strict=True
            ):
                assume(size == same)


def export(
    module: nn.Module, skeleton: Any, flat: Flattener, dynamic_shapes: Sequence[Any]
) -> tuple[ExportedProgram, nn.Module, Any]:
    """The program of a call's leaves, the module that owns its weights, and its results' skeleton.

    Raises `InputError` if tracing fails, and `Unsupported` if `forward` changes Python objects.
    """
    results: list[Any] = []
    call = _FlatCall(module, skeleton, flat, results)
    shapes = (tuple(dynamic_shapes),) if any(dynamic_shapes) else None
    try:
        with _leaving_no_trace(module), _as_kernels_run(), _watching(module) as changed:
            program = torch.export.export(call, tuple(flat.leaves), dynamic_shapes=shapes)
    except Exception as error:  # tracing runs the user's code, which may raise anything
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"torch.export cannot trace {type(module).__name__}: {cause}") from error
    if changed:
        raise Unsupported(f"forward changes {changed[0]}, which only torch.compile can follow")
    return program, call, results[-1]


@contextlib.contextmanager
def _leaving_no_trace(module: nn.Module) -> Iterator[None]:
    """Remove the attributes and hooks that tracing adds. Export restores only those it changes."""
    tables: list[dict[Any, Any]] = [
        table
        for x in module.modules()
        for table in (vars(x), x._forward_pre_hooks, x._forward_hooks)
    ]
    before = list(map(set, tables))
    try:
        yield
    finally:
        for table, keys in zip(tables, before, strict=True):
            for key in table.keys() - keys:
                del table[key]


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
    storages: dict[str, tuple[torch.Tensor, int]] = {}
    buffers: dict[str, torch.Tensor] = {}

    def before(_: nn.Module, *arguments: Any) -> None:
        state.update(_python_state(module, arguments))
        buffers.update(module.named_buffers())
        weights = (*module.named_parameters(), *buffers.items())
        storages.update((name, (x, _storage(x))) for name, x in weights)

    def after(_: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        now = _python_state(module, (args, kwargs))
        changed.extend(name for name in state | now if state.get(name) != now.get(name))
        changed.extend(
            f"self.{name}.data" for name, (x, old) in storages.items() if _storage(x) != old
        )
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


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else 0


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
