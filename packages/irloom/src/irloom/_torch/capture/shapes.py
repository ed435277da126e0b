"""Choosing the axes to export as dynamic."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.export import Dim

from graph_protocol import InputError
from irloom._torch.capture.structure import Flattener
from irloom._torch.private import pytree


class ShapeHistory:
    """The sizes that each argument has had. An axis that has changed once stays dynamic."""

    def __init__(self) -> None:
        self._first: dict[Any, torch.Size] = {}
        self._varied: set[tuple[Any, int]] = set()

    def dynamic_shapes(self, arguments: Any, flat: Flattener) -> list[Any]:
        """An entry of `torch.export`'s `dynamic_shapes` for each leaf."""
        axes: dict[int, set[int]] = {}
        cached = [flat.leaves[n] for n in sorted(flat.cached)]
        is_decoding = any(isinstance(x, torch.Tensor) and x.ndim > 2 for x in cached)
        for path, x in pytree.tree_leaves_with_path(arguments):
            if isinstance(x, torch.Tensor):
                name = pytree.keystr(path), x.ndim
                first = self._first.setdefault(name, x.shape)
                self._varied.update((name, a) for a in range(x.ndim) if x.shape[a] != first[a])
                varied = {axis for axis in range(x.ndim) if (name, axis) in self._varied}
                # Tokens and their masks vary in both batch and length, if in either.
                is_text = x.ndim == 2 and not x.is_floating_point()
                axes[id(x)] = {0, 1} if is_text and (varied or is_decoding) else varied
        for x in cached:
            if isinstance(x, torch.Tensor) and x.ndim > 2:
                axes[id(x)] = {0, x.ndim - 2}

        def entry(x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return Dim.AUTO if is_decoding else None
            return {axis: Dim.AUTO for axis in axes.get(id(x), ()) if x.shape[axis] > 1}

        return list(map(entry, flat.leaves))


def given_shapes(
    dynamic_shapes: Any,
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    flat: Flattener,
) -> list[Any]:
    """The user's `dynamic_shapes`, which follow the arguments of `forward`, for each leaf."""
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # one of torch's builders
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
    arguments = inspect.signature(module.forward).bind(*args, **kwargs).arguments
    entries = dict(_entries(arguments, dynamic_shapes))
    return [entries.get(id(x)) for x in flat.leaves]


def _entries(value: Any, spec: Any) -> Iterator[tuple[int, Any]]:
    if isinstance(value, torch.Tensor):
        yield id(value), spec
    elif isinstance(value, Mapping) and isinstance(spec, Mapping):
        if unknown := spec.keys() - value.keys():
            raise InputError(f"dynamic_shapes names {min(unknown)!r}, which is not an argument")
        for key, part in spec.items():
            yield from _entries(value[key], part)
    elif isinstance(value, Mapping | list | tuple) and spec is not None:
        items = list(value.values() if isinstance(value, Mapping) else value)
        if len(items) != len(spec):
            raise InputError(f"dynamic_shapes has {len(spec)} entries for {len(items)} arguments")
        for item, part in zip(items, spec, strict=True):
            yield from _entries(item, part)
